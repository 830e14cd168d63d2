"""nn.pack on transformers' models, against the same model with the packed values unpacked."""

import copy

import pytest
import torch

from tests.nn.test_models import LAYERS, small_model, tokens
from tests.nn.test_pack import packed_names, quietly_packed
from tests.support.oracle import assert_equal, our_calls
from torch_ops import nn
from torch_ops.tuning._layers import Layer, layers_of
from torch_ops.tuning._weight_format import WeightFormat

transformers = pytest.importorskip("transformers")

FUSED = {"packed_linear_multi": LAYERS, "packed_gated_linear": LAYERS, "packed_linear": 2 * LAYERS}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def device(request):
    return request.param


def model_in_bfloat16(family, device):
    """Drawn in float32: on the CPU, bfloat16's own draws have too many zeros for "lossless"."""
    return small_model(family, device, torch.float32).bfloat16()


def dense_twin(model):
    """PyTorch's own layers, in float64."""
    twin = copy.deepcopy(model).double()
    nn.unpack(twin, progress=False)
    nn.restore(twin)
    assert packed_names(twin) == []
    return twin


def assert_near(actual, exact, tolerance=0.03):
    """What rounding the activations to bfloat16 explains. int4 itself changes ten times as much."""
    assert (actual - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize(
    ("family", "format", "calls"),
    [
        ("llama", "lossless", FUSED | {"packed_linear": 2 * LAYERS + 1}),
        ("qwen2", "int4", FUSED | {"linear": 1}),
        ("gpt2", "int8", {"packed_linear": 4 * LAYERS, "linear": 1}),
    ],
)
@torch.no_grad()
def test_logits_and_generation(family, format, calls, device):
    model, ids = model_in_bfloat16(family, device), tokens(device, 2, 6)
    keys = [*model.state_dict()]
    quietly_packed(model, format)
    assert [*model.state_dict()] == keys
    assert our_calls(lambda: model(ids)) == calls
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(ids, min_new_tokens=2, max_new_tokens=2, pad_token_id=0, **options)
    exact = dense_twin(model)(generated.sequences[:, :-1]).logits[:, -2:]
    assert_near(torch.stack(generated.logits, dim=1), exact)


@pytest.mark.parametrize("format", ["lossless", "int4"])
def test_a_tied_head_stays_tied_and_as_stored(format):
    model = model_in_bfloat16("gpt2", "cpu")
    table, stock = model.lm_head.weight, copy.deepcopy(model.state_dict())
    report = quietly_packed(model, format)
    assert model.lm_head.weight is model.transformer.wte.weight is table
    assert [*report.not_packed] == ["lm_head"]
    nn.unpack(model, progress=False)
    assert all(each.is_contiguous() for each in model.parameters())
    if format == "lossless":
        assert_equal(model.state_dict(), stock)


@torch.no_grad()
def test_fused_layers_may_mix_formats_and_dense_weights(device):
    model, ids = model_in_bfloat16("qwen2", device), tokens(device, 2, 6)
    quietly_packed(model, "int4", skip=["k_proj", "v_proj", "up_proj"])
    quietly_packed(model, "fp8", skip=["v_proj", "layers.0.mlp"])
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    parts = (attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj)
    formats = [getattr(each.weight, "format", None) for each in parts]
    assert formats == ["int4", "fp8", None, "int4", None]
    assert_near(model(ids).logits, dense_twin(model)(ids).logits)


def test_the_tuner_finds_packed_conv1d_layers():
    layer = transformers.pytorch_utils.Conv1D(64, 256).bfloat16()
    quietly_packed(layer, "fp8")
    assert layers_of(layer, None) == [Layer(64, 256, torch.bfloat16, WeightFormat("fp8"))]


def test_a_mixtures_routers_are_not_rounded():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    config = transformers.Qwen2MoeConfig(
        vocab_size=64, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, **sizes
    )
    model = transformers.Qwen2MoeForCausalLM(config)
    report = quietly_packed(model)
    assert report.not_packed == {
        "model.layers.0.mlp.shared_expert_gate": "a router is not rounded",
        "lm_head": "the output head is not rounded",
    }
    assert all("self_attn" in name or "expert" in name for name in packed_names(model))


@pytest.mark.parametrize("packs_first", [True, False])
def test_lora_trains_on_top(packs_first, device):
    peft = pytest.importorskip("peft")
    model, ids = model_in_bfloat16("qwen2", device), tokens(device, 2, 6)
    if packs_first:
        quietly_packed(model)
    targets = ["q_proj", "down_proj"]
    config = peft.LoraConfig(r=32, target_modules=targets, bias="all", init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    quietly_packed(model)
    assert len(packed_names(model)) == 7 * LAYERS
    twin = dense_twin(model)

    def gradients(model):
        model(ids, labels=ids).loss.backward()
        named = model.named_parameters()
        return {name: p.grad for name, p in named if "lora_" in name or name.endswith("bias")}

    ours, exact = gradients(model), gradients(twin)
    assert len(ours) == (4 + 3) * LAYERS
    for name in exact:
        assert_near(ours[name], exact[name], tolerance=0.1)


def test_dora_keeps_the_dense_weights_that_it_reads():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0"], use_dora=True)
    layers = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 128))
    model = peft.get_peft_model(layers, config)
    quietly_packed(model)
    assert packed_names(model) == ["base_model.model.1"]


@pytest.mark.hopper
@torch.no_grad()
def test_a_lossless_model_keeps_the_bits_of_a_batch_invariant_one():
    model, ids = model_in_bfloat16("llama", "cuda"), tokens("cuda")
    nn.accelerate(model, batch_invariant=True)
    expected = model(ids).logits
    assert len(quietly_packed(model, "lossless", batch_invariant=True).packed) == 7 * LAYERS + 1
    assert_equal(model(ids).logits, expected)
