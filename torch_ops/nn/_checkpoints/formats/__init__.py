"""How each tool stores a quantised linear layer."""

from typing import Any

from torch_ops.nn._checkpoints.formats.auto_round import auto_round_format
from torch_ops.nn._checkpoints.formats.awq import Awq
from torch_ops.nn._checkpoints.formats.compressed_tensors import CompressedTensors
from torch_ops.nn._checkpoints.formats.float8 import Float8
from torch_ops.nn._checkpoints.formats.gptq import Gptq
from torch_ops.nn._checkpoints.formats.layer_format import (
    LayerFormat,
    reading_settings,
    require_one_of,
)
from torch_ops.nn._checkpoints.formats.mxfp4 import MxFloat4

_BY_METHOD: dict[str, type[LayerFormat]] = {
    "compressed-tensors": CompressedTensors,
    "awq": Awq,
    "gptq": Gptq,
    "fp8": Float8,
    "mxfp4": MxFloat4,
}


@reading_settings()
def format_of(settings: dict[str, Any]) -> type[LayerFormat]:
    """The format that a checkpoint's `quantization_config` names. Raises if we cannot run it."""
    method = settings.get("quant_method", "")
    require_one_of("quant_method", method, *_BY_METHOD, "auto-round")
    for key in ("rotation_config", "spinquant_config"):  # auto-round's, in whichever format.
        require_one_of(key, settings.get(key) or None, None)
    format = auto_round_format(settings) if method == "auto-round" else _BY_METHOD[method]
    format.check(settings)
    return format
