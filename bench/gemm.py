"""Times torch_ops.linear beside PyTorch, cuBLASLt's best candidate and the floor.

python -m bench.gemm
python -m bench.gemm --shapes 6144x4096 --m 1 16 128 --modes chained alone --against inductor
"""

import argparse
import importlib.util
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

if not __package__:  # Run as a file: the checkout holds bench and the built package.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch_ops
import torch_ops._build_info as build
from bench import report, timing, workloads
from bench.contenders import CONTENDERS, Product
from bench.report import Result
from bench.workloads import Workload
from torch_ops import _C
from torch_ops.__main__ import weight_shape
from torch_ops._timing import floor_us, random_weights

TOLERANCE = 1e-2


def worst_error(result: Tensor, exact: Tensor) -> float:
    """The largest error of any element, absolute or relative, whichever is less."""
    errors = (result - exact).abs_().div_(exact.abs().clamp_(min=1))
    return errors.nan_to_num_(torch.inf).max().item()


def check(products: dict[str, Product], x: Tensor, weight: Tensor) -> None:
    exact = x.double() @ weight.double().T
    for name, product in products.items():
        result = product(x, weight)
        # Peers may add partial sums in 16 bits. They only have to compute the same product.
        if name in ("ours", "own", "invariant"):
            error = worst_error(result, exact)
        else:
            error = ((result - exact).norm() / exact.norm()).item()
        if not error <= TOLERANCE:
            sys.exit(f"{name} is off by {error:.3g} for {[*x.shape]} by {[*weight.shape]}")


def measure(
    cases: list[Workload], dtype: torch.dtype, names: list[str], modes: list[str], rounds: int = 7
) -> list[Result]:
    results = []
    with tqdm(total=len(cases), unit="workload", leave=False, mininterval=1) as bar:
        for (n, k), group in itertools.groupby(cases, key=lambda case: (case.n, case.k)):
            weights = random_weights(n, k, dtype)
            for case in group:
                results += measure_one(case, weights, names, modes, rounds)
                torch.cuda.empty_cache()  # The graphs' pools.
                bar.update()
    return results


def measure_one(
    case: Workload, weights: list[Tensor], names: list[str], modes: list[str], rounds: int
) -> list[Result]:
    x = torch.randn(case.m, case.k, device="cuda", dtype=weights[0].dtype)
    floor = floor_us(case.m, case.n, case.k)
    # Every weight, and at least 32 calls, unless that takes more than some 3 ms.
    count = max(2, min(max(len(weights), 32), round(3000 / floor)))
    products = {name: CONTENDERS[name](x, weights, count) for name in names}
    check(products, x, weights[0])

    def call_of(product: Product) -> Callable[[int], Tensor]:
        return lambda index: product(x, weights[index % len(weights)])

    calls = {name: call_of(product) for name, product in products.items()}
    if case.m > 256:
        rounds *= 3  # At the power limit the clock swings by a tenth within a race.
    plan = torch_ops.tuning.explain(x, weights[0]).plan
    return [
        Result(*case, mode, plan, floor, timing.MODES[mode](calls, count, rounds)) for mode in modes
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sets", nargs="+", choices=[*workloads.SETS], default=["listed"])
    parser.add_argument("--shapes", nargs="+", type=weight_shape, metavar="NxK", help="not a set")
    parser.add_argument("--m", nargs="+", type=int, help="batch sizes, in place of the usual ones")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--modes", nargs="+", choices=[*timing.MODES], default=["chained"])
    parser.add_argument(
        "--against",
        nargs="*",
        choices=[*CONTENDERS][2:],
        default=["cublaslt"],
        help="who else races, beside torch and ours (default: cublaslt)",
    )
    parser.add_argument("--tuned", action="store_true", help="use the tuning cache")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench/gemm"), help="path without suffix"
    )
    arguments = parser.parse_args()
    if min([arguments.rounds, *(arguments.m or [])]) < 1:
        parser.error("--m and --rounds must be positive")
    if "deepgemm" in arguments.against and (
        arguments.dtype != "bfloat16" or not importlib.util.find_spec("deep_gemm")
    ):
        print("Leaving DeepGEMM out: it needs bfloat16 and an importable deep_gemm.")
        arguments.against.remove("deepgemm")
    if not (build.CUDA_OPS and torch.cuda.is_available()):
        parser.exit(1, "The benchmark needs a CUDA device.\n")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    cases = [case for name in arguments.sets for case in workloads.SETS[name]]
    if arguments.shapes or arguments.m:
        shapes = arguments.shapes or list(dict.fromkeys((case.n, case.k) for case in cases))
        cases = workloads.cross(shapes, arguments.m or [1, 8, 32, 128, 256, 1024, 4096])
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    if not arguments.tuned:
        _C.use_tuned_plans([])
    torch.manual_seed(0)
    names = ["torch", "ours", *arguments.against]
    results = measure(
        cases, getattr(torch, arguments.dtype), names, arguments.modes, arguments.rounds
    )

    setting = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {arguments.dtype}"
    setting += ", tuned" if arguments.tuned else ""
    rows = ",\n".join(
        json.dumps(
            vars(each)
            | {
                "floor_us": round(each.floor_us, 2),
                "us": {name: round(us, 2) for name, us in each.us.items()},
            }
        )
        for each in results
    )
    Path(f"{arguments.out}.json").write_text(
        f'{{"setting": "{setting}", "results": [\n{rows}\n]}}\n'
    )
    for mode in arguments.modes:
        of_mode = [each for each in results if each.mode == mode]
        print(f"\n{report.table(of_mode)}")
        if importlib.util.find_spec("matplotlib"):
            report.plot(of_mode, f"{setting}, {mode}", Path(f"{arguments.out}-{mode}.png"))
    print(f"\n{setting}. Wrote {arguments.out}.json and, given matplotlib, a plot for each mode.")


if __name__ == "__main__":
    main()
