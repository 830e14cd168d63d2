"""One source with its headers and options, compiled through the cache."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch_ops import _C, _ops, _toolkit
from torch_ops.jit import _cache, _source
from torch_ops.jit._compiler import CompileWarning, Contents, Unit, compile_unit
from torch_ops.jit._headers import standard_headers
from torch_ops.jit._parameters import PROBE, Parameter, parse_probe, spellings_of


class Signature(NamedTuple):
    symbol: str
    parameters: tuple[Parameter, ...]


class Binary(NamedTuple):
    library: "_ops.KernelLibrary"
    kernels: Mapping[str, Signature]


class Program:
    def __init__(self, unit: Unit, names: Sequence[str], use_cache: bool) -> None:
        self._unit = unit
        self._includes = self._find_includes()
        self._use_cache = use_cache and self._includes.is_complete
        texts = [unit.text, *unit.headers.values(), *self._includes.texts]
        self._code = "\n".join(map(_source.without_comments, texts))
        self._plain_names = [name for name in names if "<" not in name]
        self.binary, self._variables = self._build(names)

    def instantiate(self, name: str) -> Binary:
        """Compiles an instance of a template, into a binary of its own."""
        if self._find_includes() != self._includes:
            raise RuntimeError(f"{name}: a header has changed since jit.compile. Compile it again.")
        binary, variables = self._build([*self._plain_names, name])
        if shared := sorted({*variables} & {*self._variables}):
            message = (
                f"{name} has its own copy of {', '.join(shared)}. List it in `kernels` to share."
            )
            warnings.warn(message, CompileWarning, stacklevel=3)
        return binary

    def _build(self, names: Sequence[str]) -> tuple[Binary, Sequence[str]]:
        compiler = _C.nvrtc_version(), _source.file_stamp(Path(_C.nvrtc_path()))
        toolkit = [*map(str, _toolkit.include_directories())]
        headers = self._includes.stand_ins | standard_headers(self._code, self._includes.own_names)
        unit = replace(self._unit, headers={**headers, **self._unit.headers})
        path = _cache.path_for(
            vars(unit), names, self._includes.fingerprints, compiler, toolkit, PROBE
        )
        if self._use_cache and (cached := _cache.load(path)):
            contents, cubin = Contents(*cached[0]), cached[1]
        else:
            mentioned = "\n".join([self._code, *self._unit.options, *names])
            contents, cubin = compile_unit(unit, names, mentioned)
            # A header that was saved meanwhile may have been read in either state.
            if self._use_cache and self._find_includes() == self._includes:
                _cache.store(path, contents, cubin)
        return Binary(_ops.kernel_library(cubin), self._signatures(contents)), contents.variables

    def _signatures(self, contents: Contents) -> dict[str, Signature]:
        declared = {name: _source.declared_name(name) for name in contents.kernels}
        spellings = {
            name: spellings_of(_source.declarations_of(name, self._code))
            for name in set(declared.values())
        }
        return {
            name: Signature(symbol, parse_probe(probe, spellings[declared[name]]))
            for name, (symbol, probe) in contents.kernels.items()
        }

    def _find_includes(self) -> _source.Includes:
        # The standard headers lead into libcu++, whose version stands for all of it.
        implied = ["cuda/std/version", *self._option_values("--pre-include|-include(?!-)")]
        text = "".join(f'#include "{name}"\n' for name in implied) + self._unit.text
        directories = [Path(each) for each in self._option_values("-I|--include-path")]
        return _source.find_includes(text, self._unit.headers, directories)

    def _option_values(self, flags: str) -> list[str]:
        options = "\n".join(each.strip() for each in self._unit.options)
        return re.findall(rf"^(?:{flags})[=\s]*(.+)$", options, re.MULTILINE)
