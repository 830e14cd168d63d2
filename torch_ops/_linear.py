"""The linear layer and its fused forms."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]

from torch_ops._activations import TORCH_ACTIVATIONS as TORCH_ACTIVATIONS
from torch_ops._activations import Activation as Activation
from torch_ops._activations import check_is_a_name
from torch_ops._numbers import check_out_dtype
from torch_ops._ops import try_gated_linear, try_linear, try_linear_multi, try_linear_out
from torch_ops.packing import PackedWeight
from torch_ops.packing import _products as packed


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    plan: str | None = None,
    out: Tensor | None = None,
    quantize_x: bool = False,
) -> Tensor:
    """``activation(x @ weight.T + bias) + residual``, computed in fp32 or wider and rounded once.

    Args:
        x: ``[..., K]`` in float16, bfloat16, float32 or float64, with any strides.
        weight: ``[N, K]``, as in ``nn.Linear``, with x's dtype. It may be a ``PackedWeight``.
        bias: ``[N]``, with x's dtype.
        activation: Applied after the bias.
        residual: Added last. It has the result's shape and dtype.
        out_dtype: ``torch.float32`` keeps the result of 16-bit inputs unrounded.
        batch_invariant: Make each row's bits independent of the other rows and of their number.
            Raises where that cannot be kept.
        plan: A name from ``tuning.plans``, in place of the planner's choice.
        out: Receives the result and is returned. It may share memory with the inputs.
        quantize_x: Round each row of x to FP8 too, which changes the result. For fp8 weights only.
    """
    arguments = (x, weight, bias, activation, residual, out_dtype, batch_invariant, plan)
    if out is not None:
        if quantize_x or is_dynamo_compiling() or try_linear_out(out, *arguments) is None:
            if quantize_x or isinstance(weight, PackedWeight):
                packed.linear_out(out, *arguments, quantize_x)
                return out
            check_is_a_name("linear", activation)
            check_out_dtype("linear", out_dtype)
            torch.ops.torch_ops.linear_out.default(out, *arguments)
        return out
    result = None if quantize_x or is_dynamo_compiling() else try_linear(*arguments)
    if result is None:
        if quantize_x or isinstance(weight, PackedWeight):
            return packed.linear(
                x, weight, bias, activation, residual, out_dtype, batch_invariant, plan, quantize_x
            )
        check_is_a_name("linear", activation)
        check_out_dtype("linear", out_dtype)
        result = torch.ops.torch_ops.linear.default(*arguments)
    return result


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    *,
    activation: Activation | None = "silu",
    batch_invariant: bool = False,
    plan: str | None = None,
    quantize_x: bool = False,
) -> Tensor:
    """``activation(x @ gate_weight.T) * (x @ up_weight.T)``, fused and rounded once.

    That is SwiGLU with ``"silu"``, and GeGLU with ``"gelu"`` or ``"gelu_tanh"``. The weights are
    both ``[N, K]``, and the other arguments are ``linear``'s.
    """
    arguments = (x, gate_weight, up_weight, activation, batch_invariant, plan)
    result = None if quantize_x or is_dynamo_compiling() else try_gated_linear(*arguments)
    if result is None:
        is_packed = isinstance(gate_weight, PackedWeight) or isinstance(up_weight, PackedWeight)
        if quantize_x or is_packed:
            return packed.gated_linear(*arguments, quantize_x)
        check_is_a_name("gated_linear", activation)
        result = torch.ops.torch_ops.gated_linear.default(*arguments)
    return result


def linear_multi(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    batch_invariant: bool = False,
    plan: str | None = None,
    quantize_x: bool = False,
) -> list[Tensor]:
    """``[linear(x, weight, bias) for each weight and bias]``, fused up to four at a time.

    The weights may differ in N and in format. Each result is a contiguous tensor of its own.
    """
    arguments = (x, weights, () if biases is None else biases, batch_invariant, plan)
    results = None if quantize_x or is_dynamo_compiling() else try_linear_multi(*arguments)
    if results is not None:
        return results
    for name, value in (("weights", weights), ("biases", biases)):
        if isinstance(value, Tensor):  # It would be taken apart into its rows.
            raise RuntimeError(f"linear_multi: expected a sequence as {name}, got one tensor")
    weights = [*weights]
    if quantize_x or PackedWeight in [type(weight) for weight in weights]:
        return packed.linear_multi(x, weights, *arguments[2:], quantize_x)
    biases = [*arguments[2]] or [None] * len(weights)  # AOTInductor turns an empty list into None.
    if is_tracing():  # TorchScript's tracer cannot record a list of optional tensors.
        layers = zip(weights, biases, strict=True)
        return [linear(x, *layer, batch_invariant=batch_invariant, plan=plan) for layer in layers]
    return [*torch.ops.torch_ops.linear_multi.default(x, weights, biases, batch_invariant, plan)]


class FixedGemm:
    """``C = A @ B.T`` for ``A[M, k]`` and ``B[n, k]`` of one dtype, refusing anything else."""

    def __init__(
        self, n: int, k: int, dtype: torch.dtype = torch.float16, plan: str | None = None
    ) -> None:
        self.n, self.k, self.dtype, self.plan = operator.index(n), operator.index(k), dtype, plan
        if self.n < 0 or self.k < 0:
            raise ValueError(f"FixedGemm: expected sizes >= 0, got n={n}, k={k}")
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"FixedGemm: expected a torch.dtype, got {dtype!r}")
        if not is_dynamo_compiling():
            # The op's own checks know the dtypes and the plans' names.
            empty = torch.empty(0, 0, dtype=dtype, device="meta")
            linear(empty, empty, plan=plan)

    def __repr__(self) -> str:
        return f"FixedGemm({self.n}, {self.k}, {self.dtype}, plan={self.plan!r})"

    def __call__(self, A: Tensor, B: Tensor, C: Tensor | None = None) -> Tensor:
        """Returns ``C[M, n]``, which is filled if it is given."""
        self._check("A", A, None, self.k)
        self._check("B", B, self.n, self.k)
        if C is not None:
            self._check("C", C, A.shape[0], self.n)
        return linear(A, B, plan=self.plan, out=C)

    def _check(self, name: str, matrix: Tensor, rows: int | None, columns: int) -> None:
        if not isinstance(matrix, Tensor):
            raise TypeError(f"{self._name}: expected a tensor as {name}, got {type(matrix)}")
        shape = matrix.shape
        if len(shape) != 2 or shape[1] != columns or (rows is not None and shape[0] != rows):
            expected = f"[{'M' if rows is None else rows}, {columns}]"
            raise RuntimeError(f"{self._name}: expected {name} of shape {expected}, got {[*shape]}")
        if matrix.dtype != self.dtype:
            raise RuntimeError(f"{self._name}: expected {name} in {self.dtype}, got {matrix.dtype}")

    @property
    def _name(self) -> str:
        return f"gemm_n{self.n}_k{self.k}"


_LLAMA_QKV = FixedGemm(6144, 4096)


def gemm_n6144_k4096(A: Tensor, B: Tensor, C: Tensor | None = None) -> Tensor:
    """``C[M, 6144] = A[M, 4096] @ B[6144, 4096].T`` in float16: Llama-3.1-8B's QKV projection."""
    return _LLAMA_QKV(A, B, C)
