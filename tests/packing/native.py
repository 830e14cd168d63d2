"""Calling the native operators with a packed weight's bytes."""

import torch

from tests.support.packed import (
    BY_NAME,
    exact_weight,
)
from torch_ops import _ops

ops = torch.ops.torch_ops
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INT4, INT8, FP8, MXFP4, LOSSLESS = (
    BY_NAME[name] for name in ("int4-64-zeros", "int8-row", "fp8-block", "mxfp4", "lossless")
)
HOPPER_PLAN = "sm90_64x16x128_cluster1x1_split1_full"


def operands(weight):
    return weight._data, [*weight._layout]


def exact(variant, n, k, device, dtype=torch.bfloat16):
    """The operators' weight and format, and the value in float64."""
    made_for = dtype if variant.takes(dtype) else torch.bfloat16
    weight, value = exact_weight(variant, n, k, dtype=made_for, device=device)
    return *operands(weight), value


def explain(x, weight, format, batch_invariant=False, plan=None, quantize_x=False):
    options = (None, None, None, None, batch_invariant, plan, quantize_x)
    return _ops.explain_packed(x, weight, format, *options)


def quantized(x, block=128):
    blocks = x.detach().float().cpu().unflatten(-1, (-1, min(block, x.shape[-1])))
    scales = (blocks.abs().amax(-1, keepdim=True) / 448).clamp(min=2**-126)
    codes = (blocks * (1 / scales)).to(torch.float8_e4m3fn)
    return (codes.double() * scales).flatten(-2).to(x.device)


def with_field(index, number):
    return lambda format: [*format[:index], number, *format[index + 1 :]]
