import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ops._build_info as build
from torch_ops._linear import linear

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# By name, since importing them takes seconds. Other subclasses, such as quantised weights, know
# F.linear and not our operators.
_TENSOR_CLASSES = frozenset(
    {"Tensor", "Parameter", "DTensor", "AsyncCollectiveTensor", "FakeTensor", "FunctionalTensor"}
)


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor).__name__ in _TENSOR_CLASSES and tensor.layout is torch.strided


def is_served(x: Tensor) -> bool:
    """Whether our operators take this input. F.linear also takes sparse, complex and more."""
    return (
        is_ordinary(x)
        and x.dtype in _DTYPES
        and (build.CUDA_OPS if x.is_cuda else x.is_cpu or x.is_meta)
        and not x.is_nested
    )


def is_served_layer(weight: Tensor, bias: Tensor | None) -> bool:
    return (
        is_ordinary(weight)
        and weight.dim() == 2
        and (bias is None or (is_ordinary(bias) and bias.shape == weight.shape[:1]))
    )


def apply_layer(x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool) -> Tensor:
    if is_served(x) and is_served_layer(weight, bias):
        return linear(x, weight, bias, batch_invariant=batch_invariant)
    if batch_invariant:
        raise RuntimeError(
            "nn.Linear: batch_invariant=True needs dense, floating-point CPU or CUDA tensors, got "
            + " and ".join(
                f"a {type(each).__name__} ({each.dtype}, {each.layout}, {each.device}) as {name}"
                for name, each in (("x", x), ("weight", weight))
            )
        )
    return F.linear(x, weight, bias)


class Linear(torch.nn.Linear):
    """``torch.nn.Linear`` on ``torch_ops.linear``. What that cannot take goes to ``F.linear``."""

    batch_invariant = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.batch_invariant = batch_invariant

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return apply_layer(input, self.weight, self.bias, self.batch_invariant)
        result: Tensor = torch.ops.torch_ops.linear(
            input, self.weight, self.bias, batch_invariant=self.batch_invariant
        )
        return result

    def extra_repr(self) -> str:
        return super().extra_repr() + (", batch_invariant=True" if self.batch_invariant else "")

    def _get_name(self) -> str:
        return "torch_ops.nn.Linear" if type(self) is Linear else type(self).__name__
