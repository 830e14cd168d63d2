"""`copy_` into a packed weight, which packs the new values, and out of one."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_ops.packing._contents import Contents, Plain
from torch_ops.packing._rounding import round_to_codes
from torch_ops.packing._tracing import has_values, is_traced
from torch_ops.packing._weight import PackedWeight, check_dtype, implements, overrides

aten = torch.ops.aten


def _write(function: Any, target: Tensor, *args: object, **kwargs: object) -> Any:
    """Detaches the source, or autograd would make the packed weight a node of its graph."""
    with torch._C.DisableTorchFunctionSubclass():
        if isinstance(target, PackedWeight):
            args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        return function(target, *args, **kwargs)


for _function in (Tensor.copy_, Tensor.__setitem__, aten.copy_, aten.copy_.default):
    overrides(_function)(functools.partial(_write, _function))


@implements(aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, PackedWeight):
        assert isinstance(source, PackedWeight)
        return target.copy_(source.unpack(), non_blocking)
    contents = target._contents
    if contents.source is not None and contents.source() is not None:
        raise RuntimeError(
            "PackedWeight.copy_: a shard is a copy, so the weight that it came from would not "
            "change. Copy into that whole weight, or into the shard's .clone()."
        )
    if isinstance(source, PackedWeight) and source.shape != target.shape:
        raise RuntimeError(
            f"PackedWeight.copy_: expected a source of shape {[*target.shape]}, "
            f"got {[*source.shape]}"
        )
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=target.dtype, device=target.device)
    new = _fitted(target, source)
    # A view cannot change the scheme of the other matrices in its stack.
    if new.layout == contents.layout and (new.scheme == contents.scheme or not contents.is_view):
        contents.data.copy_(new.data, non_blocking)
        torch.autograd.graph.increment_version(contents.data)  # A backward pass may have saved it.
        contents.scheme = new.scheme
        return target
    if contents.data.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("PackedWeight.copy_: cannot change the layout in a CUDA graph")
    if has_values(contents.data):
        warnings.warn(
            f"PackedWeight.copy_: the new values do not fit the layout of {target!r}, so it moves "
            "to new memory. CUDA graphs that captured it are stale, and must be captured again.",
            stacklevel=2,
        )
    with torch.inference_mode(contents.data.is_inference()):
        contents.replace(new.data.to(contents.data.device, copy=True), new.layout, new.scheme)
    return target


def _fitted(target: PackedWeight, source: Tensor) -> Contents:
    """The source's values, in the target's layout if that can hold them.

    A packed source keeps its format, so that nothing is rounded twice.
    """
    old, device = target._contents, target.device
    plain: Plain
    if isinstance(source, PackedWeight) and source._is_transposed == target._is_transposed:
        check_dtype("PackedWeight.copy_", source.format, old.dtype)
        # A compiled graph could write the bytes, but not a new scheme.
        is_describable = source._contents.scheme == old.scheme or not is_traced(old.data)
        if source._contents.layout == old.layout and is_describable:
            return source._contents
        plain = source._contents.with_data(source._data.to(device)).decode()
    else:
        values = source.unpack() if isinstance(source, PackedWeight) else source.detach()
        values = values.to(device, old.dtype).expand(target.shape)
        plain = _rounded_like(old, values.mT if target._is_transposed else values)
    if old.layout is None and isinstance(plain, Tensor):
        return old.with_data(plain)
    return Contents.encode(plain, old.dtype, like=old.layout)


def _rounded_like(old: Contents, values: Tensor) -> Plain:
    op, scheme = "PackedWeight.copy_", old.scheme
    if scheme.format != "lossless":
        values = values.float() if values.dtype == torch.float64 else values
        group = (scheme.group_rows, scheme.group_columns)
        return round_to_codes(op, values, scheme.format, group, not scheme.has_zero_points)
    narrow = values.bfloat16()
    is_checked = values.dtype != torch.bfloat16 and has_values(values)
    if is_checked and not ((narrow == values) | values.isnan()).all():
        raise ValueError(f"{op}: expected values that bfloat16 holds for lossless, got finer ones")
    return narrow
