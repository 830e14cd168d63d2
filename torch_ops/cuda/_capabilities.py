"""What this build, driver and device can do."""

from dataclasses import dataclass

import torch

from torch_ops import _C
from torch_ops._support import UnsupportedError
from torch_ops.cuda._arguments import Device, cuda_device
from torch_ops.cuda._partitions import sm_groups

_NEEDS = {
    "virtual_memory": "virtual memory management",
    "memory_sharing": "memory handles that are file descriptors",
    "sm_partitions": "green contexts",
    "textures": "mipmapped arrays",
    "pitched_copies": "access to pinned host memory",
    "multicast": "multicast, which needs an NVSwitch",
    "clusters": "thread block clusters",
    "cooperative_launch": "cooperative launches",
    "profiling": "a profiler switch",
}
_WITH_KERNELS = ("textures", "pitched_copies", "multicast")


@dataclass(frozen=True)
class Capability:
    """True if it is there. Otherwise `missing` says why not."""

    missing: str = ""

    def __bool__(self) -> bool:
        return not self.missing


def capabilities(device: Device = None) -> dict[str, Capability]:
    """Each feature by name. It never raises for one that is lacking, or for the lack of a GPU."""
    found = {}
    for feature in _NEEDS:
        try:
            require(feature, cuda_device(feature, device))
            found[feature] = Capability()
        except RuntimeError as error:
            found[feature] = Capability(str(error))
    return found


def require(feature: str, device: torch.device) -> None:
    if feature == "sm_partitions":
        sm_groups(device)
    elif feature != "profiling" and not _C.device_features(device.index)[feature]:
        raise UnsupportedError(f"{device} lacks {_NEEDS[feature]}")
    if feature in _WITH_KERNELS:
        _C.check_kernels_load(device.index)
