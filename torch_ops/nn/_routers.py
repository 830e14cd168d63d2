"""transformers' routers hold a weight of their own, and multiply by it with ``F.linear``.

There are dozens, which differ in what they do with the logits. So each keeps its ``forward``, and
only that one product is taken over.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from torch_ops._experts import grouped_linear
from torch_ops._linear import linear
from torch_ops.nn._class_change import (
    change_class,
    members_posing_as,
    original_class,
    reaches_class_forward,
)
from torch_ops.nn._experts import is_experts, runs_portably
from torch_ops.nn._linear import is_served, is_served_layer


def routers_in(block: Module) -> dict[str, Module]:
    """The routers among the block's children, if it also has experts among them."""
    if not any(map(is_experts, block.children())):
        return {}
    return {name: child for name, child in block.named_children() if _is_router(child)}


def take_over(router: Module, batch_invariant: bool) -> None:
    change_class(router, _derived_class(original_class(router)))  # type: ignore[arg-type]
    vars(router)["batch_invariant"] = batch_invariant


def blank_router(base: type[Module]) -> Module:
    """Users' pickles name this function, so it must stay here."""
    derived = _derived_class(base)  # type: ignore[arg-type]
    return derived.__new__(derived)


def _is_router(module: Module) -> bool:
    kind, weight = original_class(module), module._parameters.get("weight")
    return (
        kind.__module__.startswith("transformers.models.")
        and not isinstance(module, torch.nn.Linear)
        and weight is not None
        and is_served_layer(weight, None)
        and "linear" in kind.forward.__code__.co_names
        and reaches_class_forward(module)
    )


class _OurProducts(TorchFunctionMode):
    def __init__(self, batch_invariant: bool) -> None:
        super().__init__()
        self.batch_invariant = batch_invariant

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self._linear if function is F.linear else function)(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (is_served(input) and is_served_layer(weight, bias)):
            return F.linear(input, weight, bias)
        if not (self.batch_invariant and runs_portably(input.device, input.dtype)):
            return linear(input, weight, bias, batch_invariant=self.batch_invariant)
        # Many route in float32, where only the grouped product is batch-invariant.
        rows = input.flatten(0, -2)
        offsets = torch.full((1,), len(rows), device=rows.device)
        biases = None if bias is None else bias[None]
        logits = grouped_linear(rows, weight[None], offsets, biases, batch_invariant=True)
        return logits.view(*input.shape[:-1], len(weight))


@functools.cache
def _derived_class(base: type[Module]) -> type[Module]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _OurProducts(getattr(self, "batch_invariant", False)):
            return base.forward(self, *args, **kwargs)

    def reduce(self: Module, protocol: object) -> Any:
        return (blank_router, (base,), *base.__reduce_ex__(self, 2)[2:])

    members = members_posing_as(base) | {"__reduce_ex__": reduce, "forward": forward}
    return type(base.__name__, (base,), members)
