"""Every operator under autograd, autocast, torch.func and FlopCounterMode."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from tests.support.oracle import (
    ACTIVATIONS,
    assert_equal,
    gated_in_float64,
    in_float64,
    our_calls,
    run_python,
    ternary,
)
from torch_ops import gated_linear, linear, linear_multi

# By name: ours, PyTorch's, and the shapes of the arguments.
FORMS = {
    **{
        f"linear, {activation}": (
            lambda x, w, b, r, a=activation: linear(x, w, b, activation=a, residual=r),
            lambda x, w, b, r, a=activation: in_float64(x, w, b, a, r),
            [(2, 3, 5), (4, 5), (4,), (2, 3, 4)],
        )
        for activation in (None, "gelu")
    },
    **{
        f"gated, {activation}": (
            functools.partial(gated_linear, activation=activation),
            functools.partial(gated_in_float64, activation=activation),
            [(2, 3, 5), (4, 5), (4, 5)],
        )
        for activation in ACTIVATIONS
    },
    "multi": (
        lambda x, a, b, bias: torch.cat(linear_multi(x, [a, b, a], [None, bias, None]), -1),
        lambda x, a, b, bias: torch.cat([x @ a.T, x @ b.T + bias, x @ a.T], -1),
        [(2, 3, 5), (4, 5), (6, 5), (6,)],
    ),
}


def draw(shapes, device, dtype=torch.float64, **options):
    return tuple(torch.randn(shape, device=device, dtype=dtype, **options) for shape in shapes)


@pytest.mark.parametrize("form", FORMS)
def test_derivatives_of_both_orders_and_modes(device, form):
    ours, _, shapes = FORMS[form]
    leaves = draw(shapes, device, requires_grad=True)
    assert torch.autograd.gradcheck(ours, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(ours, leaves, fast_mode=True)


@pytest.mark.parametrize("form", FORMS)
def test_each_gradient_alone_in_16_bits(device, dtype, form):
    ours, theirs, shapes = FORMS[form]
    for index in range(len(shapes)):
        tensors = draw(shapes, device, dtype)
        exact = [each.double() for each in tensors]
        [actual] = torch.autograd.grad(ours(*with_leaf(tensors, index)).sum(), tensors[index])
        [expected] = torch.autograd.grad(theirs(*with_leaf(exact, index)).sum(), exact[index])
        assert actual.dtype == dtype
        assert (actual - expected).norm() <= 2 * torch.finfo(dtype).eps * expected.norm()


def with_leaf(tensors, index):
    tensors[index].requires_grad_()
    return tensors


def test_linear_multis_results_are_as_independent_as_separate_layers(device):
    x = torch.randn(3, 5, device=device)
    weights = [torch.randn(4, 5, device=device, requires_grad=i != 1) for i in range(4)]
    first, frozen, third, _ = linear_multi(x, weights)
    assert not frozen.requires_grad
    first.relu_().sum().backward()
    third.sum().backward()
    torch.testing.assert_close(weights[2].grad, x.sum(0).expand(4, 5))
    assert weights[3].grad is None


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(device, low):
    x, a, b = (
        ternary(n, 32, dtype=torch.float32, device=device).requires_grad_() for n in (3, 8, 8)
    )
    with torch.autocast(device, low):
        results = [
            gated_linear(x, a, b, activation="relu"),
            *linear_multi(x, [a, b], [b[:, 0], None]),
        ]
        expected = [F.linear(x, a).relu() * F.linear(x, b), F.linear(x, a, b[:, 0]), F.linear(x, b)]
    assert_equal(results, expected)
    ours, theirs = (torch.autograd.grad(sum(each).sum(), (x, a, b)) for each in (results, expected))
    assert_equal(ours, theirs)


@pytest.mark.parametrize("form", ["linear, gelu", "gated, silu", "multi"])
@pytest.mark.parametrize("size", [0, 7])
def test_vmap_over_each_argument_and_over_all(device, form, size):
    ours, theirs, shapes = FORMS[form]
    for batched in (*({index} for index in range(len(shapes))), set(range(len(shapes)))):
        dims = tuple(1 if index in batched else None for index in range(len(shapes)))
        tensors = draw(
            [(s[0], size, *s[1:]) if dim else s for s, dim in zip(shapes, dims, strict=True)],
            device,
            requires_grad=True,
        )
        actual = torch.vmap(ours, dims)(*tensors)
        if size == 0:
            assert actual.shape == (0, *theirs(*draw(shapes, device)).shape)
            continue
        expected = torch.vmap(theirs, dims)(*tensors)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(each.square().sum(), tensors) for each in (actual, expected))
        )


def test_vmap_over_inputs_is_one_call_that_keeps_batch_invariance():
    x, weight = torch.randn(4, 6, 100), torch.randn(8, 100)
    layer = functools.partial(linear, weight=weight, batch_invariant=True)
    assert_equal(torch.vmap(torch.vmap(layer))(x), layer(x))
    assert our_calls(lambda: torch.vmap(layer)(x)) == {"linear": 1}
    with pytest.raises(RuntimeError, match="got a scalar"):
        torch.vmap(layer)(x[0, 0])


@pytest.mark.parametrize("form", ["linear, gelu", "gated, silu", "multi"])
def test_per_sample_gradients_and_hessians(device, form):
    ours, theirs, shapes = FORMS[form]
    x, weight, *rest = draw(shapes, device)

    def transformed(function):
        def loss(weight, x):
            return function(x, weight, *rest).square().sum()

        per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(weight, torch.stack([x, 2 * x]))
        return per_sample, torch.func.hessian(loss)(weight, x)

    torch.testing.assert_close(transformed(ours), transformed(theirs))


def test_a_transform_still_rounds_once(device):
    x = torch.full((1, 64), 40.0, device=device, dtype=torch.float16)
    for layer in (
        lambda x: gated_linear(x, x.detach(), x.detach() / 4e5),
        lambda x: linear(x, x.detach(), activation="relu", residual=-1500 * x[:, :1]),
    ):
        assert layer(x).isfinite().all()
        assert_equal(torch.func.jvp(layer, (x,), (x,))[0], layer(x))


def test_a_transform_refuses_what_it_cannot_keep():
    x = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="neither batch_invariant=True nor a plan"):
        torch.func.grad(lambda w: linear(x, w, batch_invariant=True).sum())(x)
    with pytest.raises(RuntimeError, match=r"expected residual of shape \[2, 2\]"):
        torch.func.grad(lambda w: linear(x, w, residual=x[0]).sum())(x)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_flop_formulas(device):
    x, a, b = draw([(2, 3, 5), (4, 5), (4, 5)], device, requires_grad=True)
    product = 2 * 6 * 4 * 5
    assert flops(lambda: F.linear(x, a)) == flops(lambda: linear(x, a)) == product
    assert flops(lambda: gated_linear(x, a, b)) == 2 * product
    assert flops(lambda: linear_multi(x, [a, b, b[:2]])) == 2.5 * product
    assert flops(lambda: linear(x, a).sum().backward()) == 3 * product
    with torch.no_grad():
        assert flops(lambda: linear(x, a, out=x.new_empty(2, 3, 4))) == product


@pytest.mark.parametrize("order", ["torch_ops, {}", "{}, torch_ops"])
def test_the_rules_arrive_in_either_order_of_imports_and_cost_no_import(order):
    heavy = "torch.utils.flop_counter, torch.distributed.tensor, torch._inductor.compile_fx"
    script = f"""
import sys, torch
{"import torch_ops; assert 'torch._dynamo' not in sys.modules" * order.startswith("torch_ops")}
import {order.format(heavy)}
for name in ("flops", "dtensor", "inductor"):
    assert f"torch_ops._integration.{{name}}" in sys.modules
"""
    assert "stays off" not in run_python("-c", script).stderr


def test_opcheck(device):
    x, a, b, bias = draw([(3, 2, 32), (16, 32), (16, 32), (8,)], device, torch.float16)
    x, a, b, bias, c = (t.requires_grad_() for t in (x.transpose(0, 1), a, b, bias, b[:8].clone()))
    ops = torch.ops.torch_ops
    results = [
        torch.library.opcheck(ops.gated_linear.default, (x, a, b)),
        torch.library.opcheck(ops.linear_multi.default, (x, [a, c], [])),
        torch.library.opcheck(ops.linear_multi.default, (x, [a, c], [None, bias])),
    ]
    assert {outcome for each in results for outcome in each.values()} == {"SUCCESS"}
