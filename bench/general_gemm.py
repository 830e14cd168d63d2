"""Times gemm beside torch.matmul and the floor, chained, on square and skinny shapes.

python -m bench.general_gemm
python -m bench.general_gemm --shapes 512x512x512 32x128x128x64 --dtypes float32 --layouts NN TN
"""

import argparse
import itertools
import math
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from bench import command
from torch_ops import gemm
from torch_ops._timing import Call, race
from torch_ops.bench._floor import dram_us, tensor_core_us

# [batch,] M, N, K
Shape = tuple[int, ...]
SQUARE = [(size,) * 3 for size in (128, 256, 512, 1024, 2048, 4096)]
SKINNY = [
    *((m, 4096, 4096) for m in (1, 16, 128)),
    *((4096, n, 4096) for n in (1, 16, 128)),
    (4096, 4096, 64),
    (64, 64, 65536),
]
BATCHED = [(256, 128, 128, 64), (16, 1024, 1024, 128)]
# How much longer an H100 takes for fp32 without tensor cores, and for fp64 with them.
WIDE_SLOWDOWN = 800 / 67


def shape_argument(text: str) -> Shape:
    shape = tuple(map(command.positive, text.split("x")))
    if len(shape) not in (3, 4):
        raise argparse.ArgumentTypeError(f"expected MxNxK or BxMxNxK, got {text}")
    return shape


def random_matrices(shape: Shape, layout: str, dtype: torch.dtype) -> Tensor:
    if layout == "T":
        return random_matrices((*shape[:-2], shape[-1], shape[-2]), "N", dtype).mT
    return torch.randn(shape, device="cuda", dtype=dtype)


def check(a: Tensor, b: Tensor) -> None:
    exact = a.double() @ b.double()
    error = ((gemm(a, b) - exact).abs() / exact.abs().clamp(min=a.shape[-1] ** 0.5)).max().item()
    if not error <= max(torch.finfo(a.dtype).eps, 1e-4):
        sys.exit(f"gemm is off by {error:.3g} for {[*a.shape]} by {[*b.shape]} in {a.dtype}")


def measure(shape: Shape, layout: str, dtype: torch.dtype, rounds: int) -> dict[str, float]:
    """Over up to 400 MB of different operands."""
    *batch, m, n, k = shape
    products = math.prod(batch)
    input_bytes = products * (m + n) * k * dtype.itemsize
    floor = max(
        dram_us(input_bytes + products * m * n * dtype.itemsize),
        tensor_core_us(2 * products * m * n * k) * (1 if dtype.itemsize == 2 else WIDE_SLOWDOWN),
    )
    count = max(2, min(64, round(2000 / floor)))
    sets = max(2, min(count, round(400e6 / input_bytes)))
    a = random_matrices((sets, *batch, m, k), layout[0], dtype)
    b = random_matrices((sets, *batch, k, n), layout[1], dtype)
    check(a[0], b[0])

    def call_of(product: Callable[[Tensor, Tensor], Tensor]) -> Call:
        return lambda index: product(a[index % sets], b[index % sets])

    calls = {"torch": call_of(torch.matmul), "ours": call_of(gemm)}
    return {"floor": floor} | race(calls, count, rounds)


def main() -> None:
    parser = command.new_parser(__doc__, "general_gemm", rounds=15)
    parser.add_argument(
        "--shapes", nargs="+", type=shape_argument, default=SQUARE + SKINNY + BATCHED
    )
    parser.add_argument("--dtypes", nargs="+", choices=command.DTYPES, default=command.DTYPES)
    parser.add_argument(
        "--layouts",
        nargs="+",
        choices=["NN", "NT", "TN", "TT"],
        default=["NN", "NT"],
        help="of a and b: row-major or transposed",
    )
    arguments = command.start(parser)

    print(f"{'microseconds':36}{'floor':>10}{'torch':>10}{'ours':>10}{'torch/ours':>12}")
    rows = []
    for dtype, layout, shape in itertools.product(
        arguments.dtypes, arguments.layouts, arguments.shapes
    ):
        us = measure(shape, layout, getattr(torch, dtype), arguments.rounds)
        times = "".join(f"{each:10.1f}" for each in us.values())
        sizes = "x".join(map(str, shape))
        print(f"{dtype:10}{layout:4}{sizes:22}{times}{us['torch'] / us['ours']:12.3f}")
        rows.append({"dtype": dtype, "layout": layout, "shape": shape, "us": command.rounded(us)})
        torch.cuda.empty_cache()  # The graphs' pools.
    command.write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
