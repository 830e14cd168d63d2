"""Which plans can run a linear layer, which one does and why, and measuring for the best."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ops import _ops
from torch_ops._linear import Activation
from torch_ops.tuning._cache import activate_cache
from torch_ops.tuning._tuner import tune

__all__ = ["Explanation", "explain", "plans", "tune"]

activate_cache()


class Explanation(str):
    """A sentence, with its parts as attributes."""

    plan: str
    reason: str
    workspace_bytes: int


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
) -> list[str]:
    """The names that ``linear`` accepts as ``plan`` with these arguments.

    Our own plans come first, the most promising at the top, then cuBLASLt's. A sequence of weights
    asks about ``linear_multi`` instead, and an ``up_weight`` about ``gated_linear``.
    """
    _check_fused_form("plans", weight, up_weight, activation, bias, residual, out_dtype)
    if not isinstance(weight, Tensor):
        return _ops.multi_plan_names(x, weight, (), batch_invariant, None)
    if up_weight is not None:
        return _ops.gated_plan_names(x, weight, up_weight, activation, batch_invariant, None)
    return _ops.plan_names(x, weight, bias, activation, residual, out_dtype, batch_invariant, None)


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
) -> Explanation:
    """The plan that runs with these arguments, as in ``plans``, on the current stream, and why."""
    _check_fused_form("explain", weight, up_weight, activation, bias, residual, out_dtype)
    mode = (batch_invariant, plan)
    if not isinstance(weight, Tensor):
        facts = _ops.explain_multi(x, weight, (), *mode)
    elif up_weight is not None:
        facts = _ops.explain_gated(x, weight, up_weight, activation, *mode)
    else:
        facts = _ops.explain(x, weight, bias, activation, residual, out_dtype, *mode)
    result = Explanation(f"{facts.plan}: {facts.reason}")
    result.plan = facts.plan
    result.reason = facts.reason
    result.workspace_bytes = facts.workspace_bytes
    return result


def _check_fused_form(
    name: str, weight: object, up_weight: object, activation: object, *epilogue: object
) -> None:
    if isinstance(weight, Sequence):
        if any(each is not None for each in (up_weight, activation, *epilogue)):
            raise TypeError(f"{name}: a sequence of weights takes no up_weight, bias or epilogue")
    elif up_weight is not None and any(each is not None for each in epilogue):
        raise TypeError(f"{name}: a gated layer takes no bias, residual or out_dtype")
