"""A linear layer for PyTorch that is faster than torch.matmul on Hopper GPUs."""

__version__ = "0.1.0"

from torch_ops import _compatibility  # noqa: F401  (it must come before the native modules)

# isort: split
from torch_ops import tuning
from torch_ops._linear import FixedGemm, gemm_n6144_k4096, linear

__all__ = ["FixedGemm", "gemm_n6144_k4096", "linear", "tuning"]
