"""What nn.from_pretrained cannot read gets an error that names the scheme, tensor or file."""

import json
import re
import shutil

import pytest
import torch

from tests.checkpoints.writers import checkpoint
from torch_ops import nn

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

LAYER = "model.layers.0.mlp.down_proj"
ONE_OF_EACH = ["ct-int4-zeros", "ct-fp8-channel", "ct-mxfp4", "awq", "gptq-desc-act", "fp8-block"]


def edited(name, folder, tensors=None, settings=None):
    """A copy, after each function has changed the tensors or the quantization_config in place."""
    stored = safetensors.load_file(checkpoint(name) / "model.safetensors")
    config = json.loads((checkpoint(name) / "config.json").read_text())
    for edit, target in ((tensors, stored), (settings, config["quantization_config"])):
        if edit:
            edit(target)
    safetensors.save_file(
        {k: v.contiguous() for k, v in stored.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_refused(folder, message, **options):
    with pytest.raises(nn.CheckpointError, match=re.escape(message)):
        nn.from_pretrained(folder, **options)


def needed_keys(name):
    keys = safetensors.load_file(checkpoint(name) / "model.safetensors")
    own = [key for key in keys if key.startswith(LAYER) and not key.endswith("weight_shape")]
    return [*own, "model.norm.weight"]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_missing_tensor(name, tmp_path):
    for key in needed_keys(name):
        assert_refused(edited(name, tmp_path, lambda t, key=key: t.pop(key)), f"lacks {key}")


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_misshapen_tensor(name, tmp_path):
    for key in needed_keys(name):
        folder = edited(name, tmp_path, lambda t, key=key: t.update({key: t[key][1:]}))
        assert_refused(folder, f"expected {key} of shape")


def test_a_whole_missing_layer(tmp_path):
    def drop(tensors):
        for key in [key for key in tensors if key.startswith(LAYER)]:
            del tensors[key]

    assert_refused(edited("awq", tmp_path, drop), f"lacks {LAYER}.weight")


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("awq", "qweight", torch.Tensor.long, "qweight of shape [384, 32] in torch.int32"),
        ("awq", "scales", lambda t: t / 0, "down_proj: PackedWeight.from_codes: expected finite"),
        ("ct-fp8-channel", "weight", lambda t: t.to(torch.float8_e5m2), "in torch.float8_e5m2"),
        ("ct-int4", "weight_shape", lambda t: t - 1, "weight_shape of [256, 384], got [255, 383]"),
        ("gptq-desc-act", "g_idx", torch.zeros_like, "give each group 64 columns"),
    ],
)
def test_a_tensor_with_wrong_values(name, suffix, change, message, tmp_path):
    key = f"{LAYER}.{suffix}"
    assert_refused(edited(name, tmp_path, lambda t: t.update({key: change(t[key])})), message)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{LAYER}.pre_quant_scale", torch.ones(384), "is no part of its format"),
        (f"{LAYER}.bias", torch.ones(256), "is not zero"),
        ("model.layers.0.mlp.act_fn.scales", torch.ones(384), "is quantised, but"),
        ("model.embed_tokens.weight", torch.ones(128, 256, dtype=torch.int8), "is quantised, but"),
    ],
)
def test_a_tensor_that_would_be_dropped_or_misread(key, tensor, message, tmp_path):
    assert_refused(edited("awq", tmp_path, lambda t: t.update({key: tensor})), f"{key} {message}")


def test_a_bias_of_zeros_is_dropped(tmp_path):
    folder = edited("gptq", tmp_path, lambda t: t.update({f"{LAYER}.bias": torch.zeros(256)}))
    assert nn.from_pretrained(folder).get_submodule(LAYER).bias is None


def weights_of(settings):
    return settings["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("ct-nvfp4", None, "got 'nvfp4-pack-quantized'"),
        ("awq", lambda s: s.update(quant_method="bitsandbytes"), "got 'bitsandbytes'"),
        ("awq", lambda s: s.update(version="gemv"), "as AWQ's version, got 'gemv'"),
        ("gptq", lambda s: s.update(bits=3), "number of bits, got 3"),
        ("gptq", lambda s: s.update(checkpoint_format="marlin"), "got 'marlin'"),
        ("gptq", lambda s: s.update(group_size=16), "multiple of 32 columns, got 16"),
        ("gptq", lambda s: s.update(rotation_config={"block_size": 32}), "as rotation_config"),
        ("auto-round", lambda s: s.update(data_type="mx_fp"), "got 'mx_fp'"),
        ("auto-round", lambda s: s.update(packing_format="mlx"), "got 'mlx'"),
        ("fp8-block", lambda s: s.update(fmt="e5m2"), "got 'e5m2'"),
        ("ct-int4", lambda s: weights_of(s).update(num_bits=2), "number of bits, got 2"),
        ("ct-int4", lambda s: s.update(transform_config={"config_groups": 1}), "transform_config"),
        (
            "ct-int4",
            lambda s: s.update(sparsity_config={"format": "sparse-24-bitmask"}),
            "got 'sparse-24-bitmask'",
        ),
    ],
)
def test_another_scheme(name, edit, message, tmp_path):
    assert_refused(edited(name, tmp_path, settings=edit), message)


@pytest.mark.parametrize("name", ["fp8-block", "ct-int4", "gptq"])
def test_codes_without_their_config(name, tmp_path):
    assert_refused(edited(name, tmp_path, settings=dict.clear), "has no quantization_config")


def test_a_missing_file(tmp_path):
    folder = shutil.copytree(checkpoint("ct-mixed"), tmp_path / "model")
    file = sorted(folder.glob("*.safetensors"))[1]
    file.unlink()
    assert_refused(folder, f"lacks the file {file}")


def test_an_adapter_which_would_hide_a_missing_tensor(tmp_path):
    peft = pytest.importorskip("peft")
    model = nn.from_pretrained(checkpoint("awq"))
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    assert_refused(tmp_path, "call its load_adapter")
    assert_refused(edited("awq", tmp_path, lambda t: t.pop("lm_head.weight")), "load_adapter")


@pytest.mark.parametrize("kept_bytes", [0, 100, -1])
def test_a_truncated_file(kept_bytes, tmp_path):
    folder = shutil.copytree(checkpoint("ct-mixed"), tmp_path / "model")
    file = sorted(folder.glob("*.safetensors"))[1]
    file.write_bytes(file.read_bytes()[:kept_bytes])
    assert_refused(folder, f"{file.name} is truncated")


def test_a_weight_that_cannot_be_rounded(dense_checkpoint, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(dense_checkpoint)
    model.get_submodule(LAYER).weight.data[3, 5] = torch.nan
    model.save_pretrained(tmp_path)
    assert_refused(tmp_path, f"{LAYER}.weight: pack: expected a finite weight", format="int4")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("awq", {"format": "int8"}, "quantised already"),
        ("awq", {"quantize_x": True}, "expected fp8 weights for quantize_x"),
        ("awq", {"device_map": {"": "disk"}}, "offloaded to disk"),
        ("awq", {"ignore_mismatched_sizes": True}, "ignore_mismatched_sizes is not supported"),
        (None, {"format": "int3"}, "got 'int3'"),
        (None, {"format": "int4", "group_size": 7}, "as group_size, got 7"),
        (None, {"format": "int4", "skip": "nothing"}, "none is 'nothing'"),
        (None, {"format": "lossless", "dtype": torch.float16}, "in bfloat16 for lossless"),
        (None, {"group_size": 64}, "expected a format"),
        (None, {"quantize_x": True}, "for quantize_x=True"),
    ],
)
def test_bad_arguments(name, options, message, dense_checkpoint):
    with pytest.raises((ValueError, TypeError), match=message):
        nn.from_pretrained(checkpoint(name) if name else dense_checkpoint, **options)
