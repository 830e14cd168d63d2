"""A tensor that grows in place, on virtual memory."""

import math
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import NoReturn

import torch
from torch import Tensor

from torch_ops import _C, _ops
from torch_ops.cuda import _handover
from torch_ops.cuda._arguments import Device, checked_shape, cuda_device, plain_data
from torch_ops.cuda._capabilities import require
from torch_ops.cuda._foreign_views import refusing_to_be_sent
from torch_ops.cuda._lifetime import allocating, refuse_capture, release_with
from torch_ops.cuda._pitched import copy_

_SENDING_A_VIEW = (
    "a view of a GrowableTensor cannot go to another process. Send the GrowableTensor itself, "
    "which shares its rows, or a copy made with `.clone()`."
)


class _Memory:
    def __init__(self, device: torch.device, max_bytes: int) -> None:
        self.buffer = allocating(
            "GrowableTensor", lambda: _C.GrowableBuffer(device.index, max_bytes)
        )
        self.claims: weakref.WeakSet[_Claim] = weakref.WeakSet()
        release_with(self, self.buffer, [device])


class _Claim:
    """A tensor's storage holds one, for the bytes that it and its views can reach."""

    def __init__(self, memory: _Memory, size_bytes: int) -> None:
        self.memory, self.size_bytes = memory, size_bytes
        memory.claims.add(self)


class GrowableTensor:
    """Reserves addresses for `max_shape`, and takes memory only as rows come. It starts with none.

    Its address never changes, so views and captured graphs stay valid while it grows.
    """

    def __init__(
        self, max_shape: int | Sequence[int], *, dtype: torch.dtype, device: Device = None
    ) -> None:
        self.max_shape = torch.Size(checked_shape("GrowableTensor", max_shape, dtype))
        self.dtype = dtype
        self.device = cuda_device("GrowableTensor", device)
        self._row_bytes = math.prod(self.max_shape[1:]) * dtype.itemsize
        self._memory = _Memory(self.device, self.max_shape[0] * self._row_bytes)
        self._lock = threading.Lock()
        self._is_borrowed = False
        self._tensor = self._first_rows(0, alias=None)

    def __len__(self) -> int:
        return self._tensor.shape[0]

    def __repr__(self) -> str:
        return f"<GrowableTensor with {len(self)} rows of {[*self.max_shape]}, {self.dtype}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a GrowableTensor only goes through multiprocessing. Copy or save its `.tensor`."
        )

    @property
    def tensor(self) -> Tensor:
        """A view of the rows that there are now."""
        return self._tensor.detach()

    @property
    def mapped_bytes(self) -> int:
        return self._memory.buffer.mapped_bytes

    def data_ptr(self) -> int:
        return self._memory.buffer.address

    def append(self, rows: Tensor) -> None:
        """Copies in one row or several, from any device, on the current stream."""
        rows = plain_data("GrowableTensor.append", "rows", rows)
        batch = rows[None] if rows.dim() == len(self.max_shape) - 1 else rows
        if batch.dim() == 0 or (batch.shape[1:], batch.dtype) != (self.max_shape[1:], self.dtype):
            raise ValueError(
                f"GrowableTensor.append: expected rows of shape {[*self.max_shape[1:]]} in "
                f"{self.dtype}, got shape {[*rows.shape]} in {rows.dtype}"
            )
        if batch.is_cuda:  # Another GPU would do the copy, and cannot reach our pages.
            batch = batch.to(self.device)
        with self._lock:
            # Not Tensor.copy_, which cannot tell that an older view of ours overlaps.
            self._resize(len(self) + len(batch), lambda new: copy_(new, batch))

    def resize(self, rows: int) -> None:
        """New rows are zero. Dropped ones keep their memory until `trim`."""
        with self._lock:
            self._resize(operator.index(rows), Tensor.zero_)

    def trim(self) -> int:
        """Frees the memory that no row and no live view needs, and returns its size in bytes.

        It waits for the device. A captured graph does not count as a view, so it must not touch the
        rows that were dropped.
        """
        refuse_capture("GrowableTensor.trim")
        with self._lock:
            before = self.mapped_bytes
            needed = max(claim.size_bytes for claim in self._memory.claims)
            torch.cuda.synchronize(self.device)  # For kernels whose views are already gone.
            self._memory.buffer.shrink_to(needed)
            return before - self.mapped_bytes

    def _resize(self, rows: int, fill: Callable[[Tensor], object]) -> None:
        if self._is_borrowed:
            raise RuntimeError("GrowableTensor: only the process that made it can change its size")
        if not 0 <= rows <= self.max_shape[0]:
            raise ValueError(f"GrowableTensor: expected 0 to {self.max_shape[0]} rows, got {rows}")
        if rows * self._row_bytes > self.mapped_bytes:
            growing = f"GrowableTensor, growing to {rows} rows"
            allocating(growing, lambda: self._memory.buffer.grow_to(rows * self._row_bytes))
        resized = self._first_rows(rows, self._tensor)
        if rows > len(self):
            fill(resized[len(self) :])
        self._tensor = resized

    def _first_rows(self, rows: int, alias: Tensor | None) -> Tensor:
        claim = _Claim(self._memory, rows * self._row_bytes)
        shape = (rows, *self.max_shape[1:])
        with torch.inference_mode(False):
            tensor = _ops.tensor_over(
                self.data_ptr(), shape, self.dtype, self.device.index, claim, alias
            )
        return refusing_to_be_sent(tensor, _SENDING_A_VIEW)


def _send(sent: GrowableTensor) -> tuple[Callable[..., GrowableTensor], tuple[object, ...]]:
    require("memory_sharing", sent.device)
    if sent._is_borrowed:
        raise RuntimeError("GrowableTensor: only the process that made it can hand it on")
    with sent._lock:
        rows = len(sent)
        chunks = sent._memory.buffer.chunks_of(rows * sent._row_bytes)
    torch.cuda.synchronize(sent.device)  # The receiver's streams cannot wait for ours.
    return _receive, (tuple(sent.max_shape), sent.dtype, sent.device, rows, _handover.offer(chunks))


def _receive(
    max_shape: Sequence[int], dtype: torch.dtype, device: torch.device, rows: int, address: str
) -> GrowableTensor:
    received = GrowableTensor(max_shape, dtype=dtype, device=device)
    with torch.cuda.device(device):
        for chunk in _handover.collect(address):
            received._memory.buffer.map_next(chunk)
    if received.mapped_bytes < rows * received._row_bytes:
        raise RuntimeError("GrowableTensor: the sender handed over only a part of its memory")
    received._is_borrowed = True
    received._tensor = received._first_rows(rows, received._tensor)
    return received


ForkingPickler.register(GrowableTensor, _send)
