"""What the harness needs to know of a kind of layer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torch_ops.bench._formats import Packing
from torch_ops.packing import PackedWeight

Product = Callable[..., Tensor | Sequence[Tensor]]
"""Called as ``product(*inputs, *weights)``. Each input and each result has a row for each token."""


class Work(NamedTuple):
    bytes_moved: float
    flop: float


class Reference(NamedTuple):
    exact: Tensor
    sensitivity: Tensor | float
    """How far each element moves when the sums behind it are off by their root mean square."""


class Layer(Protocol):
    @property
    def tolerance(self) -> float:
        """Of our error on dense weights beyond the result's rounding, over the sensitivity."""

    def random_weights(self, dtype: torch.dtype, device: str) -> list[Tensor]:
        """Scaled so that the sums' root mean square is 1, for a normal x."""

    def random_inputs(self, m: int, dtype: torch.dtype, device: str) -> list[tuple[Tensor, ...]]:
        """The calls of a chain take them in turn."""

    def copies_needed(self, weight_bytes: int) -> int:
        """For a chain of calls to find none of its weights in L2."""

    def work(self, inputs: Sequence[Tensor], weight_bytes: int) -> Work: ...

    def pytorchs(self) -> Product: ...

    def ours(self, packing: Packing, batch_invariant: bool) -> Product: ...

    def reference(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Reference: ...


def in_float64(tensor: Tensor) -> Tensor:
    return tensor.unpack(torch.float64) if isinstance(tensor, PackedWeight) else tensor.double()


def random_weight(*shape: int, dtype: torch.dtype, device: str) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device).normal_(std=shape[-1] ** -0.5)
