"""grouped_linear on every device, with whatever plan it gets."""

import pytest
import torch

from tests.support.experts_oracle import (
    RAGGED,
    assert_grouped_exact,
    exact_stack,
    grouped_in_float64,
    offsets_of,
)
from tests.support.oracle import assert_equal, shifted, ternary
from tests.support.packed import VARIANTS, in_12_bits
from torch_ops import PackedWeight, experts, grouped_linear, pack, tuning


@pytest.fixture(
    params=[
        pytest.param(("cpu", None), id="cpu"),
        pytest.param(("cuda", None), id="planner", marks=pytest.mark.gpu),
        pytest.param(("cuda", "portable"), id="portable", marks=pytest.mark.gpu),
    ]
)
def backend(request):
    return request.param


@pytest.mark.parametrize("kind", ["dense", "transposed", *map(str, VARIANTS)])
def test_ragged_groups_with_nan_beyond_the_last(kind, backend):
    device, plan = backend
    stack = exact_stack(kind, len(RAGGED), 136, 200, device=device)
    x, bias = ternary(sum(RAGGED) + 9, 200, device=device), ternary(len(RAGGED), 136, device=device)
    x[sum(RAGGED) :] = torch.nan
    assert_grouped_exact(x, stack, offsets_of(RAGGED, device), bias, plan=plan)


def test_a_neighbours_nan_does_not_leak(backend):
    device, plan = backend
    stack, x = exact_stack("dense", 3, 72, 64, device=device), ternary(9, 64, device=device)
    x[3:5] = stack[0][1] = stack[1][1] = torch.nan
    result = grouped_linear(x, stack[0], offsets_of([3, 2, 4], device), plan=plan)
    assert result.isnan().any(1).tolist() == [3 <= row < 5 for row in range(9)]


@pytest.mark.parametrize("kind", ["dense", "int4-128", "lossless"])
@pytest.mark.parametrize(("n", "k"), [(50257, 64), (8, 2880), (33, 1376), (1, 1), (7, 2115)])
def test_awkward_shapes(kind, n, k, backend):
    device, plan = backend
    stack = exact_stack(kind, 2, n, k, device=device)
    assert_grouped_exact(ternary(7, k, device=device), stack, offsets_of([2, 4], device), plan=plan)


@pytest.mark.parametrize("kind", ["dense", "transposed", "int8-row"])
def test_every_dtype(kind, any_dtype, device):
    where = {"dtype": any_dtype, "device": device}
    stack, x = exact_stack(kind, 3, 40, 72, **where), ternary(50, 72, **where)
    assert_grouped_exact(x, stack, offsets_of([9, 1, 40], device), ternary(3, 40, **where))


@pytest.mark.parametrize(
    "offsets", [[-5, 3, 9], [7, 2, 9], [3, 99, 5], [2**40, 0, 0], [0, 0, 0], [4, -(2**62), 2**62]]
)
def test_bad_offsets_are_clamped(offsets, backend):
    device, plan = backend
    stack, x = exact_stack("dense", 3, 24, 64, device=device), ternary(10, 64, device=device)
    assert_grouped_exact(x, stack, torch.tensor(offsets, device=device), plan=plan)


@pytest.mark.parametrize("kind", ["dense", "int4-32"])
@pytest.mark.parametrize("shape", [(0, 2, 16, 32), (5, 0, 16, 32), (5, 2, 0, 32), (5, 2, 16, 0)])
def test_empty_sizes(kind, shape, device):
    m, groups, n, k = shape
    stack, bias = exact_stack(kind, groups, n, k, device=device), ternary(groups, n, device=device)
    assert_grouped_exact(
        ternary(m, k, device=device), stack, offsets_of([2] * groups, device), bias
    )


LAYOUTS = {
    "shifted": shifted,
    "padded": lambda t: torch.nn.functional.pad(t, (0, 8), value=7)[..., :-8],
    "stepped": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "reversed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda t: t[:1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("changed", range(4))
def test_any_strides(layout, changed, device):
    tensors = [ternary(*shape, device=device) for shape in [(20, 64), (8, 24, 64), (8, 24)]]
    tensors.append(offsets_of([2] * 8, device))
    tensors[changed] = LAYOUTS[layout](tensors[changed])
    x, weights, bias, offsets = tensors
    assert_grouped_exact(x, (weights, weights), offsets, bias)


def test_a_lossless_stack_has_its_own_escapes_in_each_matrix(backend):
    device, plan = backend
    weights = torch.randn(3, 40, 2200, device=device).bfloat16()
    weights[torch.rand(weights.shape, device=device) < 0.02] *= 2.0**-40
    x, offsets = torch.eye(2200, device=device).bfloat16()[::7], offsets_of([100, 100, 115], device)
    assert_grouped_exact(x, (in_12_bits(weights), weights), offsets, plan=plan)


def test_scales_too_far_apart_for_float16(device):
    codes = torch.randint(-8, 8, (2, 16, 64), device=device, dtype=torch.int8)
    scales = torch.tensor([2.0**-24, 2.0**15], device=device).expand(2, 16, 2)
    stack = PackedWeight.from_codes("int4", codes, scales, dtype=torch.float16)
    x = torch.zeros(4, 64, device=device, dtype=torch.float16)
    x[:2, :32], x[2:, 32:] = 256, 2.0**-14
    assert_grouped_exact(x, (stack, stack.unpack(torch.float64)), offsets_of([3, 1], device))


@pytest.mark.parametrize("format", [None, "int4"])
def test_batch_invariance(format, device):
    weights = torch.randn(4, 64, 4096, device=device).bfloat16()
    weights = pack(weights, format) if format else weights
    x = torch.randn(700, 4096, device=device).bfloat16()
    whole = grouped_linear(x, weights, offsets_of([300, 1, 99, 300], device), batch_invariant=True)
    for rows, sizes in [(slice(300, 301), [0, 1, 0, 0]), (slice(290, 420), [10, 1, 99, 20])]:
        part = grouped_linear(x[rows], weights, offsets_of(sizes, device), batch_invariant=True)
        assert_equal(part, whole[rows])


@pytest.mark.parametrize("kind", ["dense", "transposed", "int4-32"])
@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32"])
def test_gradients_are_exact(kind, name, device):
    where = {"dtype": getattr(torch, name), "device": device}
    weights, values = exact_stack(kind, len(RAGGED), 40, 96, **where)
    x, bias = ternary(sum(RAGGED) + 3, 96, **where), ternary(len(RAGGED), 40, **where)
    grad, offsets = ternary(len(x), 40, **where), offsets_of(RAGGED, device)
    x[-3:] = grad[-3:] = torch.nan
    leaves = [x, bias] if isinstance(weights, PackedWeight) else [x, bias, weights]
    wide = [each.double().requires_grad_() for each in (x, bias, values)]
    exact = torch.autograd.grad(grouped_in_float64(wide[0], wide[2], offsets, wide[1]), wide, grad)
    [each.requires_grad_() for each in leaves]
    results = torch.autograd.grad(grouped_linear(x, weights, offsets, bias), leaves, grad)
    for result, right in zip(results, exact, strict=False):
        assert_equal(result, right.to(result.dtype))


def test_gradients_for_one_row_with_an_odd_stride(device):
    where = {"dtype": torch.bfloat16, "device": device}
    x, grad = ternary(1, 67, **where)[:, :64], ternary(32, 1, **where).t()
    weights = ternary(1, 32, 64, **where).requires_grad_()
    grouped_linear(x, weights, offsets_of([1], device)).backward(grad)
    assert_equal(weights.grad[0], grad.t() * x)


def test_every_mode_of_differentiation(device):
    shapes = [(7, 5), (3, 4, 5), (3, 4)]
    leaves = [
        torch.randn(s, device=device, dtype=torch.float64, requires_grad=True) for s in shapes
    ]
    offsets = offsets_of([2, 0, 4], device)

    def product(x, weights, bias):
        return grouped_linear(x, weights, offsets, bias)

    assert torch.autograd.gradcheck(product, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(product, leaves)
    by_func = torch.func.grad(lambda *each: product(*each).square().sum(), (0, 1, 2))(*leaves)
    torch.testing.assert_close(
        by_func, torch.autograd.grad(product(*leaves).square().sum(), leaves)
    )


@pytest.mark.parametrize("mode", [{"batch_invariant": True}, {"plan": "portable"}], ids=str)
def test_what_pytorchs_kernels_cannot_honour_is_refused(mode):
    x, weights, indices = torch.randn(4, 8), torch.randn(2, 16, 8), torch.zeros(4, 1).long()
    for function in (
        lambda x: grouped_linear(x, weights, offsets_of([2, 2], "cpu"), **mode),
        lambda x: experts(x, weights, weights[:, :8], indices, x[:, :1], **mode),
    ):
        with pytest.raises(RuntimeError, match="neither batch_invariant=True nor a plan"):
            torch.func.vjp(function, x)
        with pytest.raises(RuntimeError, match="neither batch_invariant=True nor a plan"):
            torch.func.jvp(function, (x,), (x,))


def test_opcheck_and_autocast(device):
    x, weights, bias = (torch.randn(s, device=device) for s in [(9, 32), (2, 16, 32), (2, 16)])
    offsets = offsets_of([4, 5], device)
    with torch.autocast(device, torch.bfloat16):
        result = grouped_linear(x, weights, offsets, bias)
    assert_equal(result, grouped_linear(x.bfloat16(), weights.bfloat16(), offsets, bias.bfloat16()))
    [each.requires_grad_() for each in (x, weights, bias)]
    torch.library.opcheck(torch.ops.torch_ops.grouped_linear.default, (x, weights, offsets, bias))


@pytest.mark.gpu
@pytest.mark.parametrize("plan", [None, "portable"])
def test_a_graph_follows_new_offsets(plan):
    stack, x, offsets = exact_stack("mxfp4", 4, 80, 96), ternary(211, 96), offsets_of([50] * 4)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = grouped_linear(x, stack[0], offsets, plan=plan)
    for sizes in ([211, 0, 0, 0], [0, 1, 0, 7], [0] * 4):
        offsets.copy_(offsets_of(sizes))
        graph.replay()
        assert_equal(result, grouped_in_float64(x, stack[1], offsets).bfloat16())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 3, 32)}, r"expected x of shape \[rows, in\], got \[2, 3, 32\]"),
        ({"x": torch.zeros(6, 16)}, "x has 16 columns but weights has 32"),
        ({"weights": torch.zeros(8, 32)}, r"expected weights of shape \[groups, out, in\]"),
        ({"weights": pack(torch.zeros(8, 32), "int8")}, r"expected weights of shape \[groups"),
        ({"weights": torch.zeros(2, 8, 32).half()}, "expected weights to have x's dtype float32"),
        ({"weights": pack(torch.zeros(2, 8, 32).half(), "int8")}, "expected weights in x's dtype"),
        ({"offsets": torch.zeros(2)}, "expected offsets to be int32 or int64, got float32"),
        (
            {"offsets": torch.tensor([0, 2, 6])},
            r"expected offsets of shape \[2\], each group's end",
        ),
        ({"offsets": torch.tensor([2, 6], device="meta")}, "expected offsets on x's device cpu"),
        ({"bias": torch.zeros(8)}, r"expected bias of shape \[2, 8\], got \[8\]"),
        ({"plan": "fastest"}, ".*'fastest'"),
    ],
)
def test_bad_arguments(change, message):
    good = {
        "x": torch.zeros(6, 32),
        "weights": torch.zeros(2, 8, 32),
        "offsets": torch.tensor([2, 6]),
    }
    assert tuning.grouped_plans(**good) == ["cpu"]
    with pytest.raises(RuntimeError, match=f"grouped_linear: {message}"):
        grouped_linear(**good | change)
