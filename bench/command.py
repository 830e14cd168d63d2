"""What the benchmark commands share: their start, and their file of results."""

import argparse
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

import torch_ops._build_info as build

DTYPES = ["float16", "bfloat16", "float32", "float64"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
    return int(text)


def new_parser(description: str | None, name: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=positive, default=rounds)
    parser.add_argument("--out", type=Path, default=Path(f"build/bench/{name}.json"))
    return parser


def start(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parses the arguments, and fails now rather than after the measurement."""
    arguments = parser.parse_args()
    if not (build.CUDA_OPS and torch.cuda.is_available()):
        parser.exit(1, "The benchmark needs a CUDA device.\n")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    return arguments


def rounded(us: Mapping[str, float]) -> dict[str, float]:
    return {name: round(time, 2) for name, time in us.items()}


def write_results(path: Path, rows: Iterable[Mapping[str, object]], *details: str) -> None:
    """JSON, with one line for each row."""
    setting = ", ".join([torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", *details])
    lines = ",\n".join(map(json.dumps, rows))
    path.write_text(f'{{"setting": {json.dumps(setting)}, "results": [\n{lines}\n]}}\n')
    print(f"\n{setting}. Wrote {path}.")
