"""Teaches PyTorch's other machinery about our operators. Importing a module here registers it."""

import importlib
import warnings

import wrapt

import torch_ops._build_info as build


def _import_after(trigger: str, follower: str) -> None:
    def import_or_warn(_: object) -> None:
        # This runs inside somebody else's import, which a change in PyTorch must not make us break.
        name = f"{__name__}.{follower}"
        try:
            importlib.import_module(name)
        except Exception as error:
            warnings.warn(
                f"{name} does not fit this PyTorch and stays off: {error!r}", stacklevel=1
            )

    wrapt.register_post_import_hook(import_or_warn, trigger)


if not build.CUDA_OPS:
    _import_after("torch", "without_cuda")
_import_after("torch", "vmap")
_import_after("torch", "vmap_blas")
# These parts of PyTorch take seconds to import, and most programs never do.
_import_after("torch._dynamo", "sparse_operator")
_import_after("torch._inductor.fx_passes.post_grad", "inductor")
_import_after("torch._inductor.codegen.common", "jit_cache_key")
_import_after("torch.distributed.tensor", "dtensor")
_import_after("torch.onnx", "onnx_torchscript")
_import_after("torch.onnx._internal.exporter._core", "onnx_dynamo")
_import_after("torch.utils.checkpoint", "checkpointing")
_import_after("torch.utils.flop_counter", "flops")
