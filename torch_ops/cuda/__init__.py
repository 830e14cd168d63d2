"""The CUDA runtime's features that PyTorch lacks. See docs/cuda.md."""

from torch_ops._support import UnsupportedError
from torch_ops.cuda._capabilities import Capability, capabilities
from torch_ops.cuda._growable import GrowableTensor
from torch_ops.cuda._multicast import Multicast
from torch_ops.cuda._partitions import SmPartition, partition_sms
from torch_ops.cuda._pitched import copy_, empty_pitched, fill_
from torch_ops.cuda._profile import profile
from torch_ops.cuda._textures import ArrayInfo, Surface, Texture, TextureInfo

__all__ = [
    "ArrayInfo",
    "Capability",
    "GrowableTensor",
    "Multicast",
    "SmPartition",
    "Surface",
    "Texture",
    "TextureInfo",
    "UnsupportedError",
    "capabilities",
    "copy_",
    "empty_pitched",
    "fill_",
    "partition_sms",
    "profile",
]
