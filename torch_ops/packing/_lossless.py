"""bfloat16 in 12 bits.

A value's high byte has its sign and seven bits of exponent. Nearly all of a row's lie in a window
of eight, so three bits and the row's base stand for those seven. The other values are escapes.
"""

import math

import torch
from torch import Tensor

from torch_ops.packing._chunks import STRIP_ROWS, chunks
from torch_ops.packing._fragments import arrange_lossless, escape_positions
from torch_ops.packing._layout import SPAN_TILES, TILE_COLUMNS, Layout
from torch_ops.packing._tracing import has_values

_WINDOW = 8
_POSITION_BITS = 15

# Each escape slows a product down. This just admits bfloat16 randn on the CPU, with 0.6% of zeros.
_MOST_ESCAPES = 0.007
_LEAST_SAVING = 0.1
# Escape slots for each column of a strip, so that copy_ usually keeps the layout. They cost 0.06
# bits a weight.
_SPARE_ESCAPES = 0.03


def encode(weight: Tensor, like: Layout | None = None) -> tuple[Tensor, Layout] | None:
    """None for a weight that is better left at 16 bits. Takes the layout `like` if it fits."""
    bases, escapes = choose_bases(weight)
    if weight.numel() == 0 or escapes > _MOST_ESCAPES * weight.numel():
        return None
    most_bytes = (1 - _LEAST_SAVING) * 2 * weight.shape[-2] * weight.shape[-1]
    return encode_with_bases(weight, bases, like, most_bytes)


def choose_bases(weight: Tensor) -> tuple[Tensor, int]:
    """The base of each row that leaves it the fewest escapes, and how many they are in all."""
    bases = torch.zeros(weight.shape[:-1], dtype=torch.uint8, device=weight.device)
    inside = torch.zeros((), dtype=torch.int64, device=weight.device)
    for rows, _ in chunks(weight):
        exponents = (_bytes_of(weight[rows])[1] & 0x7F).long()
        counts = torch.zeros(len(exponents), 128, dtype=torch.int32, device=weight.device)
        counts.scatter_add_(1, exponents, counts.new_ones(()).expand_as(exponents))
        most, bases[rows] = counts.unfold(1, _WINDOW, 1).sum(dim=-1).max(dim=1)
        inside += most.sum()
    return bases, weight.numel() - int(inside) if has_values(weight) else 0


def encode_with_bases(
    weight: Tensor, bases: Tensor, like: Layout | None = None, most_bytes: float = math.inf
) -> tuple[Tensor, Layout] | None:
    *stack, n, k = weight.shape
    layout = Layout(n, k, "lossless")
    tables, places, words = _escapes(weight, bases, layout)
    needed = int(places.max()) + 1 if len(places) else 1
    spare = int(_SPARE_ESCAPES * k / max(layout.spans, 1))
    layout = layout._replace(escape_capacity=max(needed, spare))
    if like and like.escape_capacity >= needed:
        layout = like
    elif layout.nbytes > most_bytes:
        return None

    data = layout.allocate(tuple(stack), weight.device)
    sections = layout.sections(data)
    for rows, strips in chunks(weight):
        low, high = _bytes_of(weight[rows])
        offsets = ((high & 0x7F) - bases[rows].unsqueeze(-1)).bitwise_and_(_WINDOW - 1)
        sections.codes[strips] = arrange_lossless(low, offsets.bitwise_or_(high & 0x80))
    sections.rows.flatten(-2)[..., :n] = bases
    shape = (math.prod(stack) * layout.strips * layout.spans, layout.escape_capacity)
    escapes = torch.full(shape, -1, dtype=torch.int32, device=weight.device)
    escapes[tables, places] = words
    sections.escapes.copy_(escapes.view(torch.uint8).view(sections.escapes.shape))
    return data, layout


def _bytes_of(values: Tensor) -> tuple[Tensor, Tensor]:
    """The low and the high byte of each value."""
    both = values.contiguous().unsqueeze(-1).view(torch.uint8)
    return both[..., 0], both[..., 1]


def _escapes(weight: Tensor, bases: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Each escape's table (there is one for each strip and span), its place there, and its word."""
    found = [torch.zeros(0, dtype=torch.int64, device=weight.device)]
    strips_before = 0
    for rows, _ in chunks(weight):
        chunk = weight[rows]
        offsets = (_bytes_of(chunk)[1] & 0x7F) - bases[rows].unsqueeze(-1)  # Below 0 they wrap.
        row, column = (offsets >= _WINDOW).nonzero().unbind(dim=1)
        tile = column // TILE_COLUMNS
        table = (strips_before + row // STRIP_ROWS) * layout.spans + tile // SPAN_TILES
        position = tile % SPAN_TILES << 10 | escape_positions(row, column)
        value = chunk.view(torch.int16)[row, column].long() & 0xFFFF
        found.append((table << _POSITION_BITS | position) << 16 | value)
        strips_before += -(-len(chunk) // STRIP_ROWS)
    ordered = torch.cat(found).sort().values
    tables = ordered >> _POSITION_BITS + 16
    places = torch.arange(len(tables), device=weight.device) - torch.searchsorted(tables, tables)
    return tables, places, (ordered & (1 << _POSITION_BITS + 16) - 1).int()
