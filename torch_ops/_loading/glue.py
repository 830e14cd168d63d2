"""Builds torch_ops._ops, the only code that depends on PyTorch's ABI, for another PyTorch.

The kernels are not built again, so it takes a C++ compiler but no nvcc, CMake or ninja.
"""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import torch_ops
import torch_ops._build_info as build
from torch_ops import _toolkit
from torch_ops._atomic_write import draft_of
from torch_ops._cache_directory import cache_directory
from torch_ops._loading import glue_flags

PACKAGE = Path(__file__).resolve().parents[1]
TORCH = Path(torch.__file__).resolve().parent


def load_for(pytorch: Sequence[str]) -> None:
    """Makes `import torch_ops._ops` give the glue for this PyTorch, which the cache keeps."""
    module_path = cache_directory() / "glue" / f"{pytorch[0]}-{_fingerprint(pytorch)}" / "_ops.so"
    try:
        if not module_path.is_file():
            _build_once(module_path)
    except OSError as error:
        raise _refusal(f"{error}. Point TORCH_OPS_CACHE_DIR at a writable folder.") from None
    spec = importlib.util.spec_from_file_location("torch_ops._ops", module_path)
    assert spec is not None
    assert spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise _refusal(f"{error}. Delete {module_path.parent} to build it again.") from None
    sys.modules[spec.name] = vars(torch_ops)["_ops"] = module


def _fingerprint(pytorch: Sequence[str]) -> str:
    digest = hashlib.sha256(
        repr((pytorch, build.CUDA_VERSION, sysconfig.get_config_var("SOABI"))).encode()
    )
    patterns = ("glue/**/*.cpp", "glue/**/*.h", "include/**/*.h", "_loading/glue*.py")
    for path in sorted(each for pattern in patterns for each in PACKAGE.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _mismatch() -> str:
    built = f"for PyTorch {build.TORCH_VERSION}" if build.TORCH_VERSION else "without PyTorch"
    other = "another build of " if torch.__version__ == build.TORCH_VERSION else ""
    return f"torch_ops was built {built}, but this is {other}PyTorch {torch.__version__}."


def _refusal(cause: str) -> ImportError:
    return ImportError(f"{_mismatch()} Its glue could not be rebuilt: {cause}")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("torch_ops: waiting for another process to rebuild the glue.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _build_once(module_path: Path) -> None:
    command, folder = _command(), module_path.parent
    with _locked(folder):
        if module_path.is_file():
            return
        print(
            f"{_mismatch()} Rebuilding its glue into {folder}, once, in a minute or two.",
            file=sys.stderr,
        )
        # As one file, just as cmake/torch_glue.cmake has it.
        sources = sorted(PACKAGE.glob("glue/**/*.cpp"))
        wanted = [each for each in sources if build.CUDA_OPS or not each.stem.endswith("cuda")]
        (folder / "glue.cpp").write_text("".join(f'#include "{each}"\n' for each in wanted))
        with draft_of(module_path) as draft, (folder / "log").open("w") as log:
            command += ["-o", str(draft.absolute())]
            if subprocess.call(command, cwd=folder, stdout=log, stderr=log):
                raise _compiler_failure(folder / "log")


def _compiler_failure(log: Path) -> ImportError:
    lines = log.read_text(errors="replace").splitlines()
    errors = "\n".join([line for line in lines if "error" in line][:5])
    return _refusal(f"the compiler failed, and {log} has all that it said.\n{errors}")


def _command() -> list[str]:
    def lacking(what: str, remedy: str) -> ImportError:
        return _refusal(f"there is no {what}. Run `{remedy}` or the like, and import it again.")

    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise lacking(f"C++ compiler ({compiler[0]})", "apt install g++")
    includes = [Path(sysconfig.get_path("include", "posix_prefix"))]  # Debian's is /usr/local.
    if not (includes[-1] / "Python.h").exists():
        raise lacking("Python.h", "apt install python3-dev")
    if build.CUDA_OPS:
        includes += _toolkit.include_directories()
        searched = [*includes, _toolkit.SYSTEM_HEADERS]
        if not any((each / "crt/host_defines.h").exists() for each in searched):
            raise lacking("CUDA header crt/host_defines.h", "pip install 'nvidia-cuda-crt<14'")
    return [
        *(*compiler, "-shared", *glue_flags.compile_flags(TORCH, build.CUDA_OPS)),
        *(f"-I{PACKAGE / each}" for each in ("glue", "include")),
        *(f"-isystem{each}" for each in includes),
        *("glue.cpp", f"-L{PACKAGE}", "-ltorch_ops", *glue_flags.link_flags(TORCH, build.CUDA_OPS)),
    ]
