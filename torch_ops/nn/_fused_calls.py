"""What a rewritten ``forward`` calls.

Hooks, adapters and other weights can come at any time after ``accelerate``. So each call checks
afresh that the layers do nothing but multiply. It returns a list of results, or None to let the
original code run.
"""

import warnings
from collections.abc import Sequence
from types import MethodType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_ops import _ops
from torch_ops._linear import Activation, gated_linear, linear_multi
from torch_ops._route import fuses_epilogues, route_of
from torch_ops.nn._linear import Linear, is_served, is_served_layer

__all__ = ["activation_name", "gated", "is_intercepted", "may_have_global_hooks", "siblings"]

try:
    from torch.nn.modules.module import _has_any_global_hook as may_have_global_hooks
except ImportError as error:
    warnings.warn(f"torch_ops: eager fusion stays off with this PyTorch: {error}", stacklevel=1)

    def may_have_global_hooks() -> bool:  # type: ignore[misc]
        return True


_FUNCTIONS: dict[int, Activation] = {
    id(F.silu): "silu",
    id(F.gelu): "gelu",
    id(F.relu): "relu",
    id(torch.relu): "relu",
}
_MODULES: dict[tuple[str, str], Activation] = {
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("torch.nn.modules.activation", "ReLU"): "relu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
}


def is_intercepted(module: Module) -> bool:
    """Whether calling it does more than run its class's ``forward``."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or ("forward" in module.__dict__ and not _is_unwrapped(module))
    )


def _is_unwrapped(module: Module) -> bool:
    """A library that takes its wrapper off may leave the bound method on the instance."""
    return bool(module.forward == MethodType(type(module).forward, module))


def activation_name(function: object) -> Activation | None:
    if not isinstance(function, Module):
        return _FUNCTIONS.get(id(function))
    if is_intercepted(function):
        return None
    if type(function) is torch.nn.GELU:
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    return _MODULES.get((type(function).__module__, type(function).__qualname__))


def _operands(x: Tensor, layers: Sequence[Linear]) -> tuple[list[Tensor], list[Tensor]] | None:
    """The layers' weights and biases, or None if they cannot share a launch on this call."""
    if not is_served(x) or may_have_global_hooks():
        return None
    weights: list[Tensor] = []
    biases: list[Tensor] = []
    for layer in layers:
        if (
            type(layer) is not Linear
            or is_intercepted(layer)
            or layer.batch_invariant != layers[0].batch_invariant
            or layer.quantize_x != layers[0].quantize_x
            or not is_served_layer(weight := layer.weight, bias := layer.bias)
        ):
            return None
        weights.append(weight)
        biases.append(bias)
    return weights, biases


def siblings(x: Tensor, *layers: Linear) -> list[Tensor] | None:
    if operands := _operands(x, layers):
        invariant, quantize_x = layers[0].batch_invariant, layers[0].quantize_x
        return linear_multi(x, *operands, batch_invariant=invariant, quantize_x=quantize_x)
    return None


def _keeps_slopes(x: Tensor, *weights: Tensor) -> bool:
    return all(_ops.keeps_slopes(x, weight, False) for weight in weights)


def gated(x: Tensor, gate: Linear, up: Linear, activation: object) -> list[Tensor] | None:
    name = activation_name(activation)
    if not (name and (operands := _operands(x, (gate, up)))):
        return None
    (gate_weight, up_weight), (gate_bias, up_bias) = operands
    # Where gated_linear keeps no slopes, its backward pass would compute both products again.
    # But in batch-invariant mode, a trainer and a sampler should agree on every rounding.
    invariant = gate.batch_invariant
    is_training = torch.is_grad_enabled() and (
        x.requires_grad or gate_weight.requires_grad or up_weight.requires_grad
    )
    if (
        (is_training and not (invariant or _keeps_slopes(x, gate_weight, up_weight)))
        or gate_bias is not None
        or up_bias is not None
        or gate_weight.shape != up_weight.shape
        or not fuses_epilogues(route_of(gate_weight, invariant, x.device))
    ):
        return None
    modes = {"batch_invariant": invariant, "quantize_x": gate.quantize_x}
    return [gated_linear(x, gate_weight, up_weight, activation=name, plan=None, **modes)]
