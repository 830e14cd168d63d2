"""Batch invariance on narrow layers: a cluster that splits K, and one block, give the same bits."""

import functools

import pytest
import torch

from tests.gemm.test_linear_plans import epilogues, name
from tests.support.oracle import (
    assert_equal,
    assert_exact,
    assert_gated_exact,
    assert_multi_exact,
    launched_kernels,
    shifted,
    ternary,
)
from tests.support.packed import FEW
from torch_ops import _C, gated_linear, linear, linear_multi, tuning

hopper = pytest.mark.hopper
invariant = functools.partial(linear, batch_invariant=True)

ROWS = [index for index, row in enumerate(_C.KERNELS) if row.sums_segments]
# N, K and their number of segments. Neither K is a whole number of k-tiles for each.
NARROW = [(136, 4168, 4), (200, 7560, 8)]


def draw(*shape, dtype=torch.float16):
    return torch.randn(shape, device="cuda", dtype=dtype) / 8


def assert_row_exact(row, m, n, k, dtype, plans):
    x, a, b = (ternary(rows, k, dtype=dtype) for rows in (m, n, n))
    for plan in plans:
        mode = {"plan": plan, "batch_invariant": True}
        if row.is_gated:
            assert_gated_exact(x, a, b, **mode)
            continue
        for options in epilogues(m, n, dtype):
            assert_exact(x, a, **mode, **options)
        assert_multi_exact(x, [a[:8], a, b[:-3]], [None, b[:, 0], a[:-3, 1]], **mode)


@pytest.mark.parametrize(
    ("n", "k", "segments"),
    [*NARROW, (128, 2048, 1), (1024, 4096, 1), (1024, 14336, 8), (4096, 14336, 1), (256, 7168, 8)],
)
def test_the_segments_decide_bits_and_so_never_change(n, k, segments):
    assert _C.invariant_segments(n, k) == segments


@hopper
@pytest.mark.parametrize("index", ROWS)
@pytest.mark.parametrize("shape", NARROW, ids=str)
def test_one_block_is_exact_at_every_width_and_stage(index, shape, dtype):
    row, (n, k, _) = _C.KERNELS[index], shape
    rows, tokens = row.max_features, row.max_tokens
    for width in range(8, tokens + 1, 8):
        assert_row_exact(row, tokens + width - 3, n, k, dtype, [name(rows, tokens)])
    plans = [name(64, 32, 256), name(rows, tokens, 128, "2x1"), name(rows - 8, 40, 64, "2x2")]
    assert_row_exact(row, 6000, n, k, dtype, plans)


@hopper
@pytest.mark.parametrize("index", ROWS)
def test_any_plan_without_a_split_runs_on_its_row_of_the_table(index):
    x, weight = ternary(300, 7168), ternary(256, 7168)
    op, weights = (gated_linear, [weight] * 2) if _C.KERNELS[index].is_gated else (linear, [weight])
    for plan in (name(64, 8, share="half"), name(128, 192), name(64, 128, share="pingpong")):
        [kernel] = launched_kernels(lambda p=plan: op(x, *weights, plan=p, batch_invariant=True))
        assert f"__nv_bfloat16, {index}," in kernel


@hopper
@pytest.mark.parametrize("shape", NARROW, ids=str)
@pytest.mark.parametrize("m", [5, 300])
def test_every_plan_gives_the_same_bits(shape, m, dtype):
    n, k, segments = shape
    x, a, b, bias = (draw(*size, dtype=dtype) for size in [(m, k), (n, k), (n, k), (n,)])
    for op, weights, question in [
        (linear, (a, bias), {"bias": bias}),
        (gated_linear, (a, b), {"up_weight": b}),
    ]:
        mode = {"activation": "silu", "batch_invariant": True}
        plans = tuning.plans(x, a, **question, **mode)
        assert {plan.split("_")[3] for plan in plans} == {"split1", f"split{segments}"}
        expected = op(x, *weights, **mode)
        assert [p for p in plans if not op(x, *weights, plan=p, **mode).equal(expected)] == []


@hopper
@pytest.mark.parametrize("shape", NARROW, ids=str)
def test_neither_m_nor_layouts_nor_siblings_matter(shape):
    n, k, _ = shape
    x, narrow, wide = draw(9000, k), draw(n, k), draw(2048, k)
    expected = [invariant(x, narrow), invariant(x, wide)]
    for m in (1, 16, 100, 700, 9000):
        rows, right = x[-m:], [each[-m:] for each in expected]
        for weight in (narrow, shifted(narrow, 2), narrow.t().contiguous().t()):
            assert_equal(invariant(rows, weight), right[0], m)
        assert_equal(linear_multi(rows, [narrow, wide], batch_invariant=True), right, m)


@hopper
def test_transposed_siblings_with_other_segments_are_read_in_place():
    x, weights = draw(16, 4168), [draw(4168, n).t() for n in (136, 2048)]
    siblings = functools.partial(linear_multi, x, weights, batch_invariant=True)
    assert_equal(siblings(), [invariant(x, each) for each in weights])
    assert ["sm90" in name for name in launched_kernels(siblings)] == [True, True]


@hopper
@pytest.mark.parametrize("variant", FEW, ids=str)
def test_packed_layers_too(variant):
    n, k = 200, 7680
    x, *dense = (draw(rows, k, dtype=torch.bfloat16) for rows in (3000, n, 2048))
    weights = [variant.pack(each) for each in dense]
    expected = [invariant(x, weight) for weight in weights]
    if variant.format == "lossless":
        assert_equal(expected, [invariant(x, weight) for weight in dense])
    for m in (1, 40, 700):
        right = [each[-m:] for each in expected]
        assert_equal(invariant(x[-m:], weights[0]), right[0], m)
        assert_equal(linear_multi(x[-m:], weights, batch_invariant=True), right, m)


@hopper
def test_few_rows_split_k_and_another_split_raises():
    x, weight = ternary(16, 16384), ternary(64, 16384)
    assert "_split8_" in tuning.explain(x, weight, batch_invariant=True).plan
    with pytest.raises(RuntimeError, match="splits this K in 8"):
        invariant(x, weight, plan=name(64, 16, split=4))
