"""The tensor subclass that stands for a packed weight, and the two ways to make one."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from torch_ops.packing import _saving
from torch_ops.packing._codes import (
    FLOATS,
    Codes,
    check_matrices,
    check_tensor,
    from_tensors,
    to_tensors,
)
from torch_ops.packing._contents import Contents, unpack
from torch_ops.packing._layout import Layout
from torch_ops.packing._rounding import round_to_codes
from torch_ops.packing._scheme import Format, GroupSize, Scheme, check_format, parse_group_size
from torch_ops.packing._tracing import outside_graphs

_Handler = TypeVar("_Handler", bound=Callable[..., Any])

# The handlers of __torch_function__, which runs above autograd, and of __torch_dispatch__, below.
_FUNCTIONS: dict[object, Callable[..., Any]] = {}
_OPERATORS: dict[object, Callable[..., Any]] = {}


class PackedWeight(Tensor):
    """A weight of shape ``[N, K]`` or ``[E, N, K]`` that is stored in fewer bits than its dtype.

    ``pack`` and ``from_codes`` make one. It is never expanded but by ``unpack``: an operation that
    would need its dense values raises.
    """

    _contents: Contents
    _is_transposed: bool

    @staticmethod
    def __new__(
        cls: type["PackedWeight"],
        contents: Contents,
        is_transposed: bool = False,
        *,
        requires_grad: bool | None = None,
    ) -> "PackedWeight":
        # Accelerate's offloading makes a parameter by calling its type, as for nn.Parameter.
        if isinstance(contents, PackedWeight) and requires_grad is not None:
            return torch.nn.Parameter(contents, requires_grad)
        if not isinstance(contents, Contents):
            raise TypeError("PackedWeight: make one with torch_ops.pack or PackedWeight.from_codes")
        data, layout = contents.data, contents.layout
        shape = [*data.shape[:-1], layout.n, layout.k] if layout else [*data.shape]
        return cls._wrap(contents, is_transposed, shape, None)

    @classmethod
    def _wrap(
        cls, contents: Contents, is_transposed: bool, shape: Any, strides: Any
    ) -> "PackedWeight":
        if strides is None and is_transposed:
            *stack, n, k = shape
            shape, strides = [*stack, k, n], [*[n * k] * len(stack), 1, k]
        weight = Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=contents.dtype, device=contents.data.device
        )
        weight._contents, weight._is_transposed = contents, is_transposed
        return weight

    @staticmethod
    @outside_graphs
    def from_codes(
        format: Format,
        codes: Tensor,
        scales: Tensor | None,
        zero_points: Tensor | None = None,
        *,
        dtype: torch.dtype,
        group_size: GroupSize | None = None,
        group_indices: Tensor | None = None,
    ) -> "PackedWeight":
        """The weight ``(codes - zero_points) * scales``, quantised elsewhere. Nothing is rounded.

        Args:
            codes: ``[N, K]`` or ``[E, N, K]``. float8_e4m3fn for ``"fp8"``. int8, or uint8 with a
                zero point of 128 or 8 by default, for ``"int8"`` and ``"int4"``. uint8 for
                ``"mxfp4"``, which may also have two to a byte, the even column in the low nibble.
            scales: One for the tensor, each row, each group of a row or each block of 128 rows.
                For ``"mxfp4"``, the exponents of groups of 32, as uint8 or float8_e8m0fnu.
            zero_points: Integers with the scales' shape, signed if the codes are.
            dtype: That of the x which it will multiply.
            group_size: As for ``pack``. Needed only where the shapes leave it open.
            group_indices: ``[K]``, each column's group, if a group's columns are not adjacent, as
                with GPTQ's ``desc_act``. A product then first gathers x's columns.
        """
        op = "PackedWeight.from_codes"
        check_format(op, format)
        check_dtype(op, format, dtype)
        if format != "lossless":
            plain = from_tensors(format, codes, scales, zero_points, group_size, group_indices)
            return PackedWeight(Contents.encode(plain, dtype))
        if any(each is not None for each in (scales, zero_points, group_size, group_indices)):
            raise ValueError(f"{op}: expected no scales, zero_points or groups for lossless")
        codes = check_tensor(op, "lossless codes", codes, (torch.bfloat16,))
        check_matrices(op, "codes", codes)
        return PackedWeight(Contents.encode(codes, dtype))

    @outside_graphs
    def to_codes(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """``from_codes``' codes (one for each element), scales and zero points.

        A lossless weight's codes are its bfloat16 values.
        """
        if self._is_transposed:
            raise RuntimeError("PackedWeight.to_codes: expected an [N, K] weight, got a transpose")
        plain = self._contents.decode()
        return to_tensors(plain) if isinstance(plain, Codes) else (plain, None, None)

    def unpack(self, dtype: torch.dtype | None = None) -> Tensor:
        """A new dense tensor with the exact values, rounded once to ``dtype`` or the weight's."""
        if dtype is not None and dtype not in FLOATS:
            raise ValueError(f"PackedWeight.unpack: expected a dtype of {FLOATS}, got {dtype!r}")
        values = unpack(data_of(self), self._contents.layout, dtype or self.dtype)
        return values.mT if self._is_transposed else values

    @property
    def format(self) -> Format:
        return self._contents.scheme.format

    @property
    def group_size(self) -> GroupSize | None:
        """As ``pack`` takes it: -1 for whole rows, ``(rows, columns)`` for blocks."""
        return self._contents.scheme.group_size

    @property
    def group_indices(self) -> Tensor | None:
        """As ``from_codes`` takes them. None if each group's columns are adjacent."""
        layout, scheme = self._contents.layout, self._contents.scheme
        if layout is None or not layout.column_order:
            return None
        return (layout.order(self._data).argsort() // scheme.group_columns).int()

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it takes, scales and padding included."""
        return self._data.nbytes

    @property
    def _data(self) -> Tensor:
        return self._contents.data

    @_data.setter
    def _data(self, data: Tensor) -> None:
        self._contents = self._contents.with_data(data)

    @property
    def _as_stack(self) -> tuple[torch.dtype, int, tuple[int, ...]]:
        """The dtype, one matrix's size in bytes, and the operators' format.

        A property, since newer Dynamo cannot trace `_contents` of a view made inside the graph.
        """
        contents = self._contents
        return (
            contents.dtype,
            contents.layout.nbytes if contents.layout else 0,
            contents.operator_format,
        )

    @property
    def _layout(self) -> tuple[int, ...] | None:
        """The operators' `format`. None if `_data` is a lossless weight that stayed at 16 bits."""
        return self._contents.operator_format or None

    @property
    def _column_order(self) -> int:
        layout = self._contents.layout
        return 0 if layout is None else layout.column_order

    def __repr__(self) -> str:  # type: ignore[override]
        groups = "" if self.group_size is None else f", group_size={self.group_size}"
        return (
            f"PackedWeight({self.format!r}{groups}, shape={[*self.shape]}, dtype={self.dtype}, "
            f"device='{self.device}', nbytes={self._data.numel() * self._data.element_size()})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        if id(self._contents) not in memo:  # Aliases stay aliases.
            memo[id(self._contents)] = self._contents.with_data(self._data.clone())
        weight = PackedWeight(memo[id(self._contents)], self._is_transposed)
        weight.__dict__.update(copy.deepcopy(self._attributes(), memo))
        return weight

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if is_fake(self._data):  # torch.compile's cache keys are pickles, and need the layout.
            parts = ({"_data": self._data}, self.__tensor_flatten__()[1])
            return PackedWeight.__tensor_unflatten__, (*parts, tuple(self.shape), self.stride())
        record = _saving.to_record(self._contents)
        trains = isinstance(self, torch.nn.Parameter) and self._contents.trains_if_unpacked
        return _restore, (record, self._is_transposed, self._attributes(), trains)

    def __copy__(self) -> "PackedWeight":
        weight = PackedWeight(self._contents, self._is_transposed)
        weight.__dict__.update(self._attributes())
        return weight

    def _attributes(self) -> dict[str, Any]:
        """The attributes that other code has set, such as the mark of an `nn.Parameter`."""
        self._clear_non_serializable_cached_data()  # type: ignore[no-untyped-call]
        own = ("_contents", "_is_transposed")
        return {name: value for name, value in self.__dict__.items() if name not in own}

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        contents = self._contents
        return ["_data"], (contents.layout, contents.scheme, contents.dtype, self._is_transposed)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor],
        context: tuple[Layout | None, Scheme, torch.dtype, bool],
        outer_size: Any,
        outer_stride: Any,
    ) -> "PackedWeight":
        layout, scheme, dtype, is_transposed = context
        contents = Contents(inner["_data"], layout, scheme, dtype)
        if outer_size is None:
            return PackedWeight(contents, is_transposed)
        return PackedWeight._wrap(contents, is_transposed, outer_size, outer_stride)

    @classmethod
    @outside_graphs
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if handler := _FUNCTIONS.get(function):
            return handler(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    @outside_graphs
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if handler := _OPERATORS.get(operator):
            return handler(*args, **(kwargs or {}))
        # Inference mode hands over the operators that autograd would have taken apart.
        result = operator.decompose(*args, **(kwargs or {}))
        if result is NotImplemented:
            raise refusal(str(operator))
        return result


@outside_graphs
def pack(
    weight: Tensor,
    format: Format,
    *,
    group_size: GroupSize | None = None,
    symmetric: bool = True,
) -> PackedWeight:
    """Packs a weight on its own device. Lossy formats round to the nearest value.

    Args:
        weight: ``[N, K]`` or ``[E, N, K]`` with any strides: bfloat16 for ``"lossless"``, and
            otherwise float16, bfloat16 or float32, and finite.
        format: ``"lossless"``, ``"fp8"``, ``"int8"``, ``"int4"`` or ``"mxfp4"``.
        group_size: How many columns of a row share a scale: a multiple of 32, or -1 for all. The
            default is 128 for int4, 32 for mxfp4 and -1 otherwise. ``(rows, columns)`` is a block,
            and ``(-1, -1)`` the whole tensor. For fp8, 128 is short for ``(128, 128)``, and so
            on for any other multiple but K.
        symmetric: False gives each group of int8 or int4 a zero point.
    """
    check_format("pack", format)
    if not isinstance(symmetric, bool):
        raise TypeError(f"pack: expected a bool as symmetric, got {symmetric!r}")
    if isinstance(weight, PackedWeight):
        raise TypeError("pack: expected a dense weight, got a PackedWeight. Call .unpack() first.")
    dtypes = (torch.bfloat16,) if format == "lossless" else FLOATS[:3]
    weight = check_tensor("pack", f"the weight for {format}", weight, dtypes)
    check_matrices("pack", "a weight", weight)
    group = parse_group_size("pack", format, group_size, weight.shape[-1])
    if not symmetric and format not in ("int8", "int4"):
        raise ValueError(f"pack: expected symmetric=True for {format}, which has no zero points")
    if format == "lossless":
        return PackedWeight(Contents.encode(weight, weight.dtype))
    plain = round_to_codes("pack", weight, format, group, symmetric)
    return PackedWeight(Contents.encode(plain, weight.dtype))


def check_dtype(op: str, format: Format, dtype: object) -> None:
    """A packed weight's dtype is that of its x. float16 cannot hold a lossless weight's values."""
    dtypes = FLOATS[1:] if format == "lossless" else FLOATS
    if dtype not in dtypes:
        raise ValueError(
            f"{op}: expected {' or '.join(map(str, dtypes))} as the dtype of a packed {format} "
            f"weight, got {dtype!r}. Its .unpack() gives a dense tensor, which can have any."
        )


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"PackedWeight does not support {what}, and never expands by itself. "
        "Call .unpack() for a dense tensor."
    )


def implements(*targets: object) -> Callable[[_Handler], _Handler]:
    """Registers a handler for these operators in `PackedWeight.__torch_dispatch__`."""

    def register(handler: _Handler) -> _Handler:
        _OPERATORS.update(dict.fromkeys(targets, handler))
        return handler

    return register


def overrides(*targets: object) -> Callable[[_Handler], _Handler]:
    """Registers one in `__torch_function__`, which runs before autograd and autocast."""

    def register(handler: _Handler) -> _Handler:
        _FUNCTIONS.update(dict.fromkeys(targets, handler))
        return handler

    return register


def data_of(weight: PackedWeight) -> Tensor:
    """The bytes, for an operator that is also given their layout.

    An exported graph holds that layout as a constant and has no guards, so it gets a check.
    """
    if not torch.compiler.is_exporting():
        return weight._data
    data: Tensor = _checked_data(weight, _baked_in(weight), weight._is_transposed)
    return data


def _baked_in(weight: PackedWeight) -> list[int]:
    """What an exported graph assumes of the weight's layout."""
    return [*(weight._layout or ()), *([weight._column_order] if weight._column_order else [])]


def _data_if_laid_out(weight: Tensor, format: list[int], is_transposed: bool) -> Tensor:
    expected = ([*format], is_transposed)
    if isinstance(weight, PackedWeight) and (_baked_in(weight), weight._is_transposed) == expected:
        return weight._data
    got = repr(weight) if isinstance(weight, PackedWeight) else "a dense one"
    raise RuntimeError(
        f"PackedWeight: expected a weight in the layout that this graph was exported with, got "
        f"{got}. Load it into the model, and export that again."
    )


_library = torch.library.Library("torch_ops_python", "FRAGMENT")
_library.define("checked_data(Tensor weight, int[] format, bool is_transposed) -> Tensor")
_library.impl("checked_data", _data_if_laid_out, "CompositeExplicitAutograd")
_checked_data = torch.ops.torch_ops_python.checked_data.default
implements(_checked_data)(_data_if_laid_out)


def _restore(
    record: dict[str, Any], is_transposed: bool, attributes: dict[str, Any], trains: bool = False
) -> PackedWeight:
    """Users' files name this function, so it must stay here."""
    weight = PackedWeight(_saving.from_record(record), is_transposed)
    weight._contents.trains_if_unpacked = trains
    weight.__dict__.update(attributes)
    return weight


torch.serialization.add_safe_globals([_restore])
