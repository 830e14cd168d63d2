"""A whole mixture-of-experts layer beside transformers' grouped_mm and the floor, in a CUDA graph.

python -m bench.experts
python -m bench.experts --layers gpt-oss-20b --formats mxfp4 --random 20

The routing differs from call to call. transformers' weights are always in bfloat16.
"""

import argparse
import itertools
import random
from collections.abc import Iterator

from bench import command
from torch_ops.bench._experts_layer import ExpertsLayer
from torch_ops.bench._formats import DENSE, PACKINGS
from torch_ops.bench._measure import BASELINE, contenders_for, measure

FORMATS = {"bf16": DENSE, **{name: each for name, each in PACKINGS.items() if not each.quantize_x}}
LAYERS = {
    "Qwen3-30B-A3B": ExpertsLayer(128, 8, 2048, 768),
    "Mixtral-8x7B": ExpertsLayer(8, 2, 4096, 14336),
    "gpt-oss-20b": ExpertsLayer(32, 4, 2880, 2880),
    "OLMoE-1B-7B": ExpertsLayer(64, 8, 2048, 1024),
    "DeepSeek-V2-Lite": ExpertsLayer(64, 6, 2048, 1408),
}


def rows_of(name: str, arguments: argparse.Namespace) -> Iterator[dict[str, object]]:
    packings = {format: FORMATS[format] for format in ("bf16", *arguments.formats)}
    contenders = contenders_for(LAYERS[name], packings)
    draw = random.Random(name)
    sizes = sorted(round(4096 ** draw.random()) for _ in range(arguments.random or 0))
    for routing, tokens in itertools.product(("uniform", "skewed"), sizes or arguments.tokens):
        layer = LAYERS[name]._replace(is_skewed=routing == "skewed")
        _, us, floors = measure(layer, contenders, tokens, arguments.rounds)
        us = {"grouped_mm": us.pop(BASELINE), **us}
        us |= {f"{format} floor": floor for format, floor in floors.items()}
        print(
            f"{name}, {routing}, {tokens} tokens:", ", ".join(f"{k} {v:.1f}" for k, v in us.items())
        )
        yield {"layer": name, "routing": routing, "tokens": tokens, "us": command.rounded(us)}


def main() -> None:
    parser = command.new_parser(__doc__, "experts", rounds=7)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=[*LAYERS][:2])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16", "int4"])
    parser.add_argument("--tokens", nargs="+", type=command.positive, default=[1, 8, 64, 512, 4096])
    parser.add_argument("--random", type=command.positive, help="so many sizes up to 4096 instead")
    arguments = command.start(parser)
    rows = [row for name in arguments.layers for row in rows_of(name, arguments)]
    command.write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
