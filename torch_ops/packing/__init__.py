"""Weights in fewer than 16 bits, which the linear ops read as they are."""

# Importing these registers their handlers for PyTorch's functions.
from torch_ops.packing import _collectives, _embedding, _matmul, _operations, _overwriting, _shards  # noqa: F401
from torch_ops.packing._weight import PackedWeight, pack

__all__ = ["PackedWeight", "pack"]
