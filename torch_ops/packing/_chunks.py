"""Going through a weight a few rows at a time, so that temporaries stay small."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode

STRIP_ROWS = 16
CHUNK_ELEMENTS = 2**24

# Rows or strips of one matrix of a stack, or of the only one.
Index = tuple[int | slice, ...]


def has_values(tensor: Tensor) -> bool:
    """Whether a layout may be chosen by the values. Meta and fake tensors get the usual one."""
    if tensor.is_meta:
        return False
    if detect_fake_mode([tensor]) is None:
        return True
    # A traced graph will meet real values, for which the usual layout could be wrong.
    if get_proxy_mode() is not None or torch.compiler.is_compiling():
        raise NotImplementedError(
            "A PackedWeight's layout depends on its values, so it cannot be packed, sharded or "
            "overwritten in traced code. Do that beforehand."
        )
    return False


def chunks(weight: Tensor) -> Iterator[tuple[Index, Index]]:
    """The rows of each chunk of a `[..., N, K]` tensor, and its strips."""
    *stack, n, k = weight.shape
    if k == 0 or not has_values(weight):
        return
    step = max(CHUNK_ELEMENTS // (STRIP_ROWS * k), 1)
    for matrix in itertools.product(*map(range, stack)):
        for first in range(0, -(-n // STRIP_ROWS), step):
            rows = slice(first * STRIP_ROWS, (first + step) * STRIP_ROWS)
            yield (*matrix, rows), (*matrix, slice(first, first + step))


def padded(tensor: Tensor, rows: int = 1, columns: int = 1) -> Tensor:
    """With zeros up to multiples of these in the last two dimensions."""
    more_rows, more_columns = -tensor.shape[-2] % rows, -tensor.shape[-1] % columns
    return F.pad(tensor, (0, more_columns, 0, more_rows)) if more_rows or more_columns else tensor


def in_groups(matrix: Tensor, columns: int) -> Tensor:
    """`[..., K]` as `[..., groups, columns]`, with zeros to fill a ragged group. -1 is all of K."""
    k = matrix.shape[-1]
    columns = columns if 0 < columns < k else k
    return padded(matrix, columns=columns).unflatten(-1, (-(-k // columns), columns))
