"""Captures a step as a CUDA graph, cheaply enough to do it in a call of ``generate``."""

import functools
import gc
import threading
from collections.abc import Callable

import torch
from torch.cuda import CUDAGraph

# Captures share a stream, and during one PyTorch lets no thread use the default generator.
CAPTURE_LOCK = threading.Lock()
_ROOM_BYTES = 256 << 20


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(run: Callable[[], None], device: torch.device, retired: CUDAGraph | None) -> CUDAGraph:
    """Warms ``run`` up and captures it, reusing the memory pool of the ``retired`` graph.

    Otherwise PyTorch would hold each dead graph's pool until its cache is emptied.
    """
    # Not torch.cuda.graph, which empties the allocator's cache and collects garbage every time.
    with CAPTURE_LOCK, torch.cuda.device(device):
        run()
        if torch.cuda.mem_get_info()[0] < _ROOM_BYTES:
            torch.cuda.empty_cache()  # The allocator cannot do that during a capture.
        graph, stream, current = CUDAGraph(), _capture_stream(device), torch.cuda.current_stream()
        stream.wait_stream(current)
        collects = gc.isenabled()
        gc.disable()  # Destroying some other graph would invalidate the capture.
        try:
            with torch.cuda.stream(stream):
                pool = None if retired is None else retired.pool()
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        current.wait_stream(stream)
    return graph
