"""save_pretrained of a packed model writes what we and other tools read back."""

import json

import pytest
import torch

from tests.checkpoints.test_loading import logits_of, packed_weights
from tests.checkpoints.writers import checkpoint
from torch_ops import nn

transformers = pytest.importorskip("transformers")

PACKINGS = [
    ("int4", {}),
    ("int4", {"group_size": 32, "symmetric": False}),
    ("int4", {"group_size": -1}),
    ("int4", {"group_size": 256}),  # The last group of 384 columns is short.
    ("int8", {"skip": "o_proj"}),
    ("int8", {"group_size": (-1, -1), "symmetric": False}),
    ("int8", {"group_size": (64, 64)}),
    ("fp8", {}),
    ("fp8", {"group_size": 128}),
    ("fp8", {"group_size": (1, 64)}),
    ("fp8", {"group_size": (-1, -1)}),
    ("mxfp4", {}),
]
each_packing = pytest.mark.parametrize(("format", "options"), PACKINGS, ids=str)


def packed_model(folder, format, options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    nn.pack(model, format, progress=False, **options)
    return model


def assert_same_bits(model, loaded):
    weights, others = packed_weights(model), packed_weights(loaded)
    assert weights.keys() == others.keys()
    for name, weight in weights.items():
        assert torch.equal(weight.unpack(torch.float32), others[name].unpack(torch.float32))
        assert weight.format == others[name].format
    assert torch.equal(logits_of(loaded), logits_of(model))


def assert_stock_reads(model, folder):
    pytest.importorskip("compressed_tensors")
    stock, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values())
    logits_of(stock)  # Its first call expands the weights.
    for name, weight in packed_weights(model).items():
        # It rounds a float32 scale to the model's dtype, and then the product.
        expanded = stock.get_submodule(name).weight.float()
        torch.testing.assert_close(expanded, weight.unpack(torch.float32), rtol=2**-7, atol=0)


@each_packing
def test_a_lossy_model_loads_back_and_in_stock_transformers(
    dense_checkpoint, format, options, tmp_path
):
    model = packed_model(dense_checkpoint, format, options)
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert_same_bits(model, nn.from_pretrained(tmp_path))
    assert_stock_reads(model, tmp_path)


@pytest.mark.parametrize("name", ["awq", "gptq-int8", "fp8-block", "ct-mixed", "ct-head"])
def test_a_loaded_model_is_saved_as_compressed_tensors(name, tmp_path):
    model = nn.from_pretrained(checkpoint(name))
    model.save_pretrained(tmp_path)
    assert_same_bits(model, nn.from_pretrained(tmp_path))
    assert_stock_reads(model, tmp_path)


def test_scattered_groups_are_saved_with_a_warning(tmp_path):
    model = nn.from_pretrained(checkpoint("gptq-desc-act"))
    with pytest.warns(UserWarning, match="has desc_act"):
        model.save_pretrained(tmp_path)
    assert_same_bits(model, nn.from_pretrained(tmp_path))


def test_a_lossless_model_is_saved_as_plain_bfloat16(dense_checkpoint, tmp_path):
    packed_model(dense_checkpoint, "lossless", {}).save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    saved, original = (
        transformers.AutoModelForCausalLM.from_pretrained(each).state_dict()
        for each in (tmp_path, dense_checkpoint)
    )
    torch.testing.assert_close(saved, original, rtol=0, atol=0)


def test_a_lossless_head_is_saved_dense_beside_lossy_layers(dense_checkpoint, tmp_path):
    model = packed_model(dense_checkpoint, "int4", {})
    nn.pack(model, "lossless", progress=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(nn.from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight.unpack())


def test_quantize_x_is_saved_as_a_request_for_fp8_activations(dense_checkpoint, tmp_path):
    model = packed_model(dense_checkpoint, "fp8", {"quantize_x": True})
    model.save_pretrained(tmp_path)
    assert "asks for fp8" in str(nn.accelerate(nn.from_pretrained(tmp_path)))
    assert_same_bits(model, nn.from_pretrained(tmp_path, quantize_x=True))
    assert_stock_reads(model, tmp_path)


def test_an_unpacked_model_is_saved_dense_again(dense_checkpoint, tmp_path):
    model = packed_model(dense_checkpoint, "int4", {})
    model.save_pretrained(tmp_path / "packed")
    nn.unpack(model, progress=False)
    model.save_pretrained(tmp_path / "dense")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert not hasattr(stock.config, "quantization_config")
    torch.testing.assert_close(stock.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_what_compressed_tensors_cannot_hold_is_refused_before_anything_is_written(tmp_path):
    config = transformers.GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=96)
    model = transformers.GPT2LMHeadModel(config)
    nn.pack(model, "int8", progress=False)
    with pytest.raises(ValueError, match=r"c_attn\.weight is a Conv1D's"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_model_that_shares_the_config_is_still_saved_as_dense(dense_checkpoint, tmp_path):
    model = packed_model(dense_checkpoint, "int4", {})
    other = type(model)(model.config)
    model.save_pretrained(tmp_path / "packed")
    other.save_pretrained(tmp_path / "dense")
    assert "quantization_config" not in (tmp_path / "dense" / "config.json").read_text()
    assert model.config is model.model.layers[0].self_attn.config


def test_a_dense_model_saves_the_state_dict_that_it_is_given(dense_checkpoint, tmp_path):
    model = nn.from_pretrained(dense_checkpoint)
    model.save_pretrained(tmp_path, state_dict={k: v * 0 for k, v in model.state_dict().items()})
    assert not nn.from_pretrained(tmp_path).lm_head.weight.any()
