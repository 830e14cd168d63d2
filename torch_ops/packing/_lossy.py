"""Codes and scales to the layout in memory, and back."""

import hashlib

import torch
from torch import Tensor

from torch_ops.packing._chunks import STRIP_ROWS, chunks, in_groups, padded
from torch_ops.packing._codes import Codes, first_of_each, repeated
from torch_ops.packing._fragments import arrange, as_matrix
from torch_ops.packing._layout import WHOLE_ROW, Layout, floor_log2, power_of_two
from torch_ops.packing._scheme import WHOLE, Scheme
from torch_ops.packing._tracing import has_values

_LARGEST_EXPONENT = 254


def encode(plain: Codes, dtype: torch.dtype, like: Layout | None = None) -> tuple[Tensor, Layout]:
    """The bytes and their layout. It reuses the layout `like`, if that can hold the values."""
    scheme, codes, scales, zero_points, group_indices = plain
    order = None if group_indices is None else group_indices.argsort(stable=True).int()
    if order is not None:
        codes = codes.index_select(-1, order)
    *stack, n, k = codes.shape
    layout = Layout(n, k, scheme.format)
    group_size = _stored_group_size(scheme, k)
    if group_size:
        wanted = like.group_scale if like and like.encoding == "int4" else dtype
        factors, scales = _normalised(scales, wanted if scheme.format == "int4" else None)
        layout = Layout(n, k, scheme.format, scales.dtype, scheme.has_zero_points, group_size)
        layout = layout._replace(too_wide=_too_wide(plain._replace(codes=codes)))
    else:
        factors = scales
    if order is not None:
        layout = layout._replace(column_order=_hash_of(order))
    if like and layout._replace(too_wide=layout.too_wide | like.too_wide) == like:
        layout = like

    data = layout.allocate(tuple(stack), codes.device)
    if data.numel() == 0:
        return data, layout
    if order is not None:
        layout.order(data).copy_(order)
    sections = layout.sections(data)
    for rows, strips in chunks(codes):
        sections.codes[strips] = arrange(scheme.format, codes[rows])
    sections.rows.copy_(_by_strip(factors, is_interleaved=False).squeeze(-3))
    if layout.groups:
        parts = [_by_strip(scales, is_interleaved=scales.dtype != torch.float32)]
        if zero_points is not None:
            parts.append(_by_strip(zero_points, is_interleaved=True))
        groups = torch.cat(parts, dim=-1)
        sections.groups.copy_(repeated(groups, -3, _repeats(scheme, layout), layout.groups))
    return data, layout


def decode(data: Tensor, layout: Layout, scheme: Scheme) -> Codes:
    plain = _decode_as_stored(data, layout, scheme)
    if not layout.column_order:
        return plain
    places = layout.order(data).argsort()
    group_indices = (places // scheme.group_columns).int()
    return plain._replace(codes=plain.codes.index_select(-1, places), group_indices=group_indices)


def _hash_of(order: Tensor) -> int:
    values = order.cpu().numpy().tobytes() if has_values(order) else b""
    return int.from_bytes(hashlib.sha256(values).digest()[:7], "little")


def _decode_as_stored(data: Tensor, layout: Layout, scheme: Scheme) -> Codes:
    sections = layout.sections(data)
    codes = data.new_empty((*data.shape[:-1], layout.n, layout.k))
    for rows, strips in chunks(codes):
        chunk = codes[rows]
        chunk.copy_(as_matrix(scheme.format, sections.codes[strips])[: len(chunk), : layout.k])

    factors = _by_row(sections.rows.unsqueeze(-3), torch.float32, layout.n, is_interleaved=False)
    if layout.group_scale is None:
        return Codes(scheme, codes, factors[..., : scheme.scale_shape(1, layout.k)[1]], None)
    groups = first_of_each(sections.groups, -3, _repeats(scheme, layout))
    scale_bytes = STRIP_ROWS * layout.group_scale.itemsize
    is_float32 = layout.group_scale == torch.float32
    scales = _by_row(groups[..., :scale_bytes], layout.group_scale, layout.n, not is_float32)
    if scheme.format == "mxfp4":
        scales = (scales + (floor_log2(factors) + 127 - _LARGEST_EXPONENT)).clamp(min=0).byte()
    elif not is_float32:
        scales = scales * factors
    if not scheme.has_zero_points:
        return Codes(scheme, codes, scales, None)
    zero_points = _by_row(groups[..., scale_bytes:], torch.uint8, layout.n, is_interleaved=True)
    return Codes(scheme, codes, scales, zero_points)


def _stored_group_size(scheme: Scheme, k: int) -> int:
    """The group size in memory: a power of two, or 0 if the row's factor is its only scale."""
    columns = scheme.group_columns
    if scheme.format == "mxfp4" or (columns != WHOLE and not 0 < k <= columns):
        return min(columns & -columns, WHOLE_ROW)
    return WHOLE_ROW if scheme.format == "int4" or scheme.has_zero_points else 0


def _repeats(scheme: Scheme, layout: Layout) -> int:
    """How many stored groups make one of the user's."""
    return WHOLE if layout.group_size == WHOLE_ROW else scheme.group_columns // layout.group_size


def _normalised(scales: Tensor, narrow: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """Each row's factor and its stored scales, which are in `narrow` if that loses nothing."""
    largest = _largest_in_row(scales)
    if scales.dtype == torch.uint8:
        return power_of_two(largest.long() - 127), scales + (_LARGEST_EXPONENT - largest)
    exponents = floor_log2(largest).masked_fill(largest == 0, 0)
    if narrow in (torch.float16, torch.bfloat16):
        factors = power_of_two(exponents - (15 if narrow == torch.float16 else 0))
        stored = (scales / factors).to(narrow)
        is_exact = (scales.to(narrow) == scales) & (stored * factors == scales)
        is_normal = factors >= torch.finfo(torch.float32).tiny
        if not has_values(scales) or (is_exact & is_normal).all():
            return factors, stored
    return power_of_two(exponents.clamp(-100, 100)), scales


def _largest_in_row(scales: Tensor) -> Tensor:
    if scales.shape[-1] == 0:
        return scales.new_zeros((*scales.shape[:-1], 1))
    return scales.abs().amax(dim=-1, keepdim=True)


def _too_wide(plain: Codes) -> int:
    """A mask of x's dtypes (1: float16, 2: bfloat16) that cannot hold a row's range of scales.

    The Hopper kernel applies group scales in x's dtype, and would lose the smallest ones.
    """
    scheme, codes, scales, zero_points, _ = plain
    if scales.numel() == 0 or not has_values(scales):
        return 0
    is_exponent = scales.dtype == torch.uint8
    magnitudes = power_of_two(scales.long() - 127) if is_exponent else scales.abs()
    largest = _largest_in_row(magnitudes).double()  # It sets the factor, even if it scales zeros.

    def mask() -> int:
        ratio = largest / magnitudes.masked_fill(magnitudes == 0, torch.inf).amin(-1, keepdim=True)
        # Below 2, float16 itself could hold no more of the row.
        return int(((ratio > 2.0**20) & (largest >= 2)).any() + 2 * (ratio > 2.0**100).any())

    if not mask():
        return 0
    # Groups of zeros lose nothing, and often have the smallest scale that there is.
    for rows, _ in chunks(codes):
        if scheme.middle_code:
            zero = scheme.middle_code if zero_points is None else zero_points[rows]
            if isinstance(zero, Tensor):
                zero = repeated(zero, -1, scheme.group_columns, codes.shape[-1])
            values = codes[rows] ^ zero
        else:
            values = codes[rows] & (7 if is_exponent else 0x7F)
        magnitudes[rows] *= in_groups(values, scheme.group_columns).amax(dim=-1) != 0
    return mask()


def _by_strip(values: Tensor, is_interleaved: bool) -> Tensor:
    """`[..., N, groups]` as `[..., groups, strips, bytes]`. Interleaved rows go 0, 8, 1, 9, ..."""
    halves = torch.unflatten(padded(values, rows=STRIP_ROWS).mT, -1, (-1, 2, 8))
    return (halves.mT if is_interleaved else halves).flatten(-2).contiguous().view(torch.uint8)


def _by_row(strips: Tensor, dtype: torch.dtype, n: int, is_interleaved: bool) -> Tensor:
    """Undoes `_by_strip`."""
    values = strips.clone(memory_format=torch.contiguous_format).view(dtype)
    if is_interleaved:
        values = values.unflatten(-1, (8, 2)).mT.flatten(-2)
    return values.flatten(-2)[..., :n].mT
