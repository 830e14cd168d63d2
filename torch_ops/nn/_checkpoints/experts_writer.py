"""Lossy stacks of experts' weights, as `save_pretrained` writes them."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

from torch_ops.nn._checkpoints.formats import compressed_tensors_writer as writer
from torch_ops.nn._checkpoints.stored_experts import PART_NAMES
from torch_ops.nn._checkpoints.stored_layers import name_finder
from torch_ops.packing import PackedWeight
from torch_ops.packing._codes import Codes
from torch_ops.packing._scheme import SMALLEST_GROUP
from torch_ops.packing._shards import unstacked


class WrittenStack(NamedTuple):
    matrices: dict[str, dict[str, Tensor]]  # By matrix name, and then by tensor name.
    group: writer.Group
    suits_transformers: bool


def stored(model: Any, name: str, stack: PackedWeight) -> WrittenStack:
    """The stack as compressed-tensors: expert by expert if transformers reads it so, or whole."""
    plain = writer.describable(stack)
    parts = _part_names(model, name)
    matrices = unstacked(plain, len(parts or [name]))
    group = writer.group_of(matrices[0][0], quantize_x=False)
    if parts is None:
        return WrittenStack({name: _whole(name, [each for (each,) in matrices])}, group, False)
    named = {
        f"{name.rpartition('.')[0]}.{expert}.{part}": matrix
        for expert, own in enumerate(matrices)
        for part, matrix in zip(parts, own, strict=True)
    }
    tensors = {
        name: {f"{name}.{suffix}": each for suffix, each in writer.tensors_of(matrix).items()}
        for name, matrix in named.items()
    }
    has_blocks = group["weights"]["strategy"] == "block"
    return WrittenStack(tensors, group, not (plain.scheme.has_zero_points or has_blocks))


def warn_unless_transformers_reads(stacks: list[WrittenStack]) -> None:
    """transformers decodes all of a model's experts with the settings of one config group."""
    if not all(each.suits_transformers and each.group == stacks[0].group for each in stacks):
        warnings.warn(
            "save_pretrained: load these packed experts with torch_ops.nn.from_pretrained. "
            "transformers alone would fail on them, or load wrong values.",
            stacklevel=5,
        )


def is_as_gpt_oss(layer: Any, stack: Tensor) -> bool:
    """Whether the stack can be written in the MXFP4 layout in which gpt-oss is published."""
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
    """The names of the matrices that transformers merges into this stack on loading, if any."""
    module, _, attribute = stack.rpartition(".")
    in_model = name_finder(model, get_model_conversion_mapping(model))
    for names in PART_NAMES[attribute]:
        if in_model(f"{module}.0.{names[0]}.weight")[0] == stack:
            return names
    return None


def _whole(name: str, matrices: list[Codes]) -> dict[str, Tensor]:
    each = [*map(writer.tensors_of, matrices)]
    return {
        name + suffix.removeprefix("weight"): torch.stack([tensors[suffix] for tensors in each])
        for suffix in each[0]
    }
