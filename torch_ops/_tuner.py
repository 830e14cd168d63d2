"""Finds the fastest plans by measuring them."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence, Sized

import torch
from torch import Tensor

import torch_ops._build_info as build
from torch_ops import _C, _ops, _timing, _tuning_cache
from torch_ops._linear import linear
from torch_ops._tuning_cache import Entry, Gpu

Layer = tuple[int, int, torch.dtype]

OWN_CANDIDATES = 12
CHAIN_US = 500
REQUIRED_GAIN = 1.02  # Anything less is within the noise, so the planner's choice stays.
DEFAULT_MAX_M = 8192


def m_ranges() -> Iterator[tuple[int, int]]:
    """Steps of 8, the kernel's own grain, up to 256; then four to each doubling."""
    high = 0
    while True:
        step = 8 if high < 256 else 2 ** (high.bit_length() - 3)
        yield high + 1, high + step
        high += step


def tune(
    model_or_shapes: torch.nn.Module | Iterable[Sequence[int]],
    *,
    dtype: torch.dtype | None = None,
    batch_sizes: Iterable[int] | None = None,
    progress: bool = True,
) -> list[Entry]:
    """Times our plans and cuBLASLt's on the current GPU, and keeps the winners in the cache.

    Args:
        model_or_shapes: A model, whose ``nn.Linear`` layers count, or ``(N, K)`` pairs.
        dtype: What the layers will run in. The default is a model's own, or bfloat16 for pairs.
        batch_sizes: Tune only the ranges of M that hold these. The default is all up to 8192.
        progress: Show a progress bar.

    Returns:
        One entry for each layer and range of M.
    """
    from tqdm import tqdm  # Here, to keep it out of everyone else's import time.

    layers = _layers_of(model_or_shapes, dtype)
    ranges = _ranges_holding(batch_sizes)
    if not (build.CUDA_OPS and torch.cuda.is_available()):
        raise RuntimeError("tune: needs a CUDA device, and a torch_ops that was built with nvcc")
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("tune: cannot measure while a CUDA graph is being captured")
    device = _C.describe_device(torch.cuda.current_stream().cuda_stream)
    if device.sm_count != torch.cuda.get_device_properties().multi_processor_count:
        raise RuntimeError("tune: measures the whole GPU, but this stream has only a part of it")

    entries: list[Entry] = []
    with (
        tqdm(total=len(layers) * len(ranges), unit="range", disable=not progress) as bar,
        torch.no_grad(),
        torch.autocast("cuda", enabled=False),
        torch.random.fork_rng([torch.cuda.current_device()]),
    ):
        for n, k, layer_dtype in layers:
            bar.set_description(f"{n} x {k}")
            stopwatch = PlanStopwatch(n, k, layer_dtype)
            winners = []
            for low, high in ranges:
                winners.append(_tune_range(stopwatch, low, high))
                bar.update()
            # Layer by layer, so an interrupted run keeps what it has finished.
            _tuning_cache.store(Gpu(device.name, device.sm_count), winners)
            entries += winners
    return entries


class PlanStopwatch:
    """Times plans for one weight shape, in short chains whose weights are not in L2."""

    def __init__(self, n: int, k: int, dtype: torch.dtype) -> None:
        self.n, self.k, self.dtype = n, k, dtype
        self.weights = _timing.random_weights(n, k, dtype, most=48)
        self.flush_l2 = _timing.l2_flusher()

    def inputs(self, m: int) -> Tensor:
        return torch.randn(m, self.k, device="cuda", dtype=self.dtype)

    def plans(self, x: Tensor) -> list[str]:
        return _ops.plan_names(x, self.weights[0], None, None, None, None, False, None)

    def time_us(self, x: Tensor, plans: Iterable[str], rounds: int = 3) -> dict[str, float]:
        out = x.new_empty(len(x), self.n)

        def call_with(plan: str) -> _timing.Call:
            return lambda index: linear(x, self.weights[index], plan=plan, out=out)

        count = round(CHAIN_US / _timing.floor_us(len(x), self.n, self.k))
        count = min(len(self.weights), max(2, count))
        # A chain that is its own flush also keeps the GPU under a steady load, as a model does.
        outgrows_l2 = count * self.weights[0].nbytes > 150e6 or x.nbytes + out.nbytes > 50e6
        calls = {plan: call_with(plan) for plan in plans}
        return _timing.race(calls, count, rounds, before=None if outgrows_l2 else self.flush_l2)

    def can_run(self, x: Tensor, plan: str) -> bool:
        try:
            _ops.explain(x, self.weights[0], None, None, None, None, False, plan)
        except RuntimeError:
            return False
        return True

    def untuned_plan(self, x: Tensor) -> str:
        stream = torch.cuda.current_stream().cuda_stream
        dtype = _C.DType.__members__[_name_of(self.dtype)]
        return _C.choose_plan(len(x), self.n, self.k, dtype, _C.describe_device(stream))


def _tune_range(stopwatch: PlanStopwatch, low: int, high: int) -> Entry:
    # Within a step of 8 the kernel does the same work. A wider range is judged at both ends.
    samples = [stopwatch.inputs(m) for m in ([high] if high - low < 8 else [low, high])]
    defaults = [stopwatch.untuned_plan(x) for x in samples]
    candidates = dict.fromkeys(defaults)
    for x in samples:
        plans = stopwatch.plans(x)
        own = [plan for plan in plans if plan.startswith("sm90")]
        candidates |= dict.fromkeys(own[: OWN_CANDIDATES // len(samples)] + plans[len(own) :])
    shared = [plan for plan in candidates if all(stopwatch.can_run(x, plan) for x in samples)]

    def total_us(plans: list[str], rounds: int) -> tuple[dict[str, float], float]:
        """Each plan's time over the samples, and that of the planner's choices."""
        times = [
            stopwatch.time_us(x, dict.fromkeys([default, *plans]), rounds)
            for x, default in zip(samples, defaults, strict=True)
        ]
        totals = {plan: sum(each[plan] for each in times) for plan in plans}
        return totals, sum(each[default] for each, default in zip(times, defaults, strict=True))

    # The fastest of many is partly the luckiest, so the best few race again.
    heats, _ = total_us(shared, rounds=3)
    final, default_us = total_us(sorted(shared, key=heats.__getitem__)[:3], rounds=7)
    plan: str | None = min(final, key=final.__getitem__)
    if min(final.values()) * REQUIRED_GAIN > default_us:
        plan = defaults[0] if len(set(defaults)) == 1 else None
    version = _C.cublaslt_version() if plan and plan.startswith("cublaslt") else None
    return Entry(_name_of(stopwatch.dtype), stopwatch.n, stopwatch.k, low, high, plan, version)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_size(value: object) -> bool:
    return isinstance(value, numbers.Integral) and 0 < int(value) <= 2**30


def _layers_of(
    source: torch.nn.Module | Iterable[Sequence[int]], dtype: torch.dtype | None
) -> list[Layer]:
    if dtype and _name_of(dtype) not in _C.DType.__members__:
        raise ValueError(f"tune: expected a dtype of {[*_C.DType.__members__]}, got {dtype}")
    layers: list[Layer] = []
    if isinstance(source, torch.nn.Module):
        for module in source.modules():
            if (
                isinstance(module, torch.nn.Linear)
                and module.in_features * module.out_features > 0
                and _name_of(module.weight.dtype) in _C.DType.__members__
            ):
                layers.append(
                    (module.out_features, module.in_features, dtype or module.weight.dtype)
                )
    else:
        for shape in source:
            if not (isinstance(shape, Sized) and len(shape) == 2 and all(map(_is_size, shape))):
                raise ValueError(f"tune: expected (N, K) pairs of positive sizes, got {shape!r}")
            layers.append((int(shape[0]), int(shape[1]), dtype or torch.bfloat16))
    if not layers:
        raise ValueError("tune: found no linear layer to tune")
    return list(dict.fromkeys(layers))


def _ranges_holding(batch_sizes: Iterable[int] | None) -> list[tuple[int, int]]:
    sizes = list(range(1, DEFAULT_MAX_M + 1, 8) if batch_sizes is None else batch_sizes)
    if not sizes or not all(map(_is_size, sizes)):
        raise ValueError(f"tune: expected positive batch sizes, got {sizes}")
    ranges = itertools.takewhile(lambda span: span[0] <= max(sizes), m_ranges())
    return [(low, high) for low, high in ranges if any(low <= m <= high for m in sizes)]
