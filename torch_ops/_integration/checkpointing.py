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

from torch_ops._integration.schema import (
    GATED_LINEAR,
    GEMM,
    LINEAR,
    LINEAR_MULTI,
    PACKED_GATED_LINEAR,
    PACKED_LINEAR,
    PACKED_LINEAR_MULTI,
    Op,
    by_name,
    split_formats,
)

aten = torch.ops.aten
_Product = tuple[Op, tuple[Tensor, ...]]
_RECOMPUTE = (False, CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_DECISIONS = "torch_ops.decisions"  # Our key in the store that a region's two modes share.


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


def _packed_products(
    x: Tensor, formats: Sequence[int], biases: Sequence[Tensor | None] = ()
) -> list[_Product]:
    """A policy sees stand-ins with the weights' shapes."""
    weights = [x.new_empty(()).expand(n, k) for _, n, k, *_ in split_formats(formats)]
    return _layer_products(x, weights, biases)


_SIBLINGS = (LINEAR_MULTI, PACKED_LINEAR_MULTI)
_PRODUCTS: dict[Op, Callable[..., list[_Product]]] = {
    LINEAR: lambda x, weight, bias, **_: _layer_products(x, [weight], [bias]),
    GATED_LINEAR: lambda x, gate_weight, up_weight, **_: _layer_products(
        x, [gate_weight, up_weight]
    ),
    LINEAR_MULTI: lambda x, weights, biases, **_: _layer_products(x, weights, biases),
    PACKED_LINEAR: lambda x, format, bias, **_: _packed_products(x, format, [bias]),
    PACKED_GATED_LINEAR: lambda x, formats, **_: _packed_products(x, formats),
    PACKED_LINEAR_MULTI: lambda x, formats, biases, **_: _packed_products(x, formats, biases),
    GEMM: lambda a, b, c, **_: [_product(a, b, c)],
}


def _context(mode: Any, products: Sequence[_Product]) -> SelectiveCheckpointContext:
    context = SelectiveCheckpointContext(is_recompute=isinstance(mode, _CachedTorchDispatchMode))
    if "op_output" in vars(context):
        # Newer policies may read the result's size. There is none yet, so they get a stand-in.
        outputs = [a.new_empty(()).expand(*a.shape[:-1], b.shape[-1]) for _, (*_, a, b) in products]
        vars(context)["op_output"] = outputs[0] if len(outputs) == 1 else outputs
    return context


def _decide(mode: Any, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[object]:
    """One policy for the call, or one for each layer of a `linear_multi` whose layers differ."""
    products = _PRODUCTS[op](**by_name(op, args, kwargs))
    whole = products if op in _SIBLINGS else products[:1]
    own = mode.policy_fn(_context(mode, whole), op, *args, **kwargs)
    if own not in _RECOMPUTE:
        return [own]
    policies = [mode.policy_fn(_context(mode, [each]), each[0], *each[1]) for each in products]
    if op in _SIBLINGS and len(set(policies)) > 1:
        return policies
    keeping = (policy for policy in policies if policy not in _RECOMPUTE)
    return [next(keeping, policies[0] if policies else own)]


def _dispatch(mode: Any, op: Op, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def run(policy: object, op: Op, *args: Any, **kwargs: Any) -> Any:
        decided = copy.copy(mode)  # It shares the mode's store of results.
        decided.policy_fn = lambda *_, **__: policy
        return decided.__torch_dispatch__(op, types, args, kwargs)

    if hasattr(mode, "policy_fn"):
        policies = _decide(mode, op, args, kwargs)
        mode.storage.setdefault(_DECISIONS, []).append(policies)
    else:  # A newer PyTorch does not ask again when it recomputes.
        policies = mode.storage[_DECISIONS][mode.func_counter[_DECISIONS]]
        mode.func_counter[_DECISIONS] += 1
    if len(policies) == 1:
        return run(policies[0], op, *args, **kwargs)
    calls = _one_by_one(**by_name(op, args, kwargs))
    return [run(policy, *call) for policy, call in zip(policies, calls, strict=True)]


def _one_by_one(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    formats: Sequence[int] | None = None,
    **modes: object,
) -> list[tuple[Any, ...]]:
    """The operator and the arguments for each of the siblings."""
    layers, options = _layers(weights, biases), (None, None, None, *modes.values())
    if formats is None:
        return [(LINEAR, x, weight, bias, *options) for weight, bias in layers]
    return [
        (PACKED_LINEAR, x, weight, format, bias, *options)
        for (weight, bias), format in zip(layers, split_formats(formats), strict=True)
    ]


for _op in _PRODUCTS:
    for _mode in (_CachingTorchDispatchMode, _CachedTorchDispatchMode):
        torch.library.register_torch_dispatch(_op, _mode, _dispatch)
