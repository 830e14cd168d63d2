"""rms_norm in float64, and the error that rounding once allows."""

import torch

from torch_ops import rms_norm


def rms_norm_in_float64(x, weight, eps, weight_offset=0.0, residual=None):
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    x = x.double()
    result = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    if weight is not None:
        result = result * (weight.double() + weight_offset)
    return result if residual is None else result + residual.double()


def assert_within(result, exact, allowed, context=""):
    assert result.shape == exact.shape
    wrong = ~((result.double() - exact).abs() <= allowed)
    assert not wrong.any(), (
        f"{context}: {wrong.sum()} of {wrong.numel()} are wrong, first at "
        f"{wrong.nonzero()[0].tolist()}: {result[wrong][0]} for {exact[wrong][0]}"
    )


def assert_rounded_once(result, exact, magnitude, context=""):
    """`magnitude` is the size of the terms, which bounds the error before the rounding."""
    rounding = torch.finfo(result.dtype)
    allowed = 0.51 * rounding.eps * (exact.abs() + rounding.tiny)
    allowed += (2**-48 if rounding.bits == 64 else 2**-19) * (magnitude + exact.abs())
    assert_within(result, exact, allowed, context)


def assert_rms_norm_right(x, weight, eps=1e-5, *, result=None, **options):
    if result is None:
        result = rms_norm(x, weight, eps, **options)
    assert (result.dtype, result.is_contiguous()) == (x.dtype, True)
    exact = rms_norm_in_float64(x, weight, eps, **options)
    term = rms_norm_in_float64(x, weight, eps, options.get("weight_offset", 0.0))
    assert_rounded_once(result, exact, term.abs(), f"{x.shape} with strides {x.stride()}")
