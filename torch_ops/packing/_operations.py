"""Aliases and copies of a packed weight, and the few ways in which PyTorch may read one."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from torch_ops.packing._contents import Contents
from torch_ops.packing._tracing import is_traced
from torch_ops.packing._weight import PackedWeight, check_dtype, implements, overrides, refusal

aten = torch.ops.aten


# Aliases.


def view_of(weight: Tensor, contents: Contents, is_transposed: bool) -> PackedWeight:
    # Autograd gives a view its base's version counter, which an inference tensor cannot take.
    with torch.inference_mode(weight.is_inference()):
        return PackedWeight(contents, is_transposed)


@implements(aten.detach.default, aten.alias.default)
def alias(weight: PackedWeight) -> PackedWeight:
    return view_of(weight, weight._contents, weight._is_transposed)


@implements(aten.permute.default)
def _permute(weight: PackedWeight, dims: list[int]) -> PackedWeight:
    *stack, rows, columns = (dim % weight.dim() for dim in dims)
    if [*stack, *sorted((rows, columns))] != [*range(weight.dim())]:
        raise refusal(f"the order of dimensions {dims}")
    return view_of(weight, weight._contents, weight._is_transposed != (rows > columns))


@implements(aten.transpose.int)
def transpose(weight: PackedWeight, first: int = -2, second: int = -1) -> PackedWeight:
    dims = [*range(weight.dim())]
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(weight, dims)


@implements(aten.t.default)
def _t(weight: PackedWeight) -> PackedWeight:
    if weight.dim() != 2:
        raise RuntimeError(f"t() expects a tensor with 2 dimensions, got {[*weight.shape]}")
    return transpose(weight)


@implements(aten.view.default, aten._unsafe_view.default)
def _view(weight: PackedWeight, shape: list[int]) -> PackedWeight:
    if torch.empty(weight.shape, device="meta").view(shape).shape != weight.shape:
        raise refusal(f"a change of shape from {[*weight.shape]} to {shape}")
    return alias(weight)


@overrides(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(weight: PackedWeight, value: Tensor) -> None:
    if not isinstance(value, PackedWeight):
        raise refusal("a dense tensor as its .data (copy_ would pack that)")
    with torch._C.DisableTorchFunctionSubclass():
        weight.data = value
    weight._contents, weight._is_transposed = value._contents, value._is_transposed


def _can_be_data_of(target: Tensor, value: Tensor) -> bool:
    """`dense.data = packed` would leave a plain tensor without memory."""
    if isinstance(value, PackedWeight) and not isinstance(target, PackedWeight):
        return False
    return bool(aten._has_compatible_shallow_copy_type.default.decompose(target, value))


# The setter of `.data` checks its value only with this op, which never reaches __torch_dispatch__.
# So it is overridden at a dispatch key that only tensor subclasses and dispatch modes have.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _can_be_data_of, "PythonTLSSnapshot")


@overrides(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _stay_frozen(weight: PackedWeight, requires_grad: bool = True) -> Tensor:
    """Only warns, since `nn.Parameter` asks for gradients by default, as does unfreezing."""
    if isinstance(weight, torch.nn.Parameter):  # Not yet so for the one that Module.to makes.
        weight._contents.trains_if_unpacked = requires_grad
    if requires_grad:
        message = "PackedWeight: it has no gradient, so requires_grad stays False"
        warnings.warn(f"{message}. Its .unpack() can be trained.", stacklevel=3)
    return weight


# Copies.


@implements(aten.clone.default)
def _clone(weight: PackedWeight, memory_format: torch.memory_format | None = None) -> Tensor:
    return _to_copy(weight, memory_format=memory_format)


@implements(aten._to_copy.default)
def _to_copy(weight: PackedWeight, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    _check_options(weight, dtype, options)
    contents = weight._contents
    # The Hopper kernel takes 16-bit scales only in x's own dtype.
    scale_dtype = contents.layout and contents.layout.group_scale
    if {dtype, scale_dtype} == {torch.float16, torch.bfloat16} and not is_traced(contents.data):
        contents = Contents.encode(contents.decode(), dtype or weight.dtype)
        contents.trains_if_unpacked = weight._contents.trains_if_unpacked
    contents = contents.with_data(aten._to_copy.default(contents.data, **options), dtype)
    return PackedWeight(contents, weight._is_transposed)


@implements(aten.empty_like.default)
def _empty_like(weight: PackedWeight, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    _check_options(weight, dtype, options)
    data = torch.zeros_like(weight._data, **options)  # Not all bytes make a valid weight.
    return PackedWeight(weight._contents.with_data(data, dtype), weight._is_transposed)


def _check_options(weight: PackedWeight, dtype: torch.dtype | None, options: Any) -> None:
    check_dtype("PackedWeight.to", weight.format, dtype or weight.dtype)
    if weight._is_transposed and options.get("memory_format") == torch.contiguous_format:
        raise refusal("a contiguous copy of its transpose")


@implements(aten._pin_memory.default)
def _pin_memory(weight: PackedWeight, device: object = None) -> Tensor:
    contents = weight._contents.with_data(weight._data.pin_memory())
    return PackedWeight(contents, weight._is_transposed)


@implements(aten.is_pinned.default)
def _is_pinned(weight: PackedWeight, device: object = None) -> bool:
    return weight._data.is_pinned()


@implements(aten.record_stream.default)
def _record_stream(weight: PackedWeight, stream: torch.Stream) -> None:
    weight._data.record_stream(stream)


@overrides(Tensor.share_memory_)
def _share_memory(weight: PackedWeight) -> Tensor:
    weight._data.share_memory_()
    return weight


@overrides(Tensor.is_shared)
def _is_shared(weight: PackedWeight) -> bool:
    return bool(weight._data.is_shared())


# Reading.


def _new_tensor(operator: Any, weight: PackedWeight, size: Any, *args: Any, **kwargs: Any) -> Any:
    """`new_empty` and the like refuse the weight's or a shard's shape, which FSDP asks for."""
    is_alike = len(size) == weight.dim() and all(size) and kwargs.get("dtype") is None
    if is_alike and sum(bool(new != own) for new, own in zip(size, weight.shape, strict=True)) < 2:
        raise refusal(
            f"{operator} in its own shape or a shard's, as in FSDP (pass packed weights to "
            "fully_shard as ignored_params)"
        )
    return operator(weight._data.new_empty(0, dtype=weight.dtype), size, *args, **kwargs)


for _new in (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full):
    implements(_new.default)(functools.partial(_new_tensor, _new.default))


@implements(aten.equal.default)
def _equal(first: Tensor, second: Tensor) -> bool:
    dense = [each.unpack() if isinstance(each, PackedWeight) else each for each in (first, second)]
    return torch.equal(*dense)


@overrides(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
def _export_values(*args: object, **kwargs: object) -> None:
    raise refusal("handing its values to another library")


@overrides(Tensor.storage)
def _storage(weight: PackedWeight) -> None:
    """safetensors ends up here, and would swallow a NotImplementedError."""
    raise RuntimeError(
        "PackedWeight has no dense storage, which safetensors needs. Call .unpack() first, or use "
        "torch.save. save_pretrained works for a model that torch_ops.nn has packed or loaded."
    )
