"""Parts of a packed weight, and several joined into one. Both keep every code and scale."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_ops.packing._codes import Codes, repeated
from torch_ops.packing._contents import Contents, Plain, matrix_of
from torch_ops.packing._operations import alias, view_of
from torch_ops.packing._scheme import SMALLEST_GROUP, WHOLE, count_groups
from torch_ops.packing._tracing import has_values
from torch_ops.packing._weight import PackedWeight, implements, overrides, refusal

aten = torch.ops.aten

_STACK, _ROWS, _COLUMNS = -3, -2, -1


@implements(aten.slice.Tensor)
def _slice(
    weight: PackedWeight,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> PackedWeight:
    return _shards(weight, dim, [range(weight.shape[dim])[start:end:step]])[0]


@implements(aten.split.Tensor)
def _split(weight: PackedWeight, size: int, dim: int = 0) -> list[PackedWeight]:
    parts = torch.empty(weight.shape, device="meta").split(size, dim)
    return _split_with_sizes(weight, [part.shape[dim] for part in parts], dim)


@implements(aten.split_with_sizes.default)
def _split_with_sizes(weight: PackedWeight, sizes: list[int], dim: int = 0) -> list[PackedWeight]:
    torch.empty(weight.shape, device="meta").split(sizes, dim)  # For its checks.
    starts = [sum(sizes[:index]) for index in range(len(sizes) + 1)]
    return _shards(weight, dim, [*map(range, starts, starts[1:])])


@implements(aten.select.int)
def _select(weight: PackedWeight, dim: int, index: int) -> PackedWeight:
    if _axis(weight, dim) != _STACK:
        raise refusal("taking a single row or column")
    contents = weight._contents
    return _shard_of(weight, contents.view(matrix_of(weight._data, index, contents.layout)))


@implements(aten.unbind.int)
def _unbind(weight: PackedWeight, dim: int = 0) -> list[PackedWeight]:
    return [_select(weight, dim, index) for index in range(weight.shape[dim])]


@implements(aten.cat.default)
def _cat(weights: Sequence[Tensor], dim: int = 0) -> PackedWeight:
    torch.cat([torch.empty(each.shape, device="meta") for each in weights], dim)  # For its checks.
    packed = _alike("cat", weights)
    orders = {each._column_order for each in packed}
    if orders != {0} and (len(orders) > 1 or _axis(packed[0], dim) != _ROWS):
        raise refusal("cat with group_indices, but for rows that all have the same")
    plains = [each._contents.decode() for each in packed]
    joined = _joined(plains, _axis(packed[0], dim))
    return PackedWeight(Contents.encode(joined, packed[0].dtype), packed[0]._is_transposed)


@implements(aten.stack.default)
def _stack(weights: Sequence[Tensor], dim: int = 0) -> PackedWeight:
    stacked = torch.stack([torch.empty(each.shape, device="meta") for each in weights], dim)
    if stacked.dim() != 3 or dim % 3 != 0:
        raise refusal("any stack but that of matrices along dimension 0")
    packed = _alike("stack", weights)
    if any(each._column_order for each in packed):
        raise refusal("stack with group_indices")
    plains = [_indexed(each._contents.decode(), None) for each in packed]
    joined = _joined(plains, _STACK)
    return PackedWeight(Contents.encode(joined, packed[0].dtype), packed[0]._is_transposed)


def _detached(function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Detaches the shards, since as autograd's views they would keep the whole weight in memory."""
    with torch._C.DisableTorchFunctionSubclass():
        return tree_map_only(PackedWeight, Tensor.detach, function(*args, **kwargs))


overrides(Tensor.__getitem__)(functools.partial(_detached, Tensor.__getitem__))
for _name in ("narrow", "select", "unbind", "chunk", "split", "split_with_sizes", "tensor_split"):
    for _function in (getattr(Tensor, _name), getattr(torch, _name)):
        overrides(_function)(functools.partial(_detached, _function))


def _axis(weight: PackedWeight, dim: int) -> int:
    """`dim` as _STACK, _ROWS or _COLUMNS of the stored weight, before any transposition."""
    axis = range(-weight.dim(), 0)[dim]
    return _ROWS + _COLUMNS - axis if weight._is_transposed and axis != _STACK else axis


def _shard_of(weight: PackedWeight, shard: Contents) -> PackedWeight:
    whole = weight._contents.source and weight._contents.source()
    shard.source = weakref.ref(whole or weight._contents)
    return view_of(weight, shard, weight._is_transposed)


def _shards(weight: PackedWeight, dim: int, parts: list[range]) -> list[PackedWeight]:
    contents, axis = weight._contents, _axis(weight, dim)
    if parts == [range(weight.shape[dim])]:
        return [alias(weight)]
    if axis == _STACK:
        shards = [contents.view(weight._data[_as_slice(part)]) for part in parts]
    else:
        plain = contents.decode()
        shards = [Contents.encode(_part(plain, axis, part), weight.dtype) for part in parts]
    return [_shard_of(weight, shard) for shard in shards]


def _as_slice(part: range) -> slice:
    return slice(part.start, part.stop, part.step)


def _indexed(plain: Plain, index: Any) -> Plain:
    """The same index into codes, scales and zero points."""
    if not isinstance(plain, Codes):
        return plain[index]
    zero_points = None if plain.zero_points is None else plain.zero_points[index]
    return plain._replace(
        codes=plain.codes[index], scales=plain.scales[index], zero_points=zero_points
    )


def _part(plain: Plain, axis: int, part: range) -> Plain:
    if not isinstance(plain, Codes):
        return plain[..., _as_slice(part), :] if axis == _ROWS else plain[..., _as_slice(part)]
    scheme = plain.scheme
    if axis == _ROWS:
        if scheme.group_rows != WHOLE:
            rows = math.gcd(scheme.group_rows, part.start) if part.step == 1 else 1
            plain = plain._replace(scheme=scheme._replace(group_rows=rows))
        return _indexed(plain, (..., _as_slice(part), slice(None)))

    if plain.group_indices is not None:
        raise refusal("a shard of its columns while it has group_indices")
    columns = scheme.group_columns
    if columns == WHOLE:
        return plain._replace(codes=plain.codes[..., _as_slice(part)])
    start = part.start if part else 0
    if part.step != 1 or start % SMALLEST_GROUP:
        raise refusal(
            f"columns {part.start}:{part.stop}:{part.step}: with groups, a shard's columns must be "
            f"adjacent and start at a multiple of {SMALLEST_GROUP}"
        )
    columns = math.gcd(columns, start)
    scheme, codes, scales, zero_points, _ = regrouped(plain, columns)
    groups = slice(start // columns, start // columns + count_groups(len(part), columns))
    zero_points = None if zero_points is None else zero_points[..., groups]
    return Codes(scheme, codes[..., _as_slice(part)], scales[..., groups], zero_points)


def regrouped(plain: Codes, columns: int) -> Codes:
    """The same values in groups of `columns`, which must divide the present group size."""
    scheme, codes, scales, zero_points, _ = plain
    if columns == scheme.group_columns:
        return plain
    times = WHOLE if scheme.group_columns == WHOLE else scheme.group_columns // columns
    groups = count_groups(codes.shape[-1], columns)
    zero_points = None if zero_points is None else repeated(zero_points, -1, times, groups)
    scheme = scheme._replace(group_columns=columns)
    return Codes(scheme, codes, repeated(scales, -1, times, groups), zero_points)


def stacked(matrices: Iterable[Sequence[Codes]]) -> Codes:
    """A stack of matrices, each of which is its parts' rows one after the other."""
    joined = _joined([_indexed(_joined([*parts], _ROWS), None) for parts in matrices], _STACK)
    assert isinstance(joined, Codes)
    return joined


def unstacked(stack: Codes, parts: int) -> list[list[Codes]]:
    """Undoes `stacked`, for parts of one height. They all get one scheme."""
    rows = stack.codes.shape[_ROWS] // parts
    if parts > 1 and stack.scheme.group_rows != WHOLE:
        scheme = stack.scheme._replace(group_rows=math.gcd(stack.scheme.group_rows, rows))
        stack = stack._replace(scheme=scheme)
    return [
        [
            cast(Codes, _indexed(stack, (matrix, slice(part * rows, (part + 1) * rows))))
            for part in range(parts)
        ]
        for matrix in range(len(stack.codes))
    ]


def _alike(op: str, weights: Sequence[Tensor]) -> list[PackedWeight]:
    packed = [each for each in weights if isinstance(each, PackedWeight)]
    kinds = {(each.format, each.dtype, each.device, each._is_transposed) for each in packed}
    if len(packed) != len(weights) or len(kinds) != 1:
        raise refusal(f"{op} with a dense tensor, or with another format, dtype or device")
    return packed


def _joined(plains: list[Plain], axis: int) -> Plain:
    parts = [each for each in plains if isinstance(each, Codes)]
    if not parts:
        return torch.cat([each for each in plains if isinstance(each, Tensor)], axis)
    parts = [each for each in parts if each.codes.shape[axis]] or parts[:1]
    first = parts[0]

    def common(extents: list[int], dim: int) -> int:
        """The largest extent of groups that cross no part's border, nor any group's."""
        borders = [each.codes.shape[dim] for each in parts[:-1]] if dim == axis else []
        return math.gcd(*(each for each in extents if each != WHOLE), *borders) or WHOLE

    rows = common([each.scheme.group_rows for each in parts], _ROWS)
    columns = common([each.scheme.group_columns for each in parts], _COLUMNS)
    is_whole_row = all(each.scheme.group_columns == WHOLE for each in parts)
    if axis == _COLUMNS and is_whole_row and all(_has_same_scales(first, each) for each in parts):
        codes = torch.cat([each.codes for each in parts], axis)
        return first._replace(codes=codes)  # Shards of the same rows, joined again.
    if columns != WHOLE and columns % SMALLEST_GROUP:
        raise refusal("cat along columns where a part does not start at a multiple of 32")

    parts = [regrouped(each, columns) for each in parts]
    has_zero_points = any(each.zero_points is not None for each in parts)
    is_one_dtype = len({each.scheme.scale_dtype for each in parts}) == 1
    scheme = first.scheme._replace(
        group_rows=rows,
        group_columns=columns,
        has_zero_points=has_zero_points,
        scale_dtype=first.scheme.scale_dtype if is_one_dtype else first.scales.dtype,
    )
    return Codes(
        scheme,
        torch.cat([each.codes for each in parts], axis),
        torch.cat([each.scales for each in parts], axis),
        torch.cat([_zero_points(each) for each in parts], axis) if has_zero_points else None,
        first.group_indices,
    )


def _zero_points(plain: Codes) -> Tensor:
    if plain.zero_points is not None:
        return plain.zero_points
    return torch.full_like(plain.scales, plain.scheme.middle_code, dtype=torch.uint8)


def _has_same_scales(first: Codes, second: Codes) -> bool:
    if first.scheme != second.scheme or not has_values(first.scales):
        return first.scheme == second.scheme
    same_zero_points = torch.equal(_zero_points(first), _zero_points(second))
    return same_zero_points and torch.equal(first.scales, second.scales)
