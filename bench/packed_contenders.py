"""Who else multiplies by packed weights."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torch_ops
from torch_ops import _timing
from torch_ops.bench._measure import Contender

Layer = Callable[[Tensor], Tensor]
"""From x to the result, with a copy of the weight of its own."""


HUMMING_CONFIGS: dict[str, dict[str, Any]] = {
    "fp8": {"dtype": "float8e4m3"},
    "int4": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


def contender(layers: list[Layer], value: Tensor, tolerance: float) -> Contender:
    return Contender(lambda x, layer: layer(x), [[each] for each in layers], tolerance, [value])


def scaled_mm(weight: torch_ops.PackedWeight) -> list[Layer]:
    """It gets x already quantized, so its time leaves out a kernel that ours includes."""
    codes, scales, _ = weight.to_codes()
    assert scales is not None
    row_scales = scales.view(1, -1)

    @functools.lru_cache(1)
    def quantized(x: Tensor) -> tuple[Tensor, Tensor]:
        token_scales = x.float().abs().amax(1, keepdim=True) / 448
        return (x / token_scales).to(torch.float8_e4m3fn), token_scales

    def product(codes: Tensor, x: Tensor) -> Tensor:
        x_codes, token_scales = quantized(x)
        return torch._scaled_mm(x_codes, codes.t(), token_scales, row_scales, out_dtype=x.dtype)

    return [functools.partial(product, each) for each in _timing.copies_of(codes)]


def int4pack_mm(weight: torch_ops.PackedWeight) -> list[Layer]:
    codes, scales, _ = weight.to_codes()
    assert scales is not None
    unsigned = (codes + 8).byte() if codes.dtype == torch.int8 else codes
    tiled = torch._convert_weight_to_int4pack(unsigned[:, ::2] << 4 | unsigned[:, 1::2], 8)
    groups = torch.stack([scales.t(), 0 * scales.t()], dim=-1).to(weight.dtype).contiguous()

    def product(tiled: Tensor, groups: Tensor, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x, tiled, 128, groups)

    return [functools.partial(product, each, groups.clone()) for each in _timing.copies_of(tiled)]


def has_humming() -> bool:
    return importlib.util.find_spec("humming") is not None


def humming(name: str, dense: Tensor, count: int) -> list[Layer]:
    """It rounds the dense weight in its own way."""
    from humming.layer import HummingLayer

    layer = HummingLayer(*dense.shape, dict(HUMMING_CONFIGS[name]), torch_dtype=dense.dtype).cuda()
    layer.load_from_unquantized(dense)
    layer.transform()
    layers = [copy.copy(layer) for _ in range(count)]
    for each in layers:
        each._parameters = copy.deepcopy(layer._parameters)
    return [functools.partial(each, use_pdl=True) for each in layers]
