"""Which plans can run a linear layer, which one does and why, and measuring for the best."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ops._linear import Activation
from torch_ops.tuning._cache import activate_cache
from torch_ops.tuning._explanation import Explanation
from torch_ops.tuning._grouped import experts_plans, explain_experts, explain_grouped, grouped_plans
from torch_ops.tuning._questions import EXPLAIN, PLANS
from torch_ops.tuning._tuner import tune

__all__ = [
    "Explanation",
    "experts_plans",
    "explain",
    "explain_experts",
    "explain_grouped",
    "grouped_plans",
    "plans",
    "tune",
]

activate_cache()


def plans(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | None = None,
    *,
    up_weight: Tensor | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    quantize_x: bool = False,
) -> list[str]:
    """The names that ``linear`` accepts as ``plan`` with these arguments.

    Our own plans come first, the most promising at the top, then cuBLASLt's, or ``"unpack"``
    for a packed weight. A sequence of weights asks about ``linear_multi`` instead, and an
    ``up_weight`` about ``gated_linear``.
    """
    epilogue = (activation, residual, out_dtype)
    names: list[str] = PLANS.ask(
        x, weight, bias, up_weight, *epilogue, batch_invariant, None, quantize_x
    )
    return names


def explain(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | None = None,
    *,
    up_weight: Tensor | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    plan: str | None = None,
    quantize_x: bool = False,
) -> Explanation:
    """The plan that runs with these arguments, as in ``plans``, on the current stream, and why."""
    epilogue = (activation, residual, out_dtype)
    facts = EXPLAIN.ask(x, weight, bias, up_weight, *epilogue, batch_invariant, plan, quantize_x)
    return Explanation.of(facts)
