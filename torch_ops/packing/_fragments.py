"""Puts codes in the order in which wgmma takes them from registers, and back.

Within a strip's k-tile, an element's row is `8 lower + quad` and its column is
`16 step + 8 right + thread * 2 + half`. FragmentIndex in core/gemm/packed_layout.h has
`lane = 4 quad + thread` and `pair = 2 right + lower`.
"""

import torch
from torch import Tensor

from torch_ops.packing._chunks import STRIP_ROWS, padded
from torch_ops.packing._layout import TILE_COLUMNS

_SIZES = {"lower": 2, "quad": 8, "step": 4, "right": 2, "thread": 4, "half": 2}
_MATRIX = "strip lower quad tile step right thread half"
_BYTES = "strip tile lower quad thread step right half"
_BY_PAIR = "right lower strip tile quad thread step half"
_BY_LANE = "strip tile quad thread step right lower half"

# For each pair: where an e2m1 code's magnitude starts in 16 bits, and where its sign is.
_MX_BITS = ((6, 15), (3, 12), (9, 14), (0, 13))


def arrange(encoding: str, codes: Tensor) -> Tensor:
    """`[rows, K]` codes as `[strips, bytes]`."""
    codes = padded(codes, STRIP_ROWS, TILE_COLUMNS)
    strips = len(codes) // STRIP_ROWS
    if encoding in ("fp8", "int8"):
        return _swizzled(_reordered(codes, strips, _MATRIX, _BYTES)).view(strips, -1)
    pairs = _reordered(codes, strips, _MATRIX, _BY_PAIR).view(4, strips, -1)
    if encoding == "int4":
        halves = torch.stack([pairs[0] | pairs[1] << 4, pairs[2] | pairs[3] << 4], dim=-1)
        return halves.flatten(1)
    halves = torch.zeros_like(pairs[0], dtype=torch.int16)
    for pair, (magnitude_bit, sign_bit) in zip(pairs.short(), _MX_BITS, strict=True):
        halves |= (pair & 7) << magnitude_bit | pair >> 3 << sign_bit
    return halves.view(torch.uint8)


def as_matrix(encoding: str, arranged: Tensor) -> Tensor:
    """Undoes `arrange`, but keeps its padding."""
    strips = len(arranged)
    if encoding in ("fp8", "int8"):
        codes = _reordered(_swizzled(arranged), strips, _BYTES, _MATRIX)
        return codes.view(strips * STRIP_ROWS, -1)
    halves = arranged.view(torch.int16)
    if encoding == "int4":
        pairs = [(halves >> 4 * pair & 15).byte() for pair in range(4)]
    else:
        pairs = [(halves >> low & 7 | (halves >> sign & 1) << 3).byte() for low, sign in _MX_BITS]
    return _reordered(torch.stack(pairs), strips, _BY_PAIR, _MATRIX).view(strips * STRIP_ROWS, -1)


def arrange_lossless(low_bytes: Tensor, high_bytes: Tensor) -> Tensor:
    """`[strips, bytes]` from two `[rows, K]`. High bytes have only bits 7 and 0 to 2."""
    strips = -(-len(low_bytes) // STRIP_ROWS)
    low, high = (
        _reordered(padded(each, STRIP_ROWS, TILE_COLUMNS), strips, _MATRIX, _BY_LANE)
        for each in (low_bytes, high_bytes)
    )
    # A word for pairs 0 and 1, and one for pairs 2 and 3, which is rotated right by 4.
    first, second = high.view(-1, 32, 4, 2, 4).unbind(dim=3)
    third_vector = first | second >> 4 | second.roll(-1, dims=-1) << 4
    vectors = [*low.view(-1, 32, 2, 16).unbind(dim=2), third_vector.flatten(-2)]
    return torch.stack(vectors, dim=1).view(strips, -1)


def escape_positions(rows: Tensor, columns: Tensor) -> Tensor:
    """The position within its k-tile of each of these elements."""
    step = columns % TILE_COLUMNS // 16
    lane = rows % 8 * 4 + columns % 8 // 2
    pair = columns % 16 // 8 * 2 + rows % STRIP_ROWS // 8
    return (4 * step + pair) << 6 | lane << 1 | columns % 2


def _swizzled(vectors: Tensor) -> Tensor:
    """Swaps the lanes of 8-bit codes as lane_offset does, which is its own inverse."""
    lanes = torch.arange(32, device=vectors.device)
    return vectors.reshape(-1, 32, 16)[:, lanes ^ lanes >> 3]


def _reordered(tensor: Tensor, strips: int, before: str, after: str) -> Tensor:
    sizes = {**_SIZES, "strip": strips, "tile": -1}
    names = before.split()
    split = tensor.reshape([sizes[name] for name in names])
    return split.permute([names.index(name) for name in after.split()]).contiguous()
