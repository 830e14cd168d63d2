"""Translations for ``torch.onnx.export``'s default exporter.

Its public way to add them is an argument of each call, which an accelerated model should not need.
"""

from typing import Any

import torch
from onnxscript import ir, opset18
from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

from torch_ops._integration.onnx_graph import OnnxGraph, Value
from torch_ops._integration.schema import GATED_LINEAR, LINEAR, LINEAR_MULTI, by_name

_opset: Any = opset18  # Its annotations describe eager tensors, not a graph's values.


def _number_like(number: float, like: Value) -> Value:
    return _opset.CastLike(_opset.Constant(value=ir.tensor(number, ir.DataType.DOUBLE)), like)


_GRAPH = OnnxGraph(
    node=lambda name, *inputs: getattr(opset18, name)(*inputs),
    transposed=lambda matrix: opset18.Transpose(matrix, perm=[1, 0]),
    cast=lambda value, to: opset18.Cast(value, to=to),
    number_like=_number_like,
)


@onnx_impl(LINEAR, no_compile=True)
def _linear(*args: Any, **kwargs: Any) -> Value:
    *layer, out_dtype, _, _ = by_name(LINEAR, args, kwargs).values()
    widens = out_dtype in (torch.float32, ir.DataType.FLOAT)
    return _GRAPH.linear(*layer, widens=widens)  # type: ignore[misc]


@onnx_impl(GATED_LINEAR, no_compile=True)
def _gated_linear(*args: Any, **kwargs: Any) -> Value:
    *layer, _, _ = by_name(GATED_LINEAR, args, kwargs).values()
    return _GRAPH.gated_linear(*layer)


@onnx_impl(LINEAR_MULTI, no_compile=True)
def _linear_multi(*args: Any, **kwargs: Any) -> list[Value]:
    x, weights, biases, _, _ = by_name(LINEAR_MULTI, args, kwargs).values()
    layers = zip(weights, biases or [None] * len(weights), strict=True)
    return [_GRAPH.linear(x, weight, bias) for weight, bias in layers]
