"""Taking device memory beside PyTorch's allocator, whose cache may hold all of it."""

from collections.abc import Callable
from typing import TypeVar

import torch

from torch_ops import _C

_Result = TypeVar("_Result")


def making_room(feature: str, allocate: Callable[[], _Result]) -> _Result:
    """Has PyTorch give up its cache if memory is short, and names the feature in errors."""
    try:
        try:
            return allocate()
        except _C.OutOfMemoryError:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise
        torch.cuda.empty_cache()
        return allocate()
    except _C.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(f"{feature}: {error}") from None
    except RuntimeError as error:
        raise type(error)(f"{feature}: {error}") from None
