"""For each range of M, how busy Nsight Compute finds DRAM and the tensor cores under our kernel.

python -m bench.profile_ranges
"""

import csv
import subprocess
import sys

import torch

import torch_ops
from bench import workloads

CASES = workloads.cross([workloads.FLAGSHIP, (28672, 4096)], [16, 128, 256, 2053, 8192])
METRICS = {
    "DRAM %": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "L2 %": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "tensor %": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "SM Hz": "sm__cycles_elapsed.avg.per_second",
    "ns": "gpu__time_duration.sum",
}


def launch_each_case() -> None:
    for n, k, m in CASES:
        x, weight = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
        torch_ops.linear(x, weight, plan=torch_ops.tuning.plans(x, weight)[0])
    torch.cuda.synchronize()


def main() -> None:
    ncu = "ncu --clock-control none --kernel-name regex:linear_kernel --csv --page raw --metrics"
    child = [sys.executable, "-c", f"import {__spec__.name} as this; this.launch_each_case()"]
    output = subprocess.check_output([*ncu.split(), ",".join(METRICS.values()), *child], text=True)
    _units, *rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    print(f"{'N x K':>15}{'M':>7}" + "".join(f"{name:>18}" for name in METRICS))
    for (n, k, m), row in zip(CASES, rows, strict=True):
        values = "".join(f"{row[metric]:>18}" for metric in METRICS.values())
        print(f"{f'{n} x {k}':>15}{m:7}{values}")


if __name__ == "__main__":
    main()
