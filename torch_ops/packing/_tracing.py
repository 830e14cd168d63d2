"""Tells real tensors from traced ones, and keeps code that needs real ones out of graphs."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def is_traced(tensor: Tensor) -> bool:
    """Whether it stands for the inputs of a graph that is being compiled or exported."""
    if type(tensor) is Tensor or not is_fake(tensor):
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # It takes a second to import.

    return get_proxy_mode() is not None or torch._guards.TracingContext.try_get() is not None


def has_values(tensor: Tensor) -> bool:
    """Whether a layout may be chosen by the values. Meta and fake tensors get the usual one."""
    if is_traced(tensor):  # The graph will meet real values, for which that could be wrong.
        raise NotImplementedError(
            "A PackedWeight's layout depends on its values, so it cannot be packed, sharded or "
            "overwritten in traced code. Do that beforehand."
        )
    return not tensor.is_meta and (type(tensor) is Tensor or not is_fake(tensor))


def outside_graphs(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.disable`, without its import of Dynamo in programs that never compile."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)  # type: ignore[no-any-return]
        return function(*args, **kwargs)

    return call
