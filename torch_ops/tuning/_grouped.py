"""The plans of grouped products. Each function takes the arguments of the op that it is about."""

import inspect
from collections.abc import Callable
from typing import Any

from torch_ops import _ops
from torch_ops._experts import experts, experts_arguments, grouped_arguments, grouped_linear
from torch_ops.tuning._explanation import Explanation


def grouped_plans(*args: object, **options: object) -> list[str]:
    """The names that ``grouped_linear`` accepts as ``plan``, the most promising at the top."""
    return _ops.grouped_plan_names(*grouped_arguments(*_all(grouped_linear, args, options)))[0]


def experts_plans(*args: object, **options: object) -> list[list[str]]:
    """The same for each of the two products of ``experts``."""
    return _ops.experts_plan_names(*experts_arguments(*_all(experts, args, options)))


def explain_grouped(*args: object, **options: object) -> Explanation:
    """The plan that ``grouped_linear`` runs on the current stream, and why."""
    arguments = grouped_arguments(*_all(grouped_linear, args, options))
    return Explanation.of(_ops.explain_grouped(*arguments))


def explain_experts(*args: object, **options: object) -> Explanation:
    """The same for ``experts``."""
    return Explanation.of(_ops.explain_experts(*experts_arguments(*_all(experts, args, options))))


def _all(op: Callable[..., object], args: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
    """Every argument of the call in the signature's order, with the defaults filled in."""
    bound = inspect.signature(op).bind(*args, **options)
    bound.apply_defaults()
    return [*bound.arguments.values()]
