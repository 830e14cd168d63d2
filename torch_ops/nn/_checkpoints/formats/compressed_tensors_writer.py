"""Lossy weights as compressed-tensors stores them."""

import math
import re
import warnings
from typing import Any

import torch
from torch import Tensor

from torch_ops.nn._checkpoints.formats.compressed_tensors import IN_NIBBLES, IN_WORDS
from torch_ops.nn._checkpoints.formats.words import to_words
from torch_ops.packing import PackedWeight
from torch_ops.packing._codes import Codes, join_nibbles, to_tensors
from torch_ops.packing._scheme import SMALLEST_GROUP, WHOLE
from torch_ops.packing._shards import regrouped

_STORAGES = {"fp8": "float-quantized", "int8": IN_WORDS, "int4": IN_WORDS, "mxfp4": IN_NIBBLES}

Group = dict[str, Any]  # A config group, without its targets.


def stored(weight: PackedWeight, quantize_x: bool) -> tuple[dict[str, Tensor], Group]:
    """The layer's tensors, on the CPU, and its scheme."""
    plain = describable(weight)
    return tensors_of(plain), group_of(plain, quantize_x)


def describable(weight: PackedWeight) -> Codes:
    """The weight's codes, regrouped so that compressed-tensors can describe them."""
    plain = weight._contents.decode()
    assert isinstance(plain, Codes)
    plain = _in_whole_groups(plain)
    scheme, k = plain.scheme, plain.codes.shape[-1]
    is_ragged = scheme.group_rows == 1 and k % scheme.group_columns
    if is_ragged or plain.group_indices is not None:
        warnings.warn(
            f"save_pretrained: a weight has {'a short last group' if is_ragged else 'desc_act'}. "
            "torch_ops reads that back, but compressed-tensors 0.21 does not.",
            stacklevel=6,
        )
    return plain


def group_of(plain: Codes, quantize_x: bool) -> Group:
    return {
        "format": _STORAGES[plain.scheme.format],
        "weights": _weight_settings(plain),
        "input_activations": _activation_settings(plain) if quantize_x else None,
    }


def tensors_of(plain: Codes) -> dict[str, Tensor]:
    """The tensors to store, on the CPU. Each has memory of its own, which safetensors needs."""
    return {name: each.contiguous().to("cpu", copy=True) for name, each in _tensors(plain).items()}


def settings(groups: dict[str, Group], dense_layers: list[str]) -> dict[str, Any]:
    """The `quantization_config`, from each packed layer's scheme."""
    distinct = [*{repr(group): group for group in groups.values()}.values()]

    def targets(group: Group) -> list[str]:
        own = [name for name, each in groups.items() if each == group]
        if len(distinct) == 1:
            return ["Linear"]
        # transformers takes the first pattern with "experts" in it for the routed experts' group.
        return [f"re:{re.escape(name)}$" if "experts" in name.split(".") else name for name in own]

    storages = {group["format"] for group in distinct}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": {"targets": targets(group), **group}
            for index, group in enumerate(distinct)
        },
        "ignore": dense_layers,
    }


def _in_whole_groups(plain: Codes) -> Codes:
    """The same values, in groups that compressed-tensors can describe."""
    scheme, k = plain.scheme, plain.codes.shape[-1]
    rows, columns = scheme.group_rows, scheme.group_columns
    if scheme.format == "mxfp4" or plain.group_indices is not None:
        return plain
    columns = WHOLE if columns >= k else columns
    is_tensor = rows == columns == WHOLE
    is_block = scheme.format == "fp8" and WHOLE not in (rows, columns)
    if scheme.has_zero_points or not (is_tensor or is_block):
        rows = 1
    plain = plain._replace(scheme=scheme._replace(group_rows=rows, group_columns=columns))
    if rows > 1 or columns == WHOLE or k % SMALLEST_GROUP:
        return plain
    return regrouped(plain, math.gcd(columns, k))  # It reads no shorter last group.


def _tensors(plain: Codes) -> dict[str, Tensor]:
    scheme = plain.scheme
    bits = 8 if scheme.format in ("fp8", "int8") else 4
    unsigned = plain._replace(scheme=scheme._replace(code_dtype=torch.uint8))
    codes, scales, zero_points = to_tensors(unsigned)
    if scheme.format == "mxfp4":
        return {"weight_packed": join_nibbles(codes), "weight_scale": scales.view(torch.uint8)}
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.float()
    tensors = {"weight_scale": scales.flatten() if scheme.group_rows == WHOLE else scales}
    if scheme.format == "fp8":
        tensors["weight"] = codes.view(torch.float8_e4m3fn)
    else:
        tensors["weight_packed"] = to_words(codes, bits)
        tensors["weight_shape"] = torch.tensor(codes.shape, device="cpu")
    if zero_points is not None:
        tensors["weight_zero_point"] = to_words(zero_points.t(), bits).t()
    if plain.group_indices is not None:
        tensors["weight_g_idx"] = plain.group_indices
    return tensors


def _weight_settings(plain: Codes) -> dict[str, Any]:
    scheme = plain.scheme
    rows, columns = scheme.group_rows, scheme.group_columns
    settings: dict[str, Any] = {
        "num_bits": 8 if scheme.format in ("fp8", "int8") else 4,
        "type": "int" if scheme.middle_code else "float",
        "symmetric": not scheme.has_zero_points,
    }
    if columns == WHOLE:
        settings["strategy"] = "tensor" if rows == WHOLE else "channel"
    elif rows == 1:
        settings |= {"strategy": "group", "group_size": columns}
    else:
        settings |= {"strategy": "block", "block_structure": [rows, columns]}
    if scheme.format == "mxfp4":
        settings["scale_dtype"] = "torch.uint8"
    if plain.group_indices is not None:
        settings["actorder"] = "group"
    return settings


def _activation_settings(plain: Codes) -> dict[str, Any]:
    """`quantize_x` in the terms of compressed-tensors."""
    has_groups = plain.scheme.group_columns != WHOLE
    scales = {"strategy": "group", "group_size": 128} if has_groups else {"strategy": "token"}
    return {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True, **scales}
