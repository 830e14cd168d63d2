"""Times one call of each kind at which `linear` is known to lose to PyTorch.

python -m bench.losses
"""

import sys
from typing import Any, NamedTuple

import torch

from bench import command
from bench.epilogues import call_of, unfused, widened
from bench.gemm import TOLERANCE, worst_error
from torch_ops import linear
from torch_ops._timing import race, random_weights


class Case(NamedTuple):
    m: int
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    has_bias: bool = False
    activation: str | None = None
    is_transposed: bool = False
    batch_invariant: bool = False


CASES = {
    "narrow, with a long K": Case(128, 256, 16384),
    "the same, batch-invariant": Case(16, 64, 16384, batch_invariant=True),
    "transposed, with gelu": Case(2300, 13824, 72, activation="gelu", is_transposed=True),
    "float32, with a bias": Case(12, 256, 576, torch.float32, has_bias=True),
}


def measure(case: Case, rounds: int) -> dict[str, float]:
    x = torch.randn(case.m, case.k, device="cuda", dtype=case.dtype)
    weights = torch.stack(random_weights(case.n, case.k, case.dtype, most=48))
    weights = weights.mT.contiguous().mT if case.is_transposed else weights
    options: dict[str, Any] = {"activation": case.activation}
    if case.has_bias:
        options["bias"] = x.new_empty(case.n).normal_()
    ours = call_of(linear, x, weights, batch_invariant=case.batch_invariant, **options)
    exact = unfused(x.double(), weights[0].double(), **widened(options))
    if not (error := worst_error(ours(0), exact)) <= TOLERANCE:  # type: ignore[arg-type]
        sys.exit(f"ours is off by {error:.3g} for {case}")
    calls = {"torch": call_of(unfused, x, weights, **options), "ours": ours}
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
