"""The error for what a build, a driver or a device lacks."""

import torch_ops._build_info as build
from torch_ops._C import UnsupportedError

UnsupportedError.__module__ = "torch_ops.cuda"
UnsupportedError.__doc__ = "This build, the driver or the device lacks what was asked for."


def require_cuda_build(feature: str) -> None:
    if not build.CUDA_OPS:
        without_nvcc = "without nvcc. Put that on the PATH or set CUDA_HOME, and install again."
        cause = "for a PyTorch without CUDA" if build.CUDA_VERSION else without_nvcc
        raise UnsupportedError(f"{feature} needs CUDA, but torch_ops was built {cause}")


__all__ = ["UnsupportedError", "require_cuda_build"]
