"""The activations that the linear ops fuse."""

import functools
from collections.abc import Callable
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]

TORCH_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda sums: sums,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def check_is_a_name(op: str, activation: object) -> None:
    """Gives a clear error for `activation=F.relu`, where the dispatcher would print a schema."""
    if activation is not None and not isinstance(activation, str):
        names = ", ".join(repr(name) for name in TORCH_ACTIVATIONS if name)
        got = getattr(activation, "__name__", None) or repr(activation)
        raise RuntimeError(
            f"{op}: expected a name ({names}) or None as argument 'activation', "
            f"got the {type(activation).__name__} {got}"
        )
