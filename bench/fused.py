"""Times gated_linear and linear_multi beside the unfused PyTorch, on Llama-3.1-8B's layers.

python -m bench.fused
python -m bench.fused --m 8 4096 --dtype float16
python -m bench.fused --gated 11008x4096 3584x8192 --m 256 512
"""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import command
from bench.gemm import TOLERANCE, worst_error
from torch_ops import gated_linear, linear, linear_multi
from torch_ops.__main__ import weight_shape
from torch_ops._timing import Call, floor_us, race

Layers = Callable[[Tensor, Sequence[Tensor]], list[Tensor]]


class Case(NamedTuple):
    heights: tuple[int, ...]
    contenders: dict[str, Layers]
    k: int = 4096


CASES = {
    "gated_linear": Case(
        (14336, 14336),
        {
            "torch": lambda x, w: [F.silu(F.linear(x, w[0])) * F.linear(x, w[1])],
            "ours unfused": lambda x, w: [F.silu(linear(x, w[0])) * linear(x, w[1])],
            "ours": lambda x, w: [gated_linear(x, w[0], w[1])],
        },
    ),
    "linear_multi": Case(
        (4096, 1024, 1024),
        {
            "torch": lambda x, w: [F.linear(x, each) for each in w],
            "ours unfused": lambda x, w: [linear(x, each) for each in w],
            "ours": linear_multi,
        },
    ),
}


def measure(case: Case, m: int, dtype: torch.dtype, rounds: int) -> dict[str, float]:
    """Chained, over some 400 MB of different weights."""
    n, k = sum(case.heights), case.k
    # Scaled as a model's are: the gated product of two unscaled sums can overflow float16.
    layers = [
        [torch.randn(rows, k, device="cuda", dtype=dtype) * k**-0.5 for rows in case.heights]
        for _ in range(max(2, round(400e6 / (2 * n * k))))
    ]
    x = torch.randn(m, k, device="cuda", dtype=dtype)
    exact = case.contenders["torch"](x.double(), [each.double() for each in layers[0]])
    error = max(map(worst_error, case.contenders["ours"](x, layers[0]), exact))
    if not error <= TOLERANCE:
        sys.exit(f"ours is off by {error:.3g} for M={m} and N={case.heights}")

    def call_of(contender: Layers) -> Call:
        return lambda index: contender(x, layers[index % len(layers)])

    floor = floor_us(m, n, k)
    count = max(2, min(32, round(3000 / floor)))
    calls = {name: call_of(contender) for name, contender in case.contenders.items()}
    return {"floor": floor} | race(calls, count, rounds * (3 if m > 256 else 1))


def main() -> None:
    parser = command.new_parser(__doc__, "fused", rounds=7)
    parser.add_argument(
        "--m", nargs="+", type=command.positive, default=[1, 8, 32, 128, 256, 1024, 4096]
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument(
        "--gated", nargs="+", type=weight_shape, metavar="NxK", help="time only these gated layers"
    )
    arguments = command.start(parser)
    gated = CASES["gated_linear"].contenders
    chosen = [("gated_linear", Case((n, n), gated, k)) for n, k in arguments.gated or []]

    rows = []
    for name, case in chosen or CASES.items():
        titles = "".join(f"{title:>14}" for title in ("floor", *case.contenders, "torch/ours"))
        print(f"\n{name}, N = {case.heights}, K = {case.k}, microseconds\n{'M':>6}{titles}")
        shape = {"n": case.heights, "k": case.k}
        for m in arguments.m:
            us = measure(case, m, getattr(torch, arguments.dtype), arguments.rounds)
            times = "".join(f"{each:14.1f}" for each in us.values())
            print(f"{m:6}{times}{us['torch'] / us['ours']:14.3f}")
            rows.append({"op": name, **shape, "m": m, "us": command.rounded(us)})
            torch.cuda.empty_cache()  # The graphs' pools.
    command.write_results(arguments.out, rows, arguments.dtype)


if __name__ == "__main__":
    main()
