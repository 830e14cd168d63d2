"""Teaches PyTorch's other machinery about our operators. Importing a module here registers it."""

import torch_ops._build_info as build
from torch_ops._integration import vmap  # noqa: F401
from torch_ops._integration.import_hook import import_after

if not build.CUDA_OPS:
    from torch_ops._integration import without_cuda  # noqa: F401

# These parts of PyTorch take seconds to import, and most programs never do.
import_after("torch._inductor.fx_passes.post_grad", f"{__name__}.inductor")
import_after("torch.distributed.tensor", f"{__name__}.dtensor")
import_after("torch.utils.flop_counter", f"{__name__}.flops")
