"""Times narrow layers with a long K, at which `linear` loses and which random calls seldom hit.

python -m bench.losses
"""

import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F

from bench import command
from bench.epilogues import call_of
from bench.gemm import TOLERANCE, worst_error
from torch_ops import linear
from torch_ops._timing import race, random_weights


class Case(NamedTuple):
    m: int
    n: int
    k: int
    batch_invariant: bool = False


CASES = {
    "narrow, with a long K": Case(128, 256, 16384),
    "the same, batch-invariant": Case(16, 64, 16384, batch_invariant=True),
}


def measure(case: Case, rounds: int) -> dict[str, float]:
    x = torch.randn(case.m, case.k, device="cuda", dtype=torch.bfloat16)
    weights = torch.stack(random_weights(case.n, case.k, x.dtype, most=48))
    ours = call_of(linear, x, weights, batch_invariant=case.batch_invariant)
    exact = F.linear(x.double(), weights[0].double())
    if not (error := worst_error(ours(0), exact)) <= TOLERANCE:  # type: ignore[arg-type]
        sys.exit(f"ours is off by {error:.3g} for {case}")
    calls = {"torch": call_of(F.linear, x, weights), "ours": ours}
    return race(calls, len(weights), rounds)


def main() -> None:
    arguments = command.start(command.new_parser(__doc__, "losses", rounds=7))
    rows = []
    for name, case in CASES.items():
        us = measure(case, arguments.rounds)
        print(f"{name:28}{case.m:6} x{case.n:6} x{case.k:6}{us['torch'] / us['ours']:8.2f}")
        rows.append({"case": name, "shape": case[:3], "us": command.rounded(us)})
    command.write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
