"""Translations for ``torch.onnx.export(dynamo=False)``, where every argument is a graph's value."""

from typing import Any

import torch
from torch.onnx import register_custom_op_symbolic  # type: ignore[attr-defined]

from torch_ops._integration.onnx_graph import OnnxGraph, Value

_OLDEST_OPSET = 9
_FLOAT32 = 6  # As TorchScript numbers the dtypes.


def _graph(context: Any) -> OnnxGraph:
    return OnnxGraph(
        node=context.op,
        transposed=lambda matrix: context.op("Transpose", matrix, perm_i=[1, 0]),
        cast=lambda value, to: context.op("Cast", value, to_i=to),
        # The exporter gives such a scalar the dtype of the tensor that it meets.
        number_like=lambda number, _: context.op(
            "Constant", value_t=torch.tensor(number, dtype=torch.float64)
        ),
    )


def _optional(value: Value) -> Value | None:
    return None if value.node().mustBeNone() else value


def _name(value: Value) -> str | None:
    return _optional(value) and value.node().s("value")


def _linear(context: Any, x: Value, weight: Value, *options: Value) -> Value:
    bias, activation, residual, out_dtype, _, _ = options
    widens = _optional(out_dtype) is not None and out_dtype.node().t("value").item() == _FLOAT32
    return _graph(context).linear(
        x, weight, _optional(bias), _name(activation), _optional(residual), widens
    )


def _gated_linear(context: Any, x: Value, gate: Value, up: Value, *options: Value) -> Value:
    return _graph(context).gated_linear(x, gate, up, _name(options[0]))


for _translate in (_linear, _gated_linear):
    register_custom_op_symbolic(f"torch_ops::{_translate.__name__[1:]}", _translate, _OLDEST_OPSET)
