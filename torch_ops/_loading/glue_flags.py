"""How the glue is compiled, both by the build and for another PyTorch later.

setup.py runs this file on its own, so it imports nothing of ours.
"""

import os
import shlex
from pathlib import Path


def compile_flags(pytorch: Path, with_cuda: bool) -> list[str]:
    """All but the folders of our own headers, Python's and CUDA's. CXXFLAGS has the last word."""
    headers = pytorch / "include"
    if not (headers / "ATen").exists():  # conda-forge's are in the prefix, by the real libraries.
        headers = (pytorch / "lib/libc10.so").resolve().parents[1] / "include"
    return [
        *("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden"),
        *("-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS"),
        *(["-DTORCH_OPS_WITH_CUDA"] if with_cuda else []),
        *(f"-isystem{each}" for each in (headers, headers / "torch/csrc/api/include")),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]


def link_flags(pytorch: Path, with_cuda: bool) -> list[str]:
    """It needs no run path, since PyTorch's libraries are loaded before it."""
    names = ["c10", "torch_cpu", "torch_python", *(["c10_cuda", "torch_cuda"] if with_cuda else [])]
    return [f"-L{pytorch / 'lib'}", *(f"-l{name}" for name in names)]
