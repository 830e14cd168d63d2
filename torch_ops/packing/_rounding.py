"""Rounding a weight to the nearest values of a lossy format."""

import torch
from torch import Tensor

from torch_ops.packing._chunks import chunks, in_groups
from torch_ops.packing._codes import Codes, repeated
from torch_ops.packing._layout import power_of_two
from torch_ops.packing._scheme import Format, Scheme, count_groups
from torch_ops.packing._tracing import has_values

_LARGEST_CODE = {"fp8": 448, "int8": 127, "int4": 7}
_CODE_DTYPE = {"fp8": torch.float8_e4m3fn, "mxfp4": torch.uint8}


def round_to_codes(
    op: str, weight: Tensor, format: Format, group: tuple[int, int], symmetric: bool
) -> Codes:
    scale_dtype = torch.uint8 if format == "mxfp4" else torch.float32
    if format == "int4" and weight.element_size() == 2:
        scale_dtype = weight.dtype
    scheme = Scheme(format, *group, not symmetric, _CODE_DTYPE.get(format, torch.int8), scale_dtype)

    below, above = _reach(weight, scheme)
    largest = torch.maximum(below, above)
    if has_values(weight) and not largest.isfinite().all():
        raise ValueError(f"{op}: expected a finite weight for {format}, got inf or NaN")

    if format == "mxfp4":  # As OCP has it: the largest power of two in a group becomes 4.
        scales = ((largest.view(torch.int32) >> 23) - 2).clamp(min=0).to(torch.uint8)
        divisors = power_of_two(scales.long() - 127)
    else:
        span = largest.double() if symmetric else below.double() + above
        steps = _LARGEST_CODE[format] if symmetric else 2 * scheme.middle_code - 1
        limit = torch.finfo(weight.dtype).max if symmetric else torch.inf
        scales = _covering_scales(span, steps, scale_dtype, limit)
        divisors = scales.masked_fill(scales == 0, 1)
    zero_points = None if symmetric else (below / divisors).round().to(torch.uint8)

    codes = torch.empty(weight.shape, dtype=torch.uint8, device=weight.device)
    for rows, _ in chunks(weight):
        scaled = in_groups(weight[rows], scheme.group_columns) / divisors[rows].unsqueeze(-1)
        if scheme.middle_code:
            zero = scheme.middle_code if zero_points is None else zero_points[rows].unsqueeze(-1)
            rounded = scaled.round_().add_(zero).clamp_(0, 2 * scheme.middle_code - 1)
        elif format == "fp8":
            rounded = scaled.clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            rounded = _nearest_e2m1(scaled)
        codes[rows] = rounded.flatten(1)[:, : weight.shape[-1]]
    return Codes(scheme, codes, scales, zero_points)


def _reach(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """How far each group goes below zero and above it, as `[..., N, groups]` in float32."""
    *stack, n, k = weight.shape
    shape = (2, *stack, n, count_groups(k, scheme.group_columns))
    reach = torch.zeros(shape, dtype=torch.float32, device=weight.device)
    for rows, _ in chunks(weight):
        least, most = in_groups(weight[rows], scheme.group_columns).aminmax(dim=-1)
        reach[0][rows], reach[1][rows] = -least, most
    reach = reach.clamp_(min=0).abs_()  # Without a negative zero.
    if scheme.group_rows != 1 and n > 0:
        blocks = in_groups(reach.mT, scheme.group_rows).amax(dim=-1).mT
        reach = repeated(blocks, -2, scheme.group_rows, n)
    return reach[0], reach[1]


def _covering_scales(span: Tensor, steps: int, dtype: torch.dtype, limit: float) -> Tensor:
    """The smallest scales in `dtype` with `steps * scale >= span`, one less if over `limit`."""
    scales = (span / steps).to(dtype)
    bits = scales.view(torch.int16 if dtype.itemsize == 2 else torch.int32)
    bits += scales.double() * steps < span
    bits -= (scales.double() * steps > limit).to(bits.dtype)
    return scales.float()


def _nearest_e2m1(values: Tensor) -> Tensor:
    """Codes count in halves up to 2, in ones up to 4 and then in twos. Ties go to even codes."""
    magnitudes = values.abs()
    codes = (magnitudes * 2).round_()
    torch.minimum(codes, magnitudes.round().add_(2), out=codes)
    torch.minimum(codes, magnitudes.mul_(0.5).round_().add_(4), out=codes)
    return codes.clamp_(max=7).to(torch.uint8).add_(values.signbit(), alpha=8)
