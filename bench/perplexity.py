"""Each packed format's perplexity on a pretrained model, with weights rounded to nearest.

    python -m bench.perplexity TEXT_FILE

It runs on the CPU. The model is packed in bfloat16, as a user's would be, and then computes in
float32 with the packed values, so that the figures show the rounding of the weights alone.
"""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from bench.command import positive
from torch_ops import PackedWeight, nn

PACKINGS: list[dict[str, Any]] = [
    {"format": "lossless"},
    {"format": "int8"},
    {"format": "fp8"},
    {"format": "fp8", "group_size": 128},
    {"format": "fp8", "quantize_x": True},
    {"format": "int4", "group_size": 32, "symmetric": False},
    {"format": "int4", "group_size": 32},
    {"format": "int4", "symmetric": False},
    {"format": "int4"},
    {"format": "mxfp4"},
]


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: Tensor) -> float:
    """Of every token but the first of each window, given those before it in that window."""
    losses = [F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:]).item() for ids in windows]
    return math.exp(sum(losses) / len(losses))


def table_row(stock: torch.nn.Module, windows: Tensor, packing: dict[str, Any]) -> str:
    model = copy.deepcopy(stock)
    report = nn.pack(model, **packing, progress=False)
    weights = [model.get_submodule(name).weight for name in report.packed]
    packed = [each for each in weights if isinstance(each, PackedWeight)]
    bits = 8 * sum(each.nbytes for each in packed) / sum(each.numel() for each in packed)
    format, *options = packing.items()
    call = ", ".join([f'"{format[1]}"', *(f"{name}={value}" for name, value in options)])
    error, result = report.largest_relative_error, perplexity(model.float(), windows)
    return f"| `{call}` | {bits:.2f} | {error:.1%} | {result:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="in UTF-8; its beginning is used")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=positive, default=8)
    parser.add_argument("--window-tokens", type=positive, default=512)
    arguments = parser.parse_args()
    if arguments.window_tokens < 2:
        parser.error("expected at least 2 as --window-tokens")

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(arguments.text.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids
    tokens = arguments.windows * arguments.window_tokens
    if ids.numel() < tokens:
        parser.error(f"expected a text of at least {tokens} tokens, got {ids.numel()}")
    windows = ids[0, :tokens].view(arguments.windows, -1)
    stock = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)

    print("| Packed as | Bits a weight | Largest relative error | Perplexity |\n|---|---|---|---|")
    print(f"| not packed | 16 | | {perplexity(copy.deepcopy(stock).float(), windows):.2f} |")
    for packing in PACKINGS:
        print(table_row(stock, windows, packing), flush=True)


if __name__ == "__main__":
    main()
