"""transformers' mixtures of experts under accelerate, restore and pack."""

import copy
import pickle

import pytest
import torch

from tests.nn.decoding_models import LAYERS, random_ids, tiny_model, transformers
from tests.support.oracle import assert_equal, launched_kernels, our_calls, run_python
from torch_ops import PackedWeight, nn

DEEPSEEK = {
    **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 64, "first_k_dense_replace": 1, "q_lora_rank": 64},
    **{"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32},
    **{"vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1},
    **{"num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 4},
}
FAMILIES = ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3"]


def mixture(family, device="cpu", dtype=torch.float32):
    if family == "deepseek_v3":
        config = transformers.AutoConfig.for_model(family, **DEEPSEEK)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
    else:
        model = tiny_model(family, device, dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.2)
    return model


def last_experts(model):
    return model.model.layers[-1].mlp.experts


def logits_and_gradients(model, ids):
    model.zero_grad()
    output = model(ids, labels=ids)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": output.logits.detach(), **gradients}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_kept(family):
    model, ids = mixture(family), random_ids(2, 9)
    expected = logits_and_gradients(model, ids)
    report = nn.accelerate(model)
    assert not report.unserved
    torch.testing.assert_close(logits_and_gradients(model, ids), expected, rtol=1e-3, atol=1e-4)
    assert our_calls(lambda: model(ids))["experts"] >= 1
    block = model.model.layers[-1].mlp
    router = getattr(block, "gate", None) or block.router
    assert our_calls(lambda: router(torch.ones(3, 128))) == {"linear": 1}


@pytest.mark.hopper
@pytest.mark.parametrize("family", FAMILIES)
def test_in_bfloat16_they_are_as_close_to_float32_as_stock(family):
    stock, ids = mixture(family, "cuda", torch.bfloat16), random_ids(16, 64, device="cuda")
    wide, model = copy.deepcopy(stock).float(), copy.deepcopy(stock)
    wide.set_experts_implementation("eager")
    assert nn.accelerate(model).served_share >= 0.95
    exact, theirs, ours = (logits_and_gradients(each, ids) for each in (wide, stock, model))
    for name, right in exact.items():
        errors = [(each[name] - right).norm() for each in (ours, theirs)]
        assert errors[0] <= 2 * errors[1] + 0.02 * right.norm(), name
    with torch.no_grad():
        assert any("sm90::grouped_kernel" in name for name in launched_kernels(lambda: model(ids)))


@pytest.mark.gpu
def test_float32_on_a_gpu_is_left_to_transformers_unless_it_must_be_invariant():
    model, ids = mixture("mixtral", "cuda"), random_ids(1, 5, device="cuda")
    report = nn.accelerate(model)
    assert "left to transformers" in report.unserved["model.layers.0.mlp.experts"]
    assert "experts" not in our_calls(lambda: model(ids))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_block_is_batch_invariant(family, device):
    model = mixture(family, device, torch.bfloat16)
    report = nn.accelerate(model, batch_invariant=True)
    assert not any(".mlp" in name for name in report.batch_dependent)
    block, x = model.model.layers[-1].mlp, torch.randn(1, 200, 128, device=device).bfloat16()
    with torch.no_grad():
        whole, part = (block(each) for each in (x, x[:, 7:9]))
    whole, part = (each[0] if family == "gpt_oss" else each for each in (whole, part))
    assert_equal(part, whole[:, 7:9])


@pytest.mark.parametrize("former", ["grouped_mm", "eager"])
def test_restore_brings_back_the_implementation_and_the_routers(former):
    model, ids = mixture("mixtral"), random_ids(1, 5)
    model.set_experts_implementation(former)
    classes, attributes = zip(*((type(m), {*vars(m)}) for m in model.modules()), strict=True)
    for _ in range(2):
        nn.accelerate(model)
    assert model.config._experts_implementation == "torch_ops"
    nn.restore(model)
    assert model.config._experts_implementation == former
    assert [(type(m), {*vars(m)}) for m in model.modules()] == [
        *zip(classes, attributes, strict=True)
    ]
    assert not our_calls(lambda: model(ids))


def test_transformers_selects_it_by_name_whichever_is_imported_first(tmp_path):
    mixture("mixtral").save_pretrained(tmp_path)
    load = f"""
from tests.support.oracle import our_calls, torch
model = MixtralForCausalLM.from_pretrained({str(tmp_path)!r}, experts_implementation="torch_ops")
assert our_calls(lambda: model(torch.ones(1, 3).long())) == {{"experts": {LAYERS}}}
"""
    imports = ["import torch_ops", "from transformers import MixtralForCausalLM"]
    for order in (imports, imports[::-1]):
        run_python("-c", "\n".join([*order, load]))


@pytest.mark.parametrize("change", ["gate", "activation"])
def test_a_gate_that_we_do_not_know_is_left_alone_and_reported(change):
    model, ids = mixture("mixtral"), random_ids(1, 9)
    experts, name = last_experts(model), f"model.layers.{LAYERS - 1}.mlp.experts"
    if change == "gate":
        experts._apply_gate = lambda sums: sums[:, ::2].tanh() * sums[:, 1::2]
    else:
        experts.act_fn = torch.nn.Tanh()
    expected = model(ids).logits
    assert [*nn.accelerate(model).unserved.items()] == [
        (name, "MixtralExperts has a gate or an activation that we do not know")
    ]
    torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-4)
    assert our_calls(lambda: model(ids))["experts"] == LAYERS - 1
    assert "do not know" in nn.pack(model, "int8", progress=False).not_packed[name]
    assert type(experts.down_proj) is torch.nn.Parameter


@pytest.mark.parametrize("format", ["lossless", "int4", "mxfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_pack_and_unpack(family, format, device):
    model, ids = mixture(family, device, torch.bfloat16), random_ids(2, 9, device=device)
    shapes = {name: each.shape for name, each in model.named_parameters()}
    report = nn.pack(model, format, progress=False)
    experts = last_experts(model)
    assert report.packed[f"model.layers.{LAYERS - 1}.mlp.experts"].startswith(format)
    assert type(experts.gate_up_proj) is type(experts.down_proj) is PackedWeight
    assert {name: each.shape for name, each in model.named_parameters()} == shapes
    routing = (torch.randint(4, (9, 2), device=device), torch.rand(9, 2, device=device))
    x = torch.randn(9, 128, device=device).bfloat16()
    packed = experts(x, *routing)

    nn.restore(model)
    assert_equal(experts(x, *routing), packed)
    assert model(ids).logits.isfinite().all()
    nn.unpack(model, progress=False)
    nn.restore(model)
    assert experts.down_proj.requires_grad
    assert model.config._experts_implementation == mixture(family).config._experts_implementation
    assert (experts(x, *routing) - packed).norm() < 0.02 * packed.norm()


def test_pack_skips_experts_on_request_and_changes_nothing_for_a_nan():
    model = mixture("gpt_oss")
    last_experts(model).down_proj.data[2, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"got inf or NaN in model.layers.1.mlp.experts.down_proj"):
        nn.pack(model, "int4", progress=False)
    assert not any(isinstance(each, PackedWeight) for each in model.parameters())
    report = nn.pack(model, "int4", skip="layers.1.mlp.experts", progress=False)
    assert report.not_packed["model.layers.1.mlp.experts"] == "skip names it"
    assert "model.layers.0.mlp.experts.down_proj" in report.relative_errors


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_copies_and_pickles_stay_accelerated(family):
    model, ids = mixture(family), random_ids(1, 5)
    nn.pack(model, "int8", progress=False)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_equal(twin(ids).logits, model(ids).logits)
        assert our_calls(lambda twin=twin: twin(ids)) == our_calls(lambda: model(ids))


def test_router_logits_are_still_recorded():
    model, ids = mixture("mixtral"), random_ids(2, 5)
    expected = copy.deepcopy(model)(ids, output_router_logits=True)
    nn.accelerate(model)
    torch.testing.assert_close(model(ids, output_router_logits=True).aux_loss, expected.aux_loss)


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_block_compiles_whole(family, format, device):
    model = mixture(family, device, torch.bfloat16)
    nn.pack(model, format, progress=False) if format else nn.accelerate(model)
    block, x = model.model.layers[-1].mlp, torch.randn(1, 9, 128, device=device).bfloat16()
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_equal(compiled(x), block(x))
        assert our_calls(lambda: compiled(x)) == {"linear": 1, "experts": 1}


def test_the_decoder_refuses_a_router_that_chooses_otherwise(monkeypatch):
    model = mixture("mixtral")
    router = type(model.model.layers[0].mlp.gate)
    forward = router.forward

    def next_experts(self, x):
        logits, weights, indices = forward(self, x)
        return logits, weights, (indices + 1) % self.num_experts

    monkeypatch.setattr(router, "forward", next_experts)
    with pytest.raises(nn.CannotDecode, match="layer 0's choice of experts differs"):
        nn.Decoder(model, 1, 8)


def test_experts_under_an_adapter_stay_dense():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(mixture("qwen3_moe"), config)
    report = nn.pack(model, "int8", progress=False)
    assert any("peft adds an adapter" in reason for reason in report.not_packed.values())
    model(random_ids(2, 9)).logits.sum().backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)

    nn.pack(packed := mixture("qwen3_moe"), "int8", progress=False)
    with pytest.raises(NotImplementedError, match="pack with skip='experts'"):
        peft.get_peft_model(packed, config)(random_ids(2, 9))


def test_packed_experts_in_a_stock_model_ask_for_accelerate():
    packed, stock = (mixture("mixtral", dtype=torch.bfloat16) for _ in range(2))
    ids = random_ids(2, 9)
    nn.pack(packed, "int8", progress=False)
    stock.load_state_dict(packed.state_dict(), assign=True)
    with pytest.raises(NotImplementedError, match=r"needs torch_ops.nn.accelerate\(model\)"):
        stock(ids)
    nn.accelerate(stock)
    assert_equal(stock(ids).logits, packed(ids).logits)


def test_fp8_experts_beside_ours_keep_their_implementation(monkeypatch):
    from transformers.integrations import finegrained_fp8

    model = mixture("mixtral")
    finegrained_fp8.replace_with_fp8_linear(
        model, ["model.layers.0", "lm_head"], transformers.FineGrainedFP8Config(), True
    )
    implementations = finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS
    former = {model.config._experts_implementation: lambda *_: "theirs"}
    monkeypatch.setattr(implementations, "_local_mapping", former)  # The real one needs a GPU.
    nn.accelerate(model)
    assert model.config._experts_implementation == "torch_ops"
    assert last_experts(model)(None, None, None) == "theirs"
