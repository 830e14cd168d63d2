"""The launches that a model, or a list of shapes, asks to have tuned."""

import numbers
import reprlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops import _C
from torch_ops.packing import PackedWeight, pack
from torch_ops.tuning._weight_format import WeightFormat

Shape = Sequence[int | Sequence[int]]
"""N and K. For siblings, N is a sequence."""


class Layer(NamedTuple):
    n: int
    k: int
    dtype: torch.dtype
    weight_format: WeightFormat | None = None
    is_gated: bool = False
    siblings: tuple[int, ...] = ()  # The N of each layer after the first.

    @property
    def widths(self) -> tuple[int, ...]:
        """The N of each weight."""
        return (self.n, self.n) if self.is_gated else (self.n, *self.siblings)


def name_of(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def is_size(value: object) -> bool:
    return isinstance(value, numbers.Integral) and 0 < int(value) <= 2**30


def layers_of(
    source: Module | Iterable[Shape], dtype: torch.dtype | None, gated: bool = False
) -> list[Layer]:
    if isinstance(source, Module):
        if gated:
            raise ValueError("tune: expected gated=True only with shapes. Accelerate the model.")
        layers = [layer for module in source.modules() for layer in _launches_of(module, dtype)]
    elif isinstance(source, str | Tensor) or not isinstance(source, Iterable):
        got = "a tensor" if isinstance(source, Tensor) else reprlib.repr(source)
        raise TypeError(
            f"tune: expected a model, or (N, K) pairs such as [(6144, 4096)], got {got}"
        )
    else:
        layers = [_layer_of_shape(shape, dtype or torch.bfloat16, gated) for shape in source]
    if not layers:
        raise ValueError("tune: found no linear layer to tune")
    return list(dict.fromkeys(layers))


def packed(layers: list[Layer], **packing: Any) -> list[Layer]:  # noqa: ANN401
    """The layers, with the formats that `pack` would give their weights."""

    def format_of(layer: Layer) -> WeightFormat | None:
        weight = torch.empty(layer.n, layer.k, dtype=layer.dtype, device="meta")
        return WeightFormat.of(pack(weight, **packing))

    return [layer._replace(weight_format=format_of(layer)) for layer in layers]


def _layer_of_shape(shape: Any, dtype: torch.dtype, gated: bool) -> Layer:  # noqa: ANN401
    pair: Any = shape if isinstance(shape, Sized) and len(shape) == 2 else (None, None)
    n, k = pair
    widths: list[Any] = [*n] if isinstance(n, tuple | list) else [n]
    if not (widths and all(map(is_size, [*widths, k]))):
        raise ValueError(
            f"tune: expected (N, K) pairs of positive sizes, got {reprlib.repr(shape)}. "
            "Pass a list such as [(6144, 4096)], or a model."
        )
    if len(widths) > (1 if gated else _C.MAX_LAYERS):
        most = "one N for a gated layer" if gated else f"at most {_C.MAX_LAYERS} siblings"
        raise ValueError(f"tune: expected {most}, got {reprlib.repr(shape)}")
    first, *siblings = map(int, widths)
    return Layer(first, int(k), dtype, None, gated, tuple(siblings))


def _launches_of(module: Module, dtype: torch.dtype | None) -> Iterator[Layer]:
    """The module's own launch, and those that `accelerate` has made its children share."""
    if layer := _layer_of_module(module, dtype):
        yield layer
    for is_gated, names in getattr(module, "_torch_ops_launches", ()):
        for start in range(0, len(names), _C.MAX_LAYERS):
            children = (getattr(module, name) for name in names[start : start + _C.MAX_LAYERS])
            first, *rest = (_layer_of_module(child, dtype) for child in children)
            if not (first and all(each and each._replace(n=first.n) == first for each in rest)):
                continue
            siblings = tuple(each.n for each in rest if each)
            if not is_gated:
                yield first._replace(siblings=siblings)
            elif siblings == (first.n,):
                yield first._replace(is_gated=True)


def _layer_of_module(module: Module, dtype: torch.dtype | None) -> Layer | None:
    weight: Any = module._parameters.get("weight")
    if isinstance(module, torch.nn.Linear):
        n, k, weight = module.out_features, module.in_features, module.weight
    elif isinstance(weight, PackedWeight) and weight.dim() == 2 and weight._is_transposed:
        k, n = weight.shape  # GPT-2's Conv1D, which is an [N, K] weight once it is packed.
    else:
        return None
    if n * k == 0 or name_of(weight.dtype) not in _C.DType.__members__:
        return None
    return Layer(n, k, dtype or weight.dtype, WeightFormat.of(weight))
