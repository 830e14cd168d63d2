"""Sends F.linear, matmul, mm, addmm and our dense operators to `_products` for a packed weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ops.packing import _products
from torch_ops.packing._weight import PackedWeight, implements, overrides

aten = torch.ops.aten


def _operator(name: str) -> tuple[object, object]:
    packet = getattr(torch.ops.torch_ops, name)
    return packet, packet.default


for _name in ("linear", "linear_out", "gated_linear", "linear_multi"):
    overrides(*_operator(_name))(implements(*_operator(_name))(getattr(_products, _name)))


@overrides(F.linear)
@implements(aten.linear.default)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None or bias.shape == weight.shape[:1]:
        return _products.linear(input, weight, bias)
    return _products.linear(input, weight).add_(bias)  # F.linear broadcasts it.


def _written_to(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise RuntimeError(
            f"PackedWeight: expected a product's out in {result.dtype} on {result.device}, "
            f"got {out.dtype} on {out.device}"
        )
    return out.resize_(result.shape).copy_(result)


def _product(input: Tensor, other: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(other, PackedWeight):
        return _products.linear(input, other.mT, out_dtype=out_dtype)
    if other.dim() == 1:
        return _products.linear(other, input, out_dtype=out_dtype)
    return _products.linear(other.mT, input, out_dtype=out_dtype).mT.contiguous()


@overrides(torch.matmul, Tensor.matmul, Tensor.__matmul__)
@implements(aten.matmul.default)
def _matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _written_to(out, _product(input, other))


@overrides(torch.mm, Tensor.mm)
@implements(aten.mm.default)
def _mm(
    input: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    if input.dim() != 2 or mat2.dim() != 2:
        raise RuntimeError(f"mm: expected matrices, got {[*input.shape]} and {[*mat2.shape]}")
    return _written_to(out, _product(input, mat2, out_dtype))


@overrides(torch.addmm, Tensor.addmm)
@implements(aten.addmm.default)
def _addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Tensor:
    is_layer = isinstance(mat2, PackedWeight) and mat1.dim() == 2 and input.shape == mat2.shape[1:]
    if is_layer and alpha == beta == 1 and out_dtype is None:
        return _written_to(out, _products.linear(mat1, mat2.mT, input))
    product: Tensor = _mm(mat1, mat2, out_dtype) * alpha
    return _written_to(out, product if beta == 0 else product.add_(input, alpha=beta))


@implements(aten._grouped_mm.default, aten.baddbmm.default)
def _product_of_stacks(*args: object, **kwargs: object) -> None:
    """transformers' own experts end up here, and so do peft's adapters on experts."""
    raise NotImplementedError(
        "PackedWeight does not support PyTorch's products of stacks. A model with packed experts "
        "needs torch_ops.nn.accelerate(model), and adapters on experts need them dense: pack with "
        "skip='experts', or call .unpack()."
    )
