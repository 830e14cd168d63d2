"""The native operators on packed weights, under autograd, autocast and opcheck."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests.packing.native import FP8, INT4, LOSSLESS, exact, ops, quantized
from tests.support.oracle import (
    assert_equal,
    gated_in_float64,
    in_float64,
    nan_like,
    rounded_once,
    ternary,
)


def layers_of(kind, device, dtype=torch.float64, activation="silu"):
    """A function of dense tensors by our operator, the same in float64, and its arguments."""
    first, first_format, first_value = exact(INT4, 6, 70, device, dtype)
    second, second_format, second_value = exact(FP8, 6, 70, device, dtype)
    weights, formats = [first, second], first_format + second_format
    x, bias, residual = (
        (ternary(*shape, dtype=dtype, device=device) / 16).requires_grad_()
        for shape in [(2, 3, 70), (6,), (2, 3, 6)]
    )
    return {
        "linear": (
            lambda x, b, r: ops.packed_linear(x, first, first_format, b, activation, r),
            lambda x, b, r: in_float64(x, first_value, b, activation, r),
            (x, bias, residual),
        ),
        "gated": (
            lambda x: ops.packed_gated_linear(x, *weights, formats, activation),
            lambda x: gated_in_float64(x, first_value, second_value, activation),
            (x,),
        ),
        "multi": (
            lambda x, b: torch.cat(ops.packed_linear_multi(x, weights, formats, [None, b])),
            lambda x, b: torch.cat([in_float64(x, first_value), in_float64(x, second_value, b)]),
            (x, bias),
        ),
    }[kind]


KINDS = pytest.mark.parametrize("kind", ["linear", "gated", "multi"])


@KINDS
@pytest.mark.filterwarnings("ignore:.*jit.script", "ignore:There is a performance drop")
def test_derivatives_of_every_order_and_mode(device, kind):
    ours, oracle, inputs = layers_of(kind, device)
    assert torch.autograd.gradcheck(ours, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True, check_fwd_over_rev=True)
    torch.testing.assert_close(*(torch.func.jacrev(each)(*inputs) for each in (ours, oracle)))


@KINDS
def test_16_bit_gradients_with_and_without_a_checkpoint(device, dtype, kind):
    ours, oracle, inputs = layers_of(kind, device, dtype, "relu")
    expected = torch.autograd.grad(oracle(*inputs).sum(), inputs)
    plain = torch.autograd.grad(ours(*inputs).sum(), inputs)
    torch.testing.assert_close(plain, expected, rtol=2**-6, atol=8 if kind == "gated" else 0)
    assert_equal(
        torch.autograd.grad(checkpoint(ours, *inputs, use_reentrant=False).sum(), inputs), plain
    )


def test_the_backward_pass_keeps_only_the_bytes():
    weight, format, _ = exact(INT4, 8, 64, "cpu")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ops.packed_linear(ternary(2, 64, device="cpu").requires_grad_(), weight, format)
    assert [each.data_ptr() for each in saved] == [weight.data_ptr()]


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_forward_mode_goes_straight_through_quantize_x():
    weight, format, value = exact(FP8, 8, 64, "cpu")
    x, tangent = torch.randn(2, 3, 64)
    with forward_ad.dual_level():
        dual = ops.packed_linear(forward_ad.make_dual(x, tangent), weight, format, quantize_x=True)
        expected = [in_float64(each, value).float() for each in (quantized(x), tangent)]
        torch.testing.assert_close([*forward_ad.unpack_dual(dual)], expected, rtol=0, atol=1e-3)


def test_autocast_casts_all_but_the_bytes_and_out(device, dtype):
    weight, format, value = exact(INT4, 8, 64, device)
    x, bias, residual = (
        ternary(*shape, dtype=torch.float32, device=device) for shape in [(3, 64), (8,), (3, 8)]
    )
    expected, out = rounded_once(x, value, bias), nan_like(residual)
    with torch.autocast(device, dtype):
        assert_equal(ops.packed_linear(x, weight, format, bias), expected.to(dtype))
        assert_equal(
            ops.packed_linear(x, weight, format, bias, None, residual), expected + residual
        )
        assert_equal(ops.packed_linear_multi(x, [weight], format, [bias]), [expected.to(dtype)])
        assert ops.packed_gated_linear(x, weight, weight, format * 2).dtype == dtype
        ops.packed_linear_out(out, x * (1 + 2**-12), weight, format)
    torch.testing.assert_close(out, rounded_once(x * (1 + 2**-12), value), rtol=1e-5, atol=1e-4)


def test_opcheck(device):
    weight, format, _ = exact(LOSSLESS, 8, 64, device)
    x, bias, grad = (
        ternary(*shape, device=device).requires_grad_() for shape in [(3, 64), (8,), (3, 8)]
    )
    for op, *arguments in [
        (ops.packed_linear, x, weight, format, bias, "relu", grad),
        (ops.packed_linear_out, nan_like(grad).zero_(), x.detach(), weight, format),
        (ops.packed_gated_linear, x, weight, weight, format * 2, "relu"),
        (ops.packed_linear_multi, x, [weight, weight], format * 2, [bias, None]),
        (ops._packed_transposed_product, grad, weight, format),
        (ops.unpack, weight, format, torch.float16),
    ]:
        torch.library.opcheck(op.default, tuple(arguments))
