"""Checkpoints that compressed-tensors writes and reads back."""

import sys

import torch

from tests.checkpoints.tiny_models import VOCABULARY, random_model, write_missing


def _group(preset, targets=("Linear",), **weights):
    """One of the tool's preset schemes, with changes to its weights' settings."""
    return preset, list(targets), weights


_CHANNEL = {"strategy": "channel", "group_size": None}
SETTINGS = {
    "ct-int4": {"groups": [_group("W4A16")]},
    "ct-int4-zeros": {"groups": [_group("W4A16_ASYM", group_size=64)], "one_signed_rows": True},
    "ct-int4-channel": {"groups": [_group("W4A16", **_CHANNEL)]},
    "ct-int8": {"groups": [_group("W8A16", **_CHANNEL)]},
    "ct-int8-zeros": {"groups": [_group("W4A16_ASYM", num_bits=8)], "one_signed_rows": True},
    "ct-w8a8": {"groups": [_group("W8A8")]},
    "ct-fp8-channel": {"groups": [_group("FP8_DYNAMIC")]},
    "ct-fp8-tensor": {"groups": [_group("FP8")]},
    "ct-fp8-block": {"groups": [_group("FP8_BLOCK")]},
    "ct-mxfp4": {"groups": [_group("MXFP4A16")]},
    "ct-nvfp4": {"groups": [_group("NVFP4A16")]},
    "ct-mixed": {
        "groups": [
            _group("FP8_DYNAMIC", ["re:.*self_attn.[qkv]_proj$"]),
            _group("W8A16", ["re:.*o_proj$"], **_CHANNEL),
            _group("W4A16", ["re:.*mlp.*_proj$"]),
        ],
        "ignore": ["lm_head", "model.layers.0.mlp.down_proj"],
        "model_type": "qwen2",
        "tied": True,
        "shard_size": "300KB",
    },
    "ct-head": {"groups": [_group("W4A16")], "ignore": []},
}


def write(folder, groups, ignore=("lm_head",), shard_size="1GB", **model_settings):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model = random_model(torch.bfloat16, **model_settings)
    schemes = {}
    for index, (preset, targets, weights) in enumerate(groups):
        scheme = quantization.preset_name_to_scheme(preset, targets).model_dump()
        scheme["weights"] |= weights
        schemes[f"group_{index}"] = quantization.QuantizationScheme(**scheme)
    peaks = _input_peaks(model)
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for module in modules.values():
        _calibrate(module, peaks[module])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    compressor.update_config(folder)
    return {name: _read(module) for name, module in modules.items()}


def _input_peaks(model):
    peaks = {}

    def record(module, inputs):
        peaks[module] = inputs[0].abs().max().reshape(1)

    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [module.register_forward_pre_hook(record) for module in linears]
    model(torch.randint(VOCABULARY, (1, 32)))
    for hook in hooks:
        hook.remove()
    return peaks


def _calibrate(module, input_peak):
    # The tool turns ranges into scales, but leaves finding the ranges to llmcompressor.
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight = module.quantization_scheme, module.weight.data
    rows, columns = torch.atleast_2d(module.weight_scale).shape
    blocks = weight.view(rows, weight.shape[0] // rows, columns, -1)
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.data.copy_(global_scale)
    scale, zero = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, global_scale
    )
    module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
    if not scheme.weights.symmetric:
        module.weight_zero_point.data.copy_(zero)
    if hasattr(module, "input_scale"):
        scale, _ = calculate_qparams(-input_peak, input_peak, scheme.input_activations)
        module.input_scale.data.copy_(scale)


def _read(module):
    from compressed_tensors.compressors import BaseCompressor

    scheme, tensors = module.quantization_scheme, module.state_dict()
    # The result has the scales' dtype. FP4 always gives bfloat16, which is exact for MXFP4.
    if tensors["weight_scale"].dtype == torch.bfloat16:
        tensors["weight_scale"] = tensors["weight_scale"].float()
    compressor = BaseCompressor.get_value_from_registry(scheme.format.value)
    return compressor.decompress(tensors, scheme)["weight"]


if __name__ == "__main__":
    write_missing(sys.argv[1], SETTINGS, write)
