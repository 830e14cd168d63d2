"""What can be told from CUDA source without compiling it: its includes, and names."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch_ops import _toolkit
from torch_ops.jit._parameters import split_list


def without_comments(text: str) -> str:
    kept = r"""#\s*include\s*<[^>\n]*>|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
    pattern = rf"{kept}|(//[^\n]*|/\*.*?\*/)"
    spliced = re.sub(r"\\\r?\n", "", text)
    return re.sub(pattern, lambda match: " " if match[1] else match[0], spliced, flags=re.DOTALL)


@dataclass
class Includes:
    """Every file that may be included: `#if` is not evaluated, nor the order of the search."""

    texts: list[str] = field(default_factory=list)  # Of the user's own.
    fingerprints: dict[str, str] = field(default_factory=dict)
    is_complete: bool = True  # Not if a macro names one.


def find_includes(text: str, headers: Mapping[str, str], directories: Sequence[Path]) -> Includes:
    includes = Includes()
    toolkit = _toolkit.include_directories()
    pending = [
        (code, (Path.cwd() / name).parent) for name, code in [("it", text), *headers.items()]
    ]
    directive = r"""(?:#\s*include(?:_next)?\b|__has_include\s*\()\s*(?:["<]([^">\n]+)[">])?"""
    while pending:
        code, beside = pending.pop()
        for name in re.findall(directive, without_comments(code)):
            includes.is_complete &= bool(name)
            for path in (directory / name for directory in (beside, *directories, *toolkit)):
                if (
                    not os.path.isfile(path)
                    or (key := os.path.realpath(path)) in includes.fingerprints
                ):
                    continue
                # A toolkit's headers change together.
                if any(map(Path(key).is_relative_to, toolkit)) or not os.access(path, os.R_OK):
                    includes.fingerprints[key] = file_stamp(path)
                    continue
                content = path.read_bytes()
                includes.fingerprints[key] = hashlib.sha256(content).hexdigest()
                includes.texts.append(content.decode(errors="replace"))
                pending.append((includes.texts[-1], path.parent))
    return includes


def file_stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def declarations_of(kernel: str, code: str) -> list[list[str]]:
    """The parameter lists, as written, of kernels of that name. A macro may hide them."""
    name = re.sub(r"[<(].*", "", kernel, flags=re.DOTALL).split("::")[-1].strip("& ")
    found = []
    for match in re.finditer(
        rf"__global__[^;{{}}]*?\b{re.escape(name)}\s*(?:<[^;{{}}(]*>\s*)?\(", code
    ):
        try:
            found.append(split_list(code, match.end() - 1)[0])
        except ValueError:
            continue
    return found
