"""The general matrix product."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._numbers import plain_factors
from torch_ops._ops import try_gemm, try_gemm_out


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """``alpha * a @ b + beta * c``, computed in fp32 or wider and rounded once.

    Args:
        a: ``[..., M, K]`` or ``[K]`` in float16, bfloat16, float32 or float64, with any strides.
        b: ``[..., K, N]`` or ``[K]``. As in ``torch.matmul``, the batch dimensions broadcast, and
            a vector leaves its M or N out of the result.
        c: It broadcasts to the result's shape, and is not read if ``beta`` is 0.
        alpha: A real number.
        beta: A real number.
        out: Receives the result and is returned. It may be c, or share memory with any input.
    """
    if not is_dynamo_compiling():
        arguments = (a, b, c, alpha, beta)
        result = try_gemm(*arguments) if out is None else try_gemm_out(out, *arguments)
        if result is not None:
            return result
    factors = plain_factors("gemm", alpha, beta)
    if out is None:
        out = torch.ops.torch_ops.gemm.default(a, b, c, *factors)
    else:
        torch.ops.torch_ops.gemm_out.default(out, a, b, c, *factors)
    return out
