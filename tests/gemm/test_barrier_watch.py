"""The aid that docs/architecture.md recommends for a kernel that hangs."""

import re
import shutil
import subprocess

import pytest

from tests.support.oracle import ROOT

PROGRAM = """
#include "torch_ops/device/mbarrier.cuh"
using namespace torch_ops::device;

__global__ void wait_for(int arrivals) {
  __shared__ std::uint64_t storage;
  const SharedAddress barrier = shared_address(&storage);
  if (threadIdx.x == 0) {
    mbarrier::initialize(barrier, arrivals);
    mbarrier::arrive_expecting_bytes(barrier, 0);
  }
  __syncthreads();
  if (threadIdx.x >= 32) mbarrier::wait(barrier, 0);
}

int main() {
  for (int arrivals : {1, 2}) {
    wait_for<<<1, 96>>>(arrivals);
    puts(cudaDeviceSynchronize() == cudaSuccess ? "passed" : "stopped");
  }
}
"""


@pytest.mark.hopper
@pytest.mark.alone
@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
def test_a_missing_arrival_is_reported_by_each_warp_that_waits(tmp_path):
    (tmp_path / "hang.cu").write_text(PROGRAM)
    flags = ["-std=c++20", "-arch=sm_90", "-DTORCH_OPS_WATCH_BARRIERS", f"-I{ROOT}/include"]
    subprocess.run(["nvcc", *flags, "hang.cu", "-o", "hang"], cwd=tmp_path, check=True)
    first, *reports, last = subprocess.check_output(
        [tmp_path / "hang"], text=True, timeout=60
    ).splitlines()
    assert (first, last) == ("passed", "stopped")
    assert sorted(re.sub("0x[0-9a-f]+", "B", each) for each in reports) == [
        f"block 0, warp {warp} waits on barrier B for parity 0" for warp in (1, 2)
    ]
