"""Who races in the GEMM benchmark. Each is set up for one x and returns its product function."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ops
from torch_ops import _timing

Product = Callable[[Tensor, Tensor], Tensor]


def _own_kernel(x: Tensor, weights: list[Tensor], count: int) -> Product:
    """The planner's choice if cuBLASLt were not there."""
    plan = torch_ops.tuning.plans(x, weights[0])[0]
    if not plan.startswith("sm90"):
        raise RuntimeError(f"no own kernel here: {torch_ops.tuning.explain(x, weights[0]).reason}")
    return functools.partial(torch_ops.linear, plan=plan)


def _best_cublaslt(x: Tensor, weights: list[Tensor], count: int) -> Product:
    def call_with(plan: str) -> _timing.Call:
        return lambda index: torch_ops.linear(x, weights[index % len(weights)], plan=plan)

    plans = [plan for plan in torch_ops.tuning.plans(x, weights[0]) if plan.startswith("cublaslt")]
    heats = {plan: call_with(plan) for plan in plans}
    times = _timing.race(heats, min(count // 2 + 1, 32), rounds=2, before=_timing.l2_flusher())
    return functools.partial(torch_ops.linear, plan=min(times, key=times.__getitem__))


def _inductor(x: Tensor, weights: list[Tensor], count: int) -> Product:
    torch.compiler.reset()
    return torch.compile(lambda x, w: x @ w.T, mode="max-autotune-no-cudagraphs", dynamic=False)


def _deepgemm(x: Tensor, weights: list[Tensor], count: int) -> Product:
    import deep_gemm

    def product(x: Tensor, weight: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(weight))
        deep_gemm.bf16_gemm_nt(x, weight, out)
        return out

    return product


OURS = ("ours", "own", "invariant")
CONTENDERS: dict[str, Callable[[Tensor, list[Tensor], int], Product]] = {
    "torch": lambda *_: F.linear,
    "ours": lambda *_: torch_ops.linear,
    "cublaslt": _best_cublaslt,
    "own": _own_kernel,
    "invariant": lambda *_: functools.partial(torch_ops.linear, batch_invariant=True),
    "inductor": _inductor,
    "deepgemm": _deepgemm,
}
