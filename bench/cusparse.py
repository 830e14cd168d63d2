"""cuSPARSE called directly, preprocessed and with its descriptors kept: the baseline."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_int64, c_size_t, c_void_p

import torch
from torch import Tensor

SPMV_ALGORITHMS = {"cusparse alg1": 2, "cusparse alg2": 3}
SPMM_ALGORITHMS = {"cusparse alg1": 4, "cusparse alg2": 6, "cusparse alg3": 12}
_TYPES = {torch.float32: (0, ctypes.c_float), torch.float64: (1, ctypes.c_double)}
_INT32_INDICES, _ROW_MAJOR = 2, 2


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcusparse.so.12")


def _call(name: str, *arguments: object) -> None:
    plain = (c_void_p(each.data_ptr()) if isinstance(each, Tensor) else each for each in arguments)
    if status := getattr(_library(), f"cusparse{name}")(*plain):
        raise RuntimeError(f"cusparse{name} returned {status}")


def _create(name: str, *arguments: object) -> c_void_p:
    created = c_void_p()
    _call(f"Create{name}", byref(created), *arguments)
    return created


@functools.cache
def _handle() -> c_void_p:
    return _create("")


def prepared_product(a: Tensor, x: Tensor, out: Tensor, algorithm: int) -> Callable[[], Tensor]:
    """Returns a function that writes ``a @ x`` into ``out``. The tensors must outlive it."""
    dtype, number = _TYPES[a.dtype]
    sizes = map(c_int64, (*a.shape, len(a.values())))
    arrays = (a.crow_indices(), a.col_indices(), a.values())
    matrix = _create("Csr", *sizes, *arrays, _INT32_INDICES, _INT32_INDICES, 0, dtype)

    def dense(tensor: Tensor) -> c_void_p:
        if tensor.dim() == 1:
            return _create("DnVec", c_int64(len(tensor)), tensor, dtype)
        return _create(
            "DnMat", *map(c_int64, (*tensor.shape, tensor.stride(0))), tensor, dtype, _ROW_MAJOR
        )

    name, untransposed = ("SpMV", [0]) if x.dim() == 1 else ("SpMM", [0, 0])
    operands = (byref(number(1)), matrix, dense(x), byref(number(0)), dense(out), dtype, algorithm)

    def call(suffix: str, last: object) -> Tensor:
        _call("SetStream", _handle(), c_void_p(torch.cuda.current_stream().cuda_stream))
        _call(name + suffix, _handle(), *untransposed, *operands, last)
        return out

    buffer_bytes = c_size_t()
    call("_bufferSize", byref(buffer_bytes))
    buffer = torch.empty(buffer_bytes.value, dtype=torch.uint8, device=x.device)
    call("_preprocess", buffer)
    return functools.partial(call, "", buffer)
