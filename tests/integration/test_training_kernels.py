"""With many rows, the forward pass keeps slopes and siblings get x's gradient from one launch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.integration.test_training import flops
from tests.support.oracle import (
    ACTIVATIONS,
    Glu,
    assert_equal,
    gated_in_float64,
    in_float64,
    launched_kernels,
    our_calls,
    rounded_once,
    ternary,
)
from torch_ops import _C, gated_linear, linear, linear_multi, nn

hopper = pytest.mark.hopper
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=hopper)])
with_slopes = torch.ops.torch_ops._linear_with_slopes

M = 150


def leaves(device, dtype, *shapes):
    return [(torch.randn(s, device=device, dtype=dtype) / 3).requires_grad_() for s in shapes]


def assert_slopes_exact(m, n, k, dtype, device="cuda"):
    x, gate, up, residual = (
        ternary(*shape, dtype=dtype, device=device) for shape in [(m, k), (n, k), (n, k), (m, n)]
    )
    bias = up[:, 0]
    result, slope = with_slopes(x, gate, None, bias, "relu", residual, False)
    assert_equal(result, rounded_once(x, gate, bias, activation="relu", residual=residual))
    assert_equal(slope, (in_float64(x, gate, bias) > 0).to(dtype))
    activated, factor = in_float64(x, gate, activation="relu"), in_float64(x, up)
    expected = [activated * factor, activated.sign() * factor, activated]
    actual = with_slopes(x, gate, up, None, "relu", None, False)
    assert_equal(actual, [each.float().to(dtype) for each in expected])


def assert_summed_gradient_exact(m, k, heights, dtype, device="cuda"):
    x = ternary(m, k, dtype=dtype, device=device).requires_grad_()
    weights = [ternary(n, k, dtype=dtype, device=device) for n in heights]
    grads = [ternary(m, n, dtype=dtype, device=device) for n in heights]
    [actual] = torch.autograd.grad(linear_multi(x, weights), x, grads)
    assert_equal(actual, rounded_once(torch.cat(grads, 1), torch.cat(weights).t()))


@on_each_device
@pytest.mark.parametrize("shape", [(1, 8, 8), (M, 72, 200), (333, 523, 131)], ids=str)
def test_slopes_are_exact(device, dtype, shape):
    assert_slopes_exact(*shape, dtype, device)


@hopper
def test_slopes_at_many_sizes(dtype):
    for m, n in itertools.product([*range(129, 400, 19), 2100], (64, 1096, 9000)):
        assert_slopes_exact(m, n, 136, dtype)


@on_each_device
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_slope_is_the_derivative_rounded_once(device, dtype, activation):
    x = torch.linspace(-12, 12, 4096, device=device).to(dtype).view(-1, 8)
    identity, sums = torch.eye(8, device=device, dtype=dtype), x.double().requires_grad_()
    [exact] = torch.autograd.grad(ACTIVATIONS[activation](sums).sum(), sums)
    close = {"rtol": 0.51 * torch.finfo(dtype).eps, "atol": 5e-6}
    slope = with_slopes(x, identity, None, None, activation, None, False)[1]
    torch.testing.assert_close(slope.double(), exact, **close)
    slope = with_slopes(x, identity, 2 * identity, None, activation, None, False)[1]
    close["atol"] *= 24
    torch.testing.assert_close(slope.double(), 2 * sums.detach() * exact, **close)


@on_each_device
@pytest.mark.parametrize("activation", [*ACTIVATIONS][1:])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_gradients_come_from_the_slopes(device, dtype, activation, batch_invariant):
    mode = {"activation": activation, "batch_invariant": batch_invariant}
    for ours, theirs, shapes in [
        (
            lambda x, w, b, r: linear(x, w, b, residual=r, **mode),
            lambda x, w, b, r: in_float64(x, w, b, activation, r),
            [(2, M, 64), (72, 64), (72,), (2, M, 72)],
        ),
        (
            lambda *tensors: gated_linear(*tensors, **mode),
            lambda *tensors: gated_in_float64(*tensors, activation),
            [(2, M, 64), (72, 64), (72, 64)],
        ),
    ]:
        tensors = leaves(device, dtype, *shapes)
        result, grad = ours(*tensors), torch.randn(2, M, 72, device=device, dtype=dtype)
        if batch_invariant:
            assert_equal(result, torch.no_grad()(ours)(*tensors))
        exact = [each.detach().double().requires_grad_() for each in tensors]
        expected = torch.autograd.grad(theirs(*exact), exact, grad.double())
        for actual, right in zip(torch.autograd.grad(result, tensors, grad), expected, strict=True):
            assert (actual - right).norm() <= torch.finfo(dtype).eps * right.norm()
        weights = sum(each.shape == (72, 64) for each in tensors)
        step = flops(lambda: ours(*tensors).backward(grad))  # noqa: B023
        assert step == 3 * weights * 2 * (2 * M) * 72 * 64  # No product is computed again.


def test_second_derivatives_compute_the_sums_again():
    tensors = leaves("cpu", torch.float64, (M, 3), (2, 3), (2, 3))
    for function in (
        gated_linear,
        lambda x, a, b: linear(x, a, b[:, 0], activation="gelu"),
        lambda x, a, b: torch.cat(linear_multi(x, [a, b], [b[:, 0], None])).square(),
    ):
        assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@on_each_device
@pytest.mark.parametrize("heights", [(8, 8), (72, 24, 40), (64, 8, 16, 24)], ids=str)
def test_the_summed_gradient_is_exact(device, dtype, heights):
    assert_summed_gradient_exact(M, 136, heights, dtype, device)


@hopper
def test_the_summed_gradient_at_many_sizes(dtype):
    for m, k in itertools.product([*range(129, 400, 19), 2100], (64, 1096, 4104)):
        assert_summed_gradient_exact(m, k, (1032, 200, 2056), dtype)


@hopper
def test_it_is_one_launch():
    [x], weights = leaves("cuda", torch.bfloat16, (512, 256)), [*ternary(3, 384, 256)]
    [row] = (index for index, row in enumerate(_C.KERNELS) if row.is_summed)
    results, grads = linear_multi(x, weights), [*ternary(3, 512, 384)]
    [kernel] = launched_kernels(lambda: torch.autograd.grad(results, x, grads, retain_graph=True))
    assert f"__nv_bfloat16, {row}," in kernel


@pytest.mark.parametrize("heights", [(5, 3), (8,) * 6], ids=str)
def test_what_one_launch_cannot_take(device, heights):
    assert_summed_gradient_exact(M, 20, heights, torch.bfloat16, device)


def test_joined_siblings_are_as_independent_as_separate_layers(device):
    x, *weights = leaves(device, torch.float64, (M, 8), *[(16, 8)] * 3)
    first, second, _ = linear_multi(x, weights)
    first.relu_().sum().backward()
    assert weights[1].grad is None
    second.sum().backward()
    ours, x.grad = x.grad, None
    (F.linear(x, weights[0]).relu().sum() + F.linear(x, weights[1]).sum()).backward()
    torch.testing.assert_close(ours, x.grad)
    assert weights[2].grad is None


@pytest.mark.parametrize("hooks_come_late", [False, True])
def test_an_optimiser_may_step_as_each_gradient_arrives(device, hooks_come_late):
    def step(weight):
        assert weight.grad is not None
        weight.detach().zero_()

    x, *weights = leaves(device, torch.float64, (M, 8), *[(16, 8)] * 3)
    expected = sum(each.detach().sum(0) for each in weights[:2]).expand(M, 8)
    early = linear_multi(x, weights)
    for weight in weights:
        weight.register_post_accumulate_grad_hook(step)
    first, second, _ = early if hooks_come_late else linear_multi(x, weights)
    (first + second).sum().backward()
    torch.testing.assert_close(x.grad, expected)


def test_joined_siblings_under_compiled_autograd_and_a_split_backward_pass():
    from torch._dynamo import compiled_autograd
    from torch.distributed.pipelining import _backward

    tensors = x, *weights = leaves("cpu", torch.float64, (M, 8), *[(16, 8)] * 3)
    expected = torch.autograd.grad(sum(x @ each.T for each in weights).square().sum(), tensors)
    loss = sum(linear_multi(x, weights)).square().sum()
    with compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([each.grad for each in tensors], expected)
    for each in tensors:
        each.grad = None
    loss = sum(linear_multi(x, weights)).square().sum()
    _, groups = _backward.stage_backward_input([loss], None, [x], iter(weights))
    _backward.stage_backward_weight(iter(weights), groups)
    torch.testing.assert_close([each.grad for each in tensors], expected)


def test_a_checkpoint_within_a_selective_one_and_a_trace_keep_their_gradients():
    def layer(x, weight):
        return linear(x, weight, activation="gelu").square()

    def nested(*tensors):
        return checkpoint(
            lambda *each: checkpoint(layer, *each, use_reentrant=False).clone(),
            *tensors,
            use_reentrant=False,
            context_fn=lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default]),
        )

    tensors = leaves("cpu", torch.float64, (M, 8), (8, 8))
    expected = torch.autograd.grad(layer(*tensors).sum(), tensors)
    for function in (nested, make_fx(layer)(*tensors)):
        torch.testing.assert_close(torch.autograd.grad(function(*tensors).sum(), tensors), expected)


def test_a_closed_relu_gate_stops_an_infinite_gradient():
    x, up = torch.ones(M, 8), torch.ones(8, 8)
    gate = (-up).requires_grad_()
    gated_linear(x, gate, up, activation="relu").backward(x * torch.inf)
    assert_equal(gate.grad, 0 * up)


@on_each_device
def test_an_accelerated_mlp_trains_fused_and_under_checkpointing(device):
    model, [x] = Glu().to(device, torch.bfloat16), leaves(device, torch.bfloat16, (M, 64))
    nn.accelerate(model)
    assert our_calls(lambda: model(x)) == {"gated_linear": 1, "linear": 1}
    assert "gated_linear" not in our_calls(lambda: model(x[:8]))
    inputs = [x, *model.parameters()]
    expected = torch.autograd.grad(model(x).sum(), inputs)
    again = checkpoint(model, x, use_reentrant=False)
    for actual, right in zip(torch.autograd.grad(again.sum(), inputs), expected, strict=True):
        assert (actual - right).norm() <= 0.02 * right.norm()
