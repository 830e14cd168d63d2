"""Level-1 operations on float16, bfloat16, float32 and float64 tensors."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._numbers import check_out_dtype, plain_number
from torch_ops._ops import try_dot, try_saxpy, try_saxpy_, try_scale, try_scale_


def scale(x: Tensor, a: float | Tensor) -> Tensor:
    """``a * x``, computed in fp32 or wider and rounded once.

    ``a`` is a number or a tensor of one element. One on the GPU is read when the kernel runs, so
    nothing synchronises and a captured graph sees its new value.
    """
    result = None if is_dynamo_compiling() else try_scale(x, a)
    return torch.ops.torch_ops.scale(x, plain_number(a)) if result is None else result


def scale_(x: Tensor, a: float | Tensor) -> Tensor:
    """``scale`` in place. Returns x."""
    if is_dynamo_compiling() or try_scale_(x, a) is None:
        torch.ops.torch_ops.scale_(x, plain_number(a))
    return x


def saxpy(y: Tensor, a: float | Tensor, x: Tensor) -> Tensor:
    """``a * x + y`` for x and y of one shape and dtype, rounded once. ``a`` is as in ``scale``."""
    result = None if is_dynamo_compiling() else try_saxpy(y, a, x)
    return torch.ops.torch_ops.saxpy(y, plain_number(a), x) if result is None else result


def saxpy_(y: Tensor, a: float | Tensor, x: Tensor) -> Tensor:
    """``y += a * x``. Returns y, which may share memory with x and a."""
    if is_dynamo_compiling() or try_saxpy_(y, a, x) is None:
        torch.ops.torch_ops.saxpy_(y, plain_number(a), x)
    return y


def dot(x: Tensor, y: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """The inner product of two vectors, summed in fp32 or wider, as a 0-dim tensor on their device.

    ``out_dtype=torch.float32`` keeps the sum of 16-bit vectors unrounded.
    """
    result = None if is_dynamo_compiling() else try_dot(x, y, out_dtype)
    if result is None:
        check_out_dtype("dot", out_dtype)
        result = torch.ops.torch_ops.dot.default(x, y, out_dtype)
    return result
