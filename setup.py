"""Builds the native code with CMake, against the PyTorch of this environment."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CUDA_MAJOR = "13"
DEFAULT_ARCHITECTURES = ["8.0", "9.0+PTX"]
OLDEST_ARCHITECTURE = 75  # That CUDA 13 compiles for.
# The words that PyTorch's own build and its extensions' take in TORCH_CUDA_ARCH_LIST.
NAMED_ARCHITECTURES = {
    "Kepler": "3.5",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1",
    "Volta": "7.0",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Common": "7.5 8.0 8.6 8.9 9.0 10.0 12.0+PTX",
    "All": "7.5 8.0 8.6 8.7 8.9 9.0 10.0 10.3 11.0 12.0 12.1+PTX",
}


def find_nvcc() -> str | None:
    """CUDA_HOME has the last word, so pointing it at no toolkit gives a CPU build."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=Path(home) / "bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def output_of(*command: str) -> str:
    """Nothing if the program is absent or fails."""
    if not shutil.which(command[0]):
        return ""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout if result.returncode == 0 else ""


def present_architectures(nvcc: str) -> list[str]:
    """Those of this machine's GPUs that nvcc has machine code for. A newer one takes the PTX."""
    present = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").split()
    known = output_of(nvcc, "--list-gpu-code").split()
    return sorted({each for each in present if f"sm_{each.replace('.', '')}" in known}, key=float)


def architectures_in(arch_list: str, present: Collection[str]) -> list[str]:
    """A TORCH_CUDA_ARCH_LIST in numbers."""
    native = [*present, f"{max(present, key=float)}+PTX"] if present else DEFAULT_ARCHITECTURES
    names = NAMED_ARCHITECTURES | dict.fromkeys(["native", "Auto"], " ".join(native))
    entries = []
    for word in arch_list.replace(";", " ").split():
        name = word.removesuffix("+PTX") or word
        entries += names.get(name, name).split()
        if name != word:
            entries[-1] = entries[-1].removesuffix("+PTX") + "+PTX"
    return entries or [*DEFAULT_ARCHITECTURES, *present]


def cuda_targets(arch_list: str, present: Collection[str] = ()) -> list[str]:
    """nvcc's names for a TORCH_CUDA_ARCH_LIST. An empty one is the default and the GPUs present."""
    targets = []
    for entry in architectures_in(arch_list, present):
        # In 8.6(8.0), the second is the PTX to compile from. The GPU's own serves it as well.
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(?:\(\d+\.\d\))?(\+PTX)?", entry)
        if not match:
            sys.exit(
                "TORCH_CUDA_ARCH_LIST: expected entries like 8.0, 9.0+PTX, Hopper or native, "
                f"with spaces or semicolons between them, got '{entry}'"
            )
        number = int(match[1] + match[2])
        if number < OLDEST_ARCHITECTURE:
            print(f"torch_ops: leaving out {entry}, which CUDA 13 has dropped.", file=sys.stderr)
            continue
        code = f"{110 if number == 101 else number}{match[3]}"  # CUDA 13 renamed Thor's.
        targets += [f"sm_{code}", f"compute_{code}"] if match[4] else [f"sm_{code}"]
    if not targets:
        sys.exit(f"TORCH_CUDA_ARCH_LIST: expected a GPU of 7.5 or later, got '{arch_list}'")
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
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    targets = cuda_targets(arch_list, present_architectures(nvcc)) if nvcc else []
    glue = runpy.run_path(str(ROOT / "torch_ops/_loading/glue_flags.py"))
    glue_for = Path(torch.folder), bool(nvcc and torch.cuda_version)
    return {
        # The real one, so that a virtual environment on top of it is no reason to start afresh.
        "Python_EXECUTABLE": Path(sys.executable).resolve(),
        "TORCH_OPS_NVCC": nvcc or "",
        "TORCH_OPS_PORTABLE_TARGETS": ";".join(targets),
        "TORCH_OPS_SM90": bool({"sm_90", "sm_90a"} & set(targets)),
        "TORCH_OPS_PYBIND11_INCLUDE_DIR": pybind11.get_include(),
        "TORCH_OPS_STRICT_BUILD": is_switched_on("TORCH_OPS_STRICT_BUILD"),
        "TORCH_OPS_SANITIZE": is_switched_on("TORCH_OPS_SANITIZE"),
        "TORCH_OPS_BUILT_KERNELS": os.environ.get("TORCH_OPS_BUILT_KERNELS", ""),
        "TORCH_OPS_GLUE_COMPILE_FLAGS": ";".join(glue["compile_flags"](*glue_for)),
        "TORCH_OPS_GLUE_LINK_FLAGS": ";".join(glue["link_flags"](*glue_for)),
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
