"""Streams that have some of a GPU's SMs to themselves."""

import functools
import operator
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_ops import _C
from torch_ops.cuda._arguments import Device, cuda_device
from torch_ops.cuda._lifetime import allocating


class _Entered(threading.local):
    def __init__(self) -> None:
        self.scopes: list[torch.cuda.StreamContext] = []


class SmPartition:
    """Work on its `stream` runs on its `sm_count` SMs.

    `with partition:` makes that stream current, behind all that the current one has been given.
    Leaving does not wait for it, so that partitions run side by side; `join` does.
    """

    def __init__(self, device: torch.device, stream: int, sm_count: int) -> None:
        self.device, self.sm_count = device, sm_count
        self.stream = torch.cuda.ExternalStream(stream, device)
        self._entered = _Entered()

    def __repr__(self) -> str:
        return f"<SmPartition of {self.sm_count} SMs on {self.device}>"

    def __enter__(self) -> "SmPartition":
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        scope = torch.cuda.stream(self.stream)
        scope.__enter__()
        self._entered.scopes.append(scope)
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.scopes.pop().__exit__(None, None, None)

    def join(self) -> None:
        """Makes the current stream wait for the work that the partition has been given so far."""
        torch.cuda.current_stream(self.device).wait_stream(self.stream)


class Share(NamedTuple):
    first_group: int
    groups: int
    has_spare: bool


def share_out(
    counts: Sequence[int | None], groups: int, group_sms: int, spare_sms: int
) -> list[Share]:
    """Each count gets whole groups. The spare SMs go to the rest, or to a count that needs them."""
    if not counts or counts.count(None) > 1 or any(n is not None and n < 1 for n in counts):
        raise ValueError(
            f"partition_sms: expected positive counts and at most one None, got {counts}"
        )
    holders = [counts.index(None)] if None in counts else [None, *reversed(range(len(counts)))]
    for holder in holders:
        needs = [
            max(0, -(((spare_sms if i == holder else 0) - (count or 0)) // group_sms))
            for i, count in enumerate(counts)
        ]
        left = groups - sum(needs)
        if left < 0 or (None in counts and left == spare_sms == 0):
            continue
        needs = [left if count is None else need for count, need in zip(counts, needs, strict=True)]
        return [Share(sum(needs[:i]), need, i == holder) for i, need in enumerate(needs)]
    raise ValueError(
        f"partition_sms: {counts} do not fit the {groups * group_sms + spare_sms} SMs, which come "
        f"in {groups} groups of {group_sms} and {spare_sms} spare ones"
    )


_creating = threading.Lock()


@functools.cache
def sm_groups(device: torch.device) -> "_C.SmGroups":
    return _C.SmGroups(device.index)


# Never freed, like PyTorch's own streams: its allocator and graphs may still use a dropped one.
@functools.cache
def _partition(device: torch.device, share: Share) -> SmPartition:
    native = allocating("partition_sms", lambda: _C.SmPartition(sm_groups(device), *share))
    return SmPartition(device, native.stream, native.sm_count)


def partition_sms(counts: Sequence[int | None], *, device: Device = None) -> list[SmPartition]:
    """Disjoint partitions with at least these many SMs. `None` stands for all the rest."""
    try:
        wanted = [count if count is None else operator.index(count) for count in counts]
    except TypeError:
        raise TypeError(f"partition_sms: expected a list like [16, None], got {counts!r}") from None
    place = cuda_device("partition_sms", device)
    with _creating:
        split = allocating("partition_sms", lambda: sm_groups(place))
        shares = share_out(wanted, split.count, split.group_sms, split.spare_sms)
        return [_partition(place, share) for share in shares]
