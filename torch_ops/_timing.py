"""GPU timing by CUDA graphs, for the tuner and the benchmarks."""

import functools
import statistics
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from torch_ops import _C

Call = Callable[[int], object]
"""One call of a contender. The argument counts the calls of a chain and picks the weight."""


def nominal_us(m: int, n: int, k: int) -> float:
    """A 16-bit product's time at the rates that the planner assumes. It sets a chain's length."""
    gpu = _C.describe_device(torch.cuda.current_stream().cuda_stream)
    dram_us = 2 * (n * k + m * k + m * n) / gpu.rates.dram_bytes_per_us
    return max(dram_us, 2 * m * n * k / (gpu.sm_count * gpu.rates.flop_per_sm_us))


def copies_of(weight: Tensor, most: int = 1000) -> list[Tensor]:
    """Some 400 MB of them, since a loop over one weight would measure L2."""
    return [weight, *(weight.clone() for _ in range(count_beyond_l2(weight.nbytes, most) - 1))]


def count_beyond_l2(bytes_each: int, most: int) -> int:
    return min(most, max(2, round(400e6 / bytes_each)))


def l2_flusher() -> Callable[[], object]:
    """Returns a function that fills L2 with other data, none of it waiting to be written back."""
    ballast = torch.zeros(40 << 20, device="cuda")
    return ballast.sum


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(call: Call, count: int) -> torch.cuda.CUDAGraph:
    """A graph of ``call(0)`` to ``call(count - 1)``."""
    stream = _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph, which empties the allocator's cache first: that outlasts the timing.
    with torch.cuda.stream(stream):
        call(0)
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for index in range(count):
                call(index)
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph


def race(
    calls: Mapping[str, Call],
    count: int,
    rounds: int,
    before: Callable[[], object] | None = None,
) -> dict[str, float]:
    """Each contender's median microseconds a call, in a chain of ``count`` calls.

    The contenders alternate, in reverse order every other round, since the clock drifts with the
    load. A timed replay follows ``before``, or else an untimed one, so the GPU never waits for it.
    """
    graphs = {name: capture(call, count) for name, call in calls.items()}
    if before:
        for graph in graphs.values():
            graph.replay()  # The first one uploads the graph.
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in reversed(graphs) if turn % 2 else graphs:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            (before or graphs[name].replay)()
            start.record()
            graphs[name].replay()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs) * 1e3 / count
        for name, pairs in spans.items()
    }
