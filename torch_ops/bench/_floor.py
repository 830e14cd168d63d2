"""The least time that work can take on the current GPU, at rates that are measured on it."""

import functools

import torch

from torch_ops import _timing
from torch_ops._blas1 import dot
from torch_ops._linear import linear


def dram_us(bytes_moved: float) -> float:
    return bytes_moved / dram_bytes_per_us(torch.cuda.current_device())


def tensor_core_us(flop: float, dtype: torch.dtype = torch.bfloat16) -> float:
    return flop / tensor_flop_per_us(torch.cuda.current_device(), dtype)


@functools.cache
def dram_bytes_per_us(device: int) -> float:
    """Of the faster of two kernels that do little but read 1 GiB."""
    data = torch.randn(1 << 17, 1 << 12, device=device, dtype=torch.float16)
    first, second = data.view(torch.float32).view(2, -1)
    readers = {"dot": lambda _: dot(first, second), "linear": lambda _: linear(data[0], data)}
    return data.nbytes / min(_timing.race(readers, count=4, rounds=3).values())


@functools.cache
def tensor_flop_per_us(device: int, dtype: torch.dtype) -> float:
    """Of torch.matmul on a large cube, in a burst too short to reach the power limit."""
    size = 8192
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / _timing.race({"matmul": lambda _: a @ b.T}, count=1, rounds=3)["matmul"]
