"""Times scale_, saxpy_ and dot beside PyTorch and the floor, chained.

python -m bench.blas1
python -m bench.blas1 --log2-sizes 22 --dtypes float64 --layouts misaligned strided
"""

import itertools
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bench import command
from torch_ops import dot, saxpy_, scale_
from torch_ops._timing import Call, race
from torch_ops.bench._floor import dram_us

Operation = Callable[[Tensor, Tensor], Tensor]


class Case(NamedTuple):
    vectors: int
    passes: int  # Reads and writes of a whole vector.
    torch: Operation
    ours: Operation


# The factors keep the values in range over thousands of calls.
CASES = {
    "scale_": Case(1, 2, lambda x, _: x.mul_(-1.0), lambda x, _: scale_(x, -1.0)),
    "saxpy_": Case(2, 3, lambda x, y: y.add_(x, alpha=0.125), lambda x, y: saxpy_(y, 0.125, x)),
    "dot": Case(2, 2, torch.dot, dot),
}
# Of x: the offset and the stride, in elements.
LAYOUTS = {"aligned": (0, 1), "misaligned": (1, 1), "strided": (0, 2)}


def check(name: str, x: Tensor, y: Tensor) -> None:
    exact = CASES[name].torch(x.to(torch.float64, copy=True), y.to(torch.float64, copy=True))
    # A random inner product is about as large as the root of the length.
    size = len(x) ** 0.5 if name == "dot" else 1
    error = ((CASES[name].ours(x, y) - exact).abs() / exact.abs().clamp(min=size)).max().item()
    if not error <= 32 * torch.finfo(torch.float32).eps + torch.finfo(x.dtype).eps:
        sys.exit(f"{name} is off by {error:.3g} for {len(x)} elements of {x.dtype}")


def measure(name: str, size: int, dtype: torch.dtype, layout: str, rounds: int) -> dict[str, float]:
    """Over some 400 MB of different vectors, since a loop over one would measure L2."""
    case, (offset, stride) = CASES[name], LAYOUTS[layout]
    sets = min(4000, max(1, round(400e6 / (case.vectors * size * dtype.itemsize))))
    pool = torch.randn(sets * size * stride + offset, device="cuda", dtype=dtype)
    xs = pool[offset::stride].view(sets, size)
    ys = torch.randn(sets, size, device="cuda", dtype=dtype) if case.vectors == 2 else xs
    check(name, xs[0], ys[0])

    def call_of(operation: Operation) -> Call:
        return lambda index: operation(xs[index % sets], ys[index % sets])

    floor = dram_us(case.passes * size * dtype.itemsize)
    calls = {"torch": call_of(case.torch), "ours": call_of(case.ours)}
    return {"floor": floor} | race(calls, max(sets, 4), rounds)


def main() -> None:
    parser = command.new_parser(__doc__, "blas1", rounds=7)
    parser.add_argument("--log2-sizes", nargs="+", type=command.positive, default=[16, 22, 28])
    parser.add_argument(
        "--dtypes", nargs="+", choices=command.DTYPES, default=["float32", "bfloat16"]
    )
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["aligned"])
    arguments = command.start(parser)

    print(f"{'microseconds':38}{'floor':>10}{'torch':>10}{'ours':>10}{'torch/ours':>12}")
    rows = []
    cases = itertools.product(arguments.layouts, CASES, arguments.dtypes, arguments.log2_sizes)
    for layout, name, dtype, log2_size in cases:
        us = measure(name, 2**log2_size, getattr(torch, dtype), layout, arguments.rounds)
        times = "".join(f"{each:10.2f}" for each in us.values())
        print(
            f"{layout:12}{name:8}{dtype:10}2^{log2_size:<6}{times}{us['torch'] / us['ours']:12.3f}"
        )
        labels = {"op": name, "layout": layout, "dtype": dtype, "size": 2**log2_size}
        rows.append(labels | {"us": command.rounded(us)})
        torch.cuda.empty_cache()
    command.write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
