"""Weights that lie as [K, N] are read in place, and give the row-major weight's bits."""

import itertools

import pytest
import torch

from tests.gemm.test_linear_plans import assert_plans_exact, epilogues, name
from tests.support.oracle import (
    assert_equal,
    assert_exact,
    assert_gated_exact,
    assert_multi_exact,
    launched_kernels,
    ternary,
)
from torch_ops import _C, gated_linear, gemm, linear, linear_multi, tuning

pytestmark = pytest.mark.hopper

ROWS = [
    index
    for index, row in enumerate(_C.KERNELS)
    if row.is_transposed
    and not (row.is_grouped or row.is_ping_pong or row.is_summed or row.has_transposed_x)
]
[BOTH_TRANSPOSED] = (index for index, row in enumerate(_C.KERNELS) if row.has_transposed_x)


def transposed(n, k, dtype=torch.bfloat16):
    return ternary(k, n, dtype=dtype).t()


def assert_row_exact(row, m, n, k, dtype, plans):
    x, a, b = ternary(m, k, dtype=dtype), transposed(n, k, dtype), transposed(n, k, dtype)
    for plan in plans:
        if row.is_gated:
            assert tuning.explain(x, a, up_weight=b, plan=plan).workspace_bytes == 0
            assert_gated_exact(x, a, b, plan=plan)
            continue
        assert tuning.explain(x, a, plan=plan).workspace_bytes == 0
        for options in epilogues(m, n, dtype):
            assert_exact(x, a, plan=plan, **options)
        if row.has_siblings:
            assert_multi_exact(x, [a[:8], a, b[:-3]], [None, b[:, 0], a[:-3, 1]], plan=plan)


@pytest.mark.parametrize(
    "shape",
    [(1, 6144, 1024), (13, 1000, 200), (31, 8, 2048), (200, 264, 8), (2100, 1032, 136)],
    ids=str,
)
def test_every_listed_plan(shape, dtype):
    assert_plans_exact(*shape, dtype, transposed=True)


@pytest.mark.parametrize("index", ROWS)
def test_every_kernel_at_every_width_and_in_every_cluster(index, dtype):
    row = _C.KERNELS[index]
    rows, tokens = row.max_features, row.max_tokens
    for width in range(8, tokens + 1, 8):
        assert_row_exact(row, tokens + width - 3, rows + 24, 200, dtype, [name(rows, tokens)])
    clusters = [("2x1", 1), ("1x2", 1), ("2x2", 1), ("2x2", 2), ("1x2", 3), ("2x1", 4), ("1x1", 7)]
    shares = ["full", "half"][: row.blocks_per_sm]
    plans = [
        name(rows, tokens - 8, 64, cluster, split, share)
        for (cluster, split), share in itertools.product(clusters, shares)
    ]
    assert_row_exact(row, 3 * tokens - 57, 2 * rows + 8, 1096, dtype, plans)


@pytest.mark.parametrize("index", ROWS)
@pytest.mark.parametrize("k", [8, 136, 456])
def test_several_tiles_a_block(index, k, dtype):
    row = _C.KERNELS[index]
    plans = [
        name(row.max_features, row.max_tokens - trim, 64, cluster)
        for cluster, trim in itertools.product(("1x1", "2x1", "1x2"), (0, 8))
    ]
    assert_row_exact(row, 7 * row.max_tokens - 5, 45 * row.max_features - 8, k, dtype, plans)


@pytest.mark.parametrize("index", ROWS)
def test_a_tile_runs_on_its_row_of_the_table(index):
    row = _C.KERNELS[index]
    x, weight, plan = ternary(512, 64), transposed(512, 64), name(row.max_features, row.max_tokens)
    op, weights = (gated_linear, [weight, weight]) if row.is_gated else (linear, [weight])
    [kernel] = launched_kernels(lambda: op(x, *weights, plan=plan))
    assert f"__nv_bfloat16, {index}," in kernel


@pytest.mark.parametrize("m", [1, 100])
def test_the_default_is_one_kernel_of_ours(m):
    x, weight = ternary(m, 4096), transposed(6144, 4096)
    for call in (
        lambda: linear(x, weight, activation="gelu"),
        lambda: linear(x, weight, batch_invariant=True),
        lambda: gated_linear(x, weight, weight),
        lambda: linear_multi(x, [weight, weight[:1024]]),
        lambda: gemm(x, weight.t()),
    ):
        [kernel] = launched_kernels(call)
        assert "ColumnMajor" in kernel


@pytest.mark.parametrize("m", [1, 40, 700])
def test_the_invariant_bits_are_the_row_major_weights(m, dtype):
    x, weight = (torch.randn(rows, 3000, device="cuda", dtype=dtype) for rows in (m, 1096))
    expected = linear(x, weight, batch_invariant=True)
    assert_equal(linear(x, weight.t().contiguous().t(), batch_invariant=True), expected)


def assert_both_transposed_exact(m, n, k, dtype, plans):
    x, weight = transposed(m, k, dtype), transposed(n, k, dtype)
    for plan in plans:
        assert tuning.explain(x, weight, plan=plan).workspace_bytes == 0
        for options in epilogues(m, n, dtype):
            assert_exact(x, weight, plan=plan, **options)


@pytest.mark.parametrize("shape", [(8, 8, 3), (328, 264, 1099), (2104, 4104, 136)], ids=str)
def test_x_too_as_in_a_weights_gradient(shape, dtype):
    clusters = [("1x1", 1), ("2x1", 1), ("1x2", 1), ("2x2", 1), ("1x2", 3)][: 4 + (shape[2] > 200)]
    plans = [
        name(rows, tokens, 64, *cluster)
        for rows, tokens, cluster in itertools.product((64, 128), (64, 192, 256), clusters)
    ]
    assert_both_transposed_exact(*shape, dtype, plans)
    x, weight = transposed(shape[0], shape[2]), transposed(*shape[1:])
    [kernel] = launched_kernels(lambda: linear(x, weight, plan=plans[0]))
    assert f"__nv_bfloat16, {BOTH_TRANSPOSED}," in kernel


@pytest.mark.parametrize("k", [8, 256, 328])
def test_an_unaligned_weight_is_copied_for_many_rows(k):
    x, weight = ternary(2000, k), transposed(2003, k)
    assert tuning.explain(x, weight).plan.startswith("sm90")
    assert_exact(x, weight)


def test_a_plan_of_part_of_an_mma_tile_runs_on_a_copy():
    x, weight, plan = ternary(16, 256), transposed(200, 256), name(48, 16)
    assert tuning.explain(x, weight, plan=plan).workspace_bytes == weight.nbytes
    assert_exact(x, weight, plan=plan)


def test_what_would_need_a_copy_stays_on_cublaslt():
    for x, weight in [
        (ternary(16, 256), transposed(203, 256)),
        (transposed(515, 256), transposed(200, 256)),
        (ternary(16, 259), transposed(200, 259)),
    ]:
        assert tuning.explain(x, weight).plan == "cublaslt"
        assert_exact(x, weight)
        assert_exact(x, weight, batch_invariant=True)
