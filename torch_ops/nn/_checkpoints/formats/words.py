"""Unsigned codes in int32 words along the last dimension, with the first in the lowest bits."""

import torch
from torch import Tensor

from torch_ops.packing._chunks import padded
from torch_ops.packing._codes import join_nibbles, split_nibbles


def count_words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def from_words(words: Tensor, bits: int, count: int) -> Tensor:
    """One code to a byte."""
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return (split_nibbles(data) if bits == 4 else data)[:, :count]


def to_words(codes: Tensor, bits: int) -> Tensor:
    data = padded(join_nibbles(codes) if bits == 4 else codes, columns=4)
    return data.contiguous().flatten().view(torch.int32).view(len(codes), -1)
