"""Building for GPUs other than the H100, and what one without code is told."""

import os
import subprocess
from types import SimpleNamespace

import pytest
import torch

import setup
from tests.support.oracle import ROOT, run_python
from torch_ops import _C, cuda
from torch_ops import __main__ as command_line

DEFAULT = "sm_80 sm_90 compute_90"
needs_nvcc = pytest.mark.skipif(not setup.find_nvcc(), reason="there is no nvcc")


@pytest.mark.parametrize(
    ("arch_list", "targets"),
    [
        ("", DEFAULT),
        ("8.6 9.0a", "sm_86 sm_90a"),
        ("8.0;12.0+PTX;8.0", "sm_80 sm_120 compute_120"),
        ("7.5 8.0 8.6 9.0 10.0 12.0+PTX", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"),
        ("Hopper", "sm_90 compute_90"),
        ("Ampere;Ampere+Tegra+PTX", "sm_80 sm_86 compute_86 sm_87 compute_87"),
        ("Blackwell", "sm_100 sm_103 sm_120 sm_121 compute_121"),
        ("Blackwell+Tegra 10.1a 12.0f", "sm_110 sm_110a sm_120f"),
        ("Common", "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 compute_120"),
        ("8.6(8.0)", "sm_86"),
        ("5.2 Pascal 7.0+PTX 7.5", "sm_75"),
        ("native", DEFAULT),
    ],
)
def test_torch_cuda_arch_list(arch_list, targets):
    assert setup.cuda_targets(arch_list) == targets.split()


@pytest.mark.parametrize("arch_list", ["sm90", "8.0,9.0", "Volta", "+PTX9.0", "+PTX"])
def test_a_bad_torch_cuda_arch_list(arch_list):
    with pytest.raises(SystemExit) as refusal:
        setup.cuda_targets(arch_list)
    assert f"got '{arch_list}'" in str(refusal.value)


@needs_nvcc
@pytest.mark.parametrize(
    ("nvidia_smi", "arch_list", "targets"),
    [
        ("echo 7.5", "", f"{DEFAULT} sm_75"),
        ("echo 12.0; echo 10.0; echo 12.0", "", f"{DEFAULT} sm_100 sm_120"),
        ("echo 9.0", "", DEFAULT),
        ("echo 6.1; echo 99.0; echo [N/A]", "", DEFAULT),
        ("echo no driver 7.5; exit 9", "", DEFAULT),
        ("echo 7.5", "9.0", "sm_90"),
        ("echo 12.0; echo 8.9", "native", "sm_89 sm_120 compute_120"),
    ],
)
def test_the_gpus_present_join_the_default(tmp_path, monkeypatch, nvidia_smi, arch_list, targets):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    monkeypatch.setattr(setup, "find_pytorch", setup.PyTorch)
    assert setup.cmake_options()["TORCH_OPS_PORTABLE_TARGETS"].split(";") == targets.split()


BULK_COPY = """
#include "torch_ops/device/bulk_copy.cuh"
using namespace torch_ops::device;
__global__ void reverse(uint4* packs) {
  __shared__ uint4 staged[32];
  __shared__ std::uint64_t barrier;
  const BulkCopies<1> copies(barrier);
  copies.start(0, true, [&] { return Copy{staged, packs, sizeof(staged)}; });
  copies.wait();
  packs[threadIdx.x] = staged[31 - threadIdx.x];
}"""


@needs_nvcc
@pytest.mark.parametrize("target", ["sm_75", "sm_120"])
def test_bulk_copies_compile_without_a_call_into_the_driver(tmp_path, target):
    (tmp_path / "k.cu").write_text(BULK_COPY)
    options = ["-cubin", "-std=c++20", f"-arch={target}", f"-I{ROOT}/include"]
    subprocess.run([setup.find_nvcc(), *options, "k.cu"], cwd=tmp_path, check=True)
    assert b"__cuda_syscall" not in (tmp_path / "k.cubin").read_bytes()


@pytest.mark.cuda_build
def test_info_says_when_a_gpu_has_no_code(monkeypatch):
    def refuse(_device):
        raise cuda.UnsupportedError("the remedy")

    t4 = SimpleNamespace(name="Tesla T4", major=7, minor=5, multi_processor_count=40)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: t4)
    monkeypatch.setattr(_C, "check_kernels_load", refuse)
    expected = "Tesla T4, sm_75, 40 SMs; our kernels cannot run: the remedy"
    assert command_line.describe_gpu(0) == expected


@pytest.mark.gpu
def test_a_gpu_without_usable_code_is_told_the_remedy():
    """The driver is to ignore machine code, and may not compile PTX either.

    That stops PyTorch's kernels too, so these are calls that launch none of them.
    """
    no_code = {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
    remedy = "{}.{} in that list".format(*torch.cuda.get_device_capability())
    script = f"""
import pytest, torch, torch_ops
from torch_ops import cuda
x = torch.ones(64, 64).cuda()
for call in [
    lambda: torch_ops.numpy.dot([1], [2]),
    lambda: torch_ops.scale(x, 2.0),
    lambda: cuda.Texture(x[None]),
]:
    with pytest.raises(RuntimeError, match="{remedy}"):
        call()
assert "{remedy}" in cuda.capabilities()["textures"].missing
"""
    run_python("-c", script, **no_code)
    info = run_python("-m", "torch_ops", "info", **no_code).stdout
    assert "our kernels cannot run" in info
    assert remedy in info


CONTEXTS = """
import ctypes, torch
from torch_ops import _C, cuda
driver = ctypes.CDLL("libcuda.so.1")

def has_context(device):
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    assert driver.cuDevicePrimaryCtxGetState(device, *map(ctypes.byref, (flags, is_active))) == 0
    return bool(is_active.value)
"""


@pytest.mark.gpu
def test_the_runtime_starts_a_context_only_where_it_works_and_leaves_the_thread_without():
    script = """
torch.cuda.init()
buffer = _C.GrowableBuffer(0, 1 << 30)
assert not has_context(0)
buffer.grow_to(1 << 24)
assert _C.SmPartition(_C.SmGroups(0), 0, 1, False).sm_count > 0
current = ctypes.c_void_p()
assert driver.cuCtxGetCurrent(ctypes.byref(current)) == 0
assert has_context(0) and current.value is None
buffer.shrink_to(0)
assert buffer.mapped_bytes == 0
"""
    run_python("-c", CONTEXTS + script)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_work_on_the_second_gpu_starts_no_context_on_the_first():
    script = """
cuda.GrowableTensor(8, dtype=torch.float32, device="cuda:1").resize(4)
cuda.Surface((4, 4), dtype=torch.uint8, device="cuda:1").read()
cuda.partition_sms([8, None], device="cuda:1")
assert has_context(1) and not has_context(0)
"""
    run_python("-c", CONTEXTS + script)
