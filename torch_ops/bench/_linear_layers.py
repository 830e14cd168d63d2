"""Linear layers that read one x and run as one launch: a single layer, siblings or a gated pair."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ops import _timing
from torch_ops._linear import gated_linear, linear, linear_multi
from torch_ops.bench._formats import Packing
from torch_ops.bench._layer import Product, Reference, Work, in_float64, random_weight


class LinearLayers(NamedTuple):
    """Its weights are a matrix for each width and then, if it has any, a bias for each."""

    widths: tuple[int, ...]
    k: int
    is_gated: bool = False
    has_bias: bool = False
    is_transposed: bool = False  # Stored as [K, N], as GPT-2's are.

    def __str__(self) -> str:
        kinds = {"gated": self.is_gated, "bias": self.has_bias, "transposed": self.is_transposed}
        shape = f"{'+'.join(map(str, self.widths))} x {self.k}"
        return ", ".join([shape, *(kind for kind, holds in kinds.items() if holds)])

    @property
    def tolerance(self) -> float:
        """Tensor cores truncate as they add, and a gate's sigmoid is approximate."""
        return max(1, self.k / 16384) * (2e-3 if self.is_gated else 1.5e-4)

    def random_weights(self, dtype: torch.dtype, device: str) -> list[Tensor]:
        matrices = [random_weight(n, self.k, dtype=dtype, device=device) for n in self.widths]
        if self.is_transposed:
            matrices = [each.mT.contiguous().mT for each in matrices]
        biases = [torch.randn(n, dtype=dtype, device=device) for n in self.widths if self.has_bias]
        return matrices + biases

    def random_inputs(self, m: int, dtype: torch.dtype, device: str) -> list[tuple[Tensor, ...]]:
        return [(torch.randn(m, self.k, dtype=dtype, device=device),)]

    def copies_needed(self, weight_bytes: int) -> int:
        return _timing.count_beyond_l2(weight_bytes, most=1000)

    def work(self, inputs: Sequence[Tensor], weight_bytes: int) -> Work:
        (x,) = inputs
        written = self.widths[0] if self.is_gated else sum(self.widths)
        activation_bytes = len(x) * (self.k + written) * x.itemsize
        return Work(weight_bytes + activation_bytes, 2 * x.numel() * sum(self.widths))

    def pytorchs(self) -> Product:
        if self.is_gated:
            return lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up)
        count = len(self.widths)
        return lambda x, *weights: [F.linear(x, *weights[i::count]) for i in range(count)]

    def ours(self, packing: Packing, batch_invariant: bool) -> Product:
        mode: dict[str, Any] = {"quantize_x": packing.quantize_x}
        mode["batch_invariant"] = batch_invariant
        count = len(self.widths)
        if count == 1 or self.is_gated:
            return functools.partial(gated_linear if self.is_gated else linear, **mode)
        return lambda x, *weights: linear_multi(x, weights[:count], weights[count:] or None, **mode)

    def reference(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Reference:
        separate = self._replace(is_gated=False).pytorchs()
        sums = [*separate(*map(in_float64, (*inputs, *weights)))]
        if not self.is_gated:
            return Reference(torch.cat(sums, dim=1), 1.0)
        gate, up = sums
        return Reference(F.silu(gate) * up, (1 + gate.abs()) * (1 + up.abs()))
