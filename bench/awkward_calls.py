"""Times kinds of call that random ones seldom hit, and transposed weights beside row-major ones.

python -m bench.awkward_calls
"""

import itertools
import statistics

from bench import command, workloads
from bench.random_calls import Case, measure

CASES = [
    Case("linear", 128, (256,), 16384, "bfloat16"),
    Case("linear", 16, (64,), 16384, "bfloat16", batch_invariant=True),
    Case("linear", 1000, (768,), 16384, "bfloat16", batch_invariant=True),
    Case("linear", 48, (50257,), 4096, "bfloat16", is_transposed=True, has_bias=True),
    Case("linear", 8, (6144,), 4096, "float32"),
    Case("linear", 12, (256,), 576, "float32", has_bias=True),
    Case("linear", 4151, (2880,), 256, "float32", activation="gelu"),
    Case("gemm", 4096, (50257,), 768, "bfloat16", has_residual=True),
]
DECODE_SIZES = [1, 16, 64, 128]


def main() -> None:
    arguments = command.start(command.new_parser(__doc__, "awkward_calls", rounds=9))
    rows = []

    def timed(case: Case) -> dict[str, float]:
        us = measure(case, arguments.rounds)
        rows.append({"call": str(case), "us": command.rounded(us)})
        return us

    for case in CASES:
        us = timed(case)
        print(f"{us['torch'] / us['ours']:.2f}  {case}")
    print("\nOur time on a transposed weight over that on a row-major one")
    ratios = []
    for (n, k), m in itertools.product(workloads.LLAMA, DECODE_SIZES):
        plain = Case("linear", m, (n,), k, "bfloat16")
        ratios.append(timed(plain._replace(is_transposed=True))["ours"] / timed(plain)["ours"])
        print(f"{ratios[-1]:.2f}  {plain}")
    print(f"{statistics.geometric_mean(ratios):.2f}  on average")
    command.write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
