"""Times a forward and backward pass of Llama-3.1-8B's layers, stock against accelerated.

python -m bench.training
python -m bench.training --layers 2 --tokens 1024
"""

import functools
from collections.abc import Callable

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from bench import command
from bench.model import show
from bench.model_cases import Model, Row, alternating, load_models, peak_mb, wall_seconds
from torch_ops import nn

PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
CHECKPOINTING: dict[str, dict[str, object] | None] = {
    "no": None,
    "full": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, PRODUCTS),
    },
}


def step(model: Model, x: Tensor) -> None:
    """Without the embedding, the head and an optimiser, which would dilute a difference."""
    model.model(inputs_embeds=x, use_cache=False).last_hidden_state.backward(x.detach())
    model.zero_grad()
    x.grad = None


def main() -> None:
    parser = command.new_parser(__doc__, "training", rounds=41)
    parser.add_argument("--layers", type=command.positive, default=4)
    parser.add_argument("--tokens", type=command.positive, default=4096)
    arguments = command.start(parser)
    models = load_models(None, arguments.layers)
    width = models["stock"].config.hidden_size
    x = torch.randn(1, arguments.tokens, width, device="cuda", dtype=torch.bfloat16)
    x.requires_grad_()

    def race(measure: Callable[[Callable[[], object]], float], rounds: int) -> dict[str, float]:
        steps = {name: functools.partial(step, model, x) for name, model in models.items()}
        return alternating({k: functools.partial(measure, v) for k, v in steps.items()}, rounds)

    def measure(case: str) -> list[Row]:
        peaks = race(peak_mb, rounds=3)  # It also warms up.
        ms = {name: 1e3 * each for name, each in race(wall_seconds, arguments.rounds).items()}
        return show([Row(case, "ms", **ms), Row(case, "peak MB", **peaks)])

    print(f"{'':47}{'stock':>10}{'ours':>10}{'gain':>10}")
    rows = []
    for kind, options in CHECKPOINTING.items():
        for model in models.values():
            model.train()
            if options:
                model.gradient_checkpointing_enable(options)
        rows += measure(f"{kind} checkpointing")
    for model in models.values():
        model.gradient_checkpointing_disable()
    nn.accelerate(models["ours"], batch_invariant=True)
    rows += measure("batch-invariant")
    command.write_results(
        arguments.out,
        (row.rounded() for row in rows),
        f"transformers {transformers.__version__}",
        f"{arguments.layers} layers of Llama-3.1-8B with random weights",
        f"{arguments.tokens} tokens",
        "bfloat16",
    )


if __name__ == "__main__":
    main()
