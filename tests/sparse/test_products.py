"""The sparse products' values, against SciPy in float64."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.oracle import assert_equal, launched_kernels, shifted
from tests.support.sparse_oracle import (
    BACKENDS,
    DTYPES,
    PATTERNS,
    SHORT_ROW,
    TILE,
    assert_product_exact,
    dense,
    load,
    popular_pattern,
    to_numpy,
)
from torch_ops.sparse import CsrMatrix, spmm, spmv

FOLDER = os.environ.get("TORCH_OPS_TEST_MATRICES")
FILES = sorted(Path(FOLDER).glob("*.mtx*")) if FOLDER else []


@pytest.fixture(params=BACKENDS)
def where(request):
    return request.param


@pytest.fixture(params=DTYPES)
def value_dtype(request):
    return getattr(torch, request.param)


def test_unsorted_and_repeated_columns(where):
    device, backend = where
    for crow_type, col_type in itertools.product([torch.int32, torch.int64], repeat=2):
        crow = torch.tensor([0, 3, 3, 4], dtype=crow_type, device=device)
        col = torch.tensor([2, 0, 2, 1], dtype=col_type, device=device)
        a = CsrMatrix(crow, col, torch.tensor([1.0, 2, 3, 4], device=device), (3, 3))
        x = torch.tensor([1.0, 10, 100], device=device)
        assert spmv(a, x, backend=backend).tolist() == [402, 0, 40]
        assert spmv(a.T, x, backend=backend).tolist() == [2, 400, 4]


def test_beta(where):
    device, backend = where
    eye = CsrMatrix.from_scipy(scipy.sparse.eye(2), device=device)
    empty = CsrMatrix.from_scipy(scipy.sparse.csr_array((2, 2)), device=device)
    x = torch.ones(2, device=device, dtype=torch.float64)
    assert spmv(eye, x, 4 * x, beta=0.5, backend=backend).tolist() == [3, 3]
    for a, expected in ((eye, 1), (empty, 0)):
        y = torch.full_like(x, torch.nan)
        assert spmv(a, x, y, beta=0, backend=backend, out=y).tolist() == [expected] * 2


@pytest.mark.parametrize("name", PATTERNS)
def test_every_pattern(where, value_dtype, name):
    device, backend = where
    a, reference = load(name, value_dtype, device)
    alpha, beta = (1 - 2j, 0.5j) if value_dtype.is_complex else (-2, 0.5)
    views = [
        (a, reference),
        (a.T, reference.T),
        (a.H, reference.T.conj()),
        (a.H.T, reference.conj()),
    ]
    for (view, right), width in itertools.product(views, [(), (3,), (16,)]):
        x, y = (dense((side, *width), a) for side in reversed(view.shape))
        assert_product_exact(view, right, x, backend=backend)
        assert_product_exact(view, right, x, y, alpha, beta, out=y, backend=backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("width", [(), (1,), (3,), (16,)], ids=str)
def test_y_broadcasts(where, dtype, width):
    device, backend = where
    a, reference = load("power law", dtype, device)
    x, rows = dense((a.shape[1], *width), a), a.shape[0]
    for shape in [(1,), *([width, (1, 1), (1, *width), (rows, 1)] if width else [])]:
        assert_product_exact(a, reference, x, dense(shape, a), 2, -1, backend=backend)
    assert_product_exact(a, reference, x, x.new_ones(()), backend=backend)
    out = dense((rows, *width), a)
    assert_product_exact(a, reference, x, out[:1], out=out, backend=backend)


@pytest.mark.parametrize("name", ["power law", "around a tile", "one column"])
def test_repeated_columns(where, name):
    a, reference = load(name, torch.float32, where[0], repeats=True)
    for view, right in ((a, reference), (a.T, reference.T)):
        for width in [(), (8,)]:
            assert_product_exact(view, right, dense((view.shape[1], *width), a), backend=where[1])


@pytest.mark.parametrize("name", ["power law", "mostly empty"])
def test_every_width(device, value_dtype, name):
    a, reference = load(name, value_dtype, device)
    for width in [0, 1, 2, 4, 7, 8, 13, 24, 33, 47, 64, 101, 136, 264, 301]:
        x, y = (dense((side, width), a) for side in reversed(a.shape))
        assert_product_exact(a, reference, x, y, 2, -1)


@settings(deadline=None, max_examples=60, database=None)
@given(
    runs=st.lists(
        st.tuples(
            st.sampled_from([0, 1, 2, 9, 40, SHORT_ROW, SHORT_ROW + 1, TILE - 1, TILE]),
            st.integers(1, 900),
        ),
        max_size=6,
    ),
    span=st.sampled_from([1, 2**16, 2**16 + 1]),
    lowest=st.sampled_from([0, 2**16 - 3, 70_001]),
)
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_random_runs_of_rows_and_spans_of_columns(place, runs, span, lowest):
    lengths = [length for length, count in runs for _ in range(min(count, 5000 // (length + 1)))]
    rng, entries = np.random.default_rng(0), sum(lengths)
    columns = lowest + rng.choice([0, span // 2, span - 1], entries)
    arrays = (rng.integers(-9, 10, entries), columns, np.cumsum([0, *lengths]))
    reference = scipy.sparse.csr_array(arrays, (len(lengths), lowest + span))
    a = CsrMatrix.from_scipy(reference, device=place)
    for width in [(), (2,)]:
        x = (
            torch.arange(a.shape[1] * sum(width, start=not width), device=place)
            .double()
            .view(-1, *width)
        )
        assert_product_exact(a, reference, x)


LAYOUTS = {
    "misaligned": lambda tensor: shifted(tensor),
    "padded": lambda tensor: torch.stack([tensor] * 2, 1)[:, 1],
    "every other": lambda tensor: torch.stack([tensor] * 2, -1)[..., 1],
    "column-major": lambda tensor: tensor.t().contiguous().t(),
    "negative bit": lambda tensor: torch._neg_view(tensor),
    "conjugate bit": lambda tensor: tensor.conj(),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("width", [(), (1,), (8,)], ids=str)
def test_each_dense_operand_in_every_layout(where, dtype, width):
    a, reference = load("power law", dtype, where[0])
    shapes = [(side, *width) for side in (a.shape[1], a.shape[0], a.shape[0])]
    for index, layout in itertools.product(range(3), LAYOUTS.values()):
        x, y, out = (
            layout(dense(s, a)) if i == index else dense(s, a) for i, s in enumerate(shapes)
        )
        assert_product_exact(a, reference, x, y, 2, -1, out, backend=where[1])
    x, y = (dense((1, *width), a).expand(shape) for shape in shapes[:2])
    assert_product_exact(a, reference, x, y, backend=where[1])


@pytest.mark.parametrize("width", [(), (8,)], ids=str)
def test_out_may_share_memory_with_any_input(where, width):
    a, reference = load("even rows", torch.float32, where[0])
    x, rows = dense((700, *width), a), dense((701, *width), a)
    assert_product_exact(a, reference, x, rows[:-1], out=rows[1:], backend=where[1])
    assert_product_exact(a, reference, x, x, 2, out=x, backend=where[1])


def test_only_stored_entries_touch_x(device, value_dtype):
    for name in ("even rows", "power law"):
        a, reference = load(name, value_dtype, device)
        x = dense((a.shape[1], 8), a)
        x[0] = torch.nan
        rows = np.repeat(np.arange(a.shape[0]), np.diff(reference.indptr))[reference.indices == 0]
        for result in (a @ x[:, 0], (a @ x)[:, 0]):
            assert result.isnan().nonzero().flatten().tolist() == rows.tolist()


def test_partial_sums_stay_in_fp32(where, dtype):
    values = np.concatenate([np.full(5000, 64), [1], np.full(5000, -64)])
    a = CsrMatrix.from_scipy(scipy.sparse.csr_array(values[None]), dtype=dtype, device=where[0])
    x = torch.ones(len(values), 8, dtype=dtype, device=where[0])
    assert spmv(a, x[:, 0], backend=where[1]).item() == 1
    assert spmm(a, x, backend=where[1]).eq(1).all()


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_real_matrices(where, path):
    device, backend = where
    stored = scipy.sparse.csr_array(scipy.io.mmread(path))
    stored = stored / abs(stored).max()
    for dtype in (getattr(torch, name) for name in DTYPES):
        if np.iscomplexobj(stored) and not dtype.is_complex:
            continue
        a = CsrMatrix.from_scipy(stored, dtype=dtype, device=device)
        reference = stored.astype(np.complex128 if dtype.is_complex else np.float64)
        reference.data = to_numpy(torch.from_numpy(stored.data).to(dtype))
        own, wide = torch.finfo(dtype), torch.finfo(torch.promote_types(dtype, torch.float32))
        for (view, right), width in itertools.product(
            [(a, reference), (a.H, reference.T.conj())], [(), (24,)]
        ):
            x = torch.randn(view.shape[1], *width, dtype=dtype, device=device)
            multiply = spmm if width else spmv
            result, exact = multiply(view, x, backend=backend), right @ to_numpy(x)
            bound = own.eps * (abs(exact) + own.tiny) + 32 * wide.eps * (
                abs(right) @ abs(to_numpy(x)) + wide.tiny
            )
            assert (abs(to_numpy(result) - exact) <= bound).all(), (dtype, width)
            assert backend == "cusparse" or torch.equal(result, multiply(view, x))


@pytest.mark.gpu
def test_the_same_bits_on_every_run(value_dtype):
    reference = load("power law", value_dtype, "cpu")[1]
    reference = scipy.sparse.vstack([reference] * 30, format="csr")
    reference.data = np.random.default_rng(0).standard_normal(reference.nnz)
    for width in [(), (3,), (64,)]:
        x, y = (
            torch.randn(side, *width, dtype=value_dtype, device="cuda")
            for side in reference.shape[::-1]
        )
        runs = []
        for _ in range(3):
            a = CsrMatrix.from_scipy(reference, dtype=value_dtype, device="cuda")
            runs += [(a @ x, a.H @ y) for _ in range(3)]
        for run in runs:
            assert all(map(torch.equal, run, runs[0]))


@pytest.mark.gpu
def test_a_scattered_matrix_of_many_waves():
    rng, side = np.random.default_rng(0), 2_000_003
    starts = np.cumsum([0, *rng.zipf(1.7, side).clip(max=5000) - 1])
    arrays = (rng.integers(-1, 2, starts[-1]), rng.integers(side, size=starts[-1]), starts)
    reference = scipy.sparse.csr_array(arrays, (side, side))
    a = CsrMatrix.from_scipy(reference, dtype=torch.float32, device="cuda")
    x = dense((side,), a)
    assert_product_exact(a, reference, x)
    assert "scattered_spmv" in launched_kernels(lambda: a @ x)[0], "no column is popular"


@pytest.mark.gpu
def test_a_graph_with_popular_columns(value_dtype):
    reference = popular_pattern()
    a = CsrMatrix.from_scipy(reference, dtype=value_dtype, device="cuda")
    x, y = dense((a.shape[1], 3), a), dense((a.shape[0],), a)
    assert_product_exact(a, reference, x[:, 1], y)
    assert_product_exact(a, reference, x)
    assert_product_exact(a.T, reference.T, y)
    uses_table = "gather_popular" in launched_kernels(lambda: a @ x[:, 1])[0]
    assert uses_table == (value_dtype != torch.complex128)


@pytest.mark.gpu
def test_the_chosen_back_end_runs():
    def kernels(name, width, repeats=False, **options):
        a = load(name, torch.float32, "cuda", repeats)[0]
        x = dense((a.shape[1], *width), a)
        return launched_kernels(lambda: (spmm if width else spmv)(a, x, **options))

    for names, expected in [
        (kernels("even rows", ()), ["::spmv_kernel"]),
        (kernels("wide columns", ()), ["scattered_spmv_kernel"]),
        (kernels("power law", (), backend="native"), ["spmv_kernel", "close_vector_rows"]),
        (kernels("even rows", (8,)), ["spmm_kernel<float, 4, 1>"]),
        (kernels("even rows", (7,)), ["spmm_kernel<float, 1, 2>"]),
        (kernels("even rows", (47,)), ["spmm_kernel<float, 1, 3>"]),
        (kernels("even rows", (), repeats=True, backend="cusparse"), ["spmv_kernel"]),
    ]:
        assert all(part in name for name, part in zip(names, expected, strict=True))
    for width in [(), (8,)]:
        names = kernels("power law", width, backend="cusparse")
        assert any("cusparse" in name for name in names)
        assert not any("torch_ops" in name for name in names)
        assert width or not any("partition" in name for name in names), "SpMV is preprocessed"


@pytest.mark.gpu
def test_more_than_2_to_the_31_entries_and_elements():
    entries = 2**31 + 8
    columns = torch.zeros(entries, dtype=torch.int32, device="cuda")
    values = torch.zeros(entries, dtype=torch.float16, device="cuda")
    columns[-8:], values[-8:] = 1, 1
    starts = torch.tensor([*range(0, 2**31, 2**19), entries - 3, entries], device="cuda")
    a = CsrMatrix(starts, columns, values, (len(starts) - 1, 2))
    del columns
    assert (a @ values.new_tensor([5, 2]))[-3:].tolist() == [0, 10, 6]
    with pytest.raises(RuntimeError, match=rf"fewer than 2\^31 entries, got {entries}"):
        a.prepare(transpose=True)

    x = values.view(-1, 8)
    last_row = scipy.sparse.csr_array(([3], [len(x) - 1], [0, 1]), (1, len(x)))
    a = CsrMatrix.from_scipy(last_row, dtype=x.dtype, device="cuda")
    assert_equal(a @ x, 3 * x[-1:])
    assert_equal((a.T @ x[-1:])[-2:], 3 * x[-2:])


@pytest.mark.parametrize("width", [1, 21])
def test_the_cpus_bits_do_not_depend_on_its_threads(width):
    rng = np.random.default_rng(0)
    lengths = rng.choice([0, 1, 7, SHORT_ROW + 1, TILE - 1, 3 * TILE], 400)
    starts = np.append(0, lengths.cumsum())
    columns = rng.integers(70_000, size=starts[-1])
    a = scipy.sparse.csr_array((rng.normal(size=starts[-1]), columns, starts), (400, 70_000))
    matrix, x = CsrMatrix.from_scipy(a), torch.randn(70_000, width, dtype=torch.float64)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(spmm(matrix, x))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[0], torch.from_numpy(a @ x.numpy()))
    assert all(torch.equal(each, results[0]) for each in results)
