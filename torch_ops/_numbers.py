import numbers

from torch import Tensor


def plain_number(value: float | Tensor) -> float | Tensor:
    """The dispatcher knows Python's numbers, but not NumPy's."""
    is_foreign = not isinstance(value, (int, float, Tensor)) and isinstance(value, numbers.Real)
    return float(value) if is_foreign else value
