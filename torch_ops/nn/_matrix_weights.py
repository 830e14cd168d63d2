"""Counts a model's matrix weights: those that a forward pass multiplies by, and so reads whole."""

import collections
import math
from collections.abc import Collection, Iterator

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

_LOOKUP_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def matrix_weights(model: Module, multiplied: Collection[Module]) -> dict[str, int]:
    """The number in each module that holds any. A weight counts for each layer that uses it, and
    a lazy one as 0. A lookup table counts only if it is ``multiplied`` by, as a tied head is."""
    counts: dict[str, int] = collections.defaultdict(int)
    for name, module in model.named_modules():
        if isinstance(module, _LOOKUP_TABLES) and module not in multiplied:
            continue
        for count in _own_matrices(module):
            # A parametrised layer's weight lies in a module beneath it.
            counts[f".{name}".partition(".parametrizations.")[0][1:]] += count
    return dict(counts)


def _own_matrices(module: Module) -> Iterator[int]:
    parameters = [*module.parameters(recurse=False)]
    sizes = [getattr(module, name, None) for name in ("in_features", "out_features")]
    is_leaf = not module._modules or "_packed_params" in module._modules
    if is_leaf and all(isinstance(size, int) for size in sizes):
        # A quantised layer may pack its weight into buffers of any shape.
        yield math.prod(size for size in sizes if size is not None)
        return
    for parameter in parameters:
        if is_lazy(parameter):
            yield 0
        elif sum(size > 1 for size in parameter.shape) >= 2:
            yield parameter.numel()
