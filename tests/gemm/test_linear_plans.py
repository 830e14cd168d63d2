"""Every plan is exact, and the plan that is named is the one that runs."""

import itertools

import pytest
import torch

from bench import workloads
from bench.accuracy import TOLERANCE, worst_error
from tests.support.oracle import (
    assert_equal,
    launched_kernels,
    nan_like,
    rounded_once,
    run_python,
    ternary,
)
from torch_ops import _C, linear, tuning

pytestmark = pytest.mark.hopper

# The others have files of their own.
DENSE_ROWS = {
    index: row
    for index, row in enumerate(_C.KERNELS)
    if not (
        row.is_grouped
        or row.is_packed
        or row.is_transposed
        or row.is_ping_pong
        or row.sums_segments
    )
}
ROWS = [index for index, row in DENSE_ROWS.items() if not (row.is_gated or row.has_siblings)]


def name(rows, tokens, stage_k=64, cluster="1x1", split=1, share="full"):
    return f"sm90_{rows}x{tokens}x{stage_k}_cluster{cluster}_split{split}_{share}"


def epilogues(m, n, dtype):
    """One for each path through the epilogue."""
    bias = ternary(n, dtype=dtype)
    return [
        {},
        {"bias": bias, "residual": ternary(m, n, dtype=dtype)},
        {"bias": bias, "activation": "relu", "residual": ternary(m, n, dtype=dtype)},
        {"residual": ternary(m, n, dtype=torch.float32), "out_dtype": torch.float32},
    ]


def assert_plans_exact(m, n, k, dtype, plans=None, *, transposed=False):
    """Also watches the memory around the output, and around x and the weight, which is NaN."""

    def framed(rows, columns, frame_dtype):
        frame = torch.full((rows + 2, columns + 8), torch.nan, dtype=frame_dtype, device="cuda")
        return frame, frame[1:-1, :columns]

    x = framed(m, k, dtype)[1].copy_(ternary(m, k))
    weight = framed(k, n, dtype)[1].t() if transposed else framed(n, k, dtype)[1]
    weight.copy_(ternary(n, k))
    for options in epilogues(m, n, dtype):
        expected, inside = framed(m, n, options.get("out_dtype", dtype))
        inside.copy_(rounded_once(x, weight, **options))
        for plan in plans or tuning.plans(x, weight, **options):
            frame = nan_like(expected)
            # cuBLASLt lists its algorithms for a contiguous result.
            if plan.startswith("cublaslt_"):
                frame[1:-1, :n] = linear(x, weight, plan=plan, **options)
            else:
                linear(x, weight, plan=plan, out=frame[1:-1, :n], **options)
            if not torch.equal(frame.nan_to_num(0.5), expected.nan_to_num(0.5)):
                assert_equal(frame, expected, f"{plan} at {m}, {n}, {k} with {[*options]}")


@pytest.mark.parametrize(
    "shape",
    [
        (1, 6144, 4096),
        (13, 1000, 200),
        (31, 8, 2048),
        (70, 523, 1100),
        (20, 9001, 1098),
        (200, 264, 8),
        (300, 776, 328),
        (2100, 4104, 136),
    ],
    ids=str,
)
def test_every_listed_plan(shape, dtype):
    assert_plans_exact(*shape, dtype)


@pytest.mark.parametrize("index", ROWS)
def test_every_width_of_every_kernel(index, dtype):
    row = _C.KERNELS[index]
    plan = name(row.max_features, row.max_tokens)
    for width in range(8, row.max_tokens + 1, 8):
        assert_plans_exact(row.max_tokens + width - 3, row.max_features + 24, 200, dtype, [plan])


@pytest.mark.parametrize("index", ROWS)
def test_every_kernel_in_every_cluster(index, dtype):
    row = _C.KERNELS[index]
    clusters = [("2x1", 1), ("1x2", 1), ("2x2", 1), ("2x2", 2), ("1x2", 3), ("2x1", 4), ("1x1", 7)]
    shares = ["full", "half"][: row.blocks_per_sm]
    plans = [
        name(row.max_features - trim, row.max_tokens - 16, 64, cluster, split, share)
        for (cluster, split), trim, share in itertools.product(clusters, (0, 24), shares)
    ]
    # Three tiles each way, so that a cluster of two has a block with nothing to store.
    assert_plans_exact(3 * row.max_tokens - 57, 2 * row.max_features + 8, 1096, dtype, plans)


@pytest.mark.parametrize("index", ROWS)
@pytest.mark.parametrize("k", [8, 136, 456])
def test_several_tiles_a_block_with_fewer_or_more_steps_than_stages(index, k, dtype):
    row = _C.KERNELS[index]
    plans = [
        name(row.max_features - trim, row.max_tokens - trim, 64, cluster)
        for cluster, trim in itertools.product(("1x1", "2x1", "1x2"), (0, 8))
    ]
    assert_plans_exact(7 * row.max_tokens - 5, 45 * row.max_features - 8, k, dtype, plans)


@pytest.mark.parametrize("index", ROWS)
def test_a_tile_runs_on_its_row_of_the_table(index):
    row = _C.KERNELS[index]
    x, plan = ternary(512, 64), name(row.max_features, row.max_tokens)
    [kernel] = launched_kernels(lambda: linear(x, x, plan=plan))
    assert "linear_kernel" in kernel
    assert f"__nv_bfloat16, {index}," in kernel


@pytest.mark.parametrize("m", [1, 32, 200])
def test_the_default_is_our_kernel_with_everything_fused(m):
    x, weight, bias, residual = (
        ternary(m, 4096),
        ternary(6144, 4096),
        ternary(6144),
        ternary(m, 6144),
    )
    options = {"activation": "gelu", "residual": residual}
    explanation = tuning.explain(x, weight, bias, **options)
    assert explanation.plan == tuning.plans(x, weight, bias, **options)[0]
    assert explanation == f"{explanation.plan}: {explanation.reason}"
    [kernel] = launched_kernels(lambda: linear(x, weight, bias, **options))
    assert "linear_kernel" in kernel


@pytest.mark.parametrize(
    ("activation", "fused"), [(None, True), ("gelu_tanh", True), ("silu", False)]
)
def test_cublaslt_fuses_what_it_can(activation, fused):
    x, bias = ternary(512, 512), ternary(512)
    kernels = launched_kernels(lambda: linear(x, x, bias, activation=activation, plan="cublaslt"))
    assert not any("linear_kernel" in kernel for kernel in kernels)
    assert any("separate_epilogue" in kernel for kernel in kernels) != fused


@pytest.mark.parametrize(
    ("m", "k", "copies"), [(16, 4100, 1), (128, 4098, 1), (16, 4099, 2), (2048, 4100, 2)]
)
def test_an_unaligned_weight_is_copied_only_where_that_pays(m, k, copies):
    x, weight = ternary(m, k), ternary(4096, k)
    *before, last = launched_kernels(lambda: linear(x, weight))
    assert ["repack_kernel" in kernel for kernel in before] == [True] * copies
    assert "linear_kernel" in last
    assert_equal(linear(x, weight), rounded_once(x, weight))


@pytest.mark.parametrize("m", [100, 200, 250, 3000])
def test_sizes_at_which_the_panels_just_fill_their_workspace(m):
    for n in range(6 * 2**20 // min(m, 2048) - 9, 6 * 2**20 // min(m, 2048) + 2):
        x, weight = ternary(m, 8), ternary(n, 8)
        options = {"activation": "relu", "residual": ternary(m, n)}
        result = linear(x, weight, weight[:, 0], plan="cublaslt", **options)
        assert_equal(result, rounded_once(x, weight, weight[:, 0], **options))


@pytest.mark.parametrize(("m", "k", "activation"), [(4500, 64, "relu"), (4, 2048, None)])
def test_a_wide_result_is_finished_in_place_unless_it_is_the_residual(any_dtype, m, k, activation):
    x, weight = ternary(m, k, dtype=any_dtype), ternary(7000, k, dtype=any_dtype)
    wide = torch.promote_types(any_dtype, torch.float32)
    total = ternary(m, 7000, dtype=wide)
    options = {"activation": activation, "residual": total, "out_dtype": wide, "plan": "cublaslt"}
    options["bias"] = ternary(7000, dtype=any_dtype)
    expected = rounded_once(x, weight, **options)
    kernels = launched_kernels(lambda: linear(x, weight, **options))
    assert sum("separate_epilogue" in kernel for kernel in kernels) == 1
    assert_equal(linear(x, weight, **options), expected)
    assert_equal(linear(x, weight, out=total, **options), expected)


def test_a_large_unfused_epilogue_goes_in_panels_within_32_mb():
    x, weight, residual = ternary(4500, 64), ternary(7000, 64), ternary(4500, 7000)
    options = {
        "bias": ternary(7000),
        "activation": "relu",
        "residual": residual,
        "plan": "cublaslt",
    }
    assert 0 < tuning.explain(x, weight, **options).workspace_bytes <= 32e6
    expected = rounded_once(x, weight, **options)
    assert_equal(linear(x, weight, **options), expected)
    assert_equal(linear(x.t().contiguous().t(), weight.t().contiguous().t(), **options), expected)


@pytest.mark.parametrize("shape", dict.fromkeys(each[:2] for each in workloads.LISTED), ids=str)
def test_the_listed_workloads_against_float64(shape, dtype):
    weight = torch.randn(shape, device="cuda", dtype=dtype)
    for m in (each.m for each in workloads.LISTED if each[:2] == shape):
        x = torch.randn(m, shape[1], device="cuda", dtype=dtype)
        result = linear(x, weight)
        assert worst_error(result, x.double() @ weight.double().T) <= TOLERANCE, m
        assert torch.equal(result, linear(x, weight)), m
        assert tuning.explain(x, weight).workspace_bytes <= 32e6, m


def test_the_switch_that_turns_the_hopper_kernel_off():
    script = """
import pytest, torch_ops
from tests.support.oracle import *
x, weight = ternary(8, 512), ternary(256, 512)
print(torch_ops.tuning.explain(x, weight))
assert all(plan.startswith("cublaslt") for plan in torch_ops.tuning.plans(x, weight))
assert not any("linear_kernel" in name for name in launched_kernels(lambda: linear(x, weight)))
assert_exact(x, weight, ternary(256), activation="relu", residual=ternary(8, 256))
for options in ({"batch_invariant": True}, {"plan": "sm90_64x8x64_cluster1x1_split1_full"}):
    with pytest.raises(RuntimeError, match="TORCH_OPS_DISABLE_SM90"):
        linear(x, weight, **options)
"""
    output = run_python("-c", script, TORCH_OPS_DISABLE_SM90="1").stdout
    assert "cublaslt: TORCH_OPS_DISABLE_SM90 is set" in output
