"""What the benchmark commands share: their start, and their file of results."""

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

import torch_ops._build_info as build
from torch_ops.__main__ import positive, weight_shape
from torch_ops.bench._report import rounded, setting, write_json

__all__ = ["DTYPES", "new_parser", "positive", "rounded", "shape", "start", "write_results"]

DTYPES = ["float16", "bfloat16", "float32", "float64"]


def shape(text: str) -> tuple[int, int]:
    (n, *siblings), k = weight_shape(text)
    if siblings:
        raise argparse.ArgumentTypeError(f"expected one N, as in 6144x4096, got '{text}'")
    return n, k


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


def write_results(path: Path, rows: Iterable[Mapping[str, object]], *details: str) -> None:
    write_json(path, setting(*details), rows)
    print(f"\n{setting(*details)}. Wrote {path}.")
