"""nn.from_pretrained reads what the formats' own tools wrote."""

import copy
import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch

from tests.checkpoints.writers import CHECKPOINTS, assert_values, checkpoint, layers
from tests.support.oracle import launched_kernels
from torch_ops import PackedWeight, nn

transformers = pytest.importorskip("transformers")

READABLE = [name for name in CHECKPOINTS if name != "ct-nvfp4"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def device(request):
    return request.param


def packed_weights(model):
    weights = ((name, getattr(each, "weight", None)) for name, each in model.named_modules())
    return {name: weight for name, weight in weights if isinstance(weight, PackedWeight)}


def stock_twin(model, dtype):
    """transformers' own model, with the same values."""
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    twin = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(model.device)
    state = model.state_dict()
    twin.load_state_dict(
        {k: v.unpack(dtype) if isinstance(v, PackedWeight) else v for k, v in state.items()}
    )
    return twin.eval()


@torch.no_grad()
def logits_of(model, tokens=48):
    ids = torch.arange(2 * tokens).view(2, -1) * 7 % model.config.vocab_size
    return model(ids.to(model.device)).logits.float()


@pytest.mark.parametrize("name", READABLE)
def test_the_weights_are_the_tools_and_the_logits_as_close_as_16_bits(name, device):
    model = nn.from_pretrained(checkpoint(name), device_map=device)
    weights = packed_weights(model)
    assert sorted(weights) == sorted(layers(name))
    for layer, weight in weights.items():
        assert (weight.device.type, weight.dtype) == (device, model.config.dtype)
        assert_values(name, layer, weight.unpack(torch.float32))
    exact = logits_of(stock_twin(model, torch.float32))
    stock_error = (logits_of(stock_twin(model, model.dtype)) - exact).norm()
    # On a CPU without bfloat16, auto-round writes float32, and then the twin has no error.
    assert (logits_of(model) - exact).norm() < max(1.15 * stock_error, 2e-6 * exact.norm())


@pytest.mark.hopper
@pytest.mark.parametrize("name", READABLE)
def test_our_kernels_run(name):
    # On a CPU without bfloat16, auto-round writes float32.
    dtype = torch.bfloat16 if name.startswith("auto-round") else "auto"
    model = nn.from_pretrained(checkpoint(name), device_map="cuda", dtype=dtype)
    assert nn.accelerate(model).served_share == 1
    kernels = launched_kernels(lambda: logits_of(model, tokens=4))
    assert sum("linear_kernel" in each for each in kernels) > 4 * model.config.num_hidden_layers
    assert not any("unpack" in each for each in kernels)


@pytest.mark.parametrize("name", ["awq", "gptq-desc-act", "ct-mixed"])
def test_the_decoder_takes_a_loaded_model(name, device):
    model = nn.from_pretrained(checkpoint(name), device_map=device)
    ids = torch.arange(12, device=device).view(2, 6)
    decoder = nn.Decoder(model, 2, 8)
    decoder.prefill(ids[:, :5])
    with torch.no_grad():
        exact = stock_twin(model, torch.float32)(ids).logits[:, -1]
    assert (decoder.step(ids[:, 5]) - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "float32"])
@pytest.mark.parametrize("name", ["gptq-zeros", "ct-int4", "fp8-block"])
def test_another_dtype_rounds_no_scale(name, dtype):
    model = nn.from_pretrained(checkpoint(name), dtype=dtype)
    assert {str(each.dtype) for each in model.parameters()} == {str(model.dtype)}
    assert str(model.dtype).endswith(str(dtype))
    for layer, weight in packed_weights(model).items():
        assert_values(name, layer, weight.unpack(torch.float32))


def test_a_symmetric_checkpoint_keeps_no_zero_points():
    weight = nn.from_pretrained(checkpoint("gptq")).model.layers[0].mlp.up_proj.weight
    assert weight.to_codes()[2] is weight.group_indices is None


def test_a_mixed_model_is_loaded_as_stored():
    model = nn.from_pretrained(checkpoint("ct-mixed"))
    first, second = model.model.layers
    assert [each.weight.format for each in first.self_attn.children()] == [*["fp8"] * 3, "int8"]
    assert type(first.mlp.down_proj.weight) is torch.nn.Parameter
    assert second.mlp.down_proj.weight.format == "int4"
    assert model.lm_head.weight is model.model.embed_tokens.weight
    stock = transformers.AutoModelForCausalLM.from_config(model.config)
    assert [*model.state_dict()] == [*stock.state_dict()]


def test_transformers_arguments_reach_the_config_and_the_loader():
    model, info = nn.from_pretrained(
        str(checkpoint("awq").parent),
        subfolder="awq",
        num_hidden_layers=1,
        attn_implementation="eager",
        local_files_only=True,
        output_loading_info=True,
        model_class=transformers.AutoModel,
    )
    assert type(model).__name__ == "LlamaModel"
    assert (len(model.layers), model.config._attn_implementation) == (1, "eager")
    assert "lm_head.weight" in info["unexpected_keys"]
    weight = model.layers[0].mlp.up_proj.weight
    assert_values("awq", "model.layers.0.mlp.up_proj", weight.unpack(torch.float32))


@pytest.mark.parametrize(
    ("name", "asked"), [("ct-w8a8", "int8"), ("ct-fp8-tensor", "fp8"), ("fp8-block", "fp8")]
)
def test_activations_stay_at_16_bits_and_the_report_says_so(name, asked):
    model = nn.from_pretrained(checkpoint(name))
    assert not any(getattr(each, "quantize_x", False) for each in model.modules())
    assert f"in bfloat16, though the checkpoint asks for {asked}" in str(nn.accelerate(model))


def test_quantize_x_reaches_the_layers_that_ask_for_it(device):
    model = nn.from_pretrained(checkpoint("ct-mixed"), device_map=device, quantize_x=True)
    rounding = {name[-6:] for name, each in model.named_modules() if vars(each).get("quantize_x")}
    assert rounding == {"q_proj", "k_proj", "v_proj"}
    assert "checkpoint asks" not in str(nn.accelerate(model))
    plain = logits_of(nn.from_pretrained(checkpoint("ct-mixed"), device_map=device))
    assert 0 < (logits_of(model) - plain).norm() < 0.2 * plain.norm()


def test_a_loaded_model_can_be_pickled_and_unpacked():
    model = nn.from_pretrained(checkpoint("gptq-desc-act"))
    logits = logits_of(model)
    assert torch.equal(logits_of(pickle.loads(pickle.dumps(model))), logits)
    nn.unpack(model, progress=False)
    assert all(each.requires_grad for each in model.parameters())
    torch.testing.assert_close(logits_of(model), logits, atol=0.02, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gptq-zeros", "ct-mixed", "dense"])
def test_a_device_map_may_keep_layers_on_the_cpu(name, dense_checkpoint, tmp_path):
    pytest.importorskip("accelerate")
    folder = dense_checkpoint if name == "dense" else checkpoint(name)
    options = {"format": "int4"} if name == "dense" else {}
    on_gpu = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    device_map = dict.fromkeys(on_gpu, 0) | {"model.layers.1": "cpu"}
    model = nn.from_pretrained(folder, device_map=device_map, **options)
    expected = logits_of(nn.from_pretrained(folder, device_map="cuda", **options))
    for _ in range(2):
        assert (logits_of(model) - expected).norm() < 0.02 * expected.norm()
        assert model.model.layers[1].mlp.up_proj.weight.is_meta
    with pytest.warns(UserWarning, match="offloaded"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(nn.from_pretrained(tmp_path, device_map="cuda")), expected)


@pytest.mark.parametrize("format", ["lossless", "int4", "fp8"])
def test_a_format_gives_what_packing_afterwards_would(
    dense_checkpoint, format, device, monkeypatch
):
    options = {"skip": "layers.1.mlp", **({"symmetric": False} if format == "int4" else {})}
    expected = transformers.AutoModelForCausalLM.from_pretrained(dense_checkpoint).to(device)
    nn.pack(expected, format, progress=False, **options)
    # Packing afterwards would need room for the whole dense model.
    monkeypatch.setattr("torch_ops.nn._pack._pack_shared_weight", None)
    model = nn.from_pretrained(dense_checkpoint, format=format, device_map=device, **options)
    assert packed_weights(model).keys() == packed_weights(expected).keys()
    assert len(packed_weights(model)) == 11 + (format == "lossless")
    assert torch.equal(logits_of(model), logits_of(expected))


def test_a_format_packs_conv1d_and_leaves_a_tied_head(tmp_path):
    config = transformers.GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=96)
    expected = transformers.GPT2LMHeadModel(config).bfloat16().eval()
    expected.save_pretrained(tmp_path)
    model = nn.from_pretrained(tmp_path, format="lossless")
    assert len(packed_weights(model)) == 4
    assert model.lm_head.weight is model.transformer.wte.weight
    for name, weight in packed_weights(model).items():
        assert torch.equal(weight.unpack(), expected.get_submodule(name).weight)


def test_without_a_format_a_dense_checkpoint_is_only_accelerated(dense_checkpoint):
    model = nn.from_pretrained(dense_checkpoint, batch_invariant=True)
    assert not packed_weights(model)
    assert model.lm_head.batch_invariant
    assert not hasattr(model.config, "quantization_config")


def test_transformers_own_loader_stays_as_it_was(dense_checkpoint):
    from transformers.quantizers import auto

    nn.from_pretrained(dense_checkpoint)
    for table in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        ours = [name for name, each in table.items() if each.__module__.startswith("torch_ops")]
        assert ours == ["torch_ops"]
    script = "import sys, torch_ops.nn; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_gptq_overrides_apply_to_the_layers_that_they_match(tmp_path):
    from safetensors.torch import load_file, save_file

    def tensors(name, is_wanted):
        stored = load_file(checkpoint(name) / "model.safetensors")
        return {key: each for key, each in stored.items() if ("mlp" in key) == is_wanted}

    save_file(tensors("gptq", False) | tensors("gptq-int8", True), tmp_path / "model.safetensors")
    config = json.loads((checkpoint("gptq") / "config.json").read_text())
    config["quantization_config"]["dynamic"] = {"-:.*lm_head": {}, r"+:.*\.mlp\.": {"bits": 8}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for layer, weight in packed_weights(nn.from_pretrained(tmp_path)).items():
        name = "gptq-int8" if "mlp" in layer else "gptq"
        assert_values(name, layer, weight.unpack(torch.float32))


def test_llm_compressors_old_name_for_the_settings_is_read(tmp_path):
    folder = shutil.copytree(checkpoint("ct-int4"), tmp_path / "model")
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"quantization_config"', '"compression_config"'))
    expected = logits_of(nn.from_pretrained(checkpoint("ct-int4")))
    assert torch.equal(logits_of(nn.from_pretrained(folder)), expected)


def test_a_format_that_packs_nothing_warns(dense_checkpoint):
    with pytest.warns(UserWarning, match="no layer was packed.*skip names it"):
        nn.from_pretrained(dense_checkpoint, format="int4", skip="layers")
