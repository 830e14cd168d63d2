"""nn.from_pretrained of a 4-bit Llama-3.1-8B: its time, its memory, and the decode step afterwards.

python -m bench.load

It writes each checkpoint to a temporary folder first, which takes 16 GB at most. The values are
random, and the files are still in the page cache when they are read.
"""

import argparse
import functools
import gc
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from bench import command, step
from bench.model_cases import Model, load_model, wall_seconds
from torch_ops import nn
from torch_ops.nn._checkpoints.formats.words import to_words
from torch_ops.nn._decoding.fingerprint import memory_of

GROUP = 128


def gptq_layer(weight: Tensor, group_indices: Tensor) -> dict[str, Tensor]:
    codes, scales, _ = weight.to_codes()  # type: ignore[attr-defined]
    zero_points = torch.full_like(scales, 8 - 1, dtype=torch.uint8)
    return {
        "qweight": to_words((codes + 8).byte(), 4).t(),
        "qzeros": to_words(zero_points.t(), 4),
        "scales": scales.t().half() * 1.001,  # Like calibrated ones, too fine for bfloat16.
        "g_idx": group_indices.int(),
    }


def write_gptq(model: Model, folder: Path, desc_act: bool) -> None:
    """As after calibration, the layers that read one input have one order of its columns."""
    tensors = {}
    for key, tensor in model.state_dict().items():
        name = key.removesuffix("weight")
        if not name.endswith("proj."):
            tensors[key] = tensor.half()
            continue
        if not name.endswith(("k_proj.", "v_proj.", "up_proj.")):
            columns = (torch.randperm if desc_act else torch.arange)(tensor.shape[1])
        parts = gptq_layer(tensor, columns // GROUP)
        tensors |= {name + suffix: part.contiguous().cpu() for suffix, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": desc_act}
    config = model.config.to_dict() | {"quantization_config": settings, "dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config))


def step_ms(model: Model, rounds: int) -> float:
    settings = argparse.Namespace(context=1024, batch_invariant=False, rounds=rounds)
    return step.measure(model, None, 1, False, settings)["ours"]


def measure(name: str, load: Callable[[], Model], rounds: int) -> dict[str, object]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, models = torch.cuda.memory_reserved(), []
    seconds = wall_seconds(lambda: models.append(load()))
    weight_bytes = sum(memory_of(each).nbytes for each in models[0].parameters())
    figures = {
        "seconds": seconds,
        "weights_gb": weight_bytes / 1e9,
        "peak_gb_above": (torch.cuda.max_memory_reserved() - before - weight_bytes) / 1e9,
        "step_ms": step_ms(models[0], rounds),
    }
    print(row := {"checkpoint": name, **command.rounded(figures)}, flush=True)
    return row


def main() -> None:
    parser = command.new_parser(__doc__, "load", rounds=15)
    parser.add_argument("--layers", type=command.positive, help="keep only this many")
    arguments = command.start(parser)
    rows = []

    def add(name: str, loader: Callable[..., Model], folder: str, **options: object) -> None:
        load = functools.partial(loader, folder, device_map="cuda", **options)
        rows.append(measure(name, load, arguments.rounds))

    model = load_model(None, arguments.layers)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for name in ("bf16, stock, the process's first", "bf16, stock"):
            add(name, transformers.AutoModelForCausalLM.from_pretrained, folder)
        add('bf16, format="int4"', nn.from_pretrained, folder, format="int4")
    nn.pack(model, "int4", group_size=GROUP, progress=False)
    rows.append({"checkpoint": "none, nn.pack", "step_ms": step_ms(model, arguments.rounds)})
    print(rows[-1])
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        add("compressed-tensors", nn.from_pretrained, folder)
    for name, desc_act in (("GPTQ", False), ("GPTQ with desc_act", True)):
        with tempfile.TemporaryDirectory() as folder:
            write_gptq(model, Path(folder), desc_act)
            add(name, nn.from_pretrained, folder)
            if not desc_act:  # Its float16 scales then take float32.
                add("GPTQ in bfloat16", nn.from_pretrained, folder, dtype=torch.bfloat16)
    command.write_results(arguments.out, rows, f"transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
