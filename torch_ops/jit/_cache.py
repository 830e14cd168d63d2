"""Compiled code on disk. A file is a SHA-256 of the rest, a line of JSON and a cubin.

Files appear whole, by a rename, and all writers of one key write the same. So no lock is needed,
and a file that fails its checksum is just compiled again.
"""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

from torch_ops._atomic_write import draft_of
from torch_ops._cache_directory import cache_directory

# Part of every key, so that no release opens or overwrites another format's files.
FORMAT_VERSION = 1

_unwritable: set[Path] = set()


def path_for(*ingredients: object) -> Path:
    key = hashlib.sha256(json.dumps([FORMAT_VERSION, *ingredients], sort_keys=True).encode())
    return cache_directory() / "jit" / f"{key.hexdigest()}.kernels"


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def load(path: Path) -> tuple[Any, bytes] | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, body = content[:32], content[32:]
    if checksum != _checksum(path, body):
        return None
    description, cubin = body.split(b"\n", 1)
    return json.loads(description), cubin


def store(path: Path, description: object, cubin: bytes) -> None:
    body = json.dumps(description).encode() + b"\n" + cubin
    try:
        with draft_of(path) as draft:
            draft.write_bytes(_checksum(path, body) + body)
    except OSError as error:
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            warnings.warn(
                f"torch_ops: compiled kernels are not being cached: {error}", stacklevel=2
            )
