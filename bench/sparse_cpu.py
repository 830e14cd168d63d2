"""spmv and spmm on the CPU, beside PyTorch's own CSR kernels. Needs no GPU.

python -m bench.sparse_cpu
python -m bench.sparse_cpu --files *.mtx --widths 1
"""

import argparse
import functools
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from bench import command, sparse_matrices
from torch_ops.sparse import CsrMatrix, spmm, spmv

MATRICES: dict[str, Callable[[], Tensor]] = {
    "5-point": lambda: sparse_matrices.stencil(1024, 2, with_corners=False),
    "27-point": lambda: sparse_matrices.stencil(56, 3, with_corners=True),
    "r-mat": lambda: sparse_matrices.rmat(18),
    "fem-like": lambda: sparse_matrices.fem_like(100_000),
    "circuit-like": lambda: sparse_matrices.circuit_like(500_000),
}


def times_us(a: Tensor, width: int, rounds: int) -> list[float]:
    """Ours and PyTorch's: the best of rounds in which they alternate."""
    x = torch.randn(a.shape[1], *([width] if width > 1 else []), dtype=a.dtype)
    ours, theirs = (spmm, torch.mm) if width > 1 else (spmv, torch.mv)
    calls = [functools.partial(ours, CsrMatrix.from_torch(a), x), functools.partial(theirs, a, x)]
    exact = a.double() @ x.double()
    if not (calls[0]() - exact).norm() <= 10 * torch.finfo(a.dtype).eps * exact.norm():
        raise SystemExit("Our product is wrong.")
    count = max(1, 2_000_000 // (len(a.values()) * width))
    seconds = [[timeit.timeit(call, number=count) for call in calls] for _ in range(rounds)]
    return [1e6 * min(each) / count for each in zip(*seconds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--files", nargs="+", type=Path, default=[], help="in Matrix Market format")
    parser.add_argument("--widths", nargs="+", type=command.positive, default=[1, 16], help="of x")
    parser.add_argument("--rounds", type=command.positive, default=9)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    torch.manual_seed(0)
    files = {
        path.name.split(".")[0]: functools.partial(sparse_matrices.from_file, path)
        for path in arguments.files
    }
    print(f"{torch.get_num_threads()} threads{'width':>22}{'ours, us':>10}{'torch':>10}{'gain':>7}")
    for name, make in (files or MATRICES).items():
        ones = make()
        for dtype in ("float64", "float32"):
            a = ones.to(getattr(torch, dtype), copy=True)
            a.values().normal_()
            for width in arguments.widths:
                ours, theirs = times_us(a, width, arguments.rounds)
                print(f"{name:17}{dtype:9}{width:5}{ours:10.1f}{theirs:10.1f}{theirs / ours:7.2f}")


if __name__ == "__main__":
    main()
