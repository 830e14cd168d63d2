"""Draws the README's picture from the results of bench.model and bench.generate.

python -m bench.tokens_figure
"""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
FORMATS = {
    "bf16": "torch_ops, bfloat16",
    "lossless": 'torch_ops, "lossless" (keeps every bit)',
    "fp8": 'torch_ops, "fp8"',
    "int8": 'torch_ops, "int8"',
    "mxfp4": 'torch_ops, "mxfp4"',
    "int4": 'torch_ops, "int4"',
}


def rows_of(name: str) -> list[dict[str, Any]]:
    return list(json.loads((ROOT / f"bench/results/{name}.json").read_text())["results"])


def stock_rate(mode: str) -> float:
    wanted = (f"generate, batch 1, {mode}", "tokens/s")
    (row,) = (each for each in rows_of("model") if (each["case"], each["unit"]) == wanted)
    return float(row["stock"])


def main() -> None:
    stock = {f"transformers, {mode}": stock_rate(mode) for mode in ("eager", "compiled")}
    ours = {row["format"]: row["tokens_a_second"] for row in rows_of("generate")}
    rates = stock | {label: ours[format] for format, label in FORMATS.items()}
    colours = ["darkgrey"] * len(stock) + ["tab:blue"] * 2 + ["tab:orange"] * (len(FORMATS) - 2)

    figure = Figure(figsize=(8, 2.9), layout="constrained")
    axes = figure.add_subplot()
    bars = axes.barh([*rates], [*rates.values()], color=colours)
    axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.legend(
        [bars[len(stock)], bars[-1]], ["the same weights", "rounded weights"], frameon=False
    )
    axes.set(title="Tokens a second: Llama-3.1-8B at batch 1 on an H100", xticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(ROOT / "docs/tokens-a-second.png", dpi=100)


if __name__ == "__main__":
    main()
