"""`load_ptx`: code that is already compiled, and whose parameters have sizes but no C++ types."""

import os
import re
import struct
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch

from torch_ops import _C, _ops
from torch_ops._allocation import making_room
from torch_ops._support import UnsupportedError, require_cuda_build
from torch_ops.jit._compiler import CompileError, split_symbol
from torch_ops.jit._module import Module, compile
from torch_ops.jit._parameters import Kind, Parameter
from torch_ops.jit._program import Binary, Signature
from torch_ops.jit._source import as_nvcc_reads, without_comments

_Parameters = tuple[Parameter, ...]


def load_ptx(
    ptx: str | bytes | os.PathLike[str], *, signatures: Mapping[str, str] | None = None
) -> Module:
    """Loads PTX or a cubin, given as such or as a `Path`.

    `signatures` gives kernels the checks of compiled ones: `{"add": "const float* a, int n"}`.
    """
    require_cuda_build("jit.load_ptx")
    if isinstance(ptx, os.PathLike):
        ptx = Path(ptx).read_bytes()
    if not isinstance(ptx, (str, bytes)):
        raise TypeError(f"jit.load_ptx: expected text, bytes or a Path, got {type(ptx).__name__}")
    image = ptx.encode() if isinstance(ptx, str) else ptx
    if image.startswith(b"\x7fELF"):
        _check_whole(image)
        if not torch.cuda.is_available():
            raise UnsupportedError(
                "jit.load_ptx: only the driver can read a cubin, and it has no GPU"
            )
        by_symbol = {
            symbol: tuple(_untyped(f"arg{i}", size) for i, size in enumerate(sizes, 1))
            for symbol, sizes in _load(image).items()
        }
    else:
        text = as_nvcc_reads(image.decode(errors="replace"))
        image, by_symbol = text.encode(), parse_entries(text)
        if torch.cuda.is_available():
            _load(image)

    plain = [split_symbol(symbol)[0] for symbol in by_symbol]
    overloads = Counter(plain)
    kernels = {
        name if overloads[name] == 1 else symbol: Signature(symbol, parameters)
        for name, (symbol, parameters) in zip(plain, by_symbol.items(), strict=True)
    }
    for name, declared in (signatures or {}).items():
        if name not in kernels:
            raise ValueError(f"jit.load_ptx: a signature is for {name}, but there are {[*kernels]}")
        kernels[name] = kernels[name]._replace(
            parameters=_typed(name, kernels[name].parameters, declared)
        )
    return Module(Binary(_ops.kernel_library(image), kernels))


def parse_entries(ptx: str) -> dict[str, _Parameters]:
    entries = re.findall(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?", without_comments(ptx))
    if not entries:
        raise ValueError(f"jit.load_ptx: expected a cubin or PTX with an .entry, got {ptx[:40]!r}")
    return {
        symbol: tuple(_parse_parameter(each) for each in declared.split(",") if each.strip())
        for symbol, declared in entries
    }


def _parse_parameter(declaration: str) -> Parameter:
    kind = re.search(r"\.([bfsu])(8|16|32|64|128)\b", declaration)
    name = re.search(r"([A-Za-z_$%][\w$]*)\s*(?:\[\s*(\d{1,5})\s*\])?\s*$", declaration)
    if not (kind and name):
        raise ValueError(f"jit.load_ptx: cannot read the parameter {declaration.strip()!r}")
    size = int(kind[2]) // 8 * int(name[2] or 1)
    if name[2] or size > 8:
        return Parameter(name[1], f".b8[{size}]", "bytes", size)
    kinds: dict[str, Kind] = {"b": "untyped", "f": "float" if size > 1 else "bytes"}
    return Parameter(name[1], kind[0], kinds.get(kind[1], "word"), size)


def _untyped(name: str, size: int) -> Parameter:
    return Parameter(name, f".b8[{size}]", "untyped" if size in (1, 2, 4, 8) else "bytes", size)


def _typed(name: str, found: _Parameters, declared: str) -> _Parameters:
    """The parameters of a declared signature. NVRTC parses it, so it may be any C++."""
    listed = re.sub(r"^\s*\((.*)\)\s*$", r"\1", declared, flags=re.DOTALL)
    typed = compile(f"__global__ void declared({listed}) {{}}").declared.parameters
    if len(typed) != len(found):
        raise ValueError(
            f"jit.load_ptx: {name} has {len(found)} parameters, but its signature has {len(typed)}"
        )
    for ours, theirs in zip(found, typed, strict=True):
        is_float = theirs.kind == "float" and theirs.size > 2
        clashes = is_float if ours.kind == "word" else ours.kind == "float" != theirs.kind
        if ours.size != theirs.size or clashes:
            raise ValueError(
                f"jit.load_ptx: {name} has `{ours}` where its signature has `{theirs}`"
            )
    return typed


def _check_whole(cubin: bytes) -> None:
    """The driver takes no length, and would read past the end of a truncated file."""
    needed = 64
    if len(cubin) >= needed:
        programs_at, sections_at, *sizes = struct.unpack_from("<32xQQ6x4H", cubin)
        needed = max(programs_at + sizes[0] * sizes[1], sections_at + sizes[2] * sizes[3])
    if len(cubin) < needed:
        raise ValueError(f"jit.load_ptx: the cubin is cut off, at {len(cubin)} of {needed} bytes")


def _load(image: bytes) -> dict[str, list[int]]:
    try:
        return making_room("jit.load_ptx", lambda: _C.load_parameter_bytes(image))
    except _C.CompilerLog as failure:
        log = str(failure).removeprefix("jit.load_ptx: ").strip()
    match = re.search(r"line (\d+)", log)
    line = int(match[1]) if match else None
    quoted = b"".join(image.split(b"\n")[line - 1 : line]).decode(errors="replace") if line else ""
    place = f"line {line} does not assemble: {quoted.strip()}" if line else "it does not assemble"
    raise CompileError(f"jit.load_ptx: {place}\n\n{log}", log, line)
