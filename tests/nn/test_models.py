"""accelerate on transformers' models."""

import copy
import os
import pickle
from pydoc_data.topics import topics

import pytest
import torch
from torch._dynamo.utils import counters

from tests.support.oracle import assert_equal, launched_kernels, our_calls
from torch_ops import nn

transformers = pytest.importorskip("transformers")

LAYERS = 2
FAMILIES = ["llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"]
FUSED = {"linear_multi": LAYERS, "gated_linear": LAYERS, "linear": 2 * LAYERS + 1}
# A name on the hub or a folder. TORCH_OPS_TEST_MODEL may name any checkpoint built like Llama.
PRETRAINED = os.environ.get("TORCH_OPS_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def small_model(family, device, dtype=torch.bfloat16):
    sizes = {"hidden_size": 256, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
    if family != "gpt2":
        sizes |= {"intermediate_size": 704, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=1003, initializer_range=0.05, bos_token_id=1, eos_token_id=2, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model.to(device).eval()


def tokens(device, batch=2, length=48):
    return torch.randint(3, 1000, (batch, length), device=device)


@torch.no_grad()
def assert_as_close_to_fp32_as_stock(model, batches, wrap=lambda model: model):
    """Returns the accelerated model."""
    exact_model, accelerated = copy.deepcopy(model).float(), copy.deepcopy(model)
    nn.accelerate(accelerated)
    for ids in batches:
        exact = exact_model(ids).logits
        ours, stock = ((wrap(m)(ids).logits - exact).norm() for m in (accelerated, model))
        assert 0 < ours <= 1.1 * stock, ids.shape
    return accelerated


@torch.no_grad()
def assert_ran(function, calls, device):
    assert our_calls(function) == calls
    if device == "cuda":
        kernels = launched_kernels(function)
        assert sum("linear_kernel" in kernel for kernel in kernels) == sum(calls.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(family, device):
    batches = [tokens(device, 32, 1), tokens(device, 3, 200), tokens(device)]
    model = assert_as_close_to_fp32_as_stock(small_model(family, device), batches)
    assert_ran(lambda: model(batches[-1]), FUSED, device)


def test_gpt2s_transposed_weights(device):
    ids = tokens(device)
    model = assert_as_close_to_fp32_as_stock(small_model("gpt2", device), [ids])
    assert_ran(lambda: model(ids), {"linear": 4 * LAYERS + 1}, device)
    nn.accelerate(model, batch_invariant=True)
    assert_ran(lambda: model(ids), {"linear": 4 * LAYERS + 1}, device)
    nn.restore(model)
    assert our_calls(lambda: model(ids)) == {}


def linear_by_float32(x, weight, bias=None, linear=torch.nn.functional.linear):
    """PyTorch sums so anyway, but ten times as slowly on a CPU without bfloat16 instructions."""
    return linear(x.float(), weight.float(), bias if bias is None else bias.float()).to(x.dtype)


def test_a_pretrained_model(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.nn.functional, "linear", linear_by_float32)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.bfloat16)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{PRETRAINED} cannot be loaded: {error}")
    # Python's manual. The error has heavy tails: over 50 tokens the ratio is 0.75 to 1.2 by chance.
    ids = tokenizer(topics["types"][:16000], return_tensors="pt").input_ids
    ids = ids[0, :2048].view(16, 128).to(device)
    model = assert_as_close_to_fp32_as_stock(model.to(device), [ids])
    layers = model.config.num_hidden_layers
    calls = {"linear_multi": layers, "gated_linear": layers, "linear": 2 * layers + 1}
    assert_ran(lambda: model(ids[:1]), calls, device)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_compiled_logits(family, device):
    ids = tokens(device)
    model = assert_as_close_to_fp32_as_stock(
        small_model(family, device), [ids], lambda model: torch.compile(model, fullgraph=True)
    )
    compiled = torch.compile(model, fullgraph=True)
    assert_ran(lambda: compiled(ids), FUSED, device)


@torch.no_grad()
def test_no_recompilation_as_m_changes():
    model = small_model("llama", "cpu")
    nn.accelerate(model)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, length in ((3, 50), (2, 2), (5, 300)):
        compiled(tokens("cpu", batch, length), use_cache=False)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_layers_hold_their_own_modes(family):
    """Dynamo's guards on a class's attribute cost a compiled Llama half a millisecond a token."""
    model = small_model(family, "cpu")
    model.own_layer = nn.Linear(256, 256, dtype=torch.bfloat16)

    def modes(layers):
        return {(vars(each)["batch_invariant"], vars(each)["quantize_x"]) for each in layers}

    assert modes([model.own_layer]) == {(False, False)}
    nn.accelerate(model)
    layers = [each for each in model.modules() if hasattr(each, "quantize_x")]
    assert modes(layers) == {(False, False)}
    nn.pack(model, "fp8", quantize_x=True, progress=False)
    nn.accelerate(model)
    assert modes(layers) == {(False, False), (False, True)}  # The head stays dense.
    nn.unpack(model, progress=False)
    assert modes(layers) == {(False, False)}


@pytest.mark.hopper
def test_the_pass_is_active_inside_generate():
    model, ids = small_model("llama", "cuda"), tokens("cuda", 2, 8)
    nn.accelerate(model)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}

    def generate():
        return model.generate(
            ids,
            cache_implementation="static",
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )

    generate()
    kernels = launched_kernels(generate)
    assert sum("linear_kernel" in kernel for kernel in kernels) == 6 * sum(FUSED.values())
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
    assert not counters["inductor"]["cudagraph_skips"]
    output = generate()
    nn.restore(model)
    with torch.no_grad():
        exact = model.float()(output.sequences[:, :-1]).logits[:, -6:]
    assert (torch.stack(output.logits, 1) - exact).norm() < 0.03 * exact.norm()


def test_saving_pickling_and_exporting(tmp_path):
    model, ids = small_model("qwen3", "cpu", torch.float32), tokens("cpu")
    expected = model(ids).logits
    nn.accelerate(model)
    model.save_pretrained(tmp_path)
    assert_equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, expected)
    twin = pickle.loads(pickle.dumps(model))
    assert_ran(lambda: twin(ids), FUSED, "cpu")
    torch.export.save(
        torch.export.export(model.model.layers[0].mlp, (expected[..., :256],)), tmp_path / "mlp.pt2"
    )
    loaded = torch.export.load(tmp_path / "mlp.pt2").module()
    torch.testing.assert_close(
        loaded(expected[..., :256]), twin.model.layers[0].mlp(expected[..., :256])
    )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_under_autocast(device, checkpointing):
    stock, ids = small_model("qwen2", device, torch.float32).train(), tokens(device)
    if checkpointing:
        stock.gradient_checkpointing_enable()
    model = copy.deepcopy(stock)
    nn.accelerate(model)

    def gradient(model, low=True):
        with torch.autocast(device, torch.bfloat16, enabled=low):
            loss = model(ids, labels=ids, use_cache=False).loss
        return torch.cat(
            [each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])]
        )

    exact = gradient(stock, low=False)
    assert (gradient(model) - exact).norm() <= 1.1 * (gradient(stock) - exact).norm()


@pytest.mark.parametrize("accelerate_first", [False, True])
def test_lora_adapters_still_count(accelerate_first):
    peft = pytest.importorskip("peft")
    ids, logits = tokens("cpu"), []
    for accelerate in (nn.accelerate, lambda model: None):
        torch.manual_seed(0)
        model = small_model("llama", "cpu", torch.float32)
        if accelerate_first:
            accelerate(model)
        config = peft.LoraConfig(target_modules=["k_proj", "up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        if not accelerate_first:
            accelerate(model)
        with torch.no_grad():
            logits.append(model(ids).logits)
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_the_batch_invariant_report_names_attention_and_norms():
    report = str(nn.accelerate(small_model("llama", "cpu"), batch_invariant=True))
    assert "model.layers.*.self_attn (2): linear_multi(q_proj, k_proj, v_proj)" in report
    assert "model.layers.*.self_attn (2): attention" in report
    assert "model.layers.*.input_layernorm (2): a norm" in report


def test_a_forward_that_transformers_decorates_is_fused_and_stays_decorated():
    deprecate_kwarg = pytest.importorskip("transformers.utils.deprecation").deprecate_kwarg

    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k = torch.nn.Linear(8, 8), torch.nn.Linear(8, 4)

        @deprecate_kwarg("oldest", "999.0", new_name="old")
        @deprecate_kwarg("old", "999.0", new_name="x")
        def forward(self, x):
            return self.q(x), self.k(x)

    pair, x = Pair(), torch.randn(3, 8)
    expected = pair(x)
    nn.accelerate(pair)
    assert our_calls(lambda: pair(x)) == {"linear_multi": 1}
    with pytest.warns(FutureWarning, match="deprecated"):
        torch.testing.assert_close(pair(oldest=x), expected)
