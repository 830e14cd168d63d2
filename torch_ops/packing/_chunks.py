"""Going through a weight a few rows at a time, so that temporaries stay small."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ops.packing._tracing import has_values

STRIP_ROWS = 16
CHUNK_ELEMENTS = 2**24

# Rows or strips of one matrix of a stack, or of the only one.
Index = tuple[int | slice, ...]


def chunks(weight: Tensor) -> Iterator[tuple[Index, Index]]:
    """For each chunk of a `[..., N, K]` tensor, the index of its rows and that of its strips."""
    *stack, n, k = weight.shape
    if k == 0 or not has_values(weight):
        return
    step = max(CHUNK_ELEMENTS // (STRIP_ROWS * k), 1)
    for matrix in itertools.product(*map(range, stack)):
        for first in range(0, -(-n // STRIP_ROWS), step):
            rows = slice(first * STRIP_ROWS, (first + step) * STRIP_ROWS)
            yield (*matrix, rows), (*matrix, slice(first, first + step))


def padded(tensor: Tensor, rows: int = 1, columns: int = 1) -> Tensor:
    """Pads the last two dimensions with zeros, to multiples of `rows` and `columns`."""
    more_rows, more_columns = -tensor.shape[-2] % rows, -tensor.shape[-1] % columns
    return F.pad(tensor, (0, more_columns, 0, more_rows)) if more_rows or more_columns else tensor


def in_groups(matrix: Tensor, columns: int) -> Tensor:
    """`[..., K]` as `[..., groups, columns]`, with zeros to fill a ragged group. -1 is all of K."""
    k = matrix.shape[-1]
    columns = columns if 0 < columns < k else k
    return torch.unflatten(padded(matrix, columns=columns), -1, (-(-k // columns), columns))
