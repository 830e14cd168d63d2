"""Runs and times the plans of one launch."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops import _C, _timing
from torch_ops._linear import Activation, gated_linear, linear, linear_multi
from torch_ops.tuning import _exact_products
from torch_ops.tuning._layers import Layer, name_of
from torch_ops.tuning._questions import EXPLAIN, PLANS, Question

CHAIN_US = 500
MOST_WEIGHTS = 48


class PlanStopwatch:
    """Times short chains of calls, each on its own copy of the weights so that they miss L2."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.flush_l2 = _timing.l2_flusher()
        format = layer.weight_format
        self.signs = [
            _exact_products.random_signs(n, layer.k, self.inputs(0)) for n in layer.widths
        ]
        weights = [self.inputs(n) for n in layer.widths]
        if format:
            self.signs = [format.from_signs(each) for each in self.signs]
            weights = [format.pack(each) for each in weights]
        count = _timing.count_beyond_l2(sum(each.nbytes for each in weights), MOST_WEIGHTS)
        # One list for each call of a chain.
        self.weights = [weights, *([each.clone() for each in weights] for _ in range(count - 1))]

    def inputs(self, m: int) -> Tensor:
        return torch.randn(m, self.layer.k, device="cuda", dtype=self.layer.dtype)

    def multiply(
        self, x: Tensor, weights: Sequence[Tensor], plan: str, activation: Activation = "silu"
    ) -> list[Tensor]:
        """Runs the layer with this plan. Only a gated layer applies the activation."""
        if self.layer.is_gated:
            return [gated_linear(x, *weights, activation=activation, plan=plan)]
        if self.layer.siblings:
            return linear_multi(x, weights, plan=plan)
        return [linear(x, weights[0], plan=plan)]

    def ask(self, question: Question, x: Tensor, plan: str | None = None) -> Any:  # noqa: ANN401
        weights = self.weights[0]
        if self.layer.is_gated:
            return question.ask(x, weights[0], up_weight=weights[1], activation="silu", plan=plan)
        return question.ask(x, weights if self.layer.siblings else weights[0], plan=plan)

    def plans(self, x: Tensor) -> list[str]:
        """The plans that can run x and that a cache entry can name."""
        return [plan for plan in self.ask(PLANS, x) if plan != "unpack"]

    def time_us(self, x: Tensor, plans: Iterable[str], rounds: int = 3) -> dict[str, float]:
        def call_with(plan: str) -> _timing.Call:
            return lambda index: self.multiply(x, self.weights[index], plan)

        n = sum(self.layer.widths)
        count = round(CHAIN_US / _timing.nominal_us(len(x), n, self.layer.k))
        count = min(len(self.weights), max(2, count))
        # A chain that is its own flush also keeps the GPU under a steady load, as a model does.
        weight_bytes = count * sum(each.nbytes for each in self.weights[0])
        outgrows_l2 = weight_bytes > 150e6 or x.nbytes + len(x) * n * x.itemsize > 50e6
        calls = {plan: call_with(plan) for plan in plans}
        return _timing.race(calls, count, rounds, before=None if outgrows_l2 else self.flush_l2)

    def can_run(self, x: Tensor, plan: str) -> bool:
        try:
            self.ask(EXPLAIN, x, plan)
        except RuntimeError:
            return False
        return True

    def untuned_plan(self, x: Tensor) -> str:
        n, k, dtype, weight_format, is_gated, siblings = self.layer
        if weight_format:  # cuBLASLt is no rival here, so the best estimate decides.
            return self.plans(x)[0]
        device = _C.describe_device(torch.cuda.current_stream().cuda_stream)
        native = _C.DType.__members__[name_of(dtype)]
        return _C.choose_plan(len(x), n, k, native, device, is_gated, siblings)
