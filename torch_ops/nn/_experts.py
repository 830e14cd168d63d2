"""Our experts implementation for transformers, whose modules hold the weights in stacks."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import wrapt
from torch import Tensor
from torch.nn import Module

from torch_ops._experts import Gate, experts
from torch_ops._ops import Backend
from torch_ops._route import route_for
from torch_ops.nn._fused_calls import activation_name
from torch_ops.nn._linear import is_ordinary, is_served
from torch_ops.packing import PackedWeight

_Function = TypeVar("_Function", bound=Callable[..., Any])

IMPLEMENTATION = "torch_ops"
STACKS = ("gate_up_proj", "down_proj")
# What a module ran before. It still gets the calls that we would not serve faster.
_FORMER = "_torch_ops_former_implementation"
_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_CLAMPED_GATE = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"
_CLAMPED_STEEPNESS = 1.702


class Operands(NamedTuple):
    """A transformers experts module, as the arguments of ``experts``."""

    gate_up: Tensor
    down: Tensor
    activation: Gate
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    interleaved: bool
    limit: float

    def options(self) -> dict[str, Any]:
        return dict(zip(self._fields[2:], self[2:], strict=True))


def is_experts(module: Module) -> bool:
    """Whether it takes its ``forward`` from transformers' experts interface."""
    return {"config", "has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def stack_of(module: Any, name: str) -> Tensor:
    """The module's stack of weights of that name, as [experts, out, in]."""
    stack: Tensor = getattr(module, name)
    return stack.mT if module.is_transposed else stack


def why_not_served(module: Any) -> str | None:
    if not module.has_gate:
        return "its experts have no gate"
    if _gate_of(module) is None:
        return f"{type(module).__name__} has a gate or an activation that we do not know"
    for name in STACKS:
        stack = getattr(module, name, None)
        if not isinstance(stack, Tensor) or stack.dim() != 3:
            return f"its {name} is no stack of matrices"
        is_plain = is_ordinary(stack) and is_served(stack) and type(stack).__name__ != "DTensor"
        if not (isinstance(stack, PackedWeight) or is_plain):
            return f"its {name} is a {type(stack).__name__} of {stack.dtype}"
    return None


def operands_of(module: Any) -> Operands:
    """Only for a module that is served: see ``why_not_served``."""
    gate: Any = _gate_of(module)
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in STACKS]
    is_clamped = gate == "clamped_swiglu"
    return Operands(
        *(stack_of(module, STACKS[0]), stack_of(module, STACKS[1]), gate, biases[0], biases[1]),
        interleaved=is_clamped,
        limit=float(module.limit) if is_clamped else 7.0,
    )


def has_packed_stack(module: Module) -> bool:
    return any(isinstance(getattr(module, name, None), PackedWeight) for name in STACKS)


def select_ours(modules: list[Any], batch_invariant: bool) -> None:
    """Switches a model's experts to our implementation.

    The choice lives in the config, which modules share. So all former choices are noted first.
    """
    for module in modules:
        if (current := module.config._experts_implementation) != IMPLEMENTATION:
            vars(module)[_FORMER] = current
    for module in modules:
        if why_not_served(module) is None:
            vars(module)["batch_invariant"] = batch_invariant
            module.config._experts_implementation_internal = IMPLEMENTATION


def deselect_ours(modules: list[Any]) -> None:
    """Undoes ``select_ours``, except for packed experts, which no other implementation can run."""
    packed_configs = {id(each.config) for each in modules if has_packed_stack(each)}
    for module in modules:
        vars(module).pop("batch_invariant", None)
        if id(module.config) not in packed_configs and _FORMER in vars(module):
            former = vars(module).pop(_FORMER)
            if module.config._experts_implementation == IMPLEMENTATION:
                module.config._experts_implementation_internal = former


def _constant_when_compiled(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without its import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_constant_when_compiled
def runs_portably(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether ``experts`` would run on the CUDA cores, and so be slower than PyTorch."""
    return (
        device.type == "cuda" and route_for(device, dtype, False, False).backend != Backend.HOPPER
    )


@_constant_when_compiled
def _name_of_gate(kind: Any) -> str:
    return f"{kind._apply_gate.__module__}.{kind._apply_gate.__qualname__}"


def _gate_of(module: Any) -> Gate | None:
    if "_apply_gate" in vars(module):
        return None
    name = _name_of_gate(type(module))
    if name == _CLAMPED_GATE and module.alpha == _CLAMPED_STEEPNESS and (module.limit or 0) > 0:
        return "clamped_swiglu"
    return activation_name(module.act_fn) if name == _DEFAULT_GATE else None


def _is_left_to_transformers(module: Any, x: Tensor) -> bool:
    if why_not_served(module) or not is_served(x):
        return True
    if getattr(module, "batch_invariant", False) or has_packed_stack(module):
        return False
    is_cast = x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype != torch.float64
    return runs_portably(x.device, torch.get_autocast_dtype("cuda") if is_cast else x.dtype)


def _run_former(implementations: Any, module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    eager = type(module).forward.__wrapped__
    former = implementations.get(getattr(module, _FORMER, "grouped_mm"), eager)
    result: Tensor = former(module, *args, **kwargs)
    return result


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if _is_left_to_transformers(module, hidden_states):
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        return _run_former(ALL_EXPERTS_FUNCTIONS, module, hidden_states, top_k_index, top_k_weights)
    operands = operands_of(module)
    return experts(
        *(hidden_states, operands.gate_up, operands.down, top_k_index, top_k_weights),
        batch_invariant=getattr(module, "batch_invariant", False),
        **operands.options(),
    ).to(hidden_states.dtype)


def _register(name: str, is_ours: bool, integration: Any) -> None:
    # This runs inside somebody else's import, which must succeed even if transformers has changed.
    try:
        implementations = getattr(integration, name)
        forward = _forward if is_ours else partial(_run_former, implementations)
        implementations.register(IMPLEMENTATION, forward)
    except Exception as error:
        warnings.warn(f"torch_ops' experts do not fit this transformers: {error!r}", stacklevel=1)


wrapt.register_post_import_hook(
    partial(_register, "ALL_EXPERTS_FUNCTIONS", True), "transformers.integrations.moe"
)
# Its FP8 experts look the config's implementation up in a list of their own.
wrapt.register_post_import_hook(
    partial(_register, "ALL_FP8_EXPERTS_FUNCTIONS", False),
    "transformers.integrations.finegrained_fp8",
)
