"""Plain codes and scales: what lies between a user's tensors and the layout in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops import _ops
from torch_ops.packing._chunks import chunks
from torch_ops.packing._scheme import (
    SMALLEST_GROUP,
    WHOLE,
    Format,
    Scheme,
    count_groups,
    infer_group_size,
    parse_group_size,
)
from torch_ops.packing._tracing import has_values

_OP = "PackedWeight.from_codes"
_CODE_DTYPES = {
    "fp8": (torch.float8_e4m3fn,),
    "int8": (torch.int8, torch.uint8),
    "int4": (torch.int8, torch.uint8),
    "mxfp4": (torch.uint8, torch.float4_e2m1fn_x2),
}
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Codes(NamedTuple):
    """A lossy weight. Every row has scales of its own, even if a block's rows all have the same."""

    scheme: Scheme
    codes: Tensor  # [..., N, K] bytes. Integers are unsigned.
    scales: Tensor  # [..., N, groups] in float32, or mxfp4's exponents as bytes.
    zero_points: Tensor | None  # [..., N, groups] bytes.
    group_indices: Tensor | None = None  # [K]: each column's group, unless they are adjacent.


def check_tensor(op: str, name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: expected a tensor as {name}, got {type(value).__name__}")
    if hasattr(value, "__tensor_flatten__"):  # Such as a DTensor.
        raise TypeError(f"{op}: expected a plain tensor as {name}, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise ValueError(f"{op}: expected a dense tensor as {name}, got a sparse or nested one")
    if value.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise ValueError(f"{op}: expected {name} in {expected}, got {value.dtype}")
    if type(value) in (Tensor, torch.nn.Parameter):
        _ops.check_storage(op, name, value)
    return value.detach()


def check_matrices(op: str, name: str, tensor: Tensor) -> None:
    if tensor.dim() not in (2, 3):
        raise ValueError(
            f"{op}: expected {name} of shape [N, K] or [E, N, K], got {[*tensor.shape]}"
        )


def repeated(tensor: Tensor, dim: int, times: int, size: int) -> Tensor:
    """Each element `times` over, cut off at `size`."""
    if times == 1:
        return tensor
    positions = torch.arange(size, device=tensor.device)
    return tensor.index_select(dim, positions // (max(size, 1) if times == WHOLE else times))


def first_of_each(tensor: Tensor, dim: int, times: int) -> Tensor:
    """Undoes `repeated`."""
    size = tensor.shape[dim]
    if times == WHOLE and size == 0:
        return tensor.sum(dim, keepdim=True, dtype=tensor.dtype)  # Nothing kept it, so it is zero.
    return tensor.movedim(dim, 0)[:: size if times == WHOLE else times].movedim(0, dim)


def join_nibbles(codes: Tensor) -> Tensor:
    """Two codes to a byte, with the even column in the low nibble."""
    joined = codes[..., ::2].clone(memory_format=torch.contiguous_format)
    joined[..., : codes.shape[-1] // 2].add_(codes[..., 1::2], alpha=16)
    return joined


def split_nibbles(joined: Tensor) -> Tensor:
    return torch.stack([joined & 15, joined >> 4], dim=-1).flatten(-2)


def from_tensors(
    format: Format,
    codes: object,
    scales: object,
    zero_points: object,
    group_size: object,
    group_indices: object = None,
) -> Codes:
    """Checks `from_codes`' arguments, and converts them to `Codes`."""
    codes = check_tensor(_OP, f"{format} codes", codes, _CODE_DTYPES[format])
    check_matrices(_OP, "codes", codes)
    scale_dtypes = (*((torch.uint8,) if format == "mxfp4" else FLOATS), torch.float8_e8m0fnu)
    scales = check_tensor(_OP, f"{format} scales", scales, scale_dtypes)
    scales = _as_matrices("scales", scales, codes)
    if format == "mxfp4":
        codes = _one_code_to_a_byte(codes, groups=scales.shape[-1])

    *stack, n, k = codes.shape
    if group_size is None and format != "mxfp4":
        group = infer_group_size(_OP, n, k, (scales.shape[-2], scales.shape[-1]))
    else:
        group = parse_group_size(_OP, format, group_size, k)
    scheme = Scheme(format, *group, zero_points is not None, codes.dtype, scales.dtype)

    def for_each_row(name: str, tensor: Tensor) -> Tensor:
        if [*tensor.shape] != (expected := [*stack, *scheme.scale_shape(n, k)]):
            raise ValueError(
                f"{_OP}: expected {name} of shape {expected} for codes of shape {[*codes.shape]} "
                f"with group_size={scheme.group_size}, got {[*tensor.shape]}"
            )
        return repeated(tensor, -2, scheme.group_rows, n)

    if zero_points is not None:
        if not scheme.middle_code:
            raise ValueError(f"{_OP}: expected no zero_points for {format}, got some")
        zero_points = check_tensor(_OP, "zero_points", zero_points, _INTEGERS)
        zero_points = _unsigned("zero_points", zero_points, scheme)
        zero_points = for_each_row("zero_points", _as_matrices("zero_points", zero_points, codes))
    scales = for_each_row("scales", _plain_scales(scales, format))
    scattered = None if group_indices is None else _if_scattered(group_indices, codes, scheme)
    return Codes(scheme, _plain_codes(codes, scheme), scales, zero_points, scattered)


def to_tensors(plain: Codes) -> tuple[Tensor, Tensor, Tensor | None]:
    """Undoes `from_tensors`. It may overwrite `plain`."""
    scheme, codes, scales, zero_points, _ = plain

    def as_given(unsigned: Tensor) -> Tensor:
        offset = scheme.middle_code if scheme.code_dtype == torch.int8 else 0
        return unsigned.sub_(offset).view(scheme.code_dtype)

    def compact(tensor: Tensor) -> Tensor:
        firsts = first_of_each(tensor, -2, scheme.group_rows)
        return firsts.clone(memory_format=torch.contiguous_format)

    scales = compact(scales)
    convert = scales.view if scheme.format == "mxfp4" else scales.to
    zero_points = None if zero_points is None else as_given(compact(zero_points))
    return as_given(codes), convert(scheme.scale_dtype), zero_points


def _as_matrices(name: str, tensor: Tensor, codes: Tensor) -> Tensor:
    """Adds the trailing dimensions of size 1 that per-matrix or per-row values may lack."""
    if tensor.device != codes.device:
        raise ValueError(f"{_OP}: expected {name} on {codes.device}, got {tensor.device}")
    return tensor.reshape([*tensor.shape, *[1] * (codes.dim() - tensor.dim())])


def _if_scattered(group_indices: object, codes: Tensor, scheme: Scheme) -> Tensor | None:
    """The checked group indices, or None if each group's columns are adjacent anyway."""
    indices = check_tensor(_OP, "group_indices", group_indices, _INTEGERS)
    if codes.dim() != 2 or indices.shape != codes.shape[1:] or indices.device != codes.device:
        raise ValueError(
            f"{_OP}: expected group_indices of shape [K] for [N, K] codes on their device, got "
            f"{[*indices.shape]} on {indices.device} for {[*codes.shape]} on {codes.device}"
        )
    if not has_values(indices):
        return indices
    size = max(len(indices), 1) if scheme.group_columns == WHOLE else scheme.group_columns
    adjacent = torch.arange(len(indices), device=indices.device) // size
    if torch.equal(indices, adjacent):
        return None
    if not torch.equal(indices.sort().values, adjacent):
        raise ValueError(
            f"{_OP}: expected group_indices that give each group {size} columns, and the last one "
            "the rest"
        )
    return indices


def _one_code_to_a_byte(codes: Tensor, groups: int) -> Tensor:
    columns = codes.shape[-1]
    is_joined = codes.dtype != torch.uint8
    codes = codes.view(torch.uint8)
    if not is_joined and count_groups(2 * columns, SMALLEST_GROUP) == groups:
        # Up to 16 bytes make one group either way, and only their values can tell.
        fits_as_it_is = count_groups(columns, SMALLEST_GROUP) == groups
        is_joined = not fits_as_it_is or (has_values(codes) and bool((codes > 15).any()))
    return split_nibbles(codes) if is_joined else codes


def _check_range(name: str, tensor: Tensor, low: int, high: int) -> None:
    if tensor.numel() and has_values(tensor):
        least, most = torch.stack([tensor.amin(), tensor.amax()]).tolist()
        if least < low or most > high:
            raise ValueError(f"{_OP}: expected {name} from {low} to {high}, got {least} to {most}")


def _unsigned(name: str, integers: Tensor, scheme: Scheme) -> Tensor:
    offset = scheme.middle_code if scheme.code_dtype == torch.int8 else 0
    name = f"{name} of {'signed' if offset else 'unsigned'} {scheme.format}"
    _check_range(name, integers, -offset, 2 * scheme.middle_code - 1 - offset)
    if integers.element_size() > 1:
        return (integers + offset).to(torch.uint8)
    return integers.view(torch.uint8) + offset if offset else integers.view(torch.uint8)


def _plain_codes(codes: Tensor, scheme: Scheme) -> Tensor:
    if scheme.middle_code:
        return _unsigned("codes", codes, scheme)
    codes = codes.view(torch.uint8)
    if scheme.format == "mxfp4":
        _check_range("mxfp4 codes", codes, 0, 15)
    elif any((codes[rows] & 0x7F).amax() == 0x7F for rows, _ in chunks(codes)):
        raise ValueError(f"{_OP}: expected finite fp8 codes, got NaN")
    return codes


def _plain_scales(scales: Tensor, format: Format) -> Tensor:
    if format == "mxfp4":
        _check_range("exponents (255 is NaN) as scales", scales.view(torch.uint8), 0, 254)
        return scales.view(torch.uint8)
    narrow = scales.float()
    if has_values(scales):
        if not narrow.isfinite().all():
            raise ValueError(f"{_OP}: expected finite scales, got inf or NaN")
        if scales.dtype == torch.float64 and not torch.equal(narrow.double(), scales):
            raise ValueError(f"{_OP}: expected scales that float32 holds exactly, got finer ones")
    return narrow
