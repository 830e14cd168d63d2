"""compressed-tensors, which llm-compressor writes. Its config has a group for each scheme."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ops.nn._checkpoints.formats.layer_format import (
    WIDE_FLOATS,
    WORDS,
    CheckpointError,
    Expected,
    Layer,
    LayerFormat,
    integer_format,
    require_one_of,
    scheme_of,
)
from torch_ops.nn._checkpoints.formats.words import count_words, from_words
from torch_ops.packing._codes import Codes, split_nibbles
from torch_ops.packing._scheme import WHOLE, Scheme

IN_WORDS, IN_NIBBLES = "pack-quantized", "mxfp4-pack-quantized"
_STORAGES = (IN_WORDS, IN_NIBBLES, "float-quantized", "int-quantized", "naive-quantized")
_INTEGERS = (torch.int32, torch.int64)
# The values of `actorder` with which groups are scattered.
_BY_GROUP = (True, "group", "dynamic")


class CompressedTensors(LayerFormat):
    SUFFIXES = frozenset(
        {
            *("weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx"),
            *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
        }
    )

    def __init__(self, settings: dict[str, Any], layer: Layer) -> None:
        super().__init__(settings, layer)
        group = _group_of(settings, layer.names)
        weights, inputs = group["weights"], group.get("input_activations")
        self.scheme, self.storage = _scheme_of(weights), _storage_of(settings, group)
        self.bits = bits = weights["num_bits"]
        if inputs:
            kind = "fp" if inputs.get("type") == "float" else "int"
            self.activations = f"{kind}{inputs.get('num_bits', 8)}"

        n, k, scales = self.n, self.k, self.scale_shape
        is_symmetric = weights.get("symmetric", True)
        self.scheme = self.scheme._replace(has_zero_points=not is_symmetric)
        byte = torch.int8 if self.scheme.middle_code else torch.float8_e4m3fn
        self.expected = {
            "weight_scale": Expected(scales, WIDE_FLOATS),
            "weight_zero_point": Expected(scales, (byte,), is_symmetric),
            "weight_g_idx": Expected((k,), _INTEGERS, weights.get("actorder") not in _BY_GROUP),
            "weight_shape": Expected((2,), _INTEGERS, is_optional=True),
        }
        if self.storage == IN_NIBBLES:
            self.expected["weight_packed"] = Expected((n, -(-k // 2)), (torch.uint8,))
            self.expected["weight_scale"] = Expected(scales, (torch.uint8, torch.float8_e8m0fnu))
        elif self.storage == IN_WORDS:
            self.expected["weight_packed"] = Expected((n, count_words(k, bits)), WORDS)
            zero_points = layer.stored.get("weight_zero_point")
            if zero_points is not None and zero_points.dtype in WORDS:
                shape = (count_words(scales[0], bits), scales[1])
                self.expected["weight_zero_point"] = Expected(shape, WORDS)
        else:
            self.expected["weight"] = Expected((n, k), (byte,))

    @staticmethod
    def check(settings: dict[str, Any]) -> None:
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        require_one_of("sparsity_config's format", sparsity, "dense")
        if settings.get("transform_config"):
            raise CheckpointError("expected no transform_config: we cannot rotate activations")
        for group in _groups_of(settings):
            _storage_of(settings, group)
            _scheme_of(group["weights"])

    def codes(self, tensors: Mapping[str, Tensor]) -> Codes:
        shape = tensors.get("weight_shape")
        if shape is not None and shape.tolist() != [self.n, self.k]:
            raise ValueError(f"expected a weight_shape of {[self.n, self.k]}, got {shape.tolist()}")
        zero_points = tensors.get("weight_zero_point")
        if self.storage == IN_NIBBLES:
            codes = split_nibbles(tensors["weight_packed"])[:, : self.k]
        elif self.storage == IN_WORDS:
            codes = from_words(tensors["weight_packed"], self.bits, self.k)
            if zero_points is not None and zero_points.dtype in WORDS:
                zero_points = from_words(zero_points.t(), self.bits, self.scale_shape[0]).t()
            elif zero_points is not None:
                zero_points = zero_points.int() + self.scheme.middle_code
        else:
            codes = tensors["weight"]
        group_indices = tensors.get("weight_g_idx")
        if group_indices is not None and (group_indices == -1).all():  # Never filled in.
            group_indices = None
        return self._codes(codes, tensors["weight_scale"], zero_points, group_indices)


def _groups_of(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (settings.get("config_groups") or {}).items()
    for name, group in groups:
        if not isinstance(group, dict):
            raise CheckpointError(f"expected the settings of the config group {name}, got {group}")
    return [group for _, group in groups if group.get("weights")]


def _group_of(settings: dict[str, Any], names: tuple[str, str]) -> dict[str, Any]:
    """The layer's config group: the one with its name, else a matching pattern, else its class."""
    groups = _groups_of(settings)
    by_target = {target: group for group in groups for target in group.get("targets", ())}
    patterns = sorted(target for target in by_target if target.startswith("re:"))
    matches = [each for each in patterns if any(re.match(each[3:], name) for name in names)]
    for target in (*names, *matches, "Linear"):
        if target in by_target:
            return by_target[target]
    raise CheckpointError("no config group has it among its targets")


def _storage_of(settings: dict[str, Any], group: dict[str, Any]) -> str:
    storage: str = group.get("format") or settings.get("format", "")
    require_one_of("compressed-tensors' format", storage, *_STORAGES)
    weights = group["weights"]
    kind, bits = weights.get("type", "int"), weights.get("num_bits")
    is_mxfp4 = kind == "float" and bits == 4
    if (storage == IN_NIBBLES) != is_mxfp4 or (storage == IN_WORDS and kind == "float"):
        raise CheckpointError(f"the format {storage!r} cannot hold {bits}-bit {kind} weights")
    return storage


def _scheme_of(weights: dict[str, Any]) -> Scheme:
    kind, bits = weights.get("type", "int"), weights.get("num_bits")
    require_one_of("the weights' type", kind, "int", "float")
    format = integer_format(bits)
    if kind == "float":
        format = "fp8" if bits == 8 else "mxfp4"
    size = weights.get("group_size")
    sizes = {
        "tensor": (WHOLE, WHOLE),
        "channel": (1, WHOLE),
        "group": (1, size),
        "block": weights.get("block_structure") or (None, None),
    }
    strategy = weights.get("strategy") or ("tensor" if size is None else "group")
    require_one_of("the weights' strategy", strategy, *sizes)
    rows, columns = sizes[strategy]
    return scheme_of(format, columns, rows)
