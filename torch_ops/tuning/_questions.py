"""Asks the native code about a linear, gated or multi call, with dense or packed weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ops import _ops
from torch_ops.packing._products import _operand as operand


class Question(NamedTuple):
    """`plans` or `explain`. Each pair has its native function for dense and for packed weights."""

    name: str
    of_linear: tuple[Callable[..., Any], Callable[..., Any]]
    of_gated: tuple[Callable[..., Any], Callable[..., Any]]
    of_multi: tuple[Callable[..., Any], Callable[..., Any]]

    def ask(
        self,
        x: Tensor,
        weight: Tensor | Sequence[Tensor],
        bias: Tensor | None = None,
        up_weight: Tensor | None = None,
        activation: str | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
        plan: str | None = None,
        quantize_x: bool = False,
    ) -> Any:  # noqa: ANN401
        """The answer for the call, or for its first launch if it takes several."""
        self._check_form(weight, up_weight, activation, bias, residual, out_dtype)

        def answer(functions: Any, weights: Any, formats: Any, *options: object) -> Any:  # noqa: ANN401
            if not formats:
                return functions[0](x, *weights, *options, batch_invariant, plan)
            return functions[1](x, *weights, formats, *options, batch_invariant, plan, quantize_x)

        def lowered(name: str, weight: Tensor) -> tuple[Tensor, tuple[int, ...]]:
            data, format = operand(self.name, name, x, weight, quantize_x)
            return data, format or ()

        if not isinstance(weight, Tensor):
            layers = [lowered(f"weights[{index}]", each) for index, each in enumerate(weight)]
            first = [layer for layer in layers if layer[1]] or layers  # Packed ones go first.
            formats = [number for _, format in first for number in format]
            return answer(self.of_multi, [[data for data, _ in first]], formats, ())
        data, format = lowered("weight", weight)
        if up_weight is None:
            return answer(self.of_linear, [data], format, bias, activation, residual, out_dtype)
        up, up_format = lowered("up_weight", up_weight)
        if bool(format) == bool(up_format):
            return answer(self.of_gated, [data, up], format + up_format, activation)
        # A packed weight and a dense one are multiplied apart, and their sums kept unrounded.
        wide = torch.promote_types(x.dtype, torch.float32)
        return answer(self.of_linear, [data], format, None, activation, None, wide)

    def _check_form(
        self, weight: object, up_weight: object, activation: object, *epilogue: object
    ) -> None:
        if isinstance(weight, Sequence):
            if any(each is not None for each in (up_weight, activation, *epilogue)):
                raise TypeError(
                    f"{self.name}: a sequence of weights takes no up_weight, bias or epilogue"
                )
        elif up_weight is not None and any(each is not None for each in epilogue):
            raise TypeError(f"{self.name}: a gated layer takes no bias, residual or out_dtype")


PLANS = Question(
    "plans",
    (_ops.plan_names, _ops.packed_plan_names),
    (_ops.gated_plan_names, _ops.packed_gated_plan_names),
    (_ops.multi_plan_names, _ops.packed_multi_plan_names),
)
EXPLAIN = Question(
    "explain",
    (_ops.explain, _ops.explain_packed),
    (_ops.explain_gated, _ops.explain_packed_gated),
    (_ops.explain_multi, _ops.explain_packed_multi),
)
