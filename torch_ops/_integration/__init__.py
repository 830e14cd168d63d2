"""Teaches PyTorch's other machinery about our operators. Importing a module here registers it."""

import torch_ops._build_info as build
from torch_ops._integration.import_hook import import_after

if not build.CUDA_OPS:
    from torch_ops._integration import without_cuda  # noqa: F401

import_after("torch", f"{__name__}.vmap")
# These parts of PyTorch take seconds to import, and most programs never do.
import_after("torch._inductor.fx_passes.post_grad", f"{__name__}.inductor")
import_after("torch._inductor.codegen.common", f"{__name__}.jit_cache_key")
import_after("torch.distributed.tensor", f"{__name__}.dtensor")
import_after("torch.onnx", f"{__name__}.onnx_torchscript")
import_after("torch.onnx._internal.exporter._core", f"{__name__}.onnx_dynamo")
import_after("torch.utils.checkpoint", f"{__name__}.checkpointing")
import_after("torch.utils.flop_counter", f"{__name__}.flops")
