"""Times a transformers model, stock against accelerated and against nn.generate.

By default it is a random Llama-3.1-8B.

python -m bench.model
python -m bench.model --checkpoint HuggingFaceTB/SmolLM2-135M-Instruct --batch 1 --modes eager
"""

import argparse
import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from threading import Barrier

import transformers

from bench import command
from bench.model_cases import Case, Generate, Models, Prefill, Row, load_models, logit_errors

CaseMaker = Callable[[Models, list[str]], Case]


def run_case(
    arguments: argparse.Namespace,
    make_case: CaseMaker,
    all_warm: Barrier,
    gpu: AbstractContextManager[object],
) -> list[Row]:
    try:
        case = make_case(load_models(arguments.checkpoint, arguments.layers), arguments.modes)
        case.warm_up()
    finally:
        all_warm.wait()
    with gpu:
        return case.measure(arguments.rounds)


def run_cases(arguments: argparse.Namespace, cases: list[CaseMaker]) -> list[Row]:
    """A process for each, so that they compile side by side. Then they take turns on the GPU."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = (manager.Barrier(len(cases)), manager.Lock())
        futures = [pool.submit(run_case, arguments, case, *shared) for case in cases]
        return [row for future in futures for row in future.result()]


def parse_arguments() -> argparse.Namespace:
    parser = command.new_parser(__doc__, "model", rounds=3)
    count = command.positive
    parser.add_argument("--checkpoint", help="a name on the hub or a folder")
    parser.add_argument("--layers", type=count, help="keep only this many")
    parser.add_argument("--batch", nargs="*", type=count, default=[1, 16, 64], help="for generate")
    parser.add_argument("--prompt", type=count, default=64, help="tokens before those generated")
    parser.add_argument("--new", type=count, default=64, help="tokens to generate")
    parser.add_argument("--prefill", nargs="*", type=count, default=[2048], help="prompt lengths")
    modes = ["eager", "compiled"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument(
        "--jobs", type=count, default=1, help="cases at once, each with its own model"
    )
    arguments = command.start(parser)
    if arguments.new < 2:
        parser.error("--new must be at least 2")
    return arguments


def show(rows: list[Row]) -> list[Row]:
    for case, unit, stock, ours in rows:
        gain = f"{ours / stock if unit == 'tokens/s' else stock / ours:.3f}"
        gain = f"{ours - stock:+.0f} MB" if unit == "peak MB" else gain
        print(f"{case:34}{unit:15}{stock:10.2f}{ours:10.2f}{gain:>10}", flush=True)
    return rows


def main() -> None:
    arguments = parse_arguments()
    cases: list[CaseMaker] = [
        *(
            functools.partial(Generate, batch=batch, prompt=arguments.prompt, new=arguments.new)
            for batch in arguments.batch
        ),
        *(functools.partial(Prefill, length=length) for length in arguments.prefill),
    ]
    print(f"{'':49}{'stock':>10}{'ours':>10}{'gain':>10}")
    rows = []
    for first in range(0, len(cases), arguments.jobs):
        rows += show(run_cases(arguments, cases[first : first + arguments.jobs]))
    rows += show(logit_errors(load_models(arguments.checkpoint, arguments.layers)))

    model = arguments.checkpoint or "Llama-3.1-8B with random weights"
    model += f", {arguments.layers} layers" if arguments.layers else ""
    command.write_results(
        arguments.out,
        (row.rounded() for row in rows),
        f"transformers {transformers.__version__}",
        model,
        f"{arguments.prompt} + {arguments.new} tokens",
        "bfloat16",
    )


if __name__ == "__main__":
    main()
