"""The tuning cache: JSON files for each kind of GPU. docs/tuning.md describes the format.

Packed weights and shared launches have files of their own, under names that the first release does
not look for. It would use such an entry's plan for a plain layer, or drop its fields.
"""

import bisect
import dataclasses
import fcntl
import json
import re
import reprlib
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any

import torch_ops._build_info as build
from torch_ops import _C
from torch_ops._atomic_write import draft_of
from torch_ops._cache_directory import cache_directory
from torch_ops.tuning._weight_format import WeightFormat

FORMAT_VERSION = 1
MAX_FILE_BYTES = 16 << 20
FILE_PREFIXES = ("", "packed-", "fused-")
# What people type, and what is stored.
DTYPE_NAMES = {
    **dict.fromkeys(["float16", "fp16", "half"], "float16"),
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **dict.fromkeys(["float32", "fp32", "float"], "float32"),
    **dict.fromkeys(["float64", "fp64", "double"], "float64"),
}


class UnusableCacheError(Exception):
    pass


class NewerCacheError(UnusableCacheError):
    pass


@dataclass(frozen=True)
class Gpu:
    name: str
    sm_count: int

    @property
    def file_name(self) -> str:
        return f"tuning-{re.sub(r'[^a-z0-9]+', '-', self.name.lower())}-{self.sm_count}sm.json"

    def file_name_for(self, entry: "Entry") -> str:
        if entry.is_gated or entry.siblings:
            return f"fused-{self.file_name}"
        return f"packed-{self.file_name}" if entry.weight_format else self.file_name


@dataclass(frozen=True)
class Entry:
    """The winner for ``m_min <= M <= m_max``. With no plan, the planner's choices were the best."""

    dtype: str
    n: int
    k: int
    m_min: int
    m_max: int
    plan: str | None
    cublas_version: int | None = None  # A plan of cuBLASLt's holds for that one only.
    weight_format: WeightFormat | None = None  # None for a dense weight.
    is_gated: bool = False
    siblings: tuple[int, ...] = ()  # The N of each layer after the first, in ``linear_multi``.
    # A call's time with the planner's choice and with this, if ``tune`` made it. Neither is stored.
    untuned_us: float | None = dataclasses.field(default=None, compare=False)
    tuned_us: float | None = dataclasses.field(default=None, compare=False)

    @property
    def layer(self) -> tuple[object, ...]:
        format = str(self.weight_format or "")
        return self.dtype, self.n, self.k, format, self.is_gated, self.siblings

    @property
    def scope(self) -> str:
        packing = f" as {self.weight_format}" if self.weight_format else ""
        n = "gated " * self.is_gated + "+".join(map(str, (self.n, *self.siblings)))
        return f"{self.dtype} {n} x {self.k}{packing}, M = {self.m_min}..{self.m_max}"

    @property
    def flaw(self) -> str | None:
        """Why this well-formed entry can never apply. Only one edited by hand has a flaw."""
        plan = self.plan or ""
        if len(self.siblings) >= (1 if self.is_gated else _C.MAX_LAYERS):
            return f"a launch has at most {_C.MAX_LAYERS - 1} 'siblings', and none if 'is_gated'"
        if plan.startswith("cublaslt") and self.weight_format:
            return "cuBLASLt takes no 'weight_format'"
        if plan.startswith("cublaslt_") and self.cublas_version is None:
            return (
                "an algorithm of cuBLASLt needs its 'cublas_version', "
                "which `python -m torch_ops info` prints"
            )
        dtypes = ["float16", "bfloat16", *(["float32"] if plan.startswith("sm90_8x8x") else [])]
        if plan.startswith("sm90") and self.dtype not in dtypes:
            return "the Hopper kernel takes only float16 and bfloat16 as 'dtype'"
        return None

    @property
    def has_expired(self) -> bool:
        """A plain "cublaslt" names no algorithm, so without a version it holds for all."""
        if not (self.plan or "").startswith("cublaslt") or self.cublas_version is None:
            return False
        return not build.CUDA_VERSION or self.cublas_version != _C.cublaslt_version()

    def native(self, gpu: Gpu) -> _C.TunedPlan:
        dtype = _C.DType.__members__[self.dtype]
        sizes = (self.n, self.k, self.m_min, self.m_max)
        plan = "cublaslt" if self.plan is None else self.plan
        weights = self.weight_format.native() if self.weight_format else _C.WeightFormat()
        group = (self.is_gated, self.siblings)
        return _C.TunedPlan(gpu.name, gpu.sm_count, dtype, *sizes, plan, weights, *group)

    def as_json(self) -> str:
        fields = dataclasses.asdict(self)
        del fields["untuned_us"], fields["tuned_us"]
        for optional in ("weight_format", "is_gated", "siblings"):
            if not fields[optional]:
                del fields[optional]
        return json.dumps(fields)


# What this process knows, including winners that could not be written.
_known: dict[Gpu, list[Entry]] = {}
_warned_about: set[Path] = set()


def read(path: Path) -> tuple[Gpu, list[Entry]]:
    """A file's whole content, or UnusableCacheError."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise UnusableCacheError(f"it is not a file of at most {MAX_FILE_BYTES >> 20} MiB")
        # From bytes, json finds the encoding and skips a BOM.
        gpu, entries = _parse(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RuntimeError) as error:
        raise UnusableCacheError(f"it is damaged: {error}") from error
    if path.name not in (prefix + gpu.file_name for prefix in FILE_PREFIXES):
        raise UnusableCacheError(f"it describes {gpu.name}, whose file is named {gpu.file_name}")
    for entry in entries:
        if (name := gpu.file_name_for(entry)) != path.name:
            raise UnusableCacheError(f"its entry for {entry.scope} belongs in {name}")
    return gpu, entries


def _parse(document: object) -> tuple[Gpu, list[Entry]]:
    version = _count(document, "format_version")
    if version > FORMAT_VERSION:
        raise NewerCacheError(f"its format, {version}, is from a newer torch_ops")
    gpu = Gpu(_field(document, "gpu", str, "a name"), _count(document, "sm_count"))
    entries = []
    for number, fields in enumerate(_field(document, "entries", list, "a list"), start=1):
        try:
            entries.append(_parse_entry(fields))
            entries[-1].native(gpu)  # Checks the plan's name.
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"in entry {number}, {error}") from error
    return gpu, entries


def _parse_entry(fields: Any) -> Entry:  # noqa: ANN401
    dtype = _field(fields, "dtype", str, "a name")
    if dtype not in DTYPE_NAMES:
        raise ValueError(f"expected one of {[*_C.DType.__members__]} as 'dtype', got {dtype!r}")
    n, k, m_min, m_max = (_count(fields, name) for name in ("n", "k", "m_min", "m_max"))
    if m_min > m_max:
        raise ValueError(f"expected m_min <= m_max, got {m_min} and {m_max}")
    plan = _field(fields, "plan", str | None, "a name or null")
    version = None if fields.get("cublas_version") is None else _count(fields, "cublas_version")
    weight_format = _parse_weight_format(fields.get("weight_format"))
    is_gated = _field({"is_gated": False} | fields, "is_gated", bool, "true or false")
    listed = _field({"siblings": []} | fields, "siblings", list, "a list")
    group = (is_gated, tuple(_count({"siblings": each}, "siblings") for each in listed))
    return Entry(DTYPE_NAMES[dtype], n, k, m_min, m_max, plan, version, weight_format, *group)


def _parse_weight_format(fields: object) -> WeightFormat | None:
    if fields is None:
        return None
    return WeightFormat(
        _field(fields, "encoding", str, "a name"),
        _field(fields, "group_scale", str, "a name"),
        _field(fields, "has_zero_points", bool, "true or false"),
        _field(fields, "group_size", int, "a whole number"),
    )


def _field(fields: object, name: str, kind: type | UnionType, expected: str) -> Any:  # noqa: ANN401
    if not isinstance(fields, dict):
        raise ValueError(f"expected an object with '{name}', got {reprlib.repr(fields)}")
    if name not in fields:
        raise ValueError(f"'{name}' is missing")
    if not isinstance(fields[name], kind) or isinstance(fields[name], bool) != (kind is bool):
        raise ValueError(f"expected {expected} as '{name}', got {reprlib.repr(fields[name])}")
    return fields[name]


def _count(fields: object, name: str) -> int:
    expected = "a positive whole number below 2^31"
    value: int = _field(fields, name, int, expected)
    if not 0 < value < 2**31:
        raise ValueError(f"expected {expected} as '{name}', got {reprlib.repr(value)}")
    return value


def merged(old: Iterable[Entry], new: Iterable[Entry]) -> list[Entry]:
    """Where ranges overlap the later entry wins, and the earlier keeps the rest of its range."""
    layers: dict[tuple[object, ...], list[Entry]] = {}
    for entry in (*old, *new):
        disjoint = layers.setdefault(entry.layer, [])  # In the order of M.
        first = bisect.bisect_left(disjoint, entry.m_min, key=lambda each: each.m_max)
        end = bisect.bisect_right(disjoint, entry.m_max, key=lambda each: each.m_min)
        parts = [entry]
        if first < end and disjoint[first].m_min < entry.m_min:
            parts.insert(0, dataclasses.replace(disjoint[first], m_max=entry.m_min - 1))
        if first < end and disjoint[end - 1].m_max > entry.m_max:
            parts.append(dataclasses.replace(disjoint[end - 1], m_min=entry.m_max + 1))
        disjoint[first:end] = parts
    return [entry for layer in sorted(layers) for entry in layers[layer]]


def _write_merged(path: Path, gpu: Gpu, entries: list[Entry]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stored: list[Entry] = []
        if path.exists():
            try:
                stored = read(path)[1]
            except NewerCacheError:
                raise
            except UnusableCacheError as error:
                kept = path.replace(path.with_suffix(".damaged"))
                _warn_once(path, f"moved {path} to {kept.name}: {error}")
        rows = ",\n".join(f"  {entry.as_json()}" for entry in merged(stored, entries))
        text = (
            f'{{"format_version": {FORMAT_VERSION}, "gpu": {json.dumps(gpu.name)}, '
            f'"sm_count": {gpu.sm_count}, "entries": [\n{rows}\n]}}\n'
        )
        if len(text) > MAX_FILE_BYTES:
            raise UnusableCacheError(f"it would outgrow {MAX_FILE_BYTES >> 20} MiB")
        with draft_of(path) as draft:
            draft.write_text(text)


def store(gpu: Gpu, entries: list[Entry]) -> None:
    """Uses the entries from now on, and adds them to the GPU's files if those can be written."""
    _known[gpu] = merged(_known.get(gpu, []), entries)
    _hand_to_planner()
    for name in sorted({*map(gpu.file_name_for, entries)}):
        path = cache_directory() / name
        try:
            _write_merged(path, gpu, [each for each in entries if gpu.file_name_for(each) == name])
        except (OSError, UnusableCacheError) as error:
            _warn_once(
                path.parent, f"cannot write {path}, so the tuning ends with this process: {error}"
            )


def activate_cache() -> None:
    """Reads every GPU's files, since asking which GPU is here would initialise CUDA."""
    _known.clear()
    try:
        patterns = (f"{prefix}tuning-*.json" for prefix in FILE_PREFIXES)
        paths = [path for each in patterns for path in sorted(cache_directory().glob(each))]
    except OSError as error:
        paths = []
        _warn_once(cache_directory(), f"ignoring the tuning cache: {error}")
    for path in paths:
        try:
            gpu, entries = read(path)
        except (OSError, UnusableCacheError) as error:
            _warn_once(path, f"ignoring the tuning cache {path} and using the defaults: {error}")
            continue
        sound = [e for e in entries if not e.flaw]
        _known[gpu] = merged(_known.get(gpu, []), sound)  # Hand-edited ranges may overlap.
        if flaws := [f"the entry for {e.scope}, as {e.flaw}" for e in entries if e.flaw]:
            _warn_once(path, f"in {path}, ignoring {'; and '.join(flaws)}")
    _hand_to_planner()


def active_entries(gpu: Gpu) -> list[Entry]:
    """The entries that name a plan which is still valid."""
    return [e for e in _known.get(gpu, []) if e.plan and not (e.flaw or e.has_expired)]


def expired_entries(gpu: Gpu) -> list[Entry]:
    return [entry for entry in _known.get(gpu, []) if entry.has_expired]


def _hand_to_planner() -> None:
    if build.CUDA_VERSION:
        _C.use_tuned_plans([entry.native(gpu) for gpu in _known for entry in active_entries(gpu)])


def _warn_once(about: Path, message: str) -> None:
    if about not in _warned_about:
        _warned_about.add(about)
        warnings.warn(f"torch_ops: {message}", stacklevel=2)
