"""Rows with padding between them, and copies that step over it."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

import torch_ops._build_info as build
from torch_ops import _ops
from torch_ops._numbers import plain_number
from torch_ops._support import UnsupportedError
from torch_ops.cuda._arguments import Device, checked_shape
from torch_ops.cuda._lifetime import release_with

PITCH_ALIGNMENT_BYTES = 512  # As cudaMallocPitch's, and that of PyTorch's CUDA allocator.


def empty_pitched(
    shape: int | Sequence[int],
    *,
    dtype: torch.dtype,
    device: Device = None,
    pin_memory: bool = False,
) -> Tensor:
    """An ordinary strided tensor whose rows are a multiple of 512 bytes apart.

    It is on the current CUDA device by default, or with `pin_memory` on the host.
    """
    *outer, width = checked_shape("empty_pitched", shape, dtype)
    step = PITCH_ALIGNMENT_BYTES // dtype.itemsize
    place = device if device is not None else "cpu" if pin_memory else "cuda"
    needs_cuda = pin_memory or isinstance(place, int) or torch.device(place).type == "cuda"
    if needs_cuda and not torch.cuda.is_available():
        raise UnsupportedError("empty_pitched needs a CUDA device, and there is none")
    padded = (*outer, -(-width // step) * step)
    return torch.empty(padded, dtype=dtype, device=place, pin_memory=pin_memory)[..., :width]


def copy_(dst: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    """`dst.copy_(src)`, but strided regions move to and from the GPU with no temporary.

    With `non_blocking` and a pinned host side, it does not wait for the copy.
    """
    for name, tensor in (("dst", dst), ("src", src)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"copy_: expected `{name}` to be a tensor, got {type(tensor).__name__}")
    if not build.CUDA_OPS or torch.compiler.is_compiling():
        return dst.copy_(src, non_blocking)
    if _ops.copy_strided(dst, src, bool(non_blocking), None) == "staging":
        _wait_at_exit(src.device)
    return dst


@functools.cache
def _wait_at_exit(device: torch.device) -> None:
    """A queued host function must not outlive the libraries that it calls."""
    release_with(_wait_at_exit, None, [device])


def fill_(dst: Tensor, value: complex, non_blocking: bool = False) -> Tensor:
    """`dst.fill_(value)` in the current stream's order, for a pinned region too."""
    value = plain_number(value)
    if not isinstance(dst, Tensor) or not isinstance(value, (int, float, complex)):
        got = f"{type(dst).__name__} and {type(value).__name__}"
        raise TypeError(f"fill_: expected a tensor and a number, got {got}")
    if not build.CUDA_OPS or torch.compiler.is_compiling():
        return dst.fill_(value)
    # For a single element, PyTorch would skip its check for overflow.
    element = torch.empty(2, dtype=dst.dtype, device="cpu").fill_(value)[0]
    _ops.fill_strided(dst, element, bool(non_blocking))
    return dst
