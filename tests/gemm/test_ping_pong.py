"""Two warpgroups take turns with a block's tiles, and store them in passes."""

import itertools

import pytest
import torch

from tests.gemm.test_fused_linear import assert_kernel_exact
from tests.gemm.test_linear_plans import assert_plans_exact, name
from tests.gemm.test_transposed import assert_row_exact as assert_transposed_exact
from tests.support.oracle import assert_equal, launched_kernels, ternary
from torch_ops import _C, gated_linear, linear, tuning

pytestmark = pytest.mark.hopper

ROWS = [
    index
    for index, row in enumerate(_C.KERNELS)
    if row.is_ping_pong and not (row.keeps_slopes or row.is_grouped)
]


def ping_pong(rows, tokens, stage_k=64, cluster="1x1", split=1):
    return name(rows, tokens, stage_k, cluster, split, "pingpong")


def assert_row_exact(row, m, n, k, dtype, plans):
    if row.is_transposed:
        return assert_transposed_exact(row, m, n, k, dtype, plans)
    if not row.is_gated:
        assert_plans_exact(m, n, k, dtype, plans)
    return assert_kernel_exact(row, m, n, k, dtype, plans)


@pytest.mark.parametrize("index", ROWS)
def test_every_width(index, dtype):
    row = _C.KERNELS[index]
    plan = ping_pong(row.max_features, row.max_tokens)
    for width in range(8, row.max_tokens + 1, 8):
        assert_row_exact(row, row.max_tokens + width - 3, row.max_features + 24, 200, dtype, [plan])


@pytest.mark.parametrize("index", ROWS)
@pytest.mark.parametrize("k", [8, 136, 456, 1096])
@pytest.mark.parametrize("row_tiles", [25, 77])
def test_odd_and_even_numbers_of_turns_with_fewer_or_more_steps_than_stages(index, k, row_tiles):
    row = _C.KERNELS[index]
    plans = [
        ping_pong(row.max_features, tokens, stage_k, cluster)
        for cluster, (tokens, stage_k) in itertools.product(
            ("1x1", "2x1", "1x2", "2x2"), [(192, 64), (168, 64), (128, 128), (24, 64)]
        )
    ]
    assert_row_exact(row, 7 * 192 - 5, row_tiles * row.max_features - 8, k, torch.bfloat16, plans)


@pytest.mark.parametrize("index", ROWS)
def test_a_tile_runs_on_its_row_of_the_table(index):
    row = _C.KERNELS[index]
    x, plan = ternary(512, 512), ping_pong(row.max_features, row.max_tokens)
    weight = x.t() if row.is_transposed else x
    op, weights = (gated_linear, [weight, weight]) if row.is_gated else (linear, [weight])
    [kernel] = launched_kernels(lambda: op(x, *weights, plan=plan))
    assert f"__nv_bfloat16, {index}," in kernel


def test_it_gives_the_other_kernels_bits_also_in_place(dtype):
    x, weight, bias, total = (
        torch.randn(shape, device="cuda", dtype=dtype)
        for shape in [(3000, 520), (4104, 520), 4104, (3000, 4104)]
    )
    options = {"activation": "gelu", "residual": total}
    expected = linear(x, weight, bias, plan=name(128, 256), **options)
    assert_equal(linear(x, weight, bias, plan=ping_pong(128, 176), out=total, **options), expected)


def test_the_planner_takes_it_where_an_epilogue_is_worth_hiding():
    x = ternary(4096, 4096)
    assert tuning.explain(x, x, activation="gelu", residual=x).plan.endswith("_pingpong")


@pytest.mark.parametrize(
    ("plan", "message"),
    [(ping_pong(128, 64, split=2), "a whole SM and all of K"), (ping_pong(192, 64), "such a tile")],
)
def test_what_it_cannot_do_raises(plan, message):
    x = ternary(512, 512)
    with pytest.raises(RuntimeError, match=message):
        linear(x, x, plan=plan)
