"""One decode step of a random Llama-3.1-8B as a CUDA graph: ours against plain compiled PyTorch.

python -m bench.step
python -m bench.step --batch 1 --formats int4 --layers 8 --no-peer
"""

import argparse

import torch
import transformers

from bench import command
from bench.model_cases import FORMATS, Model, in_format, load_model
from bench.plain_step import PlainStep
from torch_ops._timing import Call, race
from torch_ops.nn._decoding.network import Network, describe
from torch_ops.nn._decoding.rotation import fill_table
from torch_ops.nn._decoding.step import Buffers, step


def filled_buffers(network: Network, batch: int, context: int) -> Buffers:
    buffers = Buffers(network, batch, context)
    for cache in buffers.caches:
        cache.normal_()
    for rope, table in zip(network.ropes, buffers.rotations, strict=True):
        fill_table(rope, table)
    buffers.tokens.random_(network.vocabulary)
    return buffers


@torch.no_grad()
def measure(
    model: Model, peer: PlainStep | None, batch: int, is_exact: bool, arguments: argparse.Namespace
) -> dict[str, float]:
    """Milliseconds, by contender. The peer always runs in bfloat16."""
    network = describe(model)
    buffers = filled_buffers(network, batch, arguments.context)

    def ours(_: int) -> None:
        buffers.lengths.fill_(arguments.context - 1)  # One kernel more than in a Decoder.
        step(network, buffers, arguments.batch_invariant)

    calls: dict[str, Call] = {"ours": ours}
    if peer:
        plain = peer.on(buffers.caches, buffers.tokens)
        calls["torch"] = lambda _: plain()
        if is_exact:
            ours(0)
            error = float((plain() - buffers.logits).norm() / buffers.logits.norm())
            if not error < 0.2:  # Rounding alone makes several percent of it, over 32 layers.
                raise SystemExit(f"Our logits differ from the peer's by {error:.0%}.")
    return {name: round(us / 1e3, 3) for name, us in race(calls, 1, arguments.rounds).items()}


def parse_arguments() -> argparse.Namespace:
    parser = command.new_parser(__doc__, "step", rounds=5)
    parser.add_argument("--batch", nargs="+", type=command.positive, default=[1, 16, 64])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:3])
    parser.add_argument("--layers", type=command.positive, help="keep only this many")
    parser.add_argument("--context", type=command.positive, default=1024, help="tokens")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--no-peer", action="store_true", help="saves the time to compile it")
    return command.start(parser)


def main() -> None:
    arguments = parse_arguments()
    print(f"{'format':15}{'batch':>6}{'ours, ms':>10}{'torch, ms':>11}{'torch/ours':>12}")
    rows, peer = [], None
    for format in arguments.formats:
        model = load_model(None, arguments.layers)
        if not (peer or arguments.no_peer):
            peer = PlainStep(model)  # Every load draws the same weights.
        in_format(model, format)
        for batch in arguments.batch:
            ms = measure(model, peer, batch, format in ("bf16", "lossless"), arguments)
            rows.append({"format": format, "batch": batch, "ms": ms})
            versus = f"{ms['torch']:11.3f}{ms['torch'] / ms['ours']:12.3f}" if peer else ""
            print(f"{format:15}{batch:6}{ms['ours']:10.3f}{versus}", flush=True)
        del model
    command.write_results(
        arguments.out,
        rows,
        f"transformers {transformers.__version__}",
        "Llama-3.1-8B with random weights",
        *([f"{arguments.layers} layers"] if arguments.layers else []),
        f"{arguments.context} tokens of context",
        *(["batch-invariant"] if arguments.batch_invariant else []),
    )


if __name__ == "__main__":
    main()
