"""Times gated_linear and linear_multi beside the unfused PyTorch, on Llama-3.1-8B's layers.

python -m bench.fused
python -m bench.fused --m 8 4096 --dtype float16
python -m bench.fused --gated 11008x4096 3584x8192 --m 256 512
"""

import torch
import torch.nn.functional as F

from bench import command
from torch_ops import linear
from torch_ops.bench._formats import DENSE
from torch_ops.bench._layer import Product
from torch_ops.bench._linear_layers import LinearLayers
from torch_ops.bench._measure import BASELINE, contenders_for, measure

GATED = (14336, 4096)
SIBLINGS = LinearLayers((4096, 1024, 1024), 4096)


def unfused(layer: LinearLayers) -> Product:
    if layer.is_gated:
        return lambda x, gate, up: F.silu(linear(x, gate)) * linear(x, up)
    return lambda x, *weights: [linear(x, each) for each in weights]


def main() -> None:
    parser = command.new_parser(__doc__, "fused", rounds=7)
    parser.add_argument(
        "--m", nargs="+", type=command.positive, default=[1, 8, 32, 128, 256, 1024, 4096]
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument(
        "--gated", nargs="+", type=command.shape, metavar="NxK", help="time only these gated layers"
    )
    arguments = command.start(parser)
    gated = [LinearLayers((n, n), k, is_gated=True) for n, k in arguments.gated or [GATED]]

    rows = []
    for layer in gated if arguments.gated else [*gated, SIBLINGS]:
        op = "gated_linear" if layer.is_gated else "linear_multi"
        contenders = contenders_for(layer, {"ours": DENSE}, getattr(torch, arguments.dtype))
        contenders["ours unfused"] = contenders[BASELINE]._replace(product=unfused(layer))
        titles = "".join(f"{title:>14}" for title in ("floor", *contenders, "torch/ours"))
        print(f"\n{op}, {layer}, microseconds\n{'M':>6}{titles}")
        for m in arguments.m:
            timing = measure(layer, contenders, m, arguments.rounds)
            us = {"floor": timing.floor_us["ours"], **timing.us}
            times = "".join(f"{each:14.1f}" for each in us.values())
            print(f"{m:6}{times}{timing.speedup('ours'):14.3f}")
            shape = {"n": layer.widths, "k": layer.k, "m": m}
            rows.append({"op": op, **shape, "us": command.rounded(us)})
    command.write_results(arguments.out, rows, arguments.dtype)


if __name__ == "__main__":
    main()
