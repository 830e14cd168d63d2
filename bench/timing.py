"""The ways to time a contender. docs/performance.md says what each one stands for."""

import statistics
import time
import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from torch_ops._timing import Call, race
from torch_ops.bench._measure import Timer

Calls = Mapping[str, Callable[[int], Tensor]]
"""By contender: a function from the call's number, which picks the weight, to the result."""


def chained(calls: Calls, count: int, rounds: int) -> dict[str, float]:
    """Back to back in a CUDA graph."""
    return race(calls, count, rounds)


def mixed(calls: Calls, count: int, rounds: int) -> dict[str, float]:
    """The same, with a small PyTorch kernel on each result."""

    def followed(call: Callable[[int], Tensor]) -> Callable[[int], Tensor]:
        return lambda index: call(index).mul_(1.0)

    return race({name: followed(call) for name, call in calls.items()}, count, rounds)


def alone(calls: Calls, count: int, rounds: int) -> dict[str, float]:
    """First GPU activity to last of one call on an idle GPU, after 100 MB were written over L2."""
    ballast = torch.empty(100 << 20, device="cuda", dtype=torch.uint8)
    for call in calls.values():
        call(0)
    order = [name for _ in range(2 * rounds + 1) for name in calls]
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for name in order:
                ballast.zero_()
                torch.cuda.synchronize()
                calls[name](0)
                torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    spans: list[list[float]] = []
    for event in sorted(events, key=lambda event: event.time_range.start):
        if "FillFunctor<unsigned char>" in event.name:
            spans.append([])
        elif spans:
            spans[-1] += [event.time_range.start, event.time_range.end]
    # The profiler can miss its first events, so count from the end.
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, span in zip(reversed(order), reversed(spans), strict=False):
        times[name].append(max(span) - min(span))
    return {name: statistics.median(each) for name, each in times.items()}


def host(calls: Mapping[str, Call], count: int, rounds: int) -> dict[str, float]:
    """The host's time for one eager call, while the launch queue has room."""
    repeats = 200
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(2 * rounds + 1):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call(0)
            times[name].append((time.perf_counter() - start) * 1e6 / repeats)
    return {name: statistics.median(each) for name, each in times.items()}


def wall_us(function: Callable[[], object], count: int = 1) -> float:
    """By the host's clock, from an idle GPU to an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / count


def wall_race(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median ``wall_us`` of calls that a graph cannot hold.

    They alternate. A timed call follows an untimed one, so that the host's caches are as the
    contender itself leaves them.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(4 * rounds + 1):
        for name, call in calls.items():
            call()
            times[name].append(wall_us(call))
    return {name: statistics.median(each) for name, each in times.items()}


MODES: dict[str, Timer] = {"chained": chained, "mixed": mixed, "alone": alone, "host": host}
