"""A drop-in ``nn.Linear``, and the one line that moves a whole model onto it or packs it."""

from torch_ops.nn._accelerate import accelerate, restore
from torch_ops.nn._linear import Linear
from torch_ops.nn._pack import pack, unpack
from torch_ops.nn._report import Report

__all__ = ["Linear", "Report", "accelerate", "pack", "restore", "unpack"]

Linear.__module__ = __name__  # So that a pickled model names the public class.
