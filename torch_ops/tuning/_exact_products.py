"""Products whose right answer is known to the bit, whatever the order of their sums."""

import torch
from torch import Tensor

from torch_ops.packing import PackedWeight

PIECE_ELEMENTS = 1 << 23


def random_signs(rows: int, columns: int, like: Tensor) -> Tensor:
    """All 1 or -1. There is no 0, so each term that is lost or counted twice changes its sum."""
    bits = torch.empty(rows, columns, dtype=like.dtype, device=like.device).random_(2)
    return bits.mul_(2).sub_(1)


def product(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """``x @ weight.T`` for such signs or small multiples of them, rounded once.

    It is computed in another type, and so by other kernels than any that it is to be held against,
    and in pieces, since a large weight may not fit in float64.
    """
    weight = weight.unpack() if isinstance(weight, PackedWeight) else weight
    other = torch.float32 if x.dtype == torch.float64 else torch.float64
    rows = max(1, PIECE_ELEMENTS // max(x.shape[1], 4096))
    result = x.new_empty(len(x), len(weight), dtype=dtype)
    for tokens, band in zip(x.split(rows), result.split(rows), strict=True):
        converted = tokens.to(other)
        for features, piece in zip(weight.split(rows), band.split(rows, dim=1), strict=True):
            piece.copy_(converted @ features.to(other).T)
    return result


def gated_product(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """The gated product with relu, the one activation that keeps it exact."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return product(x, gate, wide).relu_().mul_(product(x, up, wide)).to(x.dtype)
