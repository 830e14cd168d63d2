"""nn.generate alone, by the wall clock, in each format: by default on a random Llama-3.1-8B.

python -m bench.generate
python -m bench.generate --architecture gpt-oss-20b --formats mxfp4-experts --reload

Only the first format's first call also pays for loading the libraries' kernels.
"""

import argparse
import functools
import gc
import statistics
import tempfile
import time

import torch
import transformers

from bench import command
from bench.model_cases import (
    ARCHITECTURES,
    FORMATS,
    Model,
    in_format,
    load_model,
    our_generate,
    wall_seconds,
)
from torch_ops import nn
from torch_ops.nn._decoding.network import describe
from torch_ops.nn._decoding.step import cache_bytes


def measure(model: Model, batch: int, arguments: argparse.Namespace) -> dict[str, float]:
    tokens = torch.randint(model.config.vocab_size, (batch, arguments.prompt), device="cuda")
    run = functools.partial(our_generate, model, tokens, arguments.new)
    needed = cache_bytes(describe(model), batch, arguments.prompt + arguments.new)
    before = torch.cuda.memory_allocated()
    forget_peaks()
    first = wall_seconds(run)
    later = statistics.median(wall_seconds(run) for _ in range(arguments.rounds))
    peak = torch.cuda.max_memory_allocated()
    ends_at_once = functools.partial(run, max_time=0.0)  # Its one step is already queued then.
    return {
        "tokens_a_second": batch * arguments.new / later,
        "first_call_extra_s": first - later,
        "prefill_and_one_step_ms": 1e3 * wall_seconds(ends_at_once),
        "mb_beyond_weights_and_cache": (peak - before - needed) / 1e6,
        "peak_gb": torch.cuda.max_memory_reserved() / 1e9,
    }


def forget_peaks() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = command.new_parser(__doc__, "generate", rounds=2)
    parser.add_argument("--checkpoint", help="a name on the hub or a folder")
    parser.add_argument("--architecture", choices=ARCHITECTURES, default="Llama-3.1-8B")
    parser.add_argument(
        "--reload", action="store_true", help="save it, and run what from_pretrained loads"
    )
    parser.add_argument("--layers", type=command.positive, help="keep only this many")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:3])
    parser.add_argument("--batch", nargs="+", type=command.positive, default=[1])
    parser.add_argument("--prompt", type=command.positive, default=128, help="tokens")
    parser.add_argument("--new", type=command.positive, default=256, help="tokens to generate")
    arguments = command.start(parser)
    rows = []
    for format in arguments.formats:
        model = load_model(arguments.checkpoint, arguments.layers, arguments.architecture)
        in_format(model, format)
        loading = {}
        if arguments.reload:
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                del model
                forget_peaks()
                start = time.perf_counter()
                model = nn.from_pretrained(folder, device_map="cuda")
                model.generation_config.eos_token_id = None
            loading = {
                "loading_s": time.perf_counter() - start,
                "loading_peak_gb": torch.cuda.max_memory_reserved() / 1e9,
            }
        for batch in arguments.batch:
            figures = command.rounded(loading | measure(model, batch, arguments))
            rows.append({"format": format, "batch": batch, **figures})
            print(rows[-1], flush=True)
        del model
    command.write_results(
        arguments.out,
        rows,
        f"transformers {transformers.__version__}",
        arguments.checkpoint or f"{arguments.architecture} with random weights",
        *([f"{arguments.layers} layers"] if arguments.layers else []),
        f"{arguments.prompt} + {arguments.new} tokens",
    )


if __name__ == "__main__":
    main()
