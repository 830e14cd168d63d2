"""gated_linear and linear_multi: their results, their launches and their errors."""

import itertools

import pytest
import torch

from tests.gemm.test_linear_plans import DENSE_ROWS, name
from tests.support.oracle import (
    ACTIVATIONS,
    assert_equal,
    assert_gated_exact,
    assert_multi_exact,
    gated_in_float64,
    launched_kernels,
    rounded_once,
    shifted,
    ternary,
)
from torch_ops import _C, gated_linear, linear, linear_multi, tuning

ROWS = [index for index, row in DENSE_ROWS.items() if row.is_gated or row.has_siblings]
hopper = pytest.mark.hopper


def assert_both_exact(x, a, b, **options):
    assert_gated_exact(x, a, b, **options)
    assert_multi_exact(x, [a, b[:40], b], [None, b[:40, :1].sum(1), None], **options)


@pytest.mark.parametrize(
    "shape", [(1, 64, 64), (13, 1000, 200), (70, 523, 1100), (5, 41, 3)], ids=str
)
def test_exact(backend, dtype, shape):
    (device, plan), (m, n, k) = backend, shape
    x, a, b = (ternary(rows, k, dtype=dtype, device=device) for rows in (m, n, n))
    assert_both_exact(x, a, b, plan=plan)


@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
def test_wide_types(device, wide):
    assert_both_exact(*(ternary(rows, 300, dtype=wide, device=device) for rows in (9, 70, 70)))


@pytest.mark.gpu
@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
def test_a_large_wide_gate_goes_without_panels(wide):
    x, gate, up = (ternary(rows, 72, dtype=wide) for rows in (4100, 3000, 3000))
    assert_gated_exact(x, gate, up)
    kernels = launched_kernels(lambda: gated_linear(x, gate, up))
    assert sum("separate_epilogue" in kernel for kernel in kernels) == 1


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gating_is_rounded_once(backend, dtype, activation):
    device, plan = backend
    x, gate, up = (torch.randn(n, 256, device=device, dtype=dtype) / 3 for n in (37, 200, 200))
    result = gated_linear(x, gate, up, activation=activation, plan=plan)
    half_ulp = torch.finfo(dtype).eps / 2
    exact = gated_in_float64(x, gate, up, activation)
    torch.testing.assert_close(result.double(), exact, rtol=1.01 * half_ulp, atol=3e-5)


def test_the_default_is_swiglu_and_the_sums_may_exceed_float16(backend):
    device, plan = backend
    x = torch.full((2, 64), 64.0, device=device, dtype=torch.float16)
    gate, up = x.new_full((8, 64), 32.0), x.new_full((8, 64), 2.0**-22)
    assert_equal(gated_linear(x, gate, up, plan=plan), x.new_full((2, 8), 128.0))
    assert_equal(gated_linear(x, up, gate, plan=plan), x.new_full((2, 8), 64.0 + 1 / 32).half())


LAYOUTS = {
    "shifted by 1": shifted,
    "shifted by 2": lambda tensor: shifted(tensor, 2),
    "shifted by 4": lambda tensor: shifted(tensor, 4),
    "transposed": lambda tensor: tensor.t().contiguous().t(),
    "a piece": lambda tensor: tensor.repeat(1, 3).chunk(3, -1)[1],
    "strided": lambda tensor: tensor.repeat_interleave(2, -1)[:, ::2],
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m", [6, 300])
def test_each_operand_in_each_layout(backend, layout, m):
    device, plan = backend
    for changed in ({0}, {1}, {2}, {0, 1, 2}):
        tensors = [ternary(rows, 136, device=device) for rows in (m, 104, 104)]
        tensors = [LAYOUTS[layout](t) if i in changed else t for i, t in enumerate(tensors)]
        assert_both_exact(*tensors, plan=plan)


@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [((), 48, 8), ((2, 3, 4), 48, 8), ((0,), 48, 8), ((3,), 0, 8), ((3,), 48, 0)],
)
def test_vectors_batches_and_empty_sizes(device, rows, n, k):
    a, b = ternary(2, n, k, device=device)
    assert_both_exact(ternary(*rows, k, device=device), a, b)


@pytest.mark.parametrize(
    "heights",
    [(), (24,), (0, 24, 0), (1, 2, 3, 4), (64, 0, 8, 200, 33, 64, 7, 16, 128, 5)],
    ids=str,
)
def test_any_number_of_layers(backend, heights):
    device, plan = backend
    weights = tuple(ternary(n, 72, device=device) for n in heights)
    biases = [ternary(n, device=device) if n % 3 else None for n in heights]
    assert_multi_exact(ternary(2, 5, 72, device=device), weights, biases, plan=plan)


def test_lazy_biases(device):
    x, weight = ternary(3, 8, device=device), ternary(16, 8, device=device)
    zeros = torch._efficientzerotensor(16, dtype=x.dtype, device=device)
    results = linear_multi(x, [weight, weight], [torch._neg_view(weight[:, 0].clone()), zeros])
    assert_equal(results, [rounded_once(x, weight, -weight[:, 0]), rounded_once(x, weight)])


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=hopper)])
def test_batch_invariance(on, dtype):
    k, sizes = (4096, [*range(1, 300, 7), 1000, 3000]) if on == "cuda" else (200, [1, 2, 17, 40])
    x, a, b = (torch.randn(n, k, device=on, dtype=dtype) / 8 for n in (max(sizes), 264, 264))
    gated = gated_linear(x, a, b, batch_invariant=True)
    separate = [linear(x, weight, batch_invariant=True) for weight in (a, b[:40])]
    for m in sizes:
        assert_equal(gated_linear(x[-m:], a, b, batch_invariant=True), gated[-m:], m)
        results = linear_multi(x[-m:], [a, b[:40]], batch_invariant=True)
        assert_equal(results, [each[-m:] for each in separate], m)


@hopper
@pytest.mark.parametrize("m", [1, 8, 64, 200, 700, 4096])
def test_one_launch_and_no_intermediate_at_every_m(m):
    x, gate, up = ternary(m, 4096), ternary(14336, 4096), ternary(14336, 4096)
    qkv = [gate[:4096], up[:1024], up[-1024:]]
    for call, n in (
        (lambda: gated_linear(x, gate, up), 14336),
        (lambda: linear_multi(x, qkv), 6144),
    ):
        [kernel] = launched_kernels(call)
        assert "linear_kernel" in kernel
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        call()
        assert torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before == 2 * m * n
    assert_gated_exact(x, gate, up)
    assert_multi_exact(x, qkv)


@hopper
@pytest.mark.parametrize(
    "shape",
    [(1, 6144, 1024), (31, 48, 2048), (70, 523, 1100), (20, 9001, 202), (2100, 2104, 136)],
    ids=str,
)
def test_every_listed_plan(shape, dtype):
    m, n, k = shape
    x, a, b = (ternary(rows, k, dtype=dtype) for rows in (m, n, n))
    for plan in tuning.plans(x, a, up_weight=b):
        assert_gated_exact(x, a, b, plan=plan)
    weights = [a, b[: n // 4], b[-n // 3 :]]
    for plan in tuning.plans(x, weights):
        assert_multi_exact(x, weights, [None, *(each[:, 0] for each in weights[1:])], plan=plan)


def assert_kernel_exact(row, m, n, k, dtype, plans):
    x, a, b = (ternary(rows, k, dtype=dtype) for rows in (m, n, n))
    for plan in plans:
        if row.is_gated:
            assert_gated_exact(x, a, b, plan=plan)
        else:
            assert_multi_exact(x, [a[:8], a, b[:-16]], [None, b[:, 0], a[:-16, 1]], plan=plan)


@hopper
@pytest.mark.parametrize("index", ROWS)
def test_every_kernel_at_every_width_and_in_every_cluster(index, dtype):
    row = _C.KERNELS[index]
    rows, tokens = row.max_features, row.max_tokens
    for width in range(8, tokens + 1, 8):
        assert_kernel_exact(row, tokens + width - 3, rows + 24, 200, dtype, [name(rows, tokens)])
    clusters = [("2x1", 1), ("1x2", 1), ("2x2", 1), ("2x2", 2), ("1x2", 3), ("2x1", 4), ("1x1", 7)]
    shares = ["full", "half"][: row.blocks_per_sm]
    plans = [
        name(rows - trim, tokens - 16, 64, cluster, split, share)
        for (cluster, split), trim, share in itertools.product(clusters, (0, 24), shares)
    ]
    assert_kernel_exact(row, 3 * tokens - 57, 2 * rows + 8, 1096, dtype, plans)


@hopper
@pytest.mark.parametrize("index", ROWS)
@pytest.mark.parametrize("k", [8, 136, 456])
def test_every_kernel_with_several_tiles_a_block(index, k, dtype):
    row = _C.KERNELS[index]
    plans = [
        name(row.max_features - trim, row.max_tokens - trim, 64, cluster)
        for cluster, trim in itertools.product(("1x1", "2x1", "1x2"), (0, 8))
    ]
    assert_kernel_exact(row, 7 * row.max_tokens - 5, 45 * row.max_features - 8, k, dtype, plans)


@hopper
@pytest.mark.parametrize("index", ROWS)
def test_a_fused_tile_runs_on_its_row_of_the_table(index):
    row = _C.KERNELS[index]
    x, plan = ternary(512, 64), name(row.max_features, row.max_tokens)
    fused, weights = (gated_linear, (x, x)) if row.is_gated else (linear_multi, ([x, x],))
    [kernel] = launched_kernels(lambda: fused(x, *weights, plan=plan))
    assert f"__nv_bfloat16, {index}," in kernel


@pytest.mark.gpu
def test_gating_on_cublaslt_goes_in_panels_within_32_mb():
    x, gate, up = ternary(4500, 64), ternary(7000, 64), ternary(64, 7000).t()
    assert 0 < tuning.explain(x, gate, up_weight=up, plan="cublaslt").workspace_bytes <= 32e6
    assert_gated_exact(x, gate, up, plan="cublaslt")


@pytest.mark.gpu
@pytest.mark.parametrize("plan", [None, "cublaslt"])
def test_a_graph_of_an_unseen_shape_sees_new_inputs_and_weights(plan):
    x, a, b = ternary(11, 328), ternary(344, 328), ternary(344, 328)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gated = gated_linear(x, a * 1, b * 1, activation="relu", plan=plan)
        multi = linear_multi(x, [a * 1, b * 1], plan=plan)
    for _ in range(20):
        for tensor in (x, a, b):
            tensor.copy_(ternary(*tensor.shape))
        for result in (gated, *multi):
            result.fill_(torch.nan)
        graph.replay()
        assert_equal(gated, gated_in_float64(x, a, b, "relu").bfloat16())
        assert_equal(multi, [rounded_once(x, a), rounded_once(x, b)])


def test_errors_name_the_op_and_the_argument(device):
    x, w = torch.ones(2, 8, device=device), torch.ones(4, 8, device=device)
    cases = {
        r"gated_linear: expected up_weight of shape \[4, 8\], got \[3, 8\]": (
            lambda: gated_linear(x, w, w[:3])
        ),
        "gated_linear: x has 8 columns but gate_weight has 4": lambda: gated_linear(x, w.t(), w),
        "gated_linear: expected up_weight to have x's dtype": lambda: gated_linear(x, w, w.half()),
        "gated_linear: expected activation": lambda: gated_linear(x, w, w, activation="tanh"),
        "gated_linear: plan must be": lambda: gated_linear(x, w, w, plan="best"),
        "gated_linear: expected x to be": lambda: gated_linear(x.int(), w, w),
        r"linear_multi: x has 8 columns but weights\[1\] has 4": (
            lambda: linear_multi(x, [w, w.t()])
        ),
        r"linear_multi: expected biases\[1\] of shape \[4\], got \[8\]": (
            lambda: linear_multi(x, [w, w], [None, x[0]])
        ),
        "for each of the 2 weights, got 1": lambda: linear_multi(x, [w, w], [None]),
        "expected a sequence as weights, got one tensor": lambda: linear_multi(x, w),
        r"weights\[0\] on x's device": lambda: linear_multi(x, [w.to("meta")]),
    }
    for message, call in cases.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    with pytest.raises(TypeError, match="a gated layer takes no bias"):
        tuning.plans(x, w, w[:, 0], up_weight=w)
    with pytest.raises(TypeError, match="a sequence of weights takes no"):
        tuning.explain(x, [w, w], activation="relu")


@hopper
def test_a_plan_that_cannot_run_raises():
    x = ternary(512, 512)
    with pytest.raises(RuntimeError, match=r"gated_linear: plan .* do not fit in the registers"):
        gated_linear(x, x, x, plan=name(256, 192))
    with pytest.raises(RuntimeError, match=r"linear_multi: .* N=512\+8, .* not batch-invariant"):
        linear_multi(x, [x, x[:8]], plan="cublaslt", batch_invariant=True)
