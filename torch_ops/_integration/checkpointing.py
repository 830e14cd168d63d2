"""Lets a selective checkpointing policy see our products as the PyTorch ones that they replace.

Policies name ``aten.mm`` and ``aten.addmm``, and would compute ours again. So where a policy does
not keep our operator, it is asked about each product in it. Some count those, or read their shapes.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    SelectiveCheckpointContext,
    _CachedTorchDispatchMode,
    _CachingTorchDispatchMode,
)

from torch_ops._integration.schema import GATED_LINEAR, GEMM, LINEAR, LINEAR_MULTI, Op, by_name

aten = torch.ops.aten
_Product = tuple[Op, tuple[Tensor, ...]]
_RECOMPUTE = (False, CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def _product(a: Tensor, b: Tensor, addend: Tensor | None = None) -> _Product:
    if b.dim() > 2:
        plain, adding = aten.bmm.default, aten.baddbmm.default
    else:
        plain, adding = aten.mm.default, aten.addmm.default
        a = _as_matrix(a)
    return (plain, (a, b)) if addend is None else (adding, (addend, a, b))


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else torch.atleast_2d(x).flatten(0, -2)


def _layers(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[tuple[Any, Any]]:
    return [*zip(weights, biases or [None] * len(weights), strict=True)]


def _layer_products(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] = ()
) -> list[_Product]:
    matrix = _as_matrix(x)
    return [_product(matrix, weight.t(), bias) for weight, bias in _layers(weights, biases)]


_PRODUCTS: dict[Op, Callable[..., list[_Product]]] = {
    LINEAR: lambda x, weight, bias, **_: _layer_products(x, [weight], [bias]),
    GATED_LINEAR: lambda x, gate_weight, up_weight, **_: _layer_products(
        x, [gate_weight, up_weight]
    ),
    LINEAR_MULTI: lambda x, weights, biases, **_: _layer_products(x, weights, biases),
    GEMM: lambda a, b, c, **_: [_product(a, b, c)],
}


def _dispatch(mode: Any, op: Op, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def run(policy: object, op: Op, *args: Any, **kwargs: Any) -> Any:
        decided = copy.copy(mode)  # It shares the mode's store of results.
        decided.policy_fn = lambda *_, **__: policy
        return decided.__torch_dispatch__(op, types, args, kwargs)

    context = SelectiveCheckpointContext(is_recompute=isinstance(mode, _CachedTorchDispatchMode))
    own = mode.policy_fn(context, op, *args, **kwargs)
    if own not in _RECOMPUTE:
        return run(own, op, *args, **kwargs)
    named = by_name(op, args, kwargs)
    products = _PRODUCTS[op](**named)
    policies = [mode.policy_fn(context, product, *operands) for product, operands in products]
    if op is LINEAR_MULTI and len(set(policies)) > 1:
        options = (None, None, None, named["batch_invariant"], named["plan"])
        layers = _layers(named["weights"], named["biases"])
        return [
            run(policy, LINEAR, named["x"], *layer, *options)
            for policy, layer in zip(policies, layers, strict=True)
        ]
    keeping = (policy for policy in policies if policy not in _RECOMPUTE)
    return run(next(keeping, policies[0] if policies else own), op, *args, **kwargs)


for _op in _PRODUCTS:
    for _mode in (_CachingTorchDispatchMode, _CachedTorchDispatchMode):
        torch.library.register_torch_dispatch(_op, _mode, _dispatch)
