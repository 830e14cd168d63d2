"""Making and releasing device resources that PyTorch's allocator knows nothing of."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from torch_ops._allocation import making_room

_Result = TypeVar("_Result")
_retired: deque[tuple[object, Sequence[torch.device]]] = deque()


def release_with(owner: object, resource: object, devices: Sequence[torch.device]) -> None:
    """Keeps `resource` until `owner` is gone, or Python exits, and the devices are idle."""
    weakref.finalize(owner, _retire, resource, devices)


def _retire(resource: object, devices: Sequence[torch.device]) -> None:
    _retired.append((resource, devices))
    release_retired()


def release_retired() -> None:
    """Frees the retired resources, except during a capture, which synchronising would break."""
    while _retired:
        try:
            entry = _retired.popleft()
        except IndexError:  # Another thread was faster.
            return
        if not _became_idle(entry[1]):
            _retired.append(entry)
            return


def _became_idle(devices: Sequence[torch.device]) -> bool:
    try:
        if torch.cuda.is_current_stream_capturing():
            return False
        for device in devices:
            torch.cuda.synchronize(device)
    except RuntimeError:  # In a forked child, or after a kernel's fault.
        return False
    return True


def allocating(feature: str, allocate: Callable[[], _Result]) -> _Result:
    """Frees retired resources and calls `allocate`, emptying PyTorch's cache if need be."""
    release_retired()
    return making_room(feature, allocate)


def refuse_capture(feature: str) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{feature} cannot be done while a graph is being captured")
