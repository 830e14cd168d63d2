"""Published models' expert layers with random weights, and routings for them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops import _timing


class Shape(NamedTuple):
    experts: int
    each_token: int
    hidden: int
    inner: int

    def stacks(self) -> tuple[Tensor, Tensor]:
        def stack(rows: int, columns: int) -> Tensor:
            empty = torch.empty(self.experts, rows, columns, device="cuda", dtype=torch.bfloat16)
            return empty.normal_(std=columns**-0.5)

        return stack(2 * self.inner, self.hidden), stack(self.hidden, self.inner)

    def routings(self, tokens: int, count: int, is_skewed: bool) -> list[tuple[Tensor, Tensor]]:
        """Indices and weights for a chain of calls.

        If skewed, an expert's popularity falls with its rank, as 1 / rank. No call favours the
        experts of the one before it, which L2 would still hold.
        """
        ranks = torch.arange(1.0, self.experts + 1, device="cuda")
        popularity = 1 / ranks if is_skewed else torch.ones_like(ranks)
        routings = []
        for _ in range(count):
            shuffled = popularity[torch.randperm(self.experts, device="cuda")]
            indices = shuffled.expand(tokens, -1).multinomial(self.each_token)
            routings.append(
                (indices, torch.randn(indices.shape, device="cuda").softmax(1).bfloat16())
            )
        return routings

    def floor_us(self, indices: Tensor, stack_bytes: int) -> float:
        """Of reading the chosen experts once, or of their products."""
        read_bytes = stack_bytes * len(indices.unique()) / self.experts
        flop = 6 * indices.numel() * self.hidden * self.inner
        return max(_timing.dram_us(read_bytes), _timing.tensor_core_us(flop))


SHAPES = {
    "Qwen3-30B-A3B": Shape(128, 8, 2048, 768),
    "Mixtral-8x7B": Shape(8, 2, 4096, 14336),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880),
    "OLMoE-1B-7B": Shape(64, 8, 2048, 1024),
    "DeepSeek-V2-Lite": Shape(64, 6, 2048, 1408),
}
