"""RoPE's (cos, sin) for each position, from the model's own rotary module."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Every call has this many positions, so that the bits cannot depend on the table's length.
_POSITIONS_A_CALL = 4096


class Rope(NamedTuple):
    module: Any
    arguments: tuple[str, ...]  # The layer type, if the module has frequencies for each.
    pairs: int
    most_tokens: int | None  # Beyond this length the frequencies change.


def rope_of(module: Any, layer_type: str | None) -> Rope:
    parameters = module.config.rope_parameters
    kind, frequencies = module.rope_type, "inv_freq"
    if layer_type:
        parameters, kind = parameters[layer_type], kind[layer_type]
        frequencies = f"{layer_type}_inv_freq"
    most_tokens = None
    if "dynamic" in kind:
        most_tokens = module.original_max_seq_len
    elif kind == "longrope":
        most_tokens = parameters["original_max_position_embeddings"]
    arguments = (layer_type,) if layer_type else ()
    return Rope(module, arguments, len(getattr(module, frequencies)), most_tokens)


def fill_table(rope: Rope, table: Tensor) -> None:
    """``table`` is ``[positions, pairs, 2]`` in float32, which the module takes as its dtype."""
    for start in range(0, len(table), _POSITIONS_A_CALL):
        part = table[start : start + _POSITIONS_A_CALL]
        positions = torch.arange(start, start + _POSITIONS_A_CALL, device=table.device)
        cos_and_sin = rope.module(
            table, positions.clamp_(max=len(table) - 1)[None], *rope.arguments
        )
        torch.stack([each[0, : len(part), : rope.pairs] for each in cos_and_sin], -1, out=part)
