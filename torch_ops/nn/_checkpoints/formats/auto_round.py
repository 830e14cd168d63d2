"""auto-round's own `quant_method`: GPTQ's or AWQ's tensors, with settings under other names."""

import re
from typing import Any

from torch_ops.nn._checkpoints.formats.awq import Awq
from torch_ops.nn._checkpoints.formats.gptq import Gptq
from torch_ops.nn._checkpoints.formats.layer_format import Layer, LayerFormat, require_one_of

_GPTQ_VERSIONS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
}
_AWQ = "auto_round:auto_awq"


def auto_round_format(settings: dict[str, Any]) -> type[LayerFormat]:
    packing = settings.get("packing_format")
    require_one_of("auto-round's packing_format", packing, *_GPTQ_VERSIONS, _AWQ)
    _check_numbers(settings)
    return _InAwq if packing == _AWQ else _InGptq


class _InGptq(Gptq):
    def __init__(self, settings: dict[str, Any], layer: Layer) -> None:
        version = _GPTQ_VERSIONS[settings["packing_format"]]
        super().__init__(_own(settings, layer) | {"checkpoint_format": version}, layer)


class _InAwq(Awq):
    def __init__(self, settings: dict[str, Any], layer: Layer) -> None:
        own = _own(settings, layer)
        self.check(own)
        super().__init__(own, layer)


def _own(settings: dict[str, Any], layer: Layer) -> dict[str, Any]:
    """The settings for this layer: `extra_config` overrides them, by name or by pattern."""
    extras = settings.get("extra_config") or {}
    named = [name for name in layer.names if name in extras]
    matches = named or [key for key in extras if any(re.search(key, n) for n in layer.names)]
    overrides = extras[matches[0]] if matches else {}
    own = settings | {key: value for key, value in overrides.items() if value is not None}
    _check_numbers(own)
    return own


def _check_numbers(settings: dict[str, Any]) -> None:
    kind = settings.get("data_type", "int")
    require_one_of("auto-round's data_type", kind, "int", "int_sym", "int_asym")
    require_one_of("auto-round's act_bits", settings.get("act_bits") or 16, 16, 32)
