"""Asks the native code which back end runs a layer, for the report, eager fusion and Inductor."""

import functools

import torch
from torch import Tensor

from torch_ops._ops import Backend, LinearRoute, linear_route

TMA_ELEMENTS = 8  # What the distance between 16-bit rows has to be a multiple of.

# A device's answer never changes, and eager fusion asks at every call.
route_for = functools.cache(linear_route)


def route_of(weight: Tensor, batch_invariant: bool, device: torch.device) -> LinearRoute:
    """For a call with this [N, K] weight on ``device``, under the autocast in force now."""
    dtype = weight.dtype
    if (
        device.type in ("cpu", "cuda")
        and torch.is_autocast_enabled(device.type)
        and dtype.is_floating_point
        and dtype is not torch.float64
    ):
        dtype = torch.get_autocast_dtype(device.type)
    return route_for(device, dtype, has_unaligned_transpose(weight), batch_invariant)


def has_unaligned_transpose(weight: Tensor) -> bool:
    """Whether the weight is stored as [K, N], with rows (its own or x's) misaligned for TMA."""
    k, stride = weight.size(1), weight.stride(1)
    is_transposed = weight.stride(0) == 1 and stride != 1 and k != 1
    return is_transposed and (stride % TMA_ELEMENTS != 0 or k % TMA_ELEMENTS != 0)


def fuses_epilogues(route: LinearRoute) -> bool:
    """Whether fusing an epilogue pays. cuBLASLt needs a second pass over fp32 sums for most."""
    return route.backend not in (Backend.CUBLASLT, Backend.NONE)
