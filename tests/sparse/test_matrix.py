"""CsrMatrix as an object: its sources, its snapshot, its updates and its errors."""

import copy
import gc
import pickle
import re

import numpy as np
import pytest
import scipy.sparse
import torch

from examples import conjugate_gradients
from tests.support.oracle import assert_equal
from tests.support.sparse_oracle import assert_product_exact, dense, load, to_numpy
from torch_ops.sparse import CsrMatrix, spmm, spmv

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

CROW, COL = [0, 2, 2, 3], [1, 3, 0]


def small(device, crow=CROW, col=COL, values=(1.0, 2, 3), shape=(3, 4)):
    return CsrMatrix(*(torch.as_tensor(each, device=device) for each in (crow, col, values)), shape)


def as_dense(a):
    return a @ torch.eye(a.shape[1], dtype=a.dtype, device=a.device)


def test_its_properties_and_views(device):
    a = small(device)
    assert (a.shape, a.T.shape, a.H.H.shape, a.nnz) == ((3, 4), (4, 3), (3, 4), 3)
    assert (a.dtype, a.device.type) == (torch.float32, device)
    assert repr(a).startswith("CsrMatrix(shape=[3, 4], nnz=3, dtype=torch.float32")
    assert as_dense(a).tolist() == [[0, 1, 0, 2], [0] * 4, [3, 0, 0, 0]]
    for x in (dense((3,), a), dense((5, 3), a), dense((2, 5, 3), a)):
        assert_equal(x @ a, x @ as_dense(a))


def test_every_source(device):
    matrix = as_dense(small(device)).double()
    for sparse in (matrix.to_sparse_csr(), matrix.to_sparse_csc(), matrix.to_sparse()):
        assert_equal(as_dense(CsrMatrix.from_torch(sparse)), matrix)
        assert_equal(spmm(sparse, matrix.T), matrix @ matrix.T)
        assert_equal(spmv(sparse, matrix[0]), matrix @ matrix[0])
    for kind in (scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_array):
        source = kind(to_numpy(matrix).astype(np.int64))
        assert_equal(as_dense(CsrMatrix.from_scipy(source, device=device)), matrix)
    spread = [
        torch.tensor(each, device=device).repeat_interleave(2)[::2]
        for each in (CROW, COL, [1.0, 2, 3])
    ]
    assert_equal(as_dense(CsrMatrix(*spread, [3, 4])), matrix.float())


def test_it_is_a_snapshot(device):
    given = [torch.tensor(each, device=device) for each in (CROW, COL, [1.0, 2, 3])]
    a = CsrMatrix(*given, (3, 4))
    for each in given:
        each.fill_(99)
    assert_equal(as_dense(a.T), as_dense(small(device)).T)


@pytest.mark.parametrize("transposed_first", [False, True])
def test_updates_reach_every_view(device, transposed_first):
    a, reference = load("power law", torch.complex64, device, repeats=True)
    view = a.H.prepare() if transposed_first else a.H
    pattern = a._storage.pattern
    for _ in range(2):
        values = dense((a.nnz,), a)
        assert a.update_values_(values) is a
        reference.data = to_numpy(values).copy()
        values.zero_()
        assert_product_exact(a, reference, dense((a.shape[1],), a))
        assert_product_exact(view, reference.T.conj(), dense((a.shape[0],), a))
    assert a._storage.pattern is pattern


def test_pickles_and_copies_are_their_own(device):
    a = load("power law", torch.complex64, device, repeats=True)[0]
    x = dense((a.shape[0],), a)
    expected = a.H @ x
    twins = [pickle.loads(pickle.dumps(a.H)), copy.deepcopy(a.H)]
    a.update_values_(dense((a.nnz,), a))
    for twin in twins:
        assert_equal(twin @ x, expected)


def test_it_holds_no_more_than_the_csr(device):
    a, reference = load("even rows", torch.float32, device)
    csr_bytes = 8 * reference.nnz + 4 * len(reference.indptr)
    assert 0.9 * csr_bytes < a.nbytes <= csr_bytes
    assert 1.8 * csr_bytes < a.prepare(transpose=True).nbytes <= 2 * csr_bytes
    assert a.update_values_(dense((a.nnz,), a)).nbytes <= 2.5 * csr_bytes


@pytest.mark.gpu
def test_all_its_memory_goes_with_it():
    gc.collect()
    small("cuda")  # Its release sweeps up after earlier tests.
    before = torch.cuda.memory_allocated()
    a = load("power law", torch.float32, "cuda")[0].prepare(transpose=True)
    assert torch.cuda.memory_allocated() - before == pytest.approx(a.nbytes, abs=4096)
    spmv(a.T, spmv(a, dense((a.shape[1],), a), backend="cusparse"), backend="cusparse")
    del a
    assert torch.cuda.memory_allocated() == before


BAD_MATRICES = {
    "crow_indices[0] to be 0, got 1": {"crow": [1, 2, 2, 3]},
    "crow_indices[2] to be at least 2, the one before it, got 1": {"crow": [0, 2, 1, 0]},
    "crow_indices[1] to be at least 0, the one before it, got -5": {"crow": [0, -5, 2, 3]},
    f"crow_indices[1] to be at most 3, the number of entries, got {2**62}": {
        "crow": [0, 2**62, 2, 3]
    },
    "crow_indices[3] to be 3, the number of entries, got 2": {"crow": [0, 2, 2, 2]},
    "4 crow_indices for 3 rows, got 3": {"crow": [0, 2, 3]},
    "col_indices[1] to be in [0, 4), got 4": {"col": [1, 4, 9]},
    "col_indices[2] to be in [0, 4), got -1": {"col": [1, 3, -1]},
    f"col_indices[0] to be in [0, 4), got {2**32}": {"col": [2**32, 3, 0]},
    "col_indices to be int32 or int64, got float32": {"col": [1.0, 3, 0]},
    "crow_indices to be a vector, got shape [1, 4]": {"crow": [CROW]},
    "values and col_indices of one shape, got [2] and [3]": {"values": [1.0, 2]},
    "values in one of float16, ": {"values": [1, 2, 3]},
    "sides from 0 to 2^31 - 1, got [3, -4]": {"shape": (3, -4)},
    "sides from 0 to 2^31 - 1, got [3, 2147483648]": {"shape": (3, 2**31)},
    f"sides from 0 to 2^31 - 1, got [{2**70}, 4]": {"shape": (2**70, 4)},
    f"sides from 0 to 2^31 - 1, got [3, {-(2**70)}]": {"shape": (3, -(2**70))},
    "two integers as shape, got (3, 4, 5)": {"shape": (3, 4, 5)},
}


@pytest.mark.parametrize("message", BAD_MATRICES)
def test_a_bad_matrix_names_its_first_fault(device, message):
    with pytest.raises(
        (RuntimeError, TypeError), match=f"CsrMatrix: expected .*{re.escape(message)}"
    ):
        small(device, **BAD_MATRICES[message])


@pytest.mark.parametrize("shape", [(2**33, 1), (1, 2**33), (2**60, 2)], ids=str)
def test_a_side_too_long_is_refused_before_any_conversion(device, shape):
    zero, one = torch.zeros(1, dtype=torch.int64, device=device), torch.ones(1, device=device)
    starts = torch.ones(min(shape) + 1, dtype=torch.int64, device=device).index_fill_(0, zero, 0)
    compressed = torch.sparse_csc_tensor if shape[0] > shape[1] else torch.sparse_csr_tensor
    coo = torch.sparse_coo_tensor(zero.expand(2, 1), one, shape)
    for build in (
        lambda: CsrMatrix.from_torch(coo),
        lambda: CsrMatrix.from_torch(compressed(starts, zero, one, shape)),
        lambda: CsrMatrix.from_scipy(scipy.sparse.coo_array(([1.0], ([0], [0])), shape)),
        lambda: CsrMatrix(zero.expand(min(shape[0], 2**40) + 1), zero, one, shape),
        lambda: spmv(coo, one),
    ):
        with pytest.raises(RuntimeError, match=re.escape(f"2^31 - 1, got {[*shape]}")):
            build()


def test_the_first_of_many_faults_is_named(device):
    crow, col = torch.arange(300_001), torch.zeros(300_000, dtype=torch.int32)
    col[123_456::7] = 5
    with pytest.raises(RuntimeError, match=r"col_indices\[123456\]"):
        small(device, crow, col, col.float(), (300_000, 5))
    crow[234_567:] = torch.randint(-(2**62), 2**62, [65_434])
    with pytest.raises(RuntimeError, match=r"crow_indices\[234567\]"):
        small(device, crow, col, col.float(), (300_000, 5))


BAD_CALLS = {
    "spmv: expected x of shape [4] for a matrix of shape [3, 4], got [3]": lambda a, x, out: spmv(
        a, x[:3], out=out
    ),
    "spmv: expected x of shape [3] for a matrix of shape [4, 3], got [4]": lambda a, x, out: (
        a.T @ x
    ),
    "spmm: expected x of shape [4, any] for": lambda a, x, out: spmm(a, x),
    "spmv: expected x to have the matrix's dtype float32, got float64": lambda a, x, out: (
        a @ x.double()
    ),
    "spmv: expected x on the matrix's device": lambda a, x, out: a @ x.to("meta"),
    "spmv: expected y of shape [3], got [4]": lambda a, x, out: spmv(a, x, x, out=out),
    "spmv: expected out of shape [3], got [2]": lambda a, x, out: spmv(a, x, out=out[:2]),
    "spmv: expected every element of out": lambda a, x, out: spmv(a, x, out=out[:1].expand(3)),
    "spmv: expected a real number as alpha": lambda a, x, out: spmv(a, x, alpha=1j, out=out),
    "'native' or 'cusparse', got 'fast'": lambda a, x, out: spmv(a, x, backend="fast", out=out),
    "spmv: expected a tensor as x, got None": lambda a, x, out: spmv(a, None),
    "spmv: out= does not support automatic": lambda a, x, out: spmv(a, x.requires_grad_(), out=out),
    "spmv: expected a CsrMatrix or a sparse tensor as a": lambda a, x, out: spmv(as_dense(a), x),
    "update_values_: expected values like the old, [3] torch.float32": lambda a, x, out: (
        a.update_values_(x[:1])
    ),
    "CsrMatrix: expected a CSR, CSC or COO tensor": lambda a, x, out: CsrMatrix.from_torch(x),
    "CsrMatrix: expected just two sparse": lambda a, x, out: CsrMatrix.from_torch(x.to_sparse()),
    "CsrMatrix: expected a SciPy sparse matrix, got ndarray": lambda a, x, out: (
        CsrMatrix.from_scipy(np.eye(2))
    ),
    "would drop the imaginary": lambda a, x, out: CsrMatrix.from_scipy(
        1j * scipy.sparse.eye(2), dtype=x.dtype
    ),
    "a dense tensor as crow_indices, got list": lambda a, x, out: CsrMatrix(CROW, x, x, (3, 4)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_changes_nothing(device, message):
    a, x, out = small(device), torch.ones(4, device=device), torch.ones(3, device=device)
    with pytest.raises((RuntimeError, TypeError), match=re.escape(message)):
        BAD_CALLS[message](a, x, out)
    assert out.tolist() == [1, 1, 1]
    assert (a @ x).tolist() == [3, 0, 3]


def test_cusparse_needs_a_gpu():
    with pytest.raises(RuntimeError, match="'cusparse' needs CUDA tensors"):
        spmv(small("cpu"), torch.ones(4), backend="cusparse")


@pytest.mark.parametrize("side", [1, 40])
def test_the_conjugate_gradients_example(device, side):
    a = conjugate_gradients.laplacian(side, device)
    line = scipy.sparse.diags([-1.0, 2, -1], [-1, 0, 1], (side, side))
    b = torch.randn(side * side, dtype=torch.float64, device=device)
    exact = np.linalg.solve(scipy.sparse.kronsum(line, line).toarray(), to_numpy(b))
    np.testing.assert_allclose(
        to_numpy(conjugate_gradients.solve(a, b, 1e-12)[0]), exact, atol=1e-9
    )
