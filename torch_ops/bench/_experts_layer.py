"""A mixture's experts, from the router's choices to the weighted sum."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ops._experts import experts
from torch_ops.bench._formats import Packing
from torch_ops.bench._layer import Product, Reference, Work, in_float64, random_weight

ROUTINGS = 32
# A call reads only a few experts, so a chain needs more bytes of weights than a dense layer's.
CHAIN_BYTES = 2e9


def _gate(sums: Tensor) -> Tensor:
    gate, up = sums.chunk(2, -1)
    return F.silu(gate) * up


class ExpertsLayer(NamedTuple):
    """Its inputs are x, the indices and the routing weights. Its weights are the two stacks."""

    experts: int
    each_token: int
    hidden: int
    inner: int
    is_skewed: bool = False  # An expert's popularity falls as 1 / rank.

    def __str__(self) -> str:
        return f"{self.each_token} of {self.experts} experts, {self.inner} x {self.hidden}"

    @property
    def tolerance(self) -> float:
        return 0.025  # The gate's result is rounded to 16 bits.

    def random_weights(self, dtype: torch.dtype, device: str) -> list[Tensor]:
        shapes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        return [random_weight(self.experts, *each, dtype=dtype, device=device) for each in shapes]

    def random_inputs(self, m: int, dtype: torch.dtype, device: str) -> list[tuple[Tensor, ...]]:
        """No routing favours the experts of the one before it, which L2 would still hold."""
        x = torch.randn(m, self.hidden, dtype=dtype, device=device)
        ranks = torch.arange(1.0, self.experts + 1, device=device)
        popularity = 1 / ranks if self.is_skewed else torch.ones_like(ranks)

        def routed() -> tuple[Tensor, ...]:
            shuffled = popularity[torch.randperm(self.experts, device=device)]
            indices = shuffled.expand(m, -1).multinomial(self.each_token)
            return x, indices, torch.randn(indices.shape, device=device).softmax(1).to(dtype)

        return [routed() for _ in range(ROUTINGS)]

    def copies_needed(self, weight_bytes: int) -> int:
        return min(ROUTINGS, 1 + int(CHAIN_BYTES / weight_bytes))

    def work(self, inputs: Sequence[Tensor], weight_bytes: int) -> Work:
        """Only the chosen experts are read."""
        indices = inputs[1]
        chosen_bytes = weight_bytes * len(indices.unique()) / self.experts
        return Work(chosen_bytes, 6 * indices.numel() * self.hidden * self.inner)

    def pytorchs(self) -> Product:
        """transformers' default, which is built on PyTorch's grouped matrix product."""
        from transformers import AutoConfig
        from transformers.integrations.moe import grouped_mm_experts_forward
        from transformers.models.mixtral.modeling_mixtral import MixtralExperts

        config: Any = AutoConfig.for_model("mixtral", num_local_experts=self.experts)
        with torch.device("meta"):
            module: Any = MixtralExperts(config)

        def product(x: Tensor, indices: Tensor, weights: Tensor, *stacks: Tensor) -> Tensor:
            module._parameters["gate_up_proj"], module._parameters["down_proj"] = stacks
            return grouped_mm_experts_forward(module, x, indices, weights)

        return product

    def ours(self, packing: Packing, batch_invariant: bool) -> Product:
        layer = functools.partial(experts, batch_invariant=batch_invariant)
        return lambda x, indices, weights, gate_up, down: layer(x, gate_up, down, indices, weights)

    def reference(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Reference:
        x, indices, routing_weights = inputs
        exact = torch.zeros_like(x, dtype=torch.float64)
        for expert in indices.unique().tolist():
            tokens, choices = (indices == expert).nonzero(as_tuple=True)
            gate_up, down = (in_float64(stack[expert]) for stack in weights)
            results = _gate(x[tokens].double() @ gate_up.T) @ down.T
            exact.index_add_(0, tokens, results * routing_weights[tokens, choices, None])
        return Reference(exact, exact.square().mean(1, keepdim=True).sqrt())
