"""Finds the fastest plans by measuring them."""

import dataclasses
import itertools
import reprlib
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torch_ops._build_info as build
from torch_ops import _C
from torch_ops.packing._scheme import Format, GroupSize
from torch_ops.tuning import _cache, _exact_products
from torch_ops.tuning._cache import DTYPE_NAMES, Entry, Gpu
from torch_ops.tuning._layers import Layer, Shape, is_size, layers_of, name_of, packed
from torch_ops.tuning._questions import EXPLAIN
from torch_ops.tuning._stopwatch import PlanStopwatch

OWN_CANDIDATES = 12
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
    model_or_shapes: torch.nn.Module | Iterable[Shape],
    *,
    dtype: torch.dtype | str | None = None,
    batch_sizes: int | Iterable[int] | None = None,
    format: Format | None = None,
    group_size: GroupSize | None = None,
    symmetric: bool = True,
    gated: bool = False,
    progress: bool = True,
) -> list[Entry]:
    """Times our plans and cuBLASLt's on the current GPU, and keeps the winners in the cache.

    A winner is kept only if its product of small integers is exact.

    Args:
        model_or_shapes: A model, whose linear layers count, dense or packed, or ``(N, K)`` pairs.
            So do an accelerated model's shared launches. A tuple as N is for ``linear_multi``.
        dtype: What the layers will run in, or its name, such as ``"bfloat16"`` or ``"bf16"``. The
            default is a model's own, or bfloat16 for pairs.
        batch_sizes: Tune only the ranges of M that hold these. The default is all up to 8192.
        format: What weights of these shapes will be packed as. A model's weights say so themselves.
        group_size: As in ``pack``.
        symmetric: Likewise.
        gated: The pairs are those of ``gated_linear``.
        progress: Show a progress bar.

    Returns:
        One entry for each layer and range of M. A packed layer has none if the Hopper kernel does
        not take it, since there is only one plan then.
    """
    from tqdm import tqdm  # Here, to keep it out of everyone else's import time.

    layers = layers_of(model_or_shapes, None if dtype is None else tunable_dtype(dtype), gated)
    if format is not None or group_size is not None or not symmetric:
        if isinstance(model_or_shapes, torch.nn.Module):
            raise ValueError("tune: expected a format only with shapes. Pack the model beforehand.")
        layers = packed(layers, format=format, group_size=group_size, symmetric=symmetric)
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
        for layer in layers:
            bar.set_description(f"{layer.n} x {layer.k}")
            stopwatch = PlanStopwatch(layer)
            if layer.weight_format and not stopwatch.plans(x := stopwatch.inputs(1)):
                warnings.warn(
                    f"tune: leaving out {layer.n} x {layer.k} as {layer.weight_format}: "
                    f"{stopwatch.ask(EXPLAIN, x).reason}",
                    stacklevel=2,
                )
                bar.update(len(ranges))
                continue
            winners = []
            for low, high in ranges:
                winners.append(_exact_winner(stopwatch, low, high))
                torch.cuda.empty_cache()  # The graphs' pools, which the next capture cannot free.
                bar.update()
            # Layer by layer, so an interrupted run keeps what it has finished.
            _cache.store(Gpu(device.name, device.sm_count), winners)
            entries += winners
    return entries


def _exact_winner(stopwatch: PlanStopwatch, low: int, high: int) -> Entry:
    """The fastest plan that is right. One that skips work, as cuBLASLt's have, would win."""
    barred: set[str] = set()
    while True:
        entry = _tune_range(stopwatch, low, high, barred)
        wrong = _wrong_plan(stopwatch, entry)
        if wrong is None:
            return entry
        barred.add(wrong)
        warnings.warn(
            f"tune: leaving out {wrong}, which gives wrong results for {entry.scope}",
            stacklevel=3,
        )


def _wrong_plan(stopwatch: PlanStopwatch, entry: Entry) -> str | None:
    """The plan that gives a wrong result for this entry, if any.

    It tries every M of a step of 8, or the two ends of a wider range.
    """
    low, high = entry.m_min, entry.m_max
    x = _exact_products.random_signs(high, entry.k, like=stopwatch.signs[0])
    if entry.is_gated:
        x /= 16  # Or the product of two sums would overflow float16.
        expected = [_exact_products.gated_product(x, *stopwatch.signs)]
    else:
        expected = [_exact_products.product(x, signs) for signs in stopwatch.signs]
    for m in range(low, high + 1) if high - low < 8 else (low, high):
        plan = entry.plan or stopwatch.untuned_plan(x[:m])
        if not stopwatch.can_run(x[:m], plan):
            continue
        results = stopwatch.multiply(x[:m], stopwatch.signs, plan, "relu")
        is_right = all(map(torch.equal, results, (each[:m] for each in expected)))
        for result in results:
            result.fill_(torch.nan)  # The next plan may get this memory, and leave it as it is.
        if not is_right:
            return plan
    return None


def _entry_for(layer: Layer, low: int, high: int) -> Entry:
    fields: dict[str, Any] = layer._asdict() | {"dtype": name_of(layer.dtype)}
    return Entry(m_min=low, m_max=high, plan=None, **fields)


def _tune_range(
    stopwatch: PlanStopwatch, low: int, high: int, barred: Collection[str] = ()
) -> Entry:
    entry = _entry_for(stopwatch.layer, low, high)
    # Within a step of 8 the kernel does the same work. A wider range is judged at both ends.
    samples = [stopwatch.inputs(m) for m in ([high] if high - low < 8 else [low, high])]
    defaults = [stopwatch.untuned_plan(x) for x in samples]
    candidates = dict.fromkeys(defaults)
    for x in samples:
        plans = stopwatch.plans(x)
        own = [plan for plan in plans if plan.startswith("sm90")]
        candidates |= dict.fromkeys(own[: OWN_CANDIDATES // len(samples)] + plans[len(own) :])
    shared = [
        plan
        for plan in candidates
        if plan not in barred and all(stopwatch.can_run(x, plan) for x in samples)
    ]
    if not shared:
        raise RuntimeError(f"tune: no plan gives the right results for {entry.scope}")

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
    tuned_us = min(final.values())
    if tuned_us * REQUIRED_GAIN > default_us and not any(each in barred for each in defaults):
        plan, tuned_us = defaults[0] if len(set(defaults)) == 1 else None, default_us
    version = _C.cublaslt_version() if plan and plan.startswith("cublaslt") else None
    return dataclasses.replace(
        entry,
        plan=plan,
        cublas_version=version,
        untuned_us=default_us / len(samples),
        tuned_us=tuned_us / len(samples),
    )


def tunable_dtype(given: torch.dtype | str) -> torch.dtype:
    name = DTYPE_NAMES.get(name_of(given).lower())
    if name is None:
        raise ValueError(
            "tune: expected dtype to be torch.float16, bfloat16, float32 or float64, or a name "
            f"such as 'bfloat16' or 'bf16', got {given!r}"
        )
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _ranges_holding(batch_sizes: int | Iterable[int] | None) -> list[tuple[int, int]]:
    given = batch_sizes.tolist() if isinstance(batch_sizes, Tensor | np.ndarray) else batch_sizes
    if given is None:
        given = range(1, DEFAULT_MAX_M + 1, 8)
    sizes = list(given) if isinstance(given, Iterable) else [given]
    if not sizes or not all(map(is_size, sizes)):
        raise ValueError(
            "tune: expected positive batch sizes, such as 16 or [1, 16], "
            f"got {reprlib.repr(batch_sizes)}"
        )
    ranges = itertools.takewhile(lambda span: span[0] <= max(sizes), m_ranges())
    return [(low, high) for low, high in ranges if any(low <= m <= high for m in sizes)]
