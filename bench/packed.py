"""Packed weights beside F.linear, our 16-bit kernel, the floor and other narrow kernels.

python -m bench.packed                 # Llama-3.1-8B's four layers
python -m bench.packed --random 40     # other layers, at random M
python -m bench.packed --gated         # its gated layer, against two F.linear, silu and a product
"""

import random
import statistics
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

import torch_ops
from bench import command, packed_contenders, workloads
from bench.packed_contenders import HUMMING_CONFIGS, contender
from torch_ops.bench._formats import DENSE, PACKINGS
from torch_ops.bench._linear_layers import LinearLayers
from torch_ops.bench._measure import BASELINE, Contender, contenders_for, measure
from torch_ops.bench._report import fields_of

BATCH_SIZES = [1, 16, 32, 64, 128, 256, 2048]
MOST_TOKENS = {"_weight_int4pack_mm": 64}  # It reads the whole weight for every 16.
Row = dict[str, Any]


def peers_of(ours: dict[str, Contender]) -> Iterator[tuple[str, Contender]]:
    if "fp8+x" in ours:
        (weight,) = ours["fp8+x"].copies[0]
        yield "_scaled_mm", contender(packed_contenders.scaled_mm(weight), weight, 0.2)
    if "int4" in ours:
        (weight,) = ours["int4"].copies[0]
        yield "_weight_int4pack_mm", contender(packed_contenders.int4pack_mm(weight), weight, 0.04)
    (dense,) = ours[BASELINE].copies[0]
    for name in HUMMING_CONFIGS:
        if name in ours and packed_contenders.has_humming():
            layers = packed_contenders.humming(name, dense, len(ours[name].copies))
            yield f"Humming {name}", contender(layers, dense, 1)


def rows_of(
    layer: LinearLayers, batch_sizes: list[int], names: list[str], rounds: int, *, with_peers: bool
) -> Iterator[Row]:
    contenders = contenders_for(layer, {"bf16": DENSE, **{name: PACKINGS[name] for name in names}})
    contenders |= dict(peers_of(contenders)) if with_peers else {}
    for m in batch_sizes:
        racing = {name: each for name, each in contenders.items() if m <= MOST_TOKENS.get(name, m)}
        yield {"n": layer.widths[0], "k": layer.k, **fields_of(measure(layer, racing, m, rounds))}


def layer_ratios(rows: list[Row]) -> str:
    """F.linear's time over each contender's, both summed over the layers."""
    by_m = {m: [row for row in rows if row["m"] == m] for m in sorted({row["m"] for row in rows})}

    def line(label: str, column: str, name: str) -> str:
        cells = [
            f"{sum(e['us']['torch'] for e in each) / sum(e[column][name] for e in each):8.2f}"
            if name in each[0][column]
            else " " * 8
            for each in by_m.values()
        ]
        return f"{label:24}" + "".join(cells)

    lines = [f"{'M':24}" + "".join(f"{m:8}" for m in by_m)]
    for name in list(rows[0]["us"])[1:]:
        lines.append(line(name, "us", name))
        if name in rows[0]["floor_us"]:
            lines.append(line("  its floor", "floor_us", name))
    return "\n".join(lines)


def ratios_by_band(rows: list[Row]) -> str:
    """F.linear's time over each contender's: the geometric mean, and the worst."""
    bands = {"1..16": (1, 16), "17..64": (17, 64), "65..256": (65, 256), "257..": (257, 1 << 30)}
    lines = [f"{'M':24}" + "".join(f"{band:>14}" for band in bands)]
    for name in list(rows[0]["us"])[1:]:
        cells = []
        for low, high in bands.values():
            ratios = [e["us"]["torch"] / e["us"][name] for e in rows if low <= e["m"] <= high]
            cells.append(f"{statistics.geometric_mean(ratios):7.2f} ({min(ratios):.2f})")
        lines.append(f"{name:24}" + "".join(cells))
    return "\n".join(lines)


def random_layers(count: int, seed: int) -> Iterator[tuple[int, int, list[int]]]:
    """Of 8 to 200 million weights, with one M from each band."""
    draw = random.Random(seed)
    for _ in range(count):
        n = k = 0
        while not 8e6 <= n * k <= 200e6:
            n, k = (64 * round(2 ** draw.uniform(4, 9)) for _ in range(2))
        bands = [(1, 16), (17, 64), (65, 256), (257, 3000)]
        yield n, k, [round(low * (high / low) ** draw.random()) for low, high in bands]


def main() -> None:
    parser = command.new_parser(__doc__, "packed", rounds=7)
    parser.add_argument("--formats", nargs="+", choices=PACKINGS, default=list(PACKINGS))
    parser.add_argument("--m", nargs="+", type=command.positive, default=BATCH_SIZES)
    parser.add_argument("--random", type=command.positive, help="this many layers, without peers")
    parser.add_argument("--gated", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    arguments = command.start(parser)
    shapes = [(14336, 4096)] if arguments.gated else workloads.LLAMA
    layers = [(n, k, arguments.m) for n, k in shapes]
    if arguments.random:
        layers = list(random_layers(arguments.random, arguments.seed))
    rows: list[Row] = []
    with_peers = not (arguments.random or arguments.gated)
    for n, k, sizes in tqdm(layers, unit="layer"):
        layer = LinearLayers((n, n) if arguments.gated else (n,), k, arguments.gated)
        rows += rows_of(layer, sizes, arguments.formats, arguments.rounds, with_peers=with_peers)
    print(ratios_by_band(rows) if arguments.random else layer_ratios(rows))
    command.write_results(arguments.out, rows, f"torch_ops {torch_ops.__version__}")


if __name__ == "__main__":
    main()
