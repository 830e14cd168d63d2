"""A whole mixture-of-experts layer beside transformers' grouped_mm and the floor, in a CUDA graph.

python -m bench.experts
python -m bench.experts --layers gpt-oss-20b --formats mxfp4 --random 20

The routing differs from call to call. transformers' weights are always in bfloat16.
"""

import argparse
import itertools
import random
import statistics
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward

import torch_ops
from bench import command
from bench.expert_layers import SHAPES, Shape
from bench.packed_contenders import SCHEMES
from torch_ops import _timing

FORMATS = ["bf16", *(name for name, scheme in SCHEMES.items() if not scheme.quantize_x)]
# A chain goes round this many bytes of layers, so that L2 holds little of the next one.
CHAIN_BYTES = 2e9
CHAIN_US = 1500


def gate(sums: Tensor) -> Tensor:
    first, second = sums.chunk(2, -1)
    return F.silu(first) * second


def as_module(stacks: Sequence[Tensor]) -> Any:  # noqa: ANN401
    flags = {"has_gate": True, "has_bias": False, "is_transposed": False}
    weights = {"gate_up_proj": stacks[0], "down_proj": stacks[1]}
    return SimpleNamespace(num_experts=len(stacks[0]), _apply_gate=gate, **weights, **flags)


def check(x: Tensor, stacks: Sequence[Tensor], indices: Tensor, weights: Tensor) -> None:
    """On the last token, against float64."""
    exact = torch.zeros_like(x[-1], dtype=torch.float64)
    for expert, weight in zip(indices[-1].tolist(), weights[-1].tolist(), strict=True):
        gate_up, down = (
            one.unpack(torch.float64) if isinstance(one, torch_ops.PackedWeight) else one.double()
            for one in (each[expert] for each in stacks)
        )
        exact += weight * (down @ gate(gate_up @ x[-1].double()))
    result = torch_ops.experts(x, stacks[0], stacks[1], indices, weights)[-1]
    if not (error := float((result - exact).norm() / exact.norm())) < 0.01:
        raise SystemExit(f"ours is off by {error:.3g} at {len(x)} tokens")


def copies_of(stacks: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    count = int(CHAIN_BYTES / sum(each.nbytes for each in stacks))
    return [stacks, *([each.clone() for each in stacks] for _ in range(count))]


def measure(
    shape: Shape,
    layers: dict[str, list[Sequence[Tensor]]],
    tokens: int,
    is_skewed: bool,
    rounds: int,
) -> dict[str, float]:
    x = torch.randn(tokens, shape.hidden, device="cuda", dtype=torch.bfloat16)
    routings = shape.routings(tokens, 32, is_skewed)
    dense_bytes = sum(each.nbytes for each in layers["bf16"][0])
    count = round(CHAIN_US / shape.floor_us(routings[0][0], dense_bytes))
    del routings[max(count, 4 if tokens <= 64 else 2) :]
    modules = [*map(as_module, layers["bf16"])]
    calls: dict[str, _timing.Call] = {
        "grouped_mm": lambda i: grouped_mm_experts_forward(
            modules[i % len(modules)], x, *routings[i]
        )
    }
    floors = {}
    for format, copies in layers.items():
        check(x, copies[0], *routings[0])

        def ours(i: int, copies: list[Sequence[Tensor]] = copies) -> Tensor:
            gate_up, down = copies[i % len(copies)]
            return torch_ops.experts(x, gate_up, down, *routings[i])

        calls[format] = ours
        stack_bytes = sum(each.nbytes for each in copies[0])
        each_us = (shape.floor_us(indices, stack_bytes) for indices, _ in routings)
        floors[f"{format} floor"] = statistics.mean(each_us)
    us = _timing.race(calls, len(routings), rounds)
    torch.cuda.empty_cache()  # The graphs' pools.
    return us | floors


def rows_of(name: str, arguments: argparse.Namespace) -> Iterator[dict[str, object]]:
    dense = SHAPES[name].stacks()
    layers = {
        format: copies_of(dense if format == "bf16" else [*map(SCHEMES[format].pack, dense)])
        for format in dict.fromkeys(["bf16", *arguments.formats])
    }
    draw = random.Random(name)
    sizes = sorted(round(4096 ** draw.random()) for _ in range(arguments.random or 0))
    for routing, tokens in itertools.product(("uniform", "skewed"), sizes or arguments.tokens):
        us = measure(SHAPES[name], layers, tokens, routing == "skewed", arguments.rounds)
        print(
            f"{name}, {routing}, {tokens} tokens:", ", ".join(f"{k} {v:.1f}" for k, v in us.items())
        )
        yield {"layer": name, "routing": routing, "tokens": tokens, "us": command.rounded(us)}


def main() -> None:
    parser = command.new_parser(__doc__, "experts", rounds=7)
    parser.add_argument("--layers", nargs="+", choices=SHAPES, default=[*SHAPES][:2])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16", "int4"])
    parser.add_argument("--tokens", nargs="+", type=command.positive, default=[1, 8, 64, 512, 4096])
    parser.add_argument("--random", type=command.positive, help="so many sizes up to 4096 instead")
    arguments = command.start(parser)
    rows = [row for name in arguments.layers for row in rows_of(name, arguments)]
    command.write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
