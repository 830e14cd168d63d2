"""The linear ops for packed weights, alone or beside dense ones."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]

from torch_ops._activations import check_is_a_name
from torch_ops._numbers import check_out_dtype
from torch_ops._ops import (
    try_packed_gated_linear,
    try_packed_linear,
    try_packed_linear_multi,
    try_packed_linear_out,
)
from torch_ops.packing._column_order import (
    gathered,
    operator_bytes,
    scattered,
    share_order,
)
from torch_ops.packing._weight import PackedWeight, data_of, refusal

_operators = torch.ops.torch_ops


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    plan: str | None = None,
    quantize_x: bool = False,
) -> Tensor:
    result: Tensor | None
    if not is_dynamo_compiling() and (ready := _ready(x, weight)):
        data, form = ready
        # Spelt out, since a starred call would add to the host time.
        result = try_packed_linear(
            x, data, form, bias, activation, residual, out_dtype, batch_invariant, plan, quantize_x
        )
        if result is not None:
            return result

    options = (bias, activation, residual, out_dtype, batch_invariant, plan, quantize_x)
    check_is_a_name("linear", activation)
    check_out_dtype("linear", out_dtype)
    _check_are_dense("linear", x, bias, residual)
    if isinstance(weight, PackedWeight) and weight._is_transposed:
        if activation or residual is not None or out_dtype or batch_invariant or plan or quantize_x:
            raise refusal("linear's options on its transpose")
        return _times_matrix(x, weight, bias)
    data, layout = _operand("linear", "weight", x, weight, quantize_x)
    if layout is None:
        result = _operators.linear.default(x, data, *options[:-2], _dense_plan(plan))
    else:
        result = _operators.packed_linear.default(gathered(x, weight), data, layout, *options)
    return cast(Tensor, result)


def linear_out(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    plan: str | None = None,
    quantize_x: bool = False,
) -> None:
    options = (bias, activation, residual, out_dtype, batch_invariant, plan, quantize_x)
    ready = None if is_dynamo_compiling() else _ready(x, weight)
    if ready and try_packed_linear_out(out, x, *ready, *options) is not None:
        return

    check_is_a_name("linear", activation)
    check_out_dtype("linear", out_dtype)
    _check_are_dense("linear", out, x, bias, residual)
    data, layout = _operand("linear", "weight", x, weight, quantize_x, follows_autocast=False)
    if layout is None:
        _operators.linear_out.default(out, x, data, *options[:-2], _dense_plan(plan))
    else:
        _operators.packed_linear_out.default(out, gathered(x, weight), data, layout, *options)


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    activation: str | None = "silu",
    batch_invariant: bool = False,
    plan: str | None = None,
    quantize_x: bool = False,
) -> Tensor:
    options = (activation, batch_invariant, plan, quantize_x)
    result: Tensor | None
    first = None if is_dynamo_compiling() else _ready(x, gate_weight)
    if first and (second := _ready(x, up_weight)):
        result = try_packed_gated_linear(x, first[0], second[0], first[1] + second[1], *options)
        if result is not None:
            return result

    check_is_a_name("gated_linear", activation)
    _check_are_dense("gated_linear", x)
    gate, gate_layout = _operand("gated_linear", "gate_weight", x, gate_weight, quantize_x)
    up, up_layout = _operand("gated_linear", "up_weight", x, up_weight, quantize_x)
    if gate_layout is not None and up_layout is not None and share_order([gate_weight, up_weight]):
        x, layouts = gathered(x, gate_weight), [*gate_layout, *up_layout]
        result = _operators.packed_gated_linear.default(x, gate, up, layouts, *options)
    elif gate_layout is None and up_layout is None:
        result = _operators.gated_linear.default(x, gate, up, *options[:-2], _dense_plan(plan))
    else:
        if gate_weight.shape != up_weight.shape:
            raise RuntimeError(
                f"gated_linear: expected up_weight of gate_weight's shape {[*gate_weight.shape]}, "
                f"got {[*up_weight.shape]}"
            )
        wide = torch.promote_types(x.dtype, torch.float32)
        gates = linear(x, gate_weight, None, activation, None, wide, *options[1:])
        ups = linear(x, up_weight, None, None, None, wide, *options[1:])
        result = (gates * ups).to(_autocast_dtype(x) or x.dtype)
    return cast(Tensor, result)


def linear_multi(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    batch_invariant: bool = False,
    plan: str | None = None,
    quantize_x: bool = False,
) -> list[Tensor]:
    options = (batch_invariant, plan, quantize_x)
    if not is_dynamo_compiling():
        datas: list[Tensor] = []
        layouts: list[int] = []
        for weight in weights:
            if not (ready := _ready(x, weight)):
                break
            datas.append(ready[0])
            layouts += ready[1]
        else:
            results = try_packed_linear_multi(x, datas, layouts, biases, *options)
            if results is not None:
                return results

    biases = [*biases] or [None] * len(weights)
    if len(biases) != len(weights):
        raise RuntimeError(
            f"linear_multi: expected a bias or None for each of {len(weights)} weights, "
            f"got {len(biases)}"
        )
    _check_are_dense("linear_multi", x, *biases)
    # TorchScript's tracer cannot record a list of optional tensors.
    if is_tracing() or not share_order(weights):
        layers = zip(weights, biases, strict=True)
        return [linear(x, weight, bias, None, None, None, *options) for weight, bias in layers]
    operands = [
        _operand("linear_multi", f"weights[{index}]", x, weight, quantize_x)
        for index, weight in enumerate(weights)
    ]
    packed = [index for index, (_, layout) in enumerate(operands) if layout is not None]
    dense = [index for index, (_, layout) in enumerate(operands) if layout is None]

    by_index: dict[int, Tensor] = {}
    if packed:
        datas, own_biases = [operands[i][0] for i in packed], [biases[i] for i in packed]
        layouts = [number for index in packed for number in operands[index][1]]
        columns = gathered(x, weights[packed[0]])
        product = _operators.packed_linear_multi.default
        results = product(columns, datas, layouts, own_biases, *options)
        by_index.update(zip(packed, results, strict=True))
    if dense:
        datas, own_biases = [operands[i][0] for i in dense], [biases[i] for i in dense]
        plan = _dense_plan(plan)
        results = _operators.linear_multi.default(x, datas, own_biases, batch_invariant, plan)
        by_index.update(zip(dense, results, strict=True))
    return [by_index[index] for index in range(len(weights))]


def _dense_plan(plan: str | None) -> str | None:
    """Drops the plan "unpack", which means nothing for a weight in 16 bits."""
    return None if plan == "unpack" else plan


def _ready(x: Tensor, weight: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
    """The bytes and format for the fast path, or None if the call needs the checks in Python."""
    if type(weight) is PackedWeight and type(x) is Tensor and not weight._is_transposed:
        contents = weight._contents
        if x.dtype is contents.dtype and contents.is_packed_matrix:
            return contents.data, contents.operator_format
    return None


def _operand(
    op: str, name: str, x: Tensor, weight: Tensor, quantize_x: bool, follows_autocast: bool = True
) -> tuple[Tensor, Any]:
    """A packed operator's weight and format, or a dense one's weight and None."""
    if quantize_x and not (isinstance(weight, PackedWeight) and weight.format == "fp8"):
        other = "a sharded (DTensor)" if type(weight).__name__ == "DTensor" else "a dense"
        got = f"a packed {weight.format}" if isinstance(weight, PackedWeight) else other
        raise RuntimeError(f"{op}: expected an fp8 {name} for quantize_x=True, got {got} one")
    if not isinstance(weight, PackedWeight):
        return weight, None
    if weight._is_transposed:
        raise refusal(f"its transpose as {op}'s {name}")
    _check_agree(op, name, x, weight, follows_autocast)
    if weight._layout is None:
        return data_of(weight).to(weight.dtype), None
    return operator_bytes(weight), weight._layout


def _check_agree(op: str, name: str, x: Tensor, weight: Tensor, follows_autocast: bool) -> None:
    if weight.dim() != 2:
        raise RuntimeError(f"{op}: expected {name} of shape [N, K], got {[*weight.shape]}")
    check_dtypes_agree(op, name, x, weight, follows_autocast)


def check_dtypes_agree(
    op: str, name: str, x: Tensor, weight: Tensor, follows_autocast: bool = True
) -> None:
    if not isinstance(x, Tensor):
        raise RuntimeError(f"{op}: expected a tensor as x, got {type(x).__name__}")
    is_cast = follows_autocast and _autocast_dtype(x) and weight.dtype != torch.float64
    if weight.dtype != x.dtype and not is_cast:
        raise RuntimeError(f"{op}: expected {name} in x's dtype {x.dtype}, got {weight.dtype}")


def _check_are_dense(op: str, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if isinstance(tensor, PackedWeight):
            raise refusal(f"being anything but a weight in {op}")


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    is_cast = kind != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else None


def _times_matrix(x: Tensor, transpose: PackedWeight, bias: Tensor | None) -> Tensor:
    """`x @ weight + bias` for an [N, K] weight, which is what autograd asks for as x's gradient."""
    _check_agree("linear", "weight", x, transpose, follows_autocast=True)
    if bias is not None and bias.shape != transpose.shape[:1]:
        raise RuntimeError(
            f"linear: expected bias of shape {[*transpose.shape[:1]]}, got {[*bias.shape]}"
        )
    data = operator_bytes(transpose)
    if transpose._layout is None:
        return linear(x, data.to(transpose.dtype).t(), bias)
    x = x.to(_autocast_dtype(x) or x.dtype)
    as_stored = _operators._packed_transposed_product(x, data, transpose._layout)
    product = scattered(as_stored, transpose)
    return product if bias is None else product + bias.to(product.dtype)
