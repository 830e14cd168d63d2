"""Refuses a PyTorch that the native modules were not built for, before the loader does."""

import torch

REBUILD = "Rebuild it in this environment: pip install --no-build-isolation <torch_ops' source>"

try:
    import torch_ops._build_info as build
except ModuleNotFoundError:
    raise ImportError("torch_ops is not built yet. Run `make build` in its checkout.") from None


def check_pytorch(version: str, cuda_version: str | None) -> None:
    built_for_cuda = build.CUDA_VERSION.split(".")[0]
    if built_for_cuda and cuda_version and cuda_version.split(".")[0] != built_for_cuda:
        raise ImportError(
            f"torch_ops needs a PyTorch built for CUDA {built_for_cuda} or for the CPU, "
            f"but {version} is built for CUDA {cuda_version}."
        )
    if version != build.TORCH_VERSION:
        raise ImportError(
            f"torch_ops was built for PyTorch {build.TORCH_VERSION}, but this is {version}. "
            + REBUILD
        )


check_pytorch(str(torch.__version__), torch.version.cuda)
