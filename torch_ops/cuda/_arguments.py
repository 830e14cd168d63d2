"""The arguments that the runtime's objects have in common."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ops._support import UnsupportedError, require_cuda_build

Device = torch.device | str | int | None


def cuda_device(feature: str, device: Device) -> torch.device:
    """The CUDA device with its index filled in. It initialises CUDA."""
    wanted = (
        torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    )
    if wanted.type != "cuda":
        raise ValueError(f"{feature}: expected a CUDA device, got {wanted}")
    require_cuda_build(feature)
    if not torch.cuda.is_available():
        raise UnsupportedError(f"{feature} needs a CUDA device, and there is none")
    current = torch.cuda.current_device()
    if wanted.index is None:
        return torch.device("cuda", current)
    if wanted.index >= torch.cuda.device_count():
        raise ValueError(f"{feature}: there are {torch.cuda.device_count()} devices, got {wanted}")
    return wanted


def checked_shape(feature: str, shape: int | Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{feature}: expected a torch dtype, got {dtype!r}")
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise TypeError(f"{feature}: expected a shape of integers, got {shape!r}") from None
    room = 2**62 // dtype.itemsize
    for size in sizes:
        room //= max(size, 1)
    if not sizes or min(sizes) < 0 or room == 0:
        raise ValueError(
            f"{feature}: expected one or more sizes from 0, of under 2^62 bytes, got {[*sizes]}"
        )
    return sizes


def plain_data(feature: str, name: str, tensor: Tensor) -> Tensor:
    """A tensor whose memory holds its values, and that loses no gradient by being copied."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{feature}: expected `{name}` to be a tensor, got {type(tensor).__name__}")
    is_wrapped = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or is_wrapped:
        raise TypeError(f"{feature}: expected `{name}` to be a plain, dense tensor with data")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{feature} has no derivative, but `{name}` requires grad. Detach it.")
    return tensor.resolve_conj().resolve_neg()


def stream_on(device: torch.device) -> int:
    # As Inductor's code does. torch.cuda.current_stream builds a Stream object for every call.
    stream: int = torch._C._cuda_getCurrentRawStream(device.index)
    return stream
