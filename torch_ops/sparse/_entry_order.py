"""Moves values between the caller's order, such as that of a graph's edges, and CSR order."""

from typing import Any

import torch
from torch import Tensor


def in_stored_order(given: Tensor, order: Tensor | None) -> Tensor:
    """`order` has each stored entry's place among the given values, or is None if they agree."""
    if order is None:
        return given
    result: Tensor = _Reorder.apply(given, order)  # type: ignore[no-untyped-call]
    return result


def in_given_order(stored: Tensor, order: Tensor | None) -> Tensor:
    return stored if order is None else torch.empty_like(stored).index_put_((order,), stored)


class _Reorder(torch.autograd.Function):
    """`index_select` that survives many backward passes. PyTorch's frees its indices after one."""

    @staticmethod
    def forward(context: Any, given: Tensor, order: Tensor) -> Tensor:  # noqa: ANN401
        context.order = order
        return given.index_select(0, order)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:  # noqa: ANN401
        return in_given_order(grad, context.order), None
