"""A linear layer for PyTorch that is faster than torch.matmul on Hopper GPUs."""

__version__ = "0.1.0"

from torch_ops import _loading  # noqa: F401  (it must come before the native modules)

# isort: split
from torch_ops import _integration, cuda, jit, nn, numpy, sparse, tuning  # noqa: F401
from torch_ops._attention import decode_attention
from torch_ops._blas1 import dot, saxpy, saxpy_, scale, scale_
from torch_ops._experts import experts, grouped_linear
from torch_ops._gemm import gemm
from torch_ops._linear import FixedGemm, gated_linear, gemm_n6144_k4096, linear, linear_multi
from torch_ops._norm import rms_norm
from torch_ops.packing import PackedWeight, pack

# `numpy` is left out, since a star import would shadow NumPy with it.
__all__ = [
    "FixedGemm",
    "PackedWeight",
    "cuda",
    "decode_attention",
    "dot",
    "experts",
    "gated_linear",
    "gemm",
    "gemm_n6144_k4096",
    "grouped_linear",
    "jit",
    "linear",
    "linear_multi",
    "nn",
    "pack",
    "rms_norm",
    "saxpy",
    "saxpy_",
    "scale",
    "scale_",
    "sparse",
    "tuning",
]
