"""Grouped products, and the mixture-of-experts layer that is made of them."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._activations import Activation, check_is_a_name
from torch_ops._numbers import plain_number
from torch_ops._ops import try_experts, try_grouped_linear
from torch_ops.packing._stacks import stack_operand

Gate = Activation | Literal["clamped_swiglu"]


def grouped_linear(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    batch_invariant: bool = False,
    plan: str | None = None,
) -> Tensor:
    """``x[rows] @ weights[g].T + bias[g]`` for the rows of each group g, as ``[M, N]``.

    The host never reads the offsets, so a CUDA graph can be replayed with other ones.

    Args:
        x: ``[M, K]`` in float16, bfloat16, float32 or float64, with its groups one after another.
        weights: ``[E, N, K]``, with x's dtype and any strides. It may be a ``PackedWeight``.
        offsets: ``[E]`` in int32 or int64, on x's device: each group's end row. One that is below
            an earlier one makes an empty group, and one beyond M counts as M. Rows behind the last
            group give zeros.
        bias: ``[E, N]``, with x's dtype.
        batch_invariant: Make each row's bits independent of the other rows and of the offsets.
        plan: A name from ``tuning.grouped_plans``, in place of the planner's choice.
    """
    arguments = grouped_arguments(x, weights, offsets, bias, batch_invariant, plan)
    result = None if is_dynamo_compiling() else try_grouped_linear(*arguments)
    if result is None:
        result = torch.ops.torch_ops.grouped_linear.default(*arguments)
    return result


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    indices: Tensor,
    routing_weights: Tensor,
    *,
    activation: Gate | None = "silu",
    batch_invariant: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float = 7.0,
    residual: Tensor | None = None,
    plan: str | None = None,
) -> Tensor:
    """For each token, the weighted sum of its experts' ``down(activation(gate(x)) * up(x))``.

    The gate's result and each expert's are rounded to x's dtype. All sums are in fp32 or wider, and
    a token's experts are added in the order of its indices. The host never reads the routing.

    Args:
        x: ``[T, H]`` in float16, bfloat16, float32 or float64.
        gate_up: ``[E, 2I, H]``, the gate's rows first, with x's dtype and any strides. It may be a
            ``PackedWeight``.
        down: ``[E, H, I]``, likewise.
        indices: ``[T, k]`` in int32 or int64. One that is no expert's, such as E, is skipped.
        routing_weights: ``[T, k]``, in any of x's four dtypes.
        activation: ``"clamped_swiglu"`` is gpt-oss's gate: ``(u + 1) * g * sigmoid(1.702 * g)``,
            where ``g = min(gate, limit)`` and ``u = clamp(up, -limit, limit)``.
        batch_invariant: Make each token's bits independent of the other tokens and their routing.
        gate_up_bias: ``[E, 2I]``, with x's dtype, in the order of ``gate_up``'s rows.
        down_bias: ``[E, H]``, with x's dtype.
        interleaved: The gate's rows are the even ones of ``gate_up``, and up's the odd ones.
        limit: Of ``"clamped_swiglu"``.
        residual: Added last. It has x's shape and dtype.
        plan: A name for each product from ``tuning.experts_plans``, with a comma between them.
    """
    arguments = experts_arguments(
        *(x, gate_up, down, indices, routing_weights, activation, batch_invariant),
        *(gate_up_bias, down_bias, interleaved, limit, residual, plan),
    )
    result = None if is_dynamo_compiling() else try_experts(*arguments)
    if result is None:
        check_is_a_name("experts", activation)
        result = torch.ops.torch_ops.experts.default(*map(plain_number, arguments))
    return result


def top_experts(
    logits: Tensor, count: int, *, normalize: bool, in_float32: bool
) -> tuple[Tensor, Tensor]:
    """A softmax router's weights and indices, each ``[T, count]``, from its ``[T, E]`` logits.

    Args:
        normalize: The softmax is over the chosen experts, and not over all.
        in_float32: The weights are float32, and not of the logits' dtype.
    """
    choice: tuple[Tensor, Tensor] = torch.ops.torch_ops._top_experts.default(
        logits, count, normalize, in_float32
    )
    return choice


def grouped_arguments(x: Tensor, weights: Tensor, *others: object) -> tuple[Any, ...]:
    """Turns all of `grouped_linear`'s arguments, in their order, into its operator's."""
    data, format = stack_operand("grouped_linear", "weights", x, weights)
    return (x, data, *others, format)


def experts_arguments(x: Tensor, gate_up: Tensor, down: Tensor, *others: object) -> tuple[Any, ...]:
    """The same for `experts`."""
    first, first_format = stack_operand("experts", "gate_up", x, gate_up)
    second, second_format = stack_operand("experts", "down", x, down)
    return (x, first, second, *others, first_format, second_format)
