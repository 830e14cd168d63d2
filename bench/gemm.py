"""Times torch_ops.linear beside PyTorch, cuBLASLt's best candidate and the floor.

python -m bench.gemm
python -m bench.gemm --shapes 6144x4096 --m 1 16 128 --modes chained alone --against inductor
"""

import argparse
import importlib.util
import itertools
import sys
from pathlib import Path

import torch
from tqdm import tqdm

if not __package__:  # Run as a file: the checkout holds bench and the built package.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch_ops
import torch_ops._build_info as build
from bench import command, report, timing, workloads
from bench.contenders import CONTENDERS, OURS
from bench.report import Result
from bench.workloads import Workload
from torch_ops import _C, _timing
from torch_ops.bench import _measure
from torch_ops.bench._formats import DENSE
from torch_ops.bench._linear_layers import LinearLayers
from torch_ops.bench._report import setting


def measure(
    cases: list[Workload], dtype: torch.dtype, names: list[str], modes: list[str], rounds: int = 7
) -> list[Result]:
    results = []
    with tqdm(total=len(cases), unit="workload", leave=False, mininterval=1) as bar:
        for (n, k), group in itertools.groupby(cases, key=lambda case: (case.n, case.k)):
            usual = _measure.contenders_for(LinearLayers((n,), k), {"ours": DENSE}, dtype)
            for case in group:
                results += measure_one(case, usual, names, modes, rounds)
                bar.update()
    return results


def measure_one(
    case: Workload,
    usual: dict[str, _measure.Contender],
    names: list[str],
    modes: list[str],
    rounds: int,
) -> list[Result]:
    """Every contender gets the weights of the usual two, and our tolerance or a peer's."""
    layer = LinearLayers((case.n,), case.k)
    weights = [weight for (weight,) in usual["ours"].copies]
    x = weights[0].new_empty(case.m, case.k).normal_()
    count = _measure.chain_length(usual, _timing.nominal_us(case.m, case.n, case.k))
    contenders = {
        name: usual["ours" if name in OURS else "torch"]._replace(
            product=CONTENDERS[name](x, weights, count)
        )
        for name in names
    }
    plan = torch_ops.tuning.explain(x, weights[0]).plan
    timings = (_measure.measure(layer, contenders, case.m, rounds, timing.MODES[e]) for e in modes)
    return [Result(case, mode, plan, each) for mode, each in zip(modes, timings, strict=True)]


def plot(results: list[Result], title: str, path: Path) -> None:
    from torch_ops.bench import _plot

    panels: dict[str, list[_measure.Timing]] = {}
    for (n, k, _), _, _, each in results:
        ours_alone = each._replace(floor_us={"ours": each.floor_us["ours"]})
        panels.setdefault(f"{n} x {k}", []).append(ours_alone)
    _plot.plot(panels, title, path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sets", nargs="+", choices=[*workloads.SETS], default=["listed"])
    parser.add_argument("--shapes", nargs="+", type=command.shape, metavar="NxK", help="not a set")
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

    details = [arguments.dtype, *(["tuned"] if arguments.tuned else [])]
    for mode in arguments.modes:
        print(f"\n{report.table([each for each in results if each.mode == mode])}")
    command.write_results(Path(f"{arguments.out}.json"), map(Result.fields, results), *details)
    for mode in arguments.modes if importlib.util.find_spec("matplotlib") else ():
        of_mode = [each for each in results if each.mode == mode]
        plot(of_mode, setting(*details, mode), Path(f"{arguments.out}-{mode}.png"))


if __name__ == "__main__":
    main()
