"""FlashInfer-Bench's test of a result, for benchmarks whose operands are unscaled."""

import torch
from torch import Tensor

TOLERANCE = 1e-2


def worst_error(result: Tensor, exact: Tensor) -> float:
    """The largest error of any element, absolute or relative, whichever is less."""
    errors = (result - exact).abs_().div_(exact.abs().clamp_(min=1))
    return errors.nan_to_num_(torch.inf).max().item()
