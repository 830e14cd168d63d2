"""The part of a program that a profiler should look at."""

import threading
from contextlib import ContextDecorator

from torch_ops import _C
from torch_ops.cuda._arguments import cuda_device


class _OpenRanges(threading.local):
    def __init__(self) -> None:
        self.ranges: list[_C.ProfiledRange] = []


class profile(ContextDecorator):
    """An NVTX range, in which `ncu --profile-from-start off` and nsys's cudaProfilerApi collect.

    It is a context manager and a decorator. Ranges nest, and the outermost one stops the profiler.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"profile: expected a name, as in profile('step'), got {name!r}")
        self.name = name
        self._open = _OpenRanges()

    def __enter__(self) -> "profile":
        cuda_device("profile", None)
        self._open.ranges.append(_C.ProfiledRange(self.name))
        return self

    def __exit__(self, *_: object) -> None:
        self._open.ranges.pop().close()
