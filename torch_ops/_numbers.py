from typing import TypeVar, cast

import numpy as np

_Number = TypeVar("_Number")


def plain_number(value: _Number) -> _Number:
    """The dispatcher knows Python's numbers, but not NumPy's, which Dynamo turns into arrays."""
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        return cast(_Number, value.item())
    return value
