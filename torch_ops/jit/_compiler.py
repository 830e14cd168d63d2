"""From source to a cubin and its kernels' exact signatures, by NVRTC."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_ops import _C, _toolkit
from torch_ops.jit._headers import implied_includes, missed_includes
from torch_ops.jit._parameters import PROBE, probe_of, split_list

FILE_NAME = "kernel.cu"


class CompileError(RuntimeError):
    """`log` is all that the compiler said, and `line` the source's first bad one, if known."""

    def __init__(self, message: str, log: str = "", line: int | None = None) -> None:
        super().__init__(message)
        self.log, self.line = log, line


class CompileWarning(UserWarning):
    pass


class Contents(NamedTuple):
    """What a cubin holds, in the form that the cache stores."""

    kernels: Mapping[str, Sequence[str]]  # By name: the symbol, and the demangled probe.
    variables: Sequence[str]  # The source's own in global memory.


@dataclass(frozen=True)
class Unit:
    text: str
    headers: Mapping[str, str]
    options: tuple[str, ...]

    def with_options(self, *options: str) -> "Unit":
        return replace(self, options=(*self.options, *options))

    def run(self, names: Sequence[str]) -> "_C.Compiled":
        # A static kernel would count as unused, and cuda.h's functions as errors.
        options = [
            "--diag-suppress=177",
            "-default-device",
            *self.options,
            *(f"-I{each}" for each in _toolkit.include_directories()),
        ]
        try:
            return _C.compile(self.text, FILE_NAME, dict(self.headers), options, names)
        except _C.CompilerLog as failure:
            log = str(failure).strip()
        match = re.search(rf"^{FILE_NAME}\((\d+)\): (?:catastrophic )?error", log, re.MULTILINE)
        line = int(match[1]) if match else None
        quoted = "".join(self.text.split("\n")[line - 1 : line]).strip() if line else ""
        place = f"line {line} does not compile: {quoted}" if line else "it does not compile"
        if re.search(r'not open source file "(cuda/|nv/|cub/|crt/)', log):
            log += "\nThat header comes with the CUDA toolkit: point CUDA_HOME at one."
        raise CompileError(f"jit.compile: {place}\n\n{log}", log, line)


def compile_unit(unit: Unit, names: Sequence[str], code: str) -> tuple[Contents, bytes]:
    """Every kernel that is not a template, and those that `names` spells in C++.

    `code` is all that the user wrote. It takes two passes, since only the first tells which kernels
    there are to ask about.
    """
    unit, compiled = _run_with_missed_includes(unit.with_options(*implied_includes(code)), names)
    if log := compiled.log.decode(errors="replace").strip():
        warnings.warn(log, CompileWarning, stacklevel=4)
    if not compiled.cubin:
        raise ValueError(f"jit.compile: these options give no cubin: {' '.join(unit.options)}")

    entries = re.findall(r"^[.\w ]*\.entry\s+([\w$]+)", compiled.ptx, re.MULTILINE)
    asked = [
        _Entry(name, symbol, name) for name, symbol in zip(names, compiled.symbols, strict=True)
    ]
    asked_symbols = set(compiled.symbols)
    found = _name_entries([symbol for symbol in entries if symbol not in asked_symbols])
    try:
        kernels = _probe(unit, asked + found)
    except CompileError:
        # Not every instance of a template can be named from its symbol. It can still be asked for.
        kernels = _probe(unit, asked + [each for each in found if not each.is_instance])
    return Contents(kernels, _own_variables(compiled.ptx)), compiled.cubin


def _run_with_missed_includes(unit: Unit, names: Sequence[str]) -> tuple[Unit, "_C.Compiled"]:
    while True:
        try:
            return unit, unit.run(names)
        except CompileError as error:
            missed = [each for each in missed_includes(error.log) if each not in unit.options]
            if not missed:
                raise
        unit = unit.with_options(*missed)


class _Entry(NamedTuple):
    name: str
    symbol: str
    function: str  # A C++ expression of its type.
    is_instance: bool = False


def _probe(unit: Unit, entries: Sequence[_Entry]) -> dict[str, Sequence[str]]:
    if not entries:
        return {}
    probing = replace(unit, text=f"{unit.text}\n{PROBE}").with_options("--fdevice-syntax-only")
    try:
        probes = probing.run([probe_of(each.function) for each in entries]).symbols
    except CompileError as error:
        raise CompileError(
            "jit.compile: the source compiles, but a kernel cannot be named from its end. If "
            f'one is extern "C" inside a namespace, list it in `kernels`.\n\n{error.log}',
            error.log,
        ) from None
    return {
        each.name: (each.symbol, _C.demangle(probe))
        for each, probe in zip(entries, probes, strict=True)
    }


def split_symbol(symbol: str) -> tuple[str, str | None]:
    """A kernel's name, and its parameters' types if the symbol has them."""
    spelled = _C.demangle(symbol).replace("(anonymous namespace)::", "").removeprefix("void ")
    if opening := re.search(r"[<(]", spelled):
        end = split_list(spelled, opening.start())[1] if opening[0] == "<" else opening.start()
        if spelled[end:].startswith("("):
            return spelled[:end], spelled[end:]
    return symbol, None


def _name_entries(symbols: Sequence[str]) -> list[_Entry]:
    parts = [split_symbol(symbol) for symbol in symbols]
    overloads = Counter(name for name, _ in parts)
    entries = []
    for symbol, (name, types) in zip(symbols, parts, strict=True):
        is_instance = "<" in name or name.startswith("_Z")
        function = name if is_instance or not types else f"static_cast<void (*){types}>(nullptr)"
        unique = name if overloads[name] == 1 else f"{name}{types or ''}"
        entries.append(_Entry(unique, symbol, function, is_instance))
    return entries


def _own_variables(ptx: str) -> list[str]:
    symbols = re.findall(r"^(?:\.\w+ )?\.global (?:[.\d]\S* )*([A-Za-z_]\w*)", ptx, re.MULTILINE)
    mentions = Counter(re.findall(r"\w+", ptx))
    symbols = [symbol for symbol in symbols if mentions[symbol] > 1]  # Else no code uses it.
    toolkits = r"^__|\b(cuda|cub|thrust|cooperative_groups)::"
    return [name for name in map(_C.demangle, symbols) if not re.search(toolkits, name)]
