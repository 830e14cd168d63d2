"""Normalisation over the last dimension."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._numbers import plain_number
from torch_ops._ops import try_rms_norm


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float | None,
    *,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """``x * rsqrt(mean(x**2) + eps) * (weight + weight_offset) + residual`` for each row.

    It is computed in fp32 or wider and rounded once, to x's dtype. A row's bits do not depend on
    the other rows.

    Args:
        x: ``[..., N]`` in float16, bfloat16, float32 or float64, with any strides.
        weight: ``[N]``, in any of those dtypes. With None, the whole factor in brackets is 1.
        eps: None is the epsilon of float32, or of float64 for such an x, as in ``F.rms_norm``.
        weight_offset: 1 for weights that are stored as their difference from 1, as Gemma's are.
        residual: Added last. It has x's shape and dtype.
    """
    result = (
        None if is_dynamo_compiling() else try_rms_norm(x, weight, eps, weight_offset, residual)
    )
    if result is None:
        result = torch.ops.torch_ops.rms_norm.default(
            x, weight, plain_number(eps), plain_number(weight_offset), residual
        )
    return result
