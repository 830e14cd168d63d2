"""What can be told from CUDA source without compiling it: its includes, and names."""

import functools
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch_ops import _toolkit
from torch_ops.jit._parameters import split_list

_LITERAL = r"""R"(?P<fence>[^\s()"]*)\(.*?\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""


def as_nvcc_reads(text: str) -> str:
    """NVRTC refuses a byte order mark, and does not end a line, or a // comment, at a lone CR."""
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def without_literals(code: str) -> str:
    """The code with its string and character literals emptied. It must have no comments."""
    return re.sub(_LITERAL, '""', code, flags=re.DOTALL)


def without_comments(text: str) -> str:
    pattern = rf"(//[^\n]*|/\*.*?\*/)|#\s*include\s*<[^>\n]*>|{_LITERAL}"
    spliced = re.sub(r"\\\n", "", text)
    return re.sub(pattern, lambda match: " " if match[1] else match[0], spliced, flags=re.DOTALL)


@dataclass
class Includes:
    """Every file that may be included: `#if` is not evaluated, nor the order of the search."""

    texts: list[str] = field(default_factory=list)  # Of the user's own.
    fingerprints: dict[str, str] = field(default_factory=dict)
    own_names: set[str] = field(default_factory=set)  # By which the user's own are included.
    is_complete: bool = True  # Not if a macro names one.
    stand_ins: dict[str, str] = field(default_factory=dict)  # For files that NVRTC would misread.


def find_includes(text: str, headers: Mapping[str, str], directories: Sequence[Path]) -> Includes:
    includes = Includes()
    toolkit = _toolkit.include_directories()
    pending = [
        (code, (Path.cwd() / name).parent) for name, code in [("it", text), *headers.items()]
    ]
    directive = r"""(?:#\s*include(?:_next)?\b|__has_include\s*\()\s*(?:(["<])([^">\n]+)[">])?"""
    files_named: dict[str, set[str]] = defaultdict(set)
    misread: dict[str, str] = {}
    while pending:
        code, beside = pending.pop()
        for bracket, name in re.findall(directive, without_comments(code)):
            includes.is_complete &= bool(name)
            for directory in (beside, *directories, *toolkit):
                if not os.path.isfile(path := directory / name):
                    continue
                files_named[name].add(key := os.path.realpath(path))
                is_toolkits = any(map(Path(key).is_relative_to, toolkit))
                if not is_toolkits and (bracket == '"' or directory in directories):
                    includes.own_names.add(name)
                if key in includes.fingerprints:
                    continue
                # A toolkit's headers change together.
                if is_toolkits or not os.access(path, os.R_OK):
                    includes.fingerprints[key] = file_stamp(path)
                    continue
                content = path.read_bytes()
                includes.fingerprints[key] = hashlib.sha256(content).hexdigest()
                saved = content.decode(errors="replace")
                includes.texts.append(read := as_nvcc_reads(saved))
                pending.append((read, path.parent))
                if read != saved.replace("\r\n", "\n"):
                    misread[key] = read
    includes.stand_ins = _stand_ins(misread, files_named)
    return includes


def _stand_ins(texts: Mapping[str, str], files_named: Mapping[str, set[str]]) -> dict[str, str]:
    """Headers in memory that take the place of the files in `texts`.

    NVRTC finds one only by the name in the #include, so that name must mean a single file. It leads
    on to the file's full path, beside which the file's own includes are looked for.
    """
    return {
        name: f'#include "{path}"\n'
        for name, (path, *others) in files_named.items()
        if path in texts and not others
    } | dict(texts)


def file_stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def declared_name(kernel: str) -> str:
    """The kernel's name without its namespace, template arguments and parameters."""
    return re.sub(r"[<(].*", "", kernel, flags=re.DOTALL).split("::")[-1].strip("& ")


def declarations_of(name: str, code: str) -> list[list[str]]:
    """The parameter lists, as written, of kernels of that name. A macro may hide them."""
    found = []
    for opening in _parameter_lists(code).get(name, ()):
        try:
            found.append(split_list(code, opening)[0])
        except ValueError:
            continue
    return found


@functools.lru_cache(maxsize=4)
def _parameter_lists(code: str) -> dict[str, list[int]]:
    """For each name in the head of a kernel, the positions at which a parameter list follows it."""
    openings = defaultdict(list)
    name_and_opening = re.compile(r"(?<![\w$])([\w$]+)(?=\s*(?:<[^(]*>\s*)?(\())")
    for head in re.finditer(r"__global__(?:(?!__global__)[^;{}])*", code):
        first: dict[str, int] = {}
        for match in name_and_opening.finditer(code, *head.span()):
            first.setdefault(match[1], match.start(2))
        for name, opening in first.items():
            openings[name].append(opening)
    return openings
