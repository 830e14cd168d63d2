"""The tuning cache: one JSON file for each kind of GPU. docs/tuning.md describes the format."""

import dataclasses
import fcntl
import json
import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch_ops._build_info as build
from torch_ops import _C
from torch_ops._cache_directory import cache_directory

FORMAT_VERSION = 1
MAX_FILE_BYTES = 16 << 20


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


@dataclass(frozen=True)
class Entry:
    """The winner for ``m_min <= M <= m_max``. With no plan, the planner's choices were the best."""

    dtype: str
    n: int
    k: int
    m_min: int
    m_max: int
    plan: str | None
    cublas_version: int | None = None  # Set for cuBLASLt's plans, which hold for that one only.

    @property
    def layer(self) -> tuple[str, int, int]:
        return self.dtype, self.n, self.k

    def native(self, gpu: Gpu) -> _C.TunedPlan:
        dtype = _C.DType.__members__[self.dtype]
        sizes = (self.n, self.k, self.m_min, self.m_max)
        return _C.TunedPlan(gpu.name, gpu.sm_count, dtype, *sizes, self.plan or "cublaslt")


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
    except KeyError as error:
        raise UnusableCacheError(f"it is damaged: {error} is missing or unknown") from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise UnusableCacheError(f"it is damaged: {error}") from error
    if gpu.file_name != path.name:
        raise UnusableCacheError(f"it describes {gpu.name}, whose file is named {gpu.file_name}")
    return gpu, entries


def _parse(document: Any) -> tuple[Gpu, list[Entry]]:  # noqa: ANN401
    version = _count(document["format_version"])
    if version > FORMAT_VERSION:
        raise NewerCacheError(f"its format, {version}, is from a newer torch_ops")
    if not isinstance(document["gpu"], str) or not isinstance(document["entries"], list):
        raise TypeError("expected a name as 'gpu' and a list as 'entries'")
    gpu = Gpu(document["gpu"], _count(document["sm_count"]))
    entries = []
    for fields in document["entries"]:
        n, k, m_min, m_max = (_count(fields[name]) for name in ("n", "k", "m_min", "m_max"))
        cublas_version = fields.get("cublas_version") and _count(fields["cublas_version"])
        entry = Entry(fields["dtype"], n, k, m_min, m_max, fields["plan"], cublas_version)
        if m_min > m_max or not isinstance(entry.plan, str | None):
            raise ValueError(f"expected m_min <= m_max and a name or null as 'plan' in {fields}")
        entry.native(gpu)  # Checks the dtype and the plan's name.
        entries.append(entry)
    return gpu, entries


def _count(value: object) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise ValueError(f"expected a positive whole number, got {value!r}")
    return value


def merged(old: Iterable[Entry], new: Iterable[Entry]) -> list[Entry]:
    """Where ranges overlap the new entry wins, and the old one keeps the rest of its range."""
    layers: dict[tuple[str, int, int], list[Entry]] = {}
    for entry in (*old, *new):
        parts = [entry]
        for earlier in layers.get(entry.layer, []):
            if earlier.m_min < entry.m_min:
                parts.append(
                    dataclasses.replace(earlier, m_max=min(earlier.m_max, entry.m_min - 1))
                )
            if earlier.m_max > entry.m_max:
                parts.append(
                    dataclasses.replace(earlier, m_min=max(earlier.m_min, entry.m_max + 1))
                )
        layers[entry.layer] = parts
    return sorted((e for parts in layers.values() for e in parts), key=lambda e: (e.layer, e.m_min))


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
        rows = ",\n".join(f"  {json.dumps(vars(entry))}" for entry in merged(stored, entries))
        text = (
            f'{{"format_version": {FORMAT_VERSION}, "gpu": {json.dumps(gpu.name)}, '
            f'"sm_count": {gpu.sm_count}, "entries": [\n{rows}\n]}}\n'
        )
        if len(text) > MAX_FILE_BYTES:
            raise UnusableCacheError(f"it would outgrow {MAX_FILE_BYTES >> 20} MiB")
        # The lock makes one name enough, and a killed writer's remains are overwritten.
        draft = path.with_suffix(".draft")
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def store(gpu: Gpu, entries: list[Entry]) -> None:
    """Uses the entries from now on, and adds them to the GPU's file if that can be written."""
    _known[gpu] = merged(_known.get(gpu, []), entries)
    _hand_to_planner()
    path = cache_directory() / gpu.file_name
    try:
        _write_merged(path, gpu, entries)
    except (OSError, UnusableCacheError) as error:
        _warn_once(
            path.parent, f"cannot write {path}, so the tuning ends with this process: {error}"
        )


def activate_cache() -> None:
    """Reads every GPU's file, since asking which GPU is here would initialise CUDA."""
    _known.clear()
    try:
        paths = sorted(cache_directory().glob("tuning-*.json"))
    except OSError as error:
        paths = []
        _warn_once(cache_directory(), f"ignoring the tuning cache: {error}")
    for path in paths:
        try:
            gpu, entries = read(path)
            _known[gpu] = entries
        except (OSError, UnusableCacheError) as error:
            _warn_once(path, f"ignoring the tuning cache {path} and using the defaults: {error}")
    _hand_to_planner()


def active_entries(gpu: Gpu) -> list[Entry]:
    """The entries that name a plan which is still valid."""
    cublas_version = _C.cublaslt_version() if build.CUDA_VERSION else None
    return [
        entry
        for entry in _known.get(gpu, [])
        if entry.plan
        and (not entry.plan.startswith("cublaslt") or entry.cublas_version == cublas_version)
    ]


def _hand_to_planner() -> None:
    if build.CUDA_VERSION:
        _C.use_tuned_plans([entry.native(gpu) for gpu in _known for entry in active_entries(gpu)])


def _warn_once(about: Path, message: str) -> None:
    if about not in _warned_about:
        _warned_about.add(about)
        warnings.warn(f"torch_ops: {message}", stacklevel=2)
