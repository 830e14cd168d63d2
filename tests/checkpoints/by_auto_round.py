"""AWQ, GPTQ and fine-grained FP8 checkpoints that auto-round writes and reads back."""

import gc
import json
import sys
from pathlib import Path

import torch

from tests.checkpoints.tiny_models import VOCABULARY, random_model, write_missing

_ZEROS = {"scheme": "W4A16", "sym": False, "one_signed_rows": True}
SETTINGS = {
    "awq": {"format": "auto_awq", **_ZEROS},
    "gptq": {"format": "auto_gptq", "scheme": "W4A16"},
    # It stores a zero point of 0 as 1, and reads it back so.
    "gptq-zeros": {"format": "auto_gptq", "group_size": 64, **_ZEROS},
    "gptq-int8": {"format": "auto_gptq", "scheme": "W8A16"},
    "fp8-block": {"format": "fp8", "scheme": "FP8_BLOCK", "dtype": torch.bfloat16},
    "auto-round": {
        "format": "auto_round",
        "scheme": "W4A16",
        "layer_config": {"o_proj": {"bits": 8}, "model.layers.1.mlp.up_proj": {"group_size": 32}},
    },
    "auto-round-zeros": {"format": "auto_round:gptqmodel", **_ZEROS},
    "auto-round-awq": {"format": "auto_round:auto_awq", **_ZEROS},
}


def write(folder, format, dtype=torch.float16, one_signed_rows=False, **settings):
    from auto_round import AutoRound
    from safetensors.torch import load_file

    gc.freeze()  # The tool collects garbage many times, which would take most of its time.
    model = random_model(dtype, one_signed_rows=one_signed_rows)
    # Plain rounding to nearest, which needs no data set. With amp, it casts all to bfloat16.
    amp = format.startswith("auto_round")  # Without it, its own format is written in float32.
    tool = AutoRound(
        model, _tokenizer(), iters=0, disable_opt_rtn=True, amp=amp, device_map="cpu", **settings
    )
    if format == "auto_round:auto_awq":  # It can pack this one only while it quantises.
        _, written = tool.quantize_and_save(f"{folder}-parent", format=format)
        Path(written).rename(folder)
    else:
        tool.quantize()
        tool.save_quantized(str(folder), format=format)

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    modules = {}
    for file in sorted(folder.glob("*.safetensors")):
        for key, tensor in load_file(file).items():
            module, _, leaf = key.rpartition(".")
            modules.setdefault(module, {})[leaf] = tensor
    readers = {"awq": _read_awq, "gptq": _read_gptq, "fp8": _read_fp8}
    readers["auto-round"] = _read_awq if "awq" in format else _read_gptq
    return {
        name: readers[config["quant_method"]](config | tool.layer_config.get(name, {}), **tensors)
        for name, tensors in modules.items()
        if tensors.keys() & {"qweight", "weight_scale_inv"}
    }


def _tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, unk_token="t0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))


def _read_awq(config, qweight, qzeros, scales):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    return dequantize_gemm(qweight, qzeros, scales.float(), config["bits"], config["group_size"]).T


def _read_gptq(config, g_idx=None, **tensors):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    reader = qlinear_torch if "gptqmodel" in config.get("packing_format", "") else qlinear_torch_zp
    k, n = len(tensors["qweight"]) * 32 // config["bits"], tensors["scales"].shape[1]
    # Given g_idx, this reader fails where N > K. The groups are in order, so it needs none.
    assert g_idx is None or torch.equal(g_idx, torch.arange(k) // config["group_size"])
    layer = reader.QuantLinear(config["bits"], config["group_size"], k, n, bias=False)
    layer.load_state_dict(tensors)
    # It dequantises only inside forward. A product with the identity is exact.
    return layer.float()(torch.eye(k)).T


def _read_fp8(config, weight, weight_scale_inv):
    # auto-round's own reader rounds the scales to bfloat16. This one, which it patches, does not.
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(weight, weight_scale_inv, torch.float32)


if __name__ == "__main__":
    write_missing(sys.argv[1], SETTINGS, write)
