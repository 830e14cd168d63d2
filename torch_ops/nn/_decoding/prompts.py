"""A batch of prompts, with their padding moved to the end."""

from typing import NamedTuple

import torch
from torch import Tensor


class Prompts(NamedTuple):
    """Causal attention never looks ahead, so padding at the end needs no mask."""

    input_ids: Tensor  # [B, max(lengths)]
    lengths: list[int]


def compact(input_ids: Tensor, attention_mask: Tensor | None, device: torch.device) -> Prompts:
    input_ids = input_ids.to(device)
    batch_size, width = input_ids.shape
    if attention_mask is None:
        return Prompts(input_ids, [width] * batch_size)
    is_padding = attention_mask.to(device) == 0
    lengths = [width - count for count in is_padding.sum(1).tolist()]
    if min(lengths) < width:
        order = is_padding.byte().argsort(dim=1, stable=True)[:, : max(lengths)]
        input_ids = input_ids.masked_fill(is_padding, 0).gather(1, order)
    return Prompts(input_ids, lengths)
