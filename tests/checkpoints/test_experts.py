"""Checkpoints of mixtures, with quantised experts that are stored one by one or stacked."""

import json
import warnings

import pytest
import torch

from tests.checkpoints.test_families import output_of
from tests.checkpoints.test_refusals import assert_refused
from tests.checkpoints.writers import assert_values, checkpoint
from tests.nn.test_mixtures import FAMILIES, last_experts, mixture
from tests.support.models import small_config
from tests.support.oracle import assert_equal
from tests.support.packed import value_of_codes
from torch_ops import PackedWeight, nn

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

EXPERTS = "model.layers.0.mlp.experts"
PARTS = {"qwen3_moe": ("gate_proj", "up_proj", "down_proj"), "mixtral": ("w1", "w3", "w2")}


def write(folder, family, count, settings, experts, hidden=256, inner=384):
    """A model of one layer, with these tensors in place of its experts' weights."""
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "moe_intermediate_size": inner}
    sizes |= {"num_experts" if family == "qwen3_moe" else "num_local_experts": count}
    config = small_config(
        family, vocab_size=64, num_hidden_layers=1, num_experts_per_tok=2, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.quantization_config = settings
    model.save_pretrained(folder)
    stored = safetensors.load_file(folder / "model.safetensors")
    prefix = next(key for key in stored if ".experts." in key).partition(".experts.")[0]
    stored = {k: v for k, v in stored.items() if ".experts." not in k or k.endswith("_bias")}
    stored |= {
        f"{prefix}.experts.{key}": each.contiguous().clone() for key, each in experts.items()
    }
    safetensors.save_file(stored, folder / "model.safetensors")


def from_a_tool(name, family="qwen3_moe"):
    """Its Llama's two MLPs as three experts, and its settings."""
    stored = {}
    for file in checkpoint(name).glob("*.safetensors"):
        stored |= safetensors.load_file(file)
    experts = {
        f"{expert}.{part}.{key.rpartition('.')[2]}": tensor
        for expert in range(3)
        for part, source in zip(PARTS[family], PARTS["qwen3_moe"], strict=True)
        for key, tensor in stored.items()
        if key.startswith(f"model.layers.{expert % 2}.mlp.{source}.")
    }
    return json.loads((checkpoint(name) / "config.json").read_text())[
        "quantization_config"
    ], experts


@pytest.mark.parametrize("family", PARTS)
@pytest.mark.parametrize(
    "name", ["ct-int4-zeros", "ct-fp8-channel", "ct-mxfp4", "awq", "gptq", "fp8-block"]
)
def test_each_tools_matrices_as_experts(name, family, tmp_path, device):
    write(tmp_path, family, 3, *from_a_tool(name, family))
    model, info = nn.from_pretrained(tmp_path, output_loading_info=True, device_map=device)
    assert not any(info.values())
    experts = last_experts(model)
    assert experts.down_proj.device.type == device
    assert [name for name, _ in experts.named_parameters()] == ["gate_up_proj", "down_proj"]
    gate_up, down = (each.unpack(torch.float32) for each in experts.parameters())
    for expert in range(3):
        for part, values in zip(
            PARTS["qwen3_moe"], [*gate_up[expert].chunk(2), down[expert]], strict=True
        ):
            assert_values(name, f"model.layers.{expert % 2}.mlp.{part}", values)


def numbered_experts(count=12):
    """Each expert's weights are its own number, with a scale for each matrix."""
    shapes = dict(zip(PARTS["qwen3_moe"], [(384, 256), (384, 256), (256, 384)], strict=True))
    return {
        f"{expert}.{part}.{suffix}": tensor
        for expert in range(count)
        for factor, (part, shape) in enumerate(shapes.items(), 1)
        for suffix, tensor in [
            ("weight", torch.ones(shape).to(torch.float8_e4m3fn)),
            ("weight_scale", torch.tensor(factor * (expert + 1.0))),
        ]
    }


def test_twelve_experts_keep_their_order_and_their_own_scales(tmp_path):
    write(tmp_path, "qwen3_moe", 12, {"quant_method": "fp8"}, numbered_experts())
    experts = last_experts(nn.from_pretrained(tmp_path))
    numbers = torch.arange(1.0, 13).bfloat16().view(12, 1, 1)
    parts = [*experts.gate_up_proj.unpack().chunk(2, 1), experts.down_proj.unpack()]
    for factor, part in enumerate(parts, 1):
        assert_equal(part, (factor * numbers).expand_as(part))


def test_stacked_fp8_beside_a_dense_stack(tmp_path):
    codes, scales = torch.randn(3, 768, 256).to(torch.float8_e4m3fn), torch.rand(3, 6, 2)
    down = torch.randn(3, 256, 384).bfloat16()
    stacked = {"gate_up_proj": codes, "gate_up_proj_scale_inv": scales, "down_proj": down}
    write(
        tmp_path, "qwen3_moe", 3, {"quant_method": "fp8", "weight_block_size": [128, 128]}, stacked
    )
    model = nn.from_pretrained(tmp_path)
    expected = value_of_codes("fp8", codes, scales, group_size=(128, 128))
    assert_equal(last_experts(model).gate_up_proj.unpack(torch.float64), expected)
    assert_equal(last_experts(model).down_proj, down)
    assert output_of(model).isfinite().all()


def test_gpt_oss_stays_in_4_bits_with_transformers_own_values(tmp_path, device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = {}
    for name, (n, k) in {"gate_up_proj": (192, 160), "down_proj": (160, 96)}.items():
        stored[f"{name}_blocks"] = torch.randint(256, (4, n, k // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(118, 124, (4, n, k // 32), dtype=torch.uint8)
    write(tmp_path, "gpt_oss", 4, {"quant_method": "mxfp4"}, stored, hidden=160, inner=96)
    model = nn.from_pretrained(tmp_path, device_map=device)
    for name in ("gate_up_proj", "down_proj"):
        stack = getattr(last_experts(model), name)
        theirs = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
        assert_equal(stack.unpack().cpu(), theirs)
        assert stack.nbytes < 0.8 * stack.numel()

    model.save_pretrained(tmp_path / "again")
    again = safetensors.load_file(tmp_path / "again/model.safetensors")
    for key, tensor in stored.items():
        assert_equal(again[f"{EXPERTS}.{key}"], tensor)
    assert_equal(
        nn.from_pretrained(tmp_path / "again").state_dict()[f"{EXPERTS}.down_proj"].unpack(), theirs
    )


@pytest.mark.filterwarnings("ignore:save_pretrained. load these packed experts")
@pytest.mark.parametrize("format", ["lossless", "fp8", "int4", "mxfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_experts_are_packed_while_they_load_and_load_back(family, format, tmp_path, monkeypatch):
    mixture(family, dtype=torch.bfloat16).save_pretrained(tmp_path / "dense")
    expected = nn.from_pretrained(tmp_path / "dense")
    nn.pack(expected, format, progress=False)
    if format == "int4":  # Packing afterwards would need room for all dense experts.
        monkeypatch.setattr("torch_ops.nn._pack._pack_shared_weight", None)
    model = nn.from_pretrained(tmp_path / "dense", format=format)
    assert type(last_experts(model).down_proj) is PackedWeight
    assert_equal(output_of(model), output_of(expected))
    model.save_pretrained(tmp_path / "packed")
    loaded = nn.from_pretrained(
        tmp_path / "packed", format=format if format == "lossless" else None
    )
    assert [*loaded.state_dict()] == [*model.state_dict()]
    assert_equal(output_of(loaded), output_of(model))


def test_stock_transformers_tells_routed_from_shared_experts(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = mixture("deepseek_v3", dtype=torch.bfloat16)
    nn.pack(model, "int4", group_size=32, skip="mlp.experts", progress=False)
    nn.pack(model, "int8", progress=False)
    with warnings.catch_warnings(action="error"):
        model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = last_experts(model).down_proj.unpack(torch.float32)
    torch.testing.assert_close(last_experts(stock).down_proj.float(), expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    "steps",
    [
        [{"format": "int8", "skip": "layers.0"}, {"format": "int4"}],
        [{"format": "int4", "symmetric": False}],
        [{"format": "fp8", "group_size": (32, 32)}],
    ],
    ids=["two formats", "zero points", "blocks"],
)
def test_saving_warns_of_experts_that_stock_transformers_misreads(steps, tmp_path):
    model = mixture("mixtral", dtype=torch.bfloat16)
    for options in steps:
        nn.pack(model, **options, progress=False)
    with pytest.warns(UserWarning, match="transformers alone would fail on them, or load wrong"):
        model.save_pretrained(tmp_path)
    assert_equal(output_of(nn.from_pretrained(tmp_path)), output_of(model))


def test_experts_that_transformers_renames_load_back(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.GraniteMoeConfig(vocab_size=320, num_hidden_layers=1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    nn.pack(model, "int4", progress=False)
    with pytest.warns(UserWarning, match="load these packed experts with torch_ops"):
        model.save_pretrained(tmp_path)
    assert_equal(output_of(nn.from_pretrained(tmp_path)), output_of(model))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("1.up_proj.weight_scale"), f"lacks {EXPERTS}.1.up_proj.weight_scale"),
        (lambda t: [t.pop(key) for key in [*t] if key[0] == "2"], f"lacks {EXPERTS}.2."),
        (lambda t: t.update({"3.up_proj.weight": t["1.up_proj.weight"]}), "none of the 3 experts'"),
        (lambda t: t.update({"0.up_proj.weight": torch.ones(384, 256)}), "in torch.float8_e4m3fn"),
        (lambda t: t.update({"0.up_proj.bias": torch.ones(384)}), "bias is not zero"),
    ],
)
def test_damaged_experts_are_refused(edit, message, tmp_path):
    edit(tensors := numbered_experts(3))
    write(tmp_path, "qwen3_moe", 3, {"quant_method": "fp8"}, tensors)
    assert_refused(tmp_path, message)


def test_experts_with_desc_act_are_refused(tmp_path):
    config = transformers.AutoConfig.from_pretrained(checkpoint("gptq-desc-act"))
    sizes = {"hidden": config.hidden_size, "inner": config.intermediate_size}
    settings, tensors = from_a_tool("gptq-desc-act")
    tensors = {key: each for key, each in tensors.items() if key[0] == "0"}
    write(tmp_path, "qwen3_moe", 1, settings, tensors, **sizes)
    assert_refused(tmp_path, "has desc_act, which experts cannot have")
