"""The linear operators in standard ONNX nodes, for both of PyTorch's exporters."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_FLOAT = 1  # onnx.TensorProto.FLOAT
Value = Any


class OnnxGraph(NamedTuple):
    node: Callable[..., Value]  # Of an operator's name and its inputs.
    transposed: Callable[[Value], Value]
    cast: Callable[[Value, int], Value]
    number_like: Callable[[float, Value], Value]

    def linear(
        self,
        x: Value,
        weight: Value,
        bias: Value | None = None,
        activation: str | None = None,
        residual: Value | None = None,
        widens: bool = False,
    ) -> Value:
        if widens:
            x, weight = self.cast(x, _FLOAT), self.cast(weight, _FLOAT)
            bias = None if bias is None else self.cast(bias, _FLOAT)
        result = self.node("MatMul", x, self.transposed(weight))
        if bias is not None:
            result = self.node("Add", result, bias)
        result = self._activated(result, activation)
        return result if residual is None else self.node("Add", result, residual)

    def gated_linear(self, x: Value, gate: Value, up: Value, activation: str | None) -> Value:
        return self.node("Mul", self.linear(x, gate, None, activation), self.linear(x, up))

    def _activated(self, x: Value, activation: str | None) -> Value:
        def times(factor: float, value: Value) -> Value:
            return self.node("Mul", value, self.number_like(factor, x))

        match activation:
            case None:
                return x
            case "relu":
                return self.node("Relu", x)
            case "silu":
                return self.node("Mul", x, self.node("Sigmoid", x))
            case "gelu":  # ONNX has a Gelu only from opset 20.
                step = self.node("Erf", times(math.sqrt(0.5), x))
            case "gelu_tanh":
                cube = self.node("Mul", x, self.node("Mul", x, x))
                inner = self.node("Add", x, times(0.044715, cube))
                step = self.node("Tanh", times(math.sqrt(2 / math.pi), inner))
            case _:
                raise ValueError(
                    f"linear: ONNX has no translation of the activation {activation!r}"
                )
        return self.node("Mul", times(0.5, x), self.node("Add", step, self.number_like(1, x)))
