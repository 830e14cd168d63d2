"""One source with its headers and options, compiled through the cache."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch_ops import _C, _toolkit
from torch_ops.jit import _cache, _source
from torch_ops.jit._compiler import CompileWarning, Contents, Unit, compile_unit
from torch_ops.jit._headers import STANDARD_HEADERS
from torch_ops.jit._parameters import PROBE, Parameter, parse_probe


class Signature(NamedTuple):
    symbol: str
    parameters: tuple[Parameter, ...]


class Binary(NamedTuple):
    image: bytes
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
        """It is a binary of its own."""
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
        supplied = [*map(str, _toolkit.include_directories())], STANDARD_HEADERS, PROBE
        path = _cache.path_for(
            vars(self._unit), names, self._includes.fingerprints, compiler, supplied
        )
        if self._use_cache and (cached := _cache.load(path)):
            contents, cubin = Contents(*cached[0]), cached[1]
        else:
            mentioned = "\n".join([self._code, *self._unit.options, *names])
            contents, cubin = compile_unit(self._unit, names, mentioned)
            # A header that was saved meanwhile may have been read in either state.
            if self._use_cache and self._find_includes() == self._includes:
                _cache.store(path, contents, cubin)
        kernels = {
            name: Signature(symbol, parse_probe(probe, _source.declarations_of(name, self._code)))
            for name, (symbol, probe) in contents.kernels.items()
        }
        return Binary(cubin, kernels), contents.variables

    def _find_includes(self) -> _source.Includes:
        options = "\n".join(each.strip() for each in self._unit.options)

        def values(flags: str) -> list[str]:
            return re.findall(rf"^(?:{flags})[=\s]*(.+)$", options, re.MULTILINE)

        before = "".join(f'#include "{name}"\n' for name in values("--pre-include|-include(?!-)"))
        directories = [Path(each) for each in values("-I|--include-path")]
        return _source.find_includes(before + self._unit.text, self._unit.headers, directories)
