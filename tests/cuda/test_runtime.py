"""Capabilities, refusals, profiling and leaks."""

import os
import re
import shutil
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from tests.support.oracle import ROOT, run_python
from torch_ops import cuda


def test_without_a_gpu_everything_says_so():
    script = """
import pytest, torch
from torch_ops import cuda
found = cuda.capabilities()
assert len(found) == 9 and not any(found.values())
assert all("CUDA" in each.missing for each in found.values())
for action in (
    lambda: cuda.GrowableTensor(4, dtype=torch.uint8),
    lambda: cuda.partition_sms([8]),
    lambda: cuda.Texture(torch.zeros(1, 2, 2)),
    lambda: cuda.Surface((2, 2), dtype=torch.uint8),
    lambda: cuda.Multicast(4, dtype=torch.uint8, devices=[0, 1]),
    lambda: cuda.empty_pitched(4, dtype=torch.uint8),
    lambda: cuda.empty_pitched(4, dtype=torch.uint8, pin_memory=True),
    cuda.profile("step")(print),
):
    with pytest.raises(cuda.UnsupportedError, match="needs (a )?CUDA"):
        action()
"""
    run_python("-c", script, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: cuda.GrowableTensor((), dtype=torch.uint8), ValueError, "one or more sizes"),
        (lambda: cuda.GrowableTensor((-1, 2), dtype=torch.uint8), ValueError, r"got \[-1, 2\]"),
        (lambda: cuda.GrowableTensor((2**40, 2**40), dtype=torch.uint8), ValueError, r"2\^62"),
        (lambda: cuda.GrowableTensor((1e6, 2), dtype=torch.uint8), TypeError, "of integers"),
        (lambda: cuda.GrowableTensor(4, dtype="uint8"), TypeError, "a torch dtype"),
        (lambda: cuda.GrowableTensor(4, dtype=torch.uint8, device="cpu"), ValueError, "got cpu"),
        (lambda: cuda.partition_sms(16), TypeError, r"a list like \[16, None\]"),
        (lambda: cuda.profile(print), TypeError, "expected a name"),
        (lambda: cuda.copy_(torch.zeros(1), 3), TypeError, "`src` to be a tensor, got int"),
        (lambda: cuda.fill_(torch.zeros(1), "3"), TypeError, "a tensor and a number"),
    ],
)
def test_bad_arguments(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.hopper
def test_a_hoppers_capabilities():
    found = cuda.capabilities()
    multicast = found.pop("multicast")
    assert all(found.values()), found
    expected = (RuntimeError, "two devices") if multicast else (cuda.UnsupportedError, "NVSwitch")
    with pytest.raises(expected[0], match=f"Multicast: .*{expected[1]}"):
        cuda.Multicast((4, 4), dtype=torch.float32, devices=[0])


@pytest.mark.gpu
def test_multicast_on_real_hardware():
    if torch.cuda.device_count() < 2 or not cuda.capabilities()["multicast"]:
        pytest.skip("it needs two GPUs and an NVSwitch")
    multicast = cuda.Multicast((3, 7), dtype=torch.float16, devices=[0, 1])
    source = torch.randn(7, 3, device="cuda:1").half().t()
    multicast.broadcast_(source)
    assert all(torch.equal(each.cpu(), source.cpu()) for each in multicast.tensors)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.skipif(not shutil.which("ncu"), reason="Nsight Compute is not on the PATH")
def test_ncu_captures_just_the_kernels_inside_profile():
    script = """
import contextlib
from torch_ops import cuda, jit
names = "before outer inner again between failing after".split()
module = jit.compile("".join(f"__global__ void {name}() {{}}" for name in names))
run = lambda name: module[name](grid=1, block=1)
run("before")
with cuda.profile("step"):
    run("outer")
    cuda.profile("part")(run)("inner")
    run("again")
run("between")
with contextlib.suppress(ZeroDivisionError), cuda.profile("last"):
    run("failing")
    1 / 0
run("after")
"""
    ncu = "ncu --profile-from-start off --nvtx --clock-control none --metrics launch__grid_size"
    command = [*ncu.split(), sys.executable, "-c", script]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=300)
    seen = re.findall(r"^ +(\w+)\(\) \(1, 1, 1\)|^ +<\d,(\w+)>$", output, re.MULTILINE)
    expected = "outer step inner step part again step failing last"
    assert " ".join(map("".join, seen)) == expected, output


def growable():
    cache = cuda.GrowableTensor((1 << 20, 1024), dtype=torch.float32)
    cache.resize(1000)
    return cache


def shared_growable():
    return ForkingPickler.loads(ForkingPickler.dumps(growable()))


def refused_multicast():
    with pytest.raises(RuntimeError):
        cuda.Multicast(4, dtype=torch.uint8, devices=[0])


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(
    "create",
    [
        growable,
        shared_growable,
        refused_multicast,
        pytest.param(lambda: cuda.partition_sms([16, None]), id="partitions"),
        pytest.param(
            lambda: cuda.Texture(torch.empty(5, 64, 512).cuda(), mipmaps=True), id="texture"
        ),
        pytest.param(lambda: cuda.Surface((4, 8, 64, 64), dtype=torch.float32), id="surface"),
        pytest.param(lambda: cuda.empty_pitched((999, 999), dtype=torch.float32), id="pitched"),
        pytest.param(lambda: cuda.profile("step")(int)(), id="profile"),
    ],
)
def test_a_thousand_leak_nothing(create):
    def usage():
        torch.cuda.synchronize()
        return -torch.cuda.mem_get_info()[0], len(os.listdir("/proc/self/fd"))

    for _ in range(3):
        create()
    memory, descriptors = usage()
    for _ in range(1000):
        create()
    # The thread that hands memory over may still be closing.
    lingering = create is shared_growable
    assert usage()[0] <= memory + lingering * (4 << 20)
    assert usage()[1] <= descriptors + lingering * 2
