"""Building, importing and the command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import setup
import torch_ops
import torch_ops._build_info as build
from scripts import environment
from tests.support.oracle import ROOT, run_python
from torch_ops import _loading, cuda


def test_importing_initialises_no_cuda_and_loads_no_second_library(device):
    script = f"""
import ctypes, json, re, time, torch
x = torch.ones(8, 64, dtype=torch.float16)
start = time.perf_counter()
import torch_ops
seconds = time.perf_counter() - start
if "{device}" == "cuda":
    # 3 is CUDA_ERROR_NOT_INITIALIZED.
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
x = x.to("{device}")
start = time.perf_counter()
assert torch_ops.linear(x, x).cpu().eq(64).all()
seconds += time.perf_counter() - start
torch_ops.linear(x.float(), x.float())
maps = open("/proc/self/maps").read()
print(json.dumps([seconds, [*set(re.findall(r"\\S*lib(?:cublasLt|cudart)\\.so\\S*", maps))]]))
"""
    seconds, libraries = json.loads(run_python("-c", script).stdout)
    assert len(libraries) == (2 if build.CUDA_VERSION or torch.version.cuda else 0), libraries
    assert seconds < 5  # Generous for a busy machine; it catches compiling or tuning at first use.


def test_info_names_the_versions_the_build_and_the_device(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    text = run_python("-m", "torch_ops", "info", **hidden).stdout
    assert f"torch_ops  {torch_ops.__version__}" in text
    assert torch.__version__ in text
    assert (build.CUDA_TARGETS or "CPU paths only") in text
    assert ("no GPU in use" if device == "cpu" else torch.cuda.get_device_name()) in text


def test_a_pytorch_that_cannot_work_is_refused(monkeypatch):
    monkeypatch.setattr(build, "CUDA_VERSION", "13.0.88")
    with pytest.raises(ImportError, match=r"built for CUDA 13 or for the CPU, but .* CUDA 12\.8"):
        _loading.check_pytorch("2.11.0+cu128", "12.8")
    with pytest.raises(ImportError, match=r"2\.11 or later, but this is 2\.9\.1"):
        _loading.check_pytorch("2.9.1+cu130", "13.0")


def test_a_pytorch_for_the_cpu_is_blamed_for_missing_cuda_libraries(monkeypatch):
    monkeypatch.setattr(build, "CUDA_VERSION", "13.0.88")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setitem(sys.modules, "torch_ops._C", None)
    with pytest.raises(ImportError, match="a PyTorch for the CPU does not bring"):
        _loading.load_kernel_library()


@pytest.mark.skipif(build.CUDA_OPS, reason="this build has CUDA")
def test_a_build_without_cuda_names_the_cause_for_cuda_tensors():
    x, on_cuda = torch.ones(2, 2), torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    for op in (torch.ops.torch_ops.linear, torch.ops.torch_ops.gemm, torch.ops.torch_ops.dot):
        with pytest.raises(cuda.UnsupportedError, match=rf"{op.__name__}.* torch_ops was built"):
            op.default.redispatch(on_cuda, x, x)


@pytest.mark.cuda_build
def test_a_cpp_program_calls_the_kernel_library(device, tmp_path):
    toolkit, package = Path(setup.find_nvcc()).resolve().parent.parent, ROOT / "torch_ops"
    command = ["c++", "-std=c++20", "-O2", ROOT / "examples/linear.cpp", "-o", tmp_path / "linear"]
    for headers, libraries in [(package, package), (toolkit, toolkit / "lib64")]:
        command += [f"-I{headers}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    subprocess.run([*command, "-ltorch_ops", "-lcudart"], check=True)
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    result = subprocess.run(
        [tmp_path / "linear"], env=os.environ | hidden, capture_output=True, text=True
    )
    expected = (2, "it needs a CUDA device") if device == "cpu" else (0, ": 0 wrong of 98304")
    assert result.returncode == expected[0]
    assert expected[1] in result.stdout + result.stderr


def test_set_up_uses_a_python_that_has_everything_as_it_is(tmp_path):
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/environment.py", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").write_text(
        "build-system.requires = ['numpy']\n"
        "project.dependencies = ['torch']\n"
        "project.optional-dependencies = {checkout = ['torch>=2.11'], test = ['pytest']}\n"
    )
    assert run_python(script, "test").stdout.strip() == sys.executable
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("requirement", ["torch>=99", "pytest==0.1", "no-such-package"])
def test_set_up_finds_what_is_absent_or_too_old(requirement):
    assert not environment.has_all(sys.executable, ["torch>=2.11", requirement])


def test_set_up_takes_extras_and_requirements():
    requirements = set(environment.requirements_for(["test", "torch==2.11.0"]))
    assert {"ninja", "numpy", "torch>=2.11", "pytest", "torch==2.11.0"} <= requirements
    assert not requirements & {"test", "matplotlib"}


KERNELS = {
    "clean": "__global__ void f(float* p) { *p = 1; }",
    "spilling": """
__global__ __launch_bounds__(1024, 2) void f(volatile float* p) {
  float v[100];
  for (int i = 0; i < 100; ++i) v[i] = p[i];
  for (int i = 0; i < 100; ++i) p[i] = v[99 - i];
}""",
    "indexing": """
__global__ void f(volatile int* p) {
  int v[100];
  for (int i = 0; i < 100; ++i) v[i] = p[i];
  p[0] = v[p[1]];
}""",
    "serialised": """
#define MMA asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}," \\
    "%4,%4,1,1,1,0,0;" : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w) : "l"(d))
__global__ void f(float4* p, unsigned long long d) {
  float4 v = *p;
  asm volatile("wgmma.fence.sync.aligned;");
  MMA; v.x *= 3; MMA;
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  *p = v;
}""",
}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_strict_build_refuses_local_memory_and_serialised_wgmma(tmp_path, kernel):
    (tmp_path / "k.cu").write_text(KERNELS[kernel])
    nvcc = ["nvcc", "-cubin", "-gencode=arch=compute_90a,code=sm_90a", "k.cu"]
    result = subprocess.run(
        ["bash", ROOT / "scripts/checked_nvcc.sh", "fail", *nvcc],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    refused = "uses local memory or has its wgmma serialised" in result.stderr
    assert (result.returncode, refused) == ((0, False) if kernel == "clean" else (1, True))
