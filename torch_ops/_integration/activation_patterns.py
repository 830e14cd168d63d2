"""Recognises our activations in an Inductor graph, which holds them decomposed."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import fwd_only
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import Node

from torch_ops._linear import TORCH_ACTIVATIONS

CAST = torch.ops.prims.convert_element_type.default
_COMMUTATIVE = (torch.ops.aten.add.Tensor, torch.ops.aten.mul.Tensor)


def _gpt2_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x.pow(3.0))))


_SPELLINGS: list[tuple[str, Callable[[Tensor], Tensor]]] = [
    *((name, function) for name, function in TORCH_ACTIVATIONS.items() if name),
    ("silu", lambda x: x * x.sigmoid()),
    ("gelu_tanh", _gpt2_gelu),
]


class Match(NamedTuple):
    activation: str
    source: Node
    result: Node


def activation_ending_at(node: Node) -> Match | None:
    """An activation that keeps its input's dtype, and of which only the result is used."""
    for activation, pattern in _patterns().get(node.target, ()):
        bound = _bind(pattern, node, {})
        if bound is None:
            continue
        source = next(found for part, found in bound.items() if part.op == "placeholder")
        dtype = source.meta["val"].dtype
        result = node
        if node.meta["val"].dtype != dtype and len(node.users) == 1:
            (result,) = node.users
        inside = _between(source, result) if result is node or result.target is CAST else set()
        if (
            inside
            and result.meta["val"].dtype == dtype
            and all(each.meta["val"].dtype in (dtype, _widened(dtype)) for each in inside)
            and all(each.users.keys() <= inside for each in inside - {result})
        ):
            return Match(activation, source, result)
    return None


@functools.cache
def _patterns() -> dict[object, list[tuple[str, Node]]]:
    """Each activation's graph, by its last op. Traced, since decompositions vary with PyTorch."""
    patterns: dict[object, list[tuple[str, Node]]] = {}
    with torch._guards.tracing(None), unset_fake_temporarily(), FakeTensorMode():
        x = torch.empty(2, dtype=torch.float32, device="cpu")
        for activation, function in _SPELLINGS:
            graph = fwd_only(_with_one_parameter(function), [x]).graph
            (last,) = graph.output_node().all_input_nodes
            patterns.setdefault(last.target, []).append((activation, last))
    return patterns


def _with_one_parameter(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _bind(part: Any, found: Any, bound: dict[Node, Node]) -> dict[Node, Node] | None:
    """Extends a map from the pattern's nodes to the graph's, looking through casts."""
    if not (isinstance(part, Node) and isinstance(found, Node)):
        return bound if part == found else None
    while found.target is CAST:
        (found,) = found.all_input_nodes
    if part in bound:
        return bound if bound[part] is found else None
    if part.op == "placeholder":
        return bound | {part: found}
    if (part.target, len(part.args), part.kwargs) != (found.target, len(found.args), found.kwargs):
        return None
    for order in (1, -1) if part.target in _COMMUTATIVE else (1,):
        attempt: dict[Node, Node] | None = bound | {part: found}
        for ours, theirs in zip(part.args, found.args[::order], strict=True):
            attempt = attempt and _bind(ours, theirs, attempt)
        if attempt:
            return attempt
    return None


def _between(source: Node, result: Node) -> set[Node]:
    """The nodes from `source` to `result`, both included."""
    inputs = () if result is source else result.all_input_nodes
    return {result}.union(*(_between(source, each) for each in inputs))


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
