"""Prepares Python's and NumPy's scalars and dtypes for `torch.ops`."""

from typing import TypeVar, cast

import numpy as np
import torch

from torch_ops._ops import check_storage

_Number = TypeVar("_Number")


def plain_number(value: _Number) -> _Number:
    """The dispatcher knows Python's numbers, but not NumPy's, which Dynamo turns into arrays."""
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        return cast(_Number, value.item())
    return value


def plain_factors(op: str, alpha: _Number, beta: _Number) -> tuple[_Number, _Number]:
    """Converts alpha and beta. One given as a tensor is read before the op can check its memory."""
    for name, value in (("alpha", alpha), ("beta", beta)):
        if isinstance(value, torch.Tensor) and not torch.compiler.is_dynamo_compiling():
            check_storage(op, name, value)
    return plain_number(alpha), plain_number(beta)


def check_out_dtype(op: str, out_dtype: object) -> None:
    """Gives a clear error for what is no dtype, where the dispatcher would print a schema."""
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise RuntimeError(
            f"{op}: expected a torch.dtype or None as argument 'out_dtype', got {out_dtype!r}"
        )
