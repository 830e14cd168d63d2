"""`compile`, and the kernels that it returns."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from torch_ops._support import require_cuda_build
from torch_ops.jit._compiler import Unit
from torch_ops.jit._kernel import Kernel
from torch_ops.jit._program import Binary, Program
from torch_ops.jit._source import as_nvcc_reads


class Module:
    """Kernels by name: `module.add`, `module["ns::add"]` or `module["scale<float, 4>"]`.

    An instance of a template is compiled when it is first asked for. Iterating gives the names.
    """

    def __init__(self, binary: Binary, instantiate: Callable[[str], Binary] | None = None) -> None:
        self.__kernels = {name: Kernel(name, binary) for name in binary.kernels}
        self.__instantiate = instantiate
        # As plain attributes, so that `module.add` costs a launch no call of __getattr__.
        vars(self).update(self.__kernels)

    def __getitem__(self, name: str) -> Kernel:
        if name in self.__kernels:
            return self.__kernels[name]
        if self.__instantiate is None or "<" not in name:
            raise KeyError(self.__lacks(name))
        return self.__kernels.setdefault(name, Kernel(name, self.__instantiate(name)))

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(name if name.startswith(("__", "_Module")) else self.__lacks(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.__kernels)

    def __repr__(self) -> str:
        return f"<jit.Module with {', '.join(self) or 'no kernels'}>"

    def __lacks(self, name: str) -> str:
        hint = f" For a template, write module['{name}<float>']." if self.__instantiate else ""
        return f"there is no kernel {name} in {self}.{hint}"


def compile(
    source: str,
    *,
    kernels: Sequence[str] = (),
    options: Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    include_dirs: Sequence[str | os.PathLike[str]] = (),
    arch: str | None = None,
    cache: bool = True,
) -> Module:
    """Compiles CUDA C++ with NVRTC, and returns its `__global__` functions.

    `kernels` names instances of templates to compile now, `options` go to NVRTC, and `headers` maps
    include names to texts. `arch` defaults to the current GPU's, and without one to sm_90a.
    """
    require_cuda_build("jit.compile")
    lists = {"kernels": kernels, "options": options, "include_dirs": include_dirs}
    for name, given in lists.items():
        if isinstance(given, (str, os.PathLike)):
            raise TypeError(f"jit.compile: expected `{name}` to be a list, got {given!r}")
    headers = dict(headers or {})
    for text in (source, *kernels, *options, *headers, *headers.values()):
        if not isinstance(text, str):
            raise TypeError(f"jit.compile: expected text, got {type(text).__name__}")
        if "\0" in text:
            raise ValueError("jit.compile: expected text, got a NUL character. Is it UTF-16?")
    flags = [*options, *(f"-I{os.path.abspath(each)}" for each in include_dirs)]
    if not any(re.match(r"\s*(-arch|--gpu-architecture)", flag) for flag in flags):
        flags.append(f"-arch={arch or _current_arch()}")
    elif arch:
        raise ValueError("jit.compile: expected the architecture in `arch` or `options`, got both")
    headers = {name: as_nvcc_reads(text) for name, text in headers.items()}
    unit = Unit(as_nvcc_reads(source), headers, tuple(flags))
    program = Program(unit, list(dict.fromkeys(kernels)), cache)
    return Module(program.binary, program.instantiate)


def _current_arch() -> str:
    """With the suffix that allows all of that very GPU's instructions."""
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"
