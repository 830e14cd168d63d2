"""What PyTorch's own functions do with a packed weight, but for sharding it."""

import functools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_ops.packing import _products
from torch_ops.packing._contents import Contents, Plain
from torch_ops.packing._rounding import round_to_codes
from torch_ops.packing._tracing import has_values, is_traced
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


# That setter asks nothing else of its value, and autograd answers before __torch_dispatch__ could.
# Only tensor subclasses and dispatch modes have this key.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _can_be_data_of, "PythonTLSSnapshot")


@overrides(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _stay_frozen(weight: PackedWeight, requires_grad: bool = True) -> Tensor:
    """Not an error, since it is `nn.Parameter`'s default and whole models are unfrozen at once."""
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


def _write(function: Any, target: Tensor, *args: object, **kwargs: object) -> Any:
    """Autograd would make the weight a node of a trainable source's graph."""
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


# Reading.


def _new_tensor(operator: Any, weight: PackedWeight, size: Any, *args: Any, **kwargs: Any) -> Any:
    """One that could hold the weight or a shard is how FSDP would expand it."""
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


@implements(aten._grouped_mm.default, aten.baddbmm.default)
def _product_of_stacks(*args: object, **kwargs: object) -> None:
    """transformers' own experts end up here, and so do peft's adapters on experts."""
    raise NotImplementedError(
        "PackedWeight does not support PyTorch's products of stacks. A model with packed experts "
        "needs torch_ops.nn.accelerate(model), and adapters on experts need them dense: pack with "
        "skip='experts', or call .unpack()."
    )


# Products.


def _operator(name: str) -> tuple[object, object]:
    packet = getattr(torch.ops.torch_ops, name)
    return packet, packet.default


for _name in ("linear", "linear_out", "gated_linear", "linear_multi"):
    overrides(*_operator(_name))(implements(*_operator(_name))(getattr(_products, _name)))


@overrides(F.linear)
@implements(aten.linear.default)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None or bias.shape == weight.shape[:1]:
        return _products.linear(input, weight, bias)
    return _products.linear(input, weight).add_(bias)  # F.linear broadcasts it.


def _written_to(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise RuntimeError(
            f"PackedWeight: expected a product's out in {result.dtype} on {result.device}, "
            f"got {out.dtype} on {out.device}"
        )
    return out.resize_(result.shape).copy_(result)


def _product(input: Tensor, other: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(other, PackedWeight):
        return _products.linear(input, other.mT, out_dtype=out_dtype)
    if other.dim() == 1:
        return _products.linear(other, input, out_dtype=out_dtype)
    return _products.linear(other.mT, input, out_dtype=out_dtype).mT.contiguous()


@overrides(torch.matmul, Tensor.matmul, Tensor.__matmul__)
@implements(aten.matmul.default)
def _matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _written_to(out, _product(input, other))


@overrides(torch.mm, Tensor.mm)
@implements(aten.mm.default)
def _mm(
    input: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    if input.dim() != 2 or mat2.dim() != 2:
        raise RuntimeError(f"mm: expected matrices, got {[*input.shape]} and {[*mat2.shape]}")
    return _written_to(out, _product(input, mat2, out_dtype))


@overrides(torch.addmm, Tensor.addmm)
@implements(aten.addmm.default)
def _addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Tensor:
    is_layer = isinstance(mat2, PackedWeight) and mat1.dim() == 2 and input.shape == mat2.shape[1:]
    if is_layer and alpha == beta == 1 and out_dtype is None:
        return _written_to(out, _products.linear(mat1, mat2.mT, input))
    product: Tensor = _mm(mat1, mat2, out_dtype) * alpha
    return _written_to(out, product if beta == 0 else product.add_(input, alpha=beta))
