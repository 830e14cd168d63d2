"""In a build without CUDA, an operator that gets CUDA tensors says why it cannot take them."""

import functools

import torch

import torch_ops._ops  # noqa: F401  (it defines the operators)
from torch_ops._support import require_cuda_build


def _refuse(name: str, *_: object, **__: object) -> None:
    require_cuda_build(f"{name} on a GPU")


_library = torch.library.Library("torch_ops", "IMPL", "CUDA")
for _name in torch._C._dispatch_get_all_op_names():
    if _name.startswith("torch_ops::"):
        _library.impl(_name, functools.partial(_refuse, _name.removeprefix("torch_ops::")))
