"""CUDA source or PTX becomes a checked kernel, and on request an operator. See docs/jit.md."""

from torch_ops.jit._compiler import CompileError, CompileWarning
from torch_ops.jit._kernel import Kernel, Occupancy, strided
from torch_ops.jit._module import Module, compile
from torch_ops.jit._parameters import Parameter, type_name
from torch_ops.jit._ptx import load_ptx

__all__ = [
    "CompileError",
    "CompileWarning",
    "Kernel",
    "Module",
    "Occupancy",
    "Parameter",
    "compile",
    "load_ptx",
    "strided",
    "type_name",
]
