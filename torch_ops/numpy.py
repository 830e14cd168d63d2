"""Level-1 operations on NumPy arrays: on the GPU if there is one, and else on the host.

Arrays are one-dimensional and may have any strides. Inputs are never written. The result is float64
if an input is a float64 array, and float32 otherwise.
"""

import numbers
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torch_ops import _C
from torch_ops._allocation import making_room

__all__ = ["dot", "nv_available", "nv_device_name", "saxpy", "scale_array"]

Vector = NDArray[np.floating[Any]]


def scale_array(input: ArrayLike, scale: SupportsFloat) -> Vector:
    """``scale * input``, as a new array."""
    factor = _real_number("scale_array", "scale", scale)
    [x] = _vectors("scale_array", input=input)
    return making_room("scale_array", lambda: _C.axpy_of_arrays(factor, x, None))


def saxpy(y: ArrayLike, a: SupportsFloat, x: ArrayLike) -> Vector:
    """``a * x + y``, as a new array."""
    factor = _real_number("saxpy", "a", a)
    addend, scaled = _vectors("saxpy", y=y, x=x)
    return making_room("saxpy", lambda: _C.axpy_of_arrays(factor, scaled, addend))


def dot(a: ArrayLike, b: ArrayLike) -> float:
    """The inner product. On one machine, the same values always give the same result."""
    x, y = _vectors("dot", a=a, b=b)
    return making_room("dot", lambda: _C.dot_of_arrays(x, y))


def nv_available() -> bool:
    """Whether these functions run on a GPU in this process."""
    return _C.has_usable_device()


def nv_device_name() -> str:
    """The name of the GPU that they run on: the calling thread's current one."""
    return _C.device_name() if nv_available() else "No CUDA devices available"


def _is_real(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "biuf"


def _real_number(function: str, name: str, value: SupportsFloat) -> float:
    if not isinstance(value, numbers.Real):
        array = np.asarray(value)
        if array.ndim > 0 or not _is_real(array):
            raise TypeError(f"{function}: expected a real number as {name}, got {value!r}")
    return float(value)


def _vectors(function: str, **given: ArrayLike) -> list[Vector]:
    """Views of the arguments where their type allows it, and converted copies elsewhere."""
    arrays = {name: _real_array(function, name, value) for name, value in given.items()}
    shapes = [array.shape for array in arrays.values()]
    if len(shapes[0]) != 1 or shapes[0] != shapes[-1]:
        expected = "one-dimensional " + ("arrays of one size" if len(given) > 1 else "input")
        found = " and ".join(f"{name} of shape {array.shape}" for name, array in arrays.items())
        raise ValueError(f"{function}: expected {expected}, got {found}")
    # NumPy would take a list of floats for float64, but a list has no type to keep.
    has_double = any(
        array.dtype.type is np.float64 and not isinstance(given[name], list | tuple)
        for name, array in arrays.items()
    )
    dtype = np.float64 if has_double else np.float32
    return [array.astype(dtype, copy=False) for array in arrays.values()]


def _real_array(function: str, name: str, value: ArrayLike) -> NDArray[Any]:
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise ValueError(f"{function}: {name} has masked elements, which would count; fill them")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{function}: {name} is not an array: {error}") from None
    if not _is_real(array):
        raise TypeError(f"{function}: expected real numbers in {name}, got {array.dtype}")
    return array
