"""The drop-in ``nn.Linear``, and the tests of which tensors our operators take."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

import torch_ops._build_info as build
from torch_ops._linear import linear
from torch_ops.packing import PackedWeight

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# By name, since importing them takes seconds. Other subclasses, such as quantised weights, know
# F.linear and not our operators.
_TENSOR_CLASSES = frozenset(
    {"Tensor", "Parameter", "DTensor", "AsyncCollectiveTensor", "FakeTensor", "FunctionalTensor"}
)


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor).__name__ in _TENSOR_CLASSES and tensor.layout is torch.strided


def is_served(x: Tensor) -> bool:
    """Whether our operators take this input. F.linear also takes sparse, complex and more."""
    return (
        is_ordinary(x)
        and x.dtype in _DTYPES
        and (build.CUDA_OPS if x.is_cuda else x.is_cpu or x.is_meta)
        and not x.is_nested
    )


def is_served_layer(weight: Tensor, bias: Tensor | None) -> bool:
    if type(weight) is PackedWeight:  # F.linear would only hand it back to our operators.
        return True
    return (
        is_ordinary(weight)
        and weight.dim() == 2
        and (bias is None or (is_ordinary(bias) and bias.shape == weight.shape[:1]))
    )


def matrix_of(layer: Any) -> Tensor:
    """The weight of a Linear or a Conv1D, as [out, in]."""
    weight: Tensor = layer.weight
    return weight if isinstance(layer, torch.nn.Linear) else weight.t()


def apply_layer(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    """The ``forward`` of our Linear and Conv1D. ``weight`` is the layer's, as [out, in]."""
    # A wrapper may still call this after ``restore`` has taken the mode away.
    bias, batch_invariant = layer.bias, getattr(layer, "batch_invariant", False)
    if getattr(layer, "quantize_x", False):  # No other route would round x.
        options: dict[str, Any] = {"batch_invariant": batch_invariant, "quantize_x": True}
        if isinstance(weight, Proxy):
            operands = (x, weight, bias)
            call: Tensor = weight.tracer.create_proxy("call_function", linear, operands, options)
            return call
        return linear(x, weight, bias, **options)
    if is_served(x) and is_served_layer(weight, bias):
        return linear(x, weight, bias, batch_invariant=batch_invariant)
    if isinstance(weight, Proxy) and (batch_invariant or _has_served_parameters(layer)):
        # TorchScript cannot compile a graph that names the overload.
        node: Tensor = torch.ops.torch_ops.linear(
            x, weight, bias, None, None, None, batch_invariant
        )
        return node
    if batch_invariant:
        raise RuntimeError(
            "nn.Linear: batch_invariant=True needs dense, floating-point CPU or CUDA tensors, got "
            + " and ".join(
                f"a {type(each).__name__} ({each.dtype}, {each.layout}, {each.device}) as {name}"
                for name, each in (("x", x), ("weight", weight))
            )
        )
    return F.linear(x, weight, bias)


def _has_served_parameters(layer: Any) -> bool:
    """While torch.fx traces, the attributes are proxies, which know no dtype or shape."""
    weight, bias = (layer._parameters.get(name) for name in ("weight", "bias"))
    if not all(map(is_served, layer.parameters())):
        return False
    if weight is None:
        return True
    # The bias may match either side, since a Conv1D's weight is transposed.
    bias_shapes = [(side,) for side in weight.shape]
    return weight.dim() == 2 and (bias is None or bias.shape in bias_shapes)


class Linear(torch.nn.Linear):
    """``torch.nn.Linear`` on ``torch_ops.linear``. What that cannot take goes to ``F.linear``."""

    # Each instance holds its own modes too. Dynamo rechecks a class's attribute before every call
    # of a compiled model, and with it all guards of the layer and of the modules around it.
    batch_invariant = False
    quantize_x = False  # As in ``linear``, for a weight that is packed as fp8.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.batch_invariant = batch_invariant
        vars(self)["quantize_x"] = self.quantize_x  # A subclass may have another default.

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return apply_layer(self, input, self.weight)
        result: Tensor = torch.ops.torch_ops.linear(
            input, self.weight, self.bias, batch_invariant=self.batch_invariant
        )
        return result

    def extra_repr(self) -> str:
        weight: Any = self._parameters.get("weight")
        packing = [f"format={weight.format!r}"] if isinstance(weight, PackedWeight) else []
        modes = [
            f"{mode}=True" for mode in ("batch_invariant", "quantize_x") if getattr(self, mode)
        ]
        return ", ".join([super().extra_repr(), *packing, *modes])

    def _get_name(self) -> str:
        return "torch_ops.nn.Linear" if type(self) is Linear else type(self).__name__
