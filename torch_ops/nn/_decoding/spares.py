"""Keeps a model's last runner between calls of ``generate``, if its cache is small."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.cuda import CUDAGraph
from torch.nn import Module

from torch_ops.nn._decoding.fingerprint import Fingerprint
from torch_ops.nn._decoding.network import Network
from torch_ops.nn._decoding.refusals import CannotDecode
from torch_ops.nn._decoding.runner import Runner
from torch_ops.nn._decoding.step import cache_bytes

# A larger cache belongs to a longer call, in which a capture hardly counts.
_MOST_KEPT_BYTES = 128 << 20
_CAPACITY_STEP = 256


class _Spare(NamedTuple):
    key: tuple[object, ...]
    runner: Runner | None
    graph: CUDAGraph | None  # Without its runner it is never replayed, and only passes memory on.


_SPARES: weakref.WeakKeyDictionary[Module, _Spare] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def borrowed_runner(
    model: Module,
    network: Network,
    fingerprint: Fingerprint,
    batch_size: int,
    tokens: int,
    invariant: bool,
) -> Iterator[Runner]:
    """Lends this thread a runner with room for ``tokens`` in each sequence."""
    # The capacity can change the order of summation, so it must not depend on earlier calls.
    rounded = max(tokens, min(tokens + -tokens % _CAPACITY_STEP, network.most_tokens))
    size_bytes = cache_bytes(network, batch_size, rounded)
    is_kept = size_bytes <= _MOST_KEPT_BYTES
    capacity = rounded if is_kept else tokens
    no_room = f"a cache of {batch_size} x {capacity} tokens does not fit"
    if size_bytes > sys.maxsize:  # PyTorch would report an overflow, and not a lack of memory.
        raise CannotDecode(no_room)
    key = (batch_size, capacity, invariant, fingerprint)
    old_key, runner, graph = _SPARES.pop(model, (None, None, None))
    if runner is None or old_key != key:
        del runner
        try:
            runner = Runner(network, batch_size, capacity, invariant, retired=graph)
        except torch.OutOfMemoryError:
            raise CannotDecode(no_room) from None
    try:
        yield runner
    finally:
        if network.device.type == "cuda":  # The next borrower may be on another stream.
            torch.cuda.current_stream(network.device).synchronize()
        _SPARES[model] = _Spare(key, runner if is_kept else None, runner.graph)
