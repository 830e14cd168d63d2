"""A drop-in ``nn.Linear``, and the one line that accelerates, packs, loads or decodes a model."""

from torch_ops.nn._accelerate import accelerate, restore
from torch_ops.nn._checkpoints.formats.layer_format import CheckpointError
from torch_ops.nn._checkpoints.load import from_pretrained
from torch_ops.nn._decoding.decoder import Decoder
from torch_ops.nn._decoding.generate import generate
from torch_ops.nn._decoding.refusals import CannotDecode
from torch_ops.nn._linear import Linear
from torch_ops.nn._pack import pack, unpack
from torch_ops.nn._report import Report

__all__ = [
    "CannotDecode",
    "CheckpointError",
    "Decoder",
    "Linear",
    "Report",
    "accelerate",
    "from_pretrained",
    "generate",
    "pack",
    "restore",
    "unpack",
]

Linear.__module__ = __name__  # So that a pickled model names the public class.
CannotDecode.__module__ = CheckpointError.__module__ = Decoder.__module__ = __name__
