"""Which plans can run a linear layer, which one does and why, and measuring for the best."""

import torch
from torch import Tensor

from torch_ops import _ops
from torch_ops._linear import Activation
from torch_ops._tuner import tune
from torch_ops._tuning_cache import activate_cache

__all__ = ["Explanation", "explain", "plans", "tune"]

activate_cache()


class Explanation(str):
    """A sentence, with its parts as attributes."""

    plan: str
    reason: str
    workspace_bytes: int


def plans(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> list[str]:
    """The names that ``linear`` accepts as ``plan`` with these arguments.

    Our own plans come first, the most promising at the top, then cuBLASLt's.
    """
    return _ops.plan_names(x, weight, bias, activation, residual, out_dtype, batch_invariant, None)


def explain(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    plan: str | None = None,
) -> Explanation:
    """The plan that ``linear`` runs with these arguments on the current stream, and why."""
    facts = _ops.explain(x, weight, bias, activation, residual, out_dtype, batch_invariant, plan)
    result = Explanation(f"{facts.plan}: {facts.reason}")
    result.plan = facts.plan
    result.reason = facts.reason
    result.workspace_bytes = facts.workspace_bytes
    return result
