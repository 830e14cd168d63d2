"""What `make run` shows: the flagship shape, checked against float64 and timed beside PyTorch."""

import sys

import torch

import torch_ops
import torch_ops._build_info as build
from bench import gemm, report, workloads
from bench.accuracy import TOLERANCE, worst_error
from torch_ops.__main__ import print_info


def main() -> None:
    print_info()
    on_gpu = build.CUDA_OPS and torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    batch_sizes = [1, 8, 16, 32, 64, 128, 256, 2048] if on_gpu else [1, 8, 32]
    n, k = workloads.FLAGSHIP
    torch.manual_seed(0)
    B = torch.randn(n, k, device=device).half()
    print(f"\ngemm_n6144_k4096 on {device}, largest error against float64 (absolute or relative):")
    for m in batch_sizes:
        A = torch.randn(m, k, device=device).half()
        error = worst_error(torch_ops.gemm_n6144_k4096(A, B), A.double() @ B.double().T)
        print(f"  M = {m:<5} {error:.1e}")
        if error > TOLERANCE:
            sys.exit(f"That is above the limit of {TOLERANCE}.")
    if not on_gpu:
        print("\nThe results are right. This was the CPU path, so it shows no speed.")
        return
    cases = workloads.cross([(n, k)], batch_sizes)
    print(f"\n{report.table(gemm.measure(cases, torch.float16, ['torch', 'ours'], ['chained']))}")


if __name__ == "__main__":
    main()
