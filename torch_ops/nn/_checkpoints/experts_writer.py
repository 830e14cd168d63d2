"""Lossy stacks of experts' weights, as `save_pretrained` writes them."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

from torch_ops.nn._checkpoints.formats import compressed_tensors_writer as writer
from torch_ops.nn._checkpoints.stored_experts import PART_NAMES
from torch_ops.packing import PackedWeight
from torch_ops.packing._codes import Codes
from torch_ops.packing._scheme import SMALLEST_GROUP
from torch_ops.packing._shards import unstacked

# Each matrix's tensors, by its name and theirs.
Matrices = dict[str, dict[str, Tensor]]


def stored(model: Any, name: str, stack: PackedWeight) -> tuple[Matrices, writer.Group]:
    """In compressed-tensors: one by one if transformers reads this family's so, or else whole."""
    module, _, attribute = name.rpartition(".")
    plain = writer.describable(stack)
    parts = _part_names(model, attribute)
    if parts is None:
        warnings.warn(
            "save_pretrained: torch_ops reads this family's packed experts back, but transformers "
            "alone does not.",
            stacklevel=5,
        )
    matrices = unstacked(plain, len(parts or [name]))
    group = writer.group_of(matrices[0][0], quantize_x=False)
    if parts is None:
        return {name: _whole(name, [each for (each,) in matrices])}, group
    named = {
        f"{module}.{expert}.{part}": matrix
        for expert, own in enumerate(matrices)
        for part, matrix in zip(parts, own, strict=True)
    }
    return {
        name: {f"{name}.{suffix}": each for suffix, each in writer.tensors_of(matrix).items()}
        for name, matrix in named.items()
    }, group


def is_as_gpt_oss(layer: Any, stack: Tensor) -> bool:
    """Whether it could be written as that model is published."""
    is_mxfp4 = isinstance(stack, PackedWeight) and stack.format == "mxfp4"
    return (
        type(layer).__name__ == "GptOssExperts"
        and is_mxfp4
        and stack.shape[1] % SMALLEST_GROUP == 0
    )


def as_gpt_oss(name: str, stack: PackedWeight) -> dict[str, Tensor]:
    tensors = writer.tensors_of(writer.describable(stack))
    blocks = tensors["weight_packed"].view(*tensors["weight_scale"].shape, -1)
    return {f"{name}_blocks": blocks, f"{name}_scales": tensors["weight_scale"]}


def _part_names(model: Any, stack: str) -> tuple[str, ...] | None:
    patterns = [each for one in get_model_conversion_mapping(model) for each in one.source_patterns]
    for names in PART_NAMES[stack]:
        if any(each.endswith(f"experts.*.{names[0]}.weight") for each in patterns):
            return names
    return None


def _whole(name: str, matrices: list[Codes]) -> dict[str, Tensor]:
    each = [*map(writer.tensors_of, matrices)]
    return {
        name + suffix.removeprefix("weight"): torch.stack([tensors[suffix] for tensors in each])
        for suffix in each[0]
    }
