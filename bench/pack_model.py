"""The time and the memory that nn.pack takes: by default for a random Llama-3.1-8B.

python -m bench.pack_model
"""

import functools
import gc
import statistics

import torch

from bench import command
from bench.model_cases import load_model, wall_seconds
from torch_ops import nn
from torch_ops.packing._scheme import Format

FORMATS: list[Format] = ["lossless", "fp8", "int8", "int4", "mxfp4"]


def measure(checkpoint: str | None, format: Format) -> dict[str, float]:
    gc.collect()  # The previous model.
    model = load_model(checkpoint, layers=None)
    before_mb = torch.cuda.memory_allocated() / 1e6
    torch.cuda.reset_peak_memory_stats()
    seconds = wall_seconds(functools.partial(nn.pack, model, format, progress=False))
    return {
        "seconds": seconds,
        "before_mb": before_mb,
        "after_mb": torch.cuda.memory_allocated() / 1e6,
        "most_above_before_mb": torch.cuda.max_memory_allocated() / 1e6 - before_mb,
    }


def main() -> None:
    parser = command.new_parser(__doc__, "pack_model", rounds=1)
    parser.add_argument("--checkpoint", help="a name on the hub or a folder")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = command.start(parser)
    rows = []
    for format in arguments.formats:
        runs = [measure(arguments.checkpoint, format) for _ in range(arguments.rounds)]
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        rows.append({"format": format, **command.rounded(medians)})
        print(rows[-1], flush=True)
    command.write_results(arguments.out, rows, arguments.checkpoint or "a random Llama-3.1-8B")


if __name__ == "__main__":
    main()
