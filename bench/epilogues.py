"""Times what an epilogue adds to a large product, fused by us and as PyTorch's separate kernels.

python -m bench.epilogues
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import command
from bench.accuracy import TOLERANCE, worst_error
from torch_ops import linear, tuning
from torch_ops._timing import Call, race


def unfused(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    y = F.linear(x, weight, bias)
    y = getattr(F, activation)(y) if activation else y
    return y if residual is None else y + residual


def call_of(product: Callable[..., Tensor], x: Tensor, weights: Tensor, **options: object) -> Call:
    return lambda index: product(x, weights[index], **options)


def widened(options: dict[str, Any]) -> dict[str, Any]:
    return {k: v.double() if isinstance(v, Tensor) else v for k, v in options.items()}


def main() -> None:
    parser = command.new_parser(__doc__, "epilogues", rounds=30)
    parser.add_argument("--size", type=command.positive, default=4096, help="M, N and K")
    arguments = command.start(parser)
    size, draw = arguments.size, functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    x, weights, bias = draw(size, size), draw(12, size, size), draw(size)
    epilogues: dict[str, dict[str, Any]] = {
        "none": {},
        "bias and silu": {"bias": bias, "activation": "silu"},
        "bias and gelu": {"bias": bias, "activation": "gelu"},
        "residual": {"residual": draw(size, size)},
    }
    calls = {}
    for name, options in epilogues.items():
        # Our kernel, also where the planner would hand a plain product to cuBLASLt.
        plan = tuning.plans(x, weights[0], **options)[0]
        calls[f"ours, {name}"] = call_of(linear, x, weights, plan=plan, **options)
        calls[f"torch, {name}"] = call_of(unfused, x, weights, **options)
        exact = unfused(x.double(), weights[0].double(), **widened(options))
        error = worst_error(linear(x, weights[0], plan=plan, **options), exact)
        if not error <= TOLERANCE:
            sys.exit(f"ours is off by {error:.3g} with the epilogue '{name}'")
    us = race(calls, len(weights), arguments.rounds)
    for name, time in us.items():
        print(f"{name:24}{time:8.1f} us{time / us[name.split(',')[0] + ', none'] - 1:+8.1%}")
    command.write_results(arguments.out, [{"size": size, "us": command.rounded(us)}], "bfloat16")


if __name__ == "__main__":
    main()
