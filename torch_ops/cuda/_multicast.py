"""One store that reaches several GPUs, through an NVSwitch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ops import _C, _ops
from torch_ops.cuda._arguments import Device, checked_shape, cuda_device, plain_data, stream_on
from torch_ops.cuda._foreign_views import refusing_to_be_sent
from torch_ops.cuda._lifetime import allocating, refuse_capture, release_with

_STORE_BYTES = 16
_SENDING_A_VIEW = "a Multicast's tensor cannot go to another process. Send its `.clone()`."


class _Memory:
    """The multicast buffer. Each tensor's storage holds it, so it lives as long as any of them."""

    def __init__(self, devices: Sequence[torch.device], size_bytes: int) -> None:
        indices = [device.index for device in devices]
        self.buffer = allocating("Multicast", lambda: _C.MulticastBuffer(indices, size_bytes))
        release_with(self, self.buffer, devices)


class Multicast:
    """A tensor on each of several GPUs of this process: `tensors`, in the order of `devices`."""

    def __init__(
        self, shape: int | Sequence[int], dtype: torch.dtype, devices: Sequence[Device]
    ) -> None:
        self.shape, self.dtype = torch.Size(checked_shape("Multicast", shape, dtype)), dtype
        self.devices = [cuda_device("Multicast", device) for device in devices]
        refuse_capture("Creating a Multicast")
        self._memory = _Memory(self.devices, math.prod(self.shape) * dtype.itemsize)
        tensors = [
            _ops.tensor_over(address, self.shape, dtype, device.index, self._memory, None).zero_()
            for address, device in zip(self._memory.buffer.addresses, self.devices, strict=True)
        ]
        self.tensors = [refusing_to_be_sent(tensor, _SENDING_A_VIEW) for tensor in tensors]

    def broadcast_(self, source: Tensor) -> "Multicast":
        """Writes `source` to all the tensors, in the order of every device's current stream."""
        source = plain_data("Multicast.broadcast_", "source", source)
        is_alike = (source.shape, source.dtype) == (self.shape, self.dtype)
        if not is_alike or source.device not in self.devices:
            raise ValueError(
                f"Multicast.broadcast_: expected {[*self.shape]} in {self.dtype} on one of its "
                f"devices, got {[*source.shape]} in {source.dtype} on {source.device}"
            )
        data = source.contiguous().unsqueeze(-1).view(torch.uint8).view(-1)
        if (len(data) | data.data_ptr()) % _STORE_BYTES:
            data = torch.cat([data, data.new_zeros(-len(data) % _STORE_BYTES)])
        own = torch.cuda.current_stream(source.device)
        others = [torch.cuda.current_stream(each) for each in self.devices if each != source.device]
        for other in others:
            own.wait_stream(other)
        with torch.cuda.device(source.device):
            self._memory.buffer.broadcast(data.data_ptr(), len(data), stream_on(source.device))
        for other in others:
            other.wait_stream(own)
        torch.autograd.graph.increment_version(self.tensors)
        return self
