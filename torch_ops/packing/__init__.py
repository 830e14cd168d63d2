"""Weights in fewer than 16 bits, which the linear ops read as they are."""

from torch_ops.packing import _operations, _shards  # noqa: F401  (they register themselves)
from torch_ops.packing._weight import PackedWeight, pack

__all__ = ["PackedWeight", "pack"]
