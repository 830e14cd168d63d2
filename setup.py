"""Builds the native code with CMake, against the PyTorch of this environment."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CUDA_MAJOR = "13"
NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


def find_nvcc() -> str | None:
    """CUDA_HOME has the last word, so pointing it at no toolkit gives a CPU build."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=Path(home) / "bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def cuda_targets(arch_list: str) -> list[str]:
    """nvcc's names for a TORCH_CUDA_ARCH_LIST."""
    for name, versions in NAMED_ARCHITECTURES.items():
        arch_list = arch_list.replace(name, versions)
    targets = []
    for entry in arch_list.replace(";", " ").split() or ["8.0", "9.0+PTX"]:
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            sys.exit(f"TORCH_CUDA_ARCH_LIST: expected entries like 8.0 or 9.0+PTX, got '{entry}'")
        targets.append(f"sm_{match[1]}{match[2]}")
        if match[3]:
            targets.append(f"compute_{match[1]}{match[2]}")
    return list(dict.fromkeys(targets))


class PyTorch(NamedTuple):
    folder: str = ""
    version: str = ""
    commit: str = ""
    cuda_version: str = ""


def find_pytorch() -> PyTorch:
    """The one of this Python, also where pip's isolation hides it. With none, the first import
    builds the glue."""
    script = (
        "import torch; v = torch.version; "
        "print('', torch.__path__[0], torch.__version__, v.git_version, v.cuda or '', sep='\\n')"
    )
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    for environment in (os.environ, {k: v for k, v in os.environ.items() if k not in hiding}):
        asked = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        if asked.returncode == 0:
            return PyTorch(*asked.stdout.splitlines()[-4:])
    print("torch_ops: no PyTorch found, so the first import will build the glue.", file=sys.stderr)
    return PyTorch()


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def cmake_options() -> dict[str, object]:
    import pybind11

    nvcc, torch = find_nvcc(), find_pytorch()
    if torch.version and [*map(int, torch.version.split(".")[:2])] < [2, 11]:
        sys.exit(f"torch_ops needs PyTorch 2.11 or later, but this Python has {torch.version}.")
    if not nvcc:
        print("torch_ops: no nvcc found, so only the CPU paths are built.", file=sys.stderr)
    elif torch.cuda_version.split(".")[0] not in ("", CUDA_MAJOR):
        sys.exit(
            f"torch_ops needs a PyTorch built for CUDA {CUDA_MAJOR} or for the CPU, "
            f"but {torch.version} is built for CUDA {torch.cuda_version}."
        )
    targets = cuda_targets(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    return {
        # The real one, so that a virtual environment on top of it is no reason to start afresh.
        "Python_EXECUTABLE": Path(sys.executable).resolve(),
        "TORCH_OPS_NVCC": nvcc or "",
        "TORCH_OPS_PORTABLE_TARGETS": ";".join(targets),
        "TORCH_OPS_SM90": bool({"sm_90", "sm_90a"} & set(targets)),
        "TORCH_OPS_PYBIND11_INCLUDE_DIR": pybind11.get_include(),
        "TORCH_OPS_STRICT_BUILD": is_switched_on("TORCH_OPS_STRICT_BUILD"),
        "TORCH_OPS_SANITIZE": is_switched_on("TORCH_OPS_SANITIZE"),
        "TORCH_OPS_TORCH_DIR": torch.folder,
        "TORCH_OPS_TORCH_VERSION": torch.version,
        "TORCH_OPS_TORCH_COMMIT": torch.commit,
        "TORCH_OPS_TORCH_CUDA_VERSION": torch.cuda_version,
    }


class BuildWithCMake(build_ext):
    def run(self) -> None:
        # One tree for in-place builds and wheels, so that each reuses the other's objects.
        tree = ROOT / "build" / "cmake"
        package = Path(self.get_ext_fullpath("torch_ops._C")).resolve().parent
        options = [f"-D{name}={value}" for name, value in cmake_options().items()]
        # CMake's cache keeps what it found with another Python or nvcc.
        stamp = tree / "options.txt"
        fresh = [] if stamp.exists() and stamp.read_text() == str(options) else ["--fresh"]
        # pip puts cmake and ninja beside an interpreter whose environment need not be activated.
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))

        def cmake(*arguments: str | Path) -> None:
            if subprocess.run(["cmake", *arguments], check=False).returncode != 0:
                sys.exit("torch_ops: the native build failed; CMake's output is above.")

        cmake(*fresh, "-S", ROOT, "-B", tree, "-GNinja", "--log-level=WARNING", *options)
        stamp.write_text(str(options))
        cmake("--build", tree, "--parallel", jobs)
        for sources in ("glue", "include"):  # Installing adds files, but removes none.
            shutil.rmtree(package / sources, ignore_errors=True)
        cmake("--install", tree, "--prefix", package)


if __name__ == "__main__":
    setup(
        ext_modules=[Extension("torch_ops._C", []), Extension("torch_ops._ops", [])],
        cmdclass={"build_ext": BuildWithCMake},
    )
