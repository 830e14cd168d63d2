"""nn.Decoder refuses every model that its step would not compute, and no other."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.nn.decoding_models import DEVICES, random_ids, tiny_model, transformers
from tests.nn.test_pack import quietly_packed
from torch_ops import nn

llama = pytest.importorskip("transformers.models.llama.modeling_llama")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def assert_refused(model, reason):
    with pytest.raises(nn.CannotDecode, match=reason):
        nn.Decoder(model, 1, 8)


def test_other_families():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32)
    assert_refused(transformers.GPT2LMHeadModel(config), "GPT2LMHeadModel is not a known family")
    model = tiny_model()
    assert_refused(model.model, "LlamaModel is not a known family")
    model.__class__ = type("LlamaForCausalLM", (type(model),), {"__module__": __name__})
    assert_refused(model, "is not a known family")


@pytest.mark.parametrize("name", ["", "model.layers.1", "model.layers.0.mlp.up_proj", "lm_head"])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_before_and_after_building(name, register):
    model = tiny_model()
    decoder = nn.Decoder(model, 1, 8)
    with getattr(model.get_submodule(name), register)(lambda *_: None):
        assert_refused(model, f"{name or 'the model'} has a hook")
        with pytest.raises(nn.CannotDecode, match="has a hook"):
            decoder.prefill(random_ids(1, 3))
    decoder.prefill(random_ids(1, 3))


def test_global_hooks_and_wrappers():
    model = tiny_model()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_refused(model, "global module hooks")
    model.model.norm.forward = lambda x: x
    assert_refused(model, "model.norm has a hook or a wrapped forward")


def test_the_hooks_that_transformers_leaves_behind_do_not_count():
    model = tiny_model()
    model(random_ids(1, 3), output_hidden_states=True)
    nn.Decoder(model, 1, 8)


def test_adapters():
    peft = pytest.importorskip("peft")
    model = tiny_model()
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"]))
    assert_refused(adapted, "has adapters")
    assert_refused(model, r"layers.0.self_attn.v_proj is a peft\..*an adapter")
    nn.Decoder(adapted.merge_and_unload(), 1, 8)
    peft.get_peft_model(model := tiny_model(), peft.LoraConfig(target_modules=["embed_tokens"]))
    assert_refused(model, r"embed_tokens is a peft\.")


def test_foreign_parts():
    model = tiny_model()
    model.model.layers[1].input_layernorm = torch.nn.LayerNorm(128)
    assert_refused(model, "layers.1.input_layernorm is a torch.*LayerNorm")
    model = tiny_model()
    torch.nn.utils.parametrizations.weight_norm(model.lm_head)
    assert_refused(model, "lm_head is a .*ParametrizedLinear")
    model = tiny_model()
    model.lm_head.double()
    assert_refused(model, "lm_head has its weight in torch.float64")
    assert_refused(tiny_model().to("meta"), "on meta")
    assert_refused(tiny_model(hidden_act="relu2"), "unknown activation")


def test_other_attention():
    assert_refused(tiny_model("gemma3_text", use_bidirectional_attention=True), "not causal")
    assert_refused(tiny_model("gemma3_text", attn_logit_softcapping=50.0), "caps its attention")
    model = tiny_model()
    for name in ("mine", "sdpa_with_sinks"):
        model.config._attn_implementation = name
        assert_refused(model, f"'{name}' is unknown")


def test_attention_that_is_replaced_under_a_stock_name(monkeypatch):
    model, functions = tiny_model(), llama.ALL_ATTENTION_FUNCTIONS
    nn.Decoder(model, 1, 8)
    stock = functions["sdpa"]

    def sharper(*args, scaling, **kwargs):
        return stock(*args, scaling=2 * scaling, **kwargs)

    monkeypatch.setitem(functions._global_mapping, "sdpa", sharper)
    assert_refused(model, "'sdpa' was replaced")
    functools.update_wrapper(sharper, stock)
    assert_refused(model, "layer 0's attention differs")


def test_layers_that_were_removed_without_renumbering_the_rest():
    model = tiny_model(num_hidden_layers=3)
    del model.model.layers[1]
    assert_refused(model, "layers.1.self_attn has layer_idx=2, but is layer 1")
    model.model.layers[1].self_attn.layer_idx = 1
    nn.Decoder(model, 1, 8)


def test_training_mode_counts_only_with_dropout():
    nn.Decoder(tiny_model("phi3").train(), 1, 8)
    assert_refused(tiny_model("phi3", resid_pdrop=0.1).train(), "training mode")
    assert_refused(tiny_model(attention_dropout=0.1).train(), "training mode")


def with_a_larger_scale(attention):
    return lambda *args, scale, **kwargs: attention(*args, scale=1.1 * scale, **kwargs)


def with_gelu(_):
    return lambda self, x: self.down_proj(F.gelu(self.gate_proj(x)) * self.up_proj(x))


def interleaved(_):
    return lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def scaled_in_layer_1(forward):
    def scaled(self, *args, **kwargs):
        return forward(self, *args, **kwargs) * (1.05 if self.self_attn.layer_idx == 1 else 1)

    return scaled


def with_warmer_logits(forward):
    def warmer(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = output.logits / 1.05
        return output

    return warmer


@pytest.mark.parametrize(
    ("owner", "name", "change", "place"),
    [
        (F, "scaled_dot_product_attention", with_a_larger_scale, "layer 0's attention"),
        (llama.LlamaMLP, "forward", with_gelu, "layer 0's MLP"),
        (llama, "rotate_half", interleaved, "layer 0's key"),
        (llama.LlamaDecoderLayer, "forward", scaled_in_layer_1, "layer 1's MLP"),
        (llama.LlamaForCausalLM, "forward", with_warmer_logits, "the head"),
    ],
)
def test_the_check_finds_subtle_changes(owner, name, change, place, device, monkeypatch):
    model = tiny_model(device=device, dtype=torch.bfloat16)
    if owner is not F:  # A change to the model's own code outdates an earlier verdict.
        nn.Decoder(model, 1, 8)
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    assert_refused(model, f"{place} differs from the model's own forward")
    assert_refused(model, place)


def test_a_patch_under_a_fused_forward_outdates_the_verdict(monkeypatch):
    model = tiny_model()
    nn.accelerate(model)
    nn.Decoder(model, 1, 8)
    monkeypatch.setattr(llama.LlamaMLP, "forward", with_gelu(None))
    assert_refused(model, "layer 0's MLP differs")


def test_weights_that_are_not_finite_are_refused_only_until_they_are_loaded():
    model = tiny_model()
    model.lm_head.weight.data.fill_(torch.nan)
    assert_refused(model, "the head is not finite")
    model.load_state_dict(tiny_model().state_dict())
    nn.Decoder(model, 1, 8)


def test_the_check_passes_a_deep_model_in_each_format(device):
    model = tiny_model(device=device, dtype=torch.bfloat16, num_hidden_layers=32)
    nn.Decoder(model, 1, 8)
    quietly_packed(model, "fp8", quantize_x=True, skip=["layers.1*", "layers.2*"])
    quietly_packed(model, "int4")
    nn.Decoder(model, 1, 8)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_check_passes_attention_that_rounding_changes_a_lot(implementation, device):
    """Some trained Qwen2 models have such biases."""
    model = tiny_model("qwen2", device, torch.bfloat16)
    model.set_attn_implementation(implementation)
    attention = model.model.layers[0].self_attn
    for layer in (attention.q_proj, attention.k_proj):
        layer.bias.data[24:32] = layer.bias.data[88:96] = 40
    nn.Decoder(model, 1, 8)
