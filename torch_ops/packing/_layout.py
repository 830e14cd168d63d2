"""The sections of a packed weight's bytes. core/gemm/packed_layout.h is the specification."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops.packing._chunks import STRIP_ROWS

VERSION = 1
TILE_COLUMNS = 64
SPAN_TILES = 32
WHOLE_ROW = 2**30
_ALIGNMENT_BYTES = 256

# In the order of WeightEncoding and GroupScale.
_ENCODINGS = ("dense", "lossless", "fp8", "int8", "int4", "mxfp4")
_GROUP_SCALES = (None, torch.uint8, torch.float16, torch.bfloat16, torch.float32)
_CODE_BITS = {"lossless": 12, "fp8": 8, "int8": 8, "int4": 4, "mxfp4": 4}


class Sections(NamedTuple):
    """Views of a weight's bytes, each `[..., strips, the bytes of one strip]`."""

    codes: Tensor
    groups: Tensor  # With a dimension for the groups before that of the strips.
    rows: Tensor
    escapes: Tensor


class Layout(NamedTuple):
    n: int
    k: int
    encoding: str
    group_scale: torch.dtype | None = None
    has_zero_points: bool = False
    group_size: int = 0
    too_wide: int = 0  # Bit 0 for float16 x and bit 1 for bfloat16 x: see _lossy._too_wide.
    escape_capacity: int = 0
    # If the columns are stored sorted by group, their order follows the sections as K int32s, and
    # this is its hash, so that the host can tell whether two layers share it. Otherwise it is 0.
    column_order: int = 0

    @staticmethod
    def of_operands(data: Tensor, format: Sequence[int]) -> "Layout":
        _, n, k, encoding, group_scale, has_zero_points, group_size, too_wide = format
        kinds = (_ENCODINGS[encoding], _GROUP_SCALES[group_scale])
        layout = Layout(n, k, *kinds, bool(has_zero_points), group_size, too_wide)
        tables = max(layout.strips * layout.spans, 1)
        return layout._replace(escape_capacity=(len(data) - layout.nbytes) // (4 * tables))

    @property
    def operator_format(self) -> tuple[int, ...]:
        """The `format` argument of the operators."""
        kinds = (_ENCODINGS.index(self.encoding), _GROUP_SCALES.index(self.group_scale))
        groups = (int(self.has_zero_points), self.group_size)
        return (VERSION, self.n, self.k, *kinds, *groups, self.too_wide)

    @property
    def strips(self) -> int:
        return -(-self.n // STRIP_ROWS)

    @property
    def k_tiles(self) -> int:
        return -(-self.k // TILE_COLUMNS)

    @property
    def spans(self) -> int:
        return -(-self.k_tiles // SPAN_TILES)

    @property
    def groups(self) -> int:
        return -(-self.k // self.group_size) if self.group_size else 0

    @property
    def nbytes(self) -> int:
        """The size of one matrix."""
        return self.operator_bytes + (4 * self.k if self.column_order else 0)

    @property
    def operator_bytes(self) -> int:
        """The size without the column order, which the operators do not know of."""
        start, shape = self._extents()[-1]
        return start + math.prod(shape)

    def allocate(self, stack: tuple[int, ...], device: torch.device) -> Tensor:
        """Zeros for one matrix, or for a stack in which each starts as aligned as the first."""
        nbytes = _aligned(self.nbytes) if stack else self.nbytes
        return torch.zeros((*stack, nbytes), dtype=torch.uint8, device=device)

    def sections(self, data: Tensor) -> Sections:
        views = (
            data.narrow(-1, start, math.prod(shape)).unflatten(-1, shape)
            for start, shape in self._extents()
        )
        return Sections(*views)

    def order(self, data: Tensor) -> Tensor:
        """Which of the weight's columns each stored one is."""
        return data[self.operator_bytes :].view(torch.int32)

    def _extents(self) -> list[tuple[int, tuple[int, ...]]]:
        """Each section's offset and shape."""
        k_tile_bytes = STRIP_ROWS * TILE_COLUMNS * _CODE_BITS[self.encoding] // 8
        scale_bytes = self.group_scale.itemsize if self.group_scale else 0
        codes = (self.strips, self.k_tiles * k_tile_bytes)
        groups = (self.groups, self.strips, STRIP_ROWS * (scale_bytes + self.has_zero_points))
        rows = (self.strips, STRIP_ROWS * (1 if self.encoding == "lossless" else 4))
        escapes = (self.strips, self.spans * self.escape_capacity * 4)
        groups_offset = math.prod(codes)
        rows_offset = groups_offset + _aligned(math.prod(groups))
        escapes_offset = rows_offset + math.prod(rows)
        return [(0, codes), (groups_offset, groups), (rows_offset, rows), (escapes_offset, escapes)]


def power_of_two(exponents: Tensor) -> Tensor:
    """`2 ** exponents` in float32. It is exact on every device, which `exp2` need not be."""
    return ((exponents + 1023) << 52).view(torch.float64).float()


def floor_log2(magnitudes: Tensor) -> Tensor:
    return (magnitudes.double().view(torch.int64) >> 52) - 1023


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT_BYTES
