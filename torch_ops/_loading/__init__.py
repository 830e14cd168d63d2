"""Sees to it that the native modules fit this PyTorch, before the loader can fail on a symbol."""

import importlib
import re
from pathlib import Path

import torch

try:
    import torch_ops._build_info as build
except ModuleNotFoundError:
    raise ImportError(
        f"torch_ops is not built in {Path(__file__).parents[2]}. Run `make build` there or, to use "
        "a copy that pip has installed, start Python in another folder."
    ) from None

OLDEST_PYTORCH = (2, 11)


def check_pytorch(version: str, cuda_version: str | None) -> None:
    """Raises for a PyTorch that rebuilding the glue would not help with."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_PYTORCH:
        raise ImportError(f"torch_ops needs PyTorch 2.11 or later, but this is {version}.")
    built_for_cuda = build.CUDA_VERSION.split(".")[0]
    if built_for_cuda and cuda_version and cuda_version.split(".")[0] != built_for_cuda:
        raise ImportError(
            f"torch_ops needs a PyTorch built for CUDA {built_for_cuda} or for the CPU, "
            f"but {version} is built for CUDA {cuda_version}."
        )


def load_kernel_library() -> None:
    try:
        importlib.import_module("torch_ops._C")
    except ImportError as error:
        if not build.CUDA_VERSION or torch.version.cuda:
            raise
        raise ImportError(
            f"torch_ops was built with CUDA {build.CUDA_VERSION}, whose libraries a PyTorch for "
            f"the CPU does not bring ({error}). Install them, or build it without them, with "
            "CUDA_HOME=/nonexistent."
        ) from None


# The commit and the CUDA version tell two builds of one release apart.
_PYTORCH = str(torch.__version__), torch.version.git_version, torch.version.cuda or ""

check_pytorch(str(torch.__version__), torch.version.cuda)
load_kernel_library()
if _PYTORCH != (build.TORCH_VERSION, build.TORCH_COMMIT, build.TORCH_CUDA_VERSION):
    from torch_ops._loading import glue

    glue.load_for(_PYTORCH)
