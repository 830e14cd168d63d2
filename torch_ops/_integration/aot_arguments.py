"""Rewrites the arguments that AOTInductor's runtime would garble, before its compiler sees them."""

from typing import Any

import torch
from torch.fx import Graph, Node

from torch_ops._integration.schema import (
    LINEAR,
    LINEAR_MULTI,
    LINEAR_OUT,
    PACKED_LINEAR,
    PACKED_LINEAR_MULTI,
    PACKED_LINEAR_OUT,
    Op,
    by_name,
)

_ours = torch.ops.torch_ops
_FLOAT32_FORMS: dict[Op, Op] = {
    LINEAR: _ours._linear_float32.default,
    LINEAR_OUT: _ours._linear_float32_out.default,
    PACKED_LINEAR: _ours._packed_linear_float32.default,
    PACKED_LINEAR_OUT: _ours._packed_linear_float32_out.default,
    _ours.dot.default: _ours._dot_float32.default,
}


def make_arguments_safe(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target in (LINEAR_MULTI, PACKED_LINEAR_MULTI):
            _spell_out_biases(node, node.target)
        elif node.target is _ours.unpack.default:
            weight, format, dtype = by_name(node.target, node.args, node.kwargs).values()
            node.target = _ours._unpack_named.default
            _replace_arguments(node, (weight, format, str(dtype).removeprefix("torch.")), {})
        elif node.target in _FLOAT32_FORMS:
            arguments = by_name(node.target, node.args, node.kwargs)
            if op := _without_dtype(node.target, arguments):
                node.target = op
                _replace_arguments(node, (*arguments.values(),), {})
        elif node.args[:1] in ((LINEAR_OUT,), (PACKED_LINEAR_OUT,)):
            # auto_functionalized has the op that writes as its first argument.
            arguments = dict(node.kwargs)
            if op := _without_dtype(node.args[0], arguments):
                _replace_arguments(node, (op,), arguments)


def _spell_out_biases(node: Node, op: Op) -> None:
    """Writes out a None for each weight, since AOTInductor turns an empty list into None."""
    arguments = by_name(op, node.args, node.kwargs)
    if not arguments["biases"]:
        arguments["biases"] = [None] * len(arguments["weights"])
        _replace_arguments(node, (*arguments.values(),), {})


def _without_dtype(op: Op, arguments: dict[str, Any]) -> Op | None:
    """Clears `out_dtype`, which AOTInductor would garble, and returns the op that implies it."""
    dtype = arguments.get("out_dtype")
    if dtype is None:
        return None
    arguments["out_dtype"] = None
    return op if dtype is arguments["x"].meta["val"].dtype else _FLOAT32_FORMS[op]


def _replace_arguments(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    node.args, node.kwargs = args, kwargs
    node.meta.pop("eager_input_vals", None)  # Inductor would match them against the old ones.
