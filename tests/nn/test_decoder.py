"""nn.Decoder computes the model that it was given."""

import copy
import itertools
from unittest import mock

import numpy as np
import pytest
import torch

from tests.nn.decoding_models import (
    DEVICES,
    FAMILIES,
    LAYERS,
    VOCABULARY,
    WINDOW,
    assert_same_logits,
    decoded,
    forward,
    left_padded,
    random_ids,
    tiny_config,
    tiny_model,
    transformers,
)
from tests.nn.test_pack import quietly_packed
from tests.support.oracle import assert_equal, launched_kernels, our_calls
from torch_ops import nn
from torch_ops.nn._decoding import admission, runner, step
from torch_ops.nn._decoding.network import describe

ORIGINAL = {"original_max_position_embeddings": 32}
ROPES = {
    "linear": {"factor": 4.0},
    "llama3": ORIGINAL | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": ORIGINAL | {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "longrope": ORIGINAL | {"factor": 4.0, "short_factor": [1.5] * 32, "long_factor": [4.0] * 32},
}


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def assert_decodes(model, decoder=None, length=2 * WINDOW, prompt_length=5):
    decoder = decoder or nn.Decoder(model, 2, length)
    ids = random_ids(2, length)
    assert_same_logits(decoded(decoder, ids, prompt_length), forward(model, ids, prompt_length))


def scaled_rope_model(kind, device="cpu"):
    rope = {"rope_type": kind, "rope_theta": 100.0, **ROPES[kind]}
    positions = 32 if kind == "dynamic" else 128
    return tiny_model(device=device, rope_parameters=rope, max_position_embeddings=positions)


@pytest.mark.parametrize("prompt_length", [1, WINDOW, WINDOW + 1, WINDOW + 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_across_its_windows_edge(family, prompt_length):
    assert_decodes(tiny_model(family), prompt_length=prompt_length)


@pytest.mark.parametrize(("width", "forwards"), [(512, 0), (513, 1)])
def test_only_a_long_prefill_runs_the_models_forward(width, forwards):
    model, ids = tiny_model(), random_ids(2, width)
    decoder = nn.Decoder(model, 2, width)
    with mock.patch.object(runner, "run_forward", wraps=runner.run_forward) as run_forward:
        assert_same_logits(decoder.prefill(ids), forward(model, ids, width)[:, 0])
    assert run_forward.call_count == forwards


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        {"hidden_act": "gelu", "head_dim": 40},
    ],
)
def test_llamas_options(changes):
    assert_decodes(tiny_model(**changes))


def test_gemma_3_with_its_vision_tower():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision = {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14, **sizes}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text"), vision_config=vision, mm_tokens_per_image=4
    )
    assert_decodes(transformers.Gemma3ForConditionalGeneration(config).eval())


@pytest.mark.parametrize("kind", ROPES)
def test_rope_scalings(kind):
    model = scaled_rope_model(kind)
    forward(model, random_ids(1, 40), 1)  # Some kinds keep the frequencies of a long input.
    assert_decodes(model, length=32)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_frequencies_that_would_change_are_refused(kind):
    with pytest.raises(nn.CannotDecode, match="frequencies beyond 32 tokens"):
        nn.Decoder(scaled_rope_model(kind), 1, 33)


def test_positions_beyond_one_call_of_the_rotary_module():
    model = tiny_model(num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=8192)
    ids = random_ids(1, 4098)
    assert_same_logits(decoded(nn.Decoder(model, 1, 4098), ids, 4095), forward(model, ids, 4095))


@torch.no_grad()
def stock_steps(model, ids, prompt_length):
    """The model's own logits a token at a time, as its ``generate`` computes them."""
    output = model(ids[:, :prompt_length], use_cache=True)
    cache = {name: output[name] for name in ("past_key_values", "cache") if name in output.keys()}  # noqa: SIM118
    steps = [model(each[:, None], **cache).logits for each in ids[:, prompt_length:].T]
    return torch.cat([output.logits[:, -1:], *steps], 1).float()


def assert_as_close_to_fp32_as_stock(model, device, batch_size=4):
    ids = random_ids(batch_size, 2 * WINDOW, device=device)
    stock = copy.deepcopy(model)
    nn.unpack(stock, progress=False)
    nn.restore(stock)
    theirs = stock_steps(stock, ids, 5)
    exact = forward(stock.float(), ids, 5)
    ours = decoded(nn.Decoder(model, batch_size, 2 * WINDOW), ids, 5)
    assert (ours.dtype, ours.shape[2]) == (torch.float32, VOCABULARY)
    assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm()


@pytest.mark.parametrize("format", [None, "lossless", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_as_close_to_fp32_as_the_stock_models(family, format, device):
    model = tiny_model(family, device, torch.bfloat16)
    if format:
        assert quietly_packed(model, format).packed
    assert_as_close_to_fp32_as_stock(model, device)


def test_float16_with_biases(device):
    model = tiny_model("llama", device, torch.float16, attention_bias=True, mlp_bias=True)
    assert_as_close_to_fp32_as_stock(model, device)


@pytest.mark.hopper
@pytest.mark.parametrize("changes", [{"dtype": torch.float32}, {"head_dim": 40}])
def test_what_our_kernels_do_not_take_is_captured_too(changes):
    model, ids = tiny_model("mistral", "cuda", **changes), random_ids(2, 20, device="cuda")
    ours, theirs = decoded(nn.Decoder(model, 2, 20), ids, 5), forward(model, ids, 5)
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.parametrize("skip", [(), ("k_proj", "up_proj")])
def test_each_layer_rounds_x_if_it_does_in_the_model(skip):
    model, ids = tiny_model(), random_ids(2, 8)
    quietly_packed(model, "fp8", quantize_x=True, skip=skip)
    ours, rounded = decoded(nn.Decoder(model, 2, 8), ids, 3), forward(model, ids, 3)
    nn.restore(model)
    assert (ours - rounded).norm() < 0.2 * (ours - forward(model, ids, 3)).norm()


def eager_step(model, batch_size=2):
    network = describe(model)
    buffers = step.Buffers(network, batch_size, 64)
    return torch.no_grad()(lambda: step.step(network, buffers, False))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_layer_is_seven_of_our_ops(family):
    each_layer = {"linear_multi": 1, "_append_and_attend": 1, "gated_linear": 1, "linear": 2}
    calls = {name: count * LAYERS for name, count in each_layer.items()}
    others = {"rms_norm": 2 * LAYERS + 1, "linear_out": 1}
    assert our_calls(eager_step(tiny_model(family))) == calls | others


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("family", "format"), [*((each, None) for each in FAMILIES), ("llama", "int4")]
)
def test_only_our_kernels_run_between_the_layers(family, format):
    model = tiny_model(family, "cuda")
    if format:
        quietly_packed(model, format)
    kernels = launched_kernels(eager_step(model))
    ours = [index for index, name in enumerate(kernels) if "torch_ops" in name]
    assert len(ours) >= 7 * LAYERS + 2
    assert ours == [*range(ours[0], ours[-1] + 1)], kernels
    assert family != "llama" or len(kernels) - len(ours) <= 3, kernels


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_masked_tokens_are_left_out_wherever_they_are(family, batch_invariant):
    model, ids, later = tiny_model(family), random_ids(4, 20), random_ids(4, 3)
    mask = torch.ones_like(ids)
    mask[:, 0] = mask[1, :17] = mask[2, 15:] = mask[3, 4:9] = 0
    decoder = nn.Decoder(model, 4, 22, batch_invariant=batch_invariant)
    first = decoder.prefill(ids.masked_fill(mask == 0, -100), mask)
    logits = torch.stack([first, *map(decoder.step, later.T)], 1)
    for row, kept in enumerate(mask.bool()):
        alone = torch.cat([ids[row, kept], later[row]])[None]
        assert_same_logits(logits[row], forward(model, alone, int(kept.sum()))[0])


def assert_invariant(model, length, new, batch_sizes):
    device = model.device
    prompt, later = random_ids(length, device=device), random_ids(new, 1, device=device)
    results = []
    for size, is_padded in itertools.product(batch_sizes, [False, True]):
        lengths = torch.randint(1, length + 40, (size,)).tolist() if is_padded else [length] * size
        prompts = [random_ids(each, device=device) for each in lengths]
        row = 2 * size // 3
        prompts[row] = prompt
        ids, mask = left_padded(prompts, length + 43 * is_padded)
        decoder = nn.Decoder(model, size, ids.shape[1] + new + 101 * len(results))
        tokens = random_ids(new, size, device=device)
        tokens[:, row : row + 1] = later
        logits = [decoder.prefill(ids, mask), *map(decoder.step, tokens)]
        results.append(torch.stack([each[row] for each in logits]))
        assert_equal(results[-1], results[0], f"batch {size}, padded: {is_padded}")


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mixtral"])
def test_batch_invariance_on_the_cpu(family):
    model = tiny_model(family, dtype=torch.bfloat16)
    nn.accelerate(model, batch_invariant=True)
    assert_invariant(model, 17, 4, [1, 3])


@pytest.mark.hopper
@pytest.mark.parametrize("length", [37, 1500])
@pytest.mark.parametrize(
    ("family", "format", "changes"),
    [
        ("llama", None, {"head_dim": 128, "hidden_size": 1024, "intermediate_size": 2048}),
        ("gemma3_text", "int4", {"sliding_window": 200}),
        ("qwen3_moe", "int4", {"hidden_size": 1024, "num_experts": 128, "num_experts_per_tok": 8}),
        ("gpt_oss", None, {"sliding_window": 200}),
    ],
)
def test_batch_invariance(family, format, changes, length):
    model = tiny_model(family, "cuda", max_position_embeddings=4096, **changes)
    if format:
        quietly_packed(model, format, batch_invariant=True)
    else:
        nn.accelerate(model, batch_invariant=True)
    assert_invariant(model, length, 200, [1, 8, 64])


def test_the_mode_follows_the_model_unless_it_is_given():
    model = tiny_model()
    assert not nn.Decoder(model, 1, 4).batch_invariant
    assert nn.Decoder(model, 1, 4, batch_invariant=True).batch_invariant
    nn.accelerate(model, batch_invariant=True)
    assert nn.Decoder(model, 1, 4).batch_invariant
    assert not nn.Decoder(model, 1, 4, batch_invariant=False).batch_invariant


def test_a_new_prefill_forgets_the_earlier_sequences(device):
    model, ids = tiny_model(device=device), random_ids(2, 9, device=device)
    decoder = nn.Decoder(model, 2, 16)
    first = decoded(decoder, ids, 4)
    for cache in decoder._runner.buffers.caches:
        cache.fill_(torch.nan)
    assert_equal(decoded(decoder, ids, 4), first)


def test_modes_of_pytorch_change_nothing(device):
    model, ids = tiny_model(device=device), random_ids(2, 9, device=device)
    expected = decoded(nn.Decoder(copy.deepcopy(model), 2, 9), ids, 4)
    with torch.inference_mode(), torch.autocast(device, torch.float16):
        decoder = nn.Decoder(model, 2, 9)
        assert_equal(decoded(decoder, ids, 4), expected)
    assert_equal(decoded(decoder, ids.cpu().int(), 4), expected)
    assert not expected.requires_grad


def test_building_leaves_the_generator_and_the_model_alone(device):
    model = tiny_model(device=device)
    state = torch.get_rng_state if device == "cpu" else torch.cuda.get_rng_state
    before, has_cudnn = state(), torch.backends.cuda.cudnn_sdp_enabled()
    nn.Decoder(model, 1, 4)
    assert_equal(state(), before)
    assert torch.backends.cuda.cudnn_sdp_enabled() == has_cudnn
    assert not any(each._forward_pre_hooks or each._forward_hooks for each in model.modules())


def load_other_weights(model, assign):
    model.load_state_dict(tiny_model(device=model.device.type).state_dict(), assign=assign)


CHANGES = {
    "overwritten": lambda model: load_other_weights(model, assign=False),
    "replaced": lambda model: load_other_weights(model, assign=True),
    "packed": quietly_packed,
    "cast": lambda model: model.half(),
    "scale": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.3),
    "activation": lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.ReLU()),
    "frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "fewer layers": lambda model: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_prefill_notices_a_changed_model(change, device):
    model, ids = tiny_model(device=device), random_ids(2, 9, device=device)
    decoder = nn.Decoder(model, 2, 9)
    before = decoded(decoder, ids, 4)
    CHANGES[change](model)
    after = decoded(decoder, ids, 4)
    assert_equal(after, decoded(nn.Decoder(copy.deepcopy(model), 2, 9), ids, 4))
    assert not torch.equal(after, before)


@pytest.mark.parametrize(
    ("path", "name", "values"),
    [
        ("self_attn", "scaling", np.linspace(0.1, 0.3, 2)),
        ("input_layernorm", "variance_epsilon", torch.tensor([1e-6, 0.1])),
        ("mlp", "act_fn", [torch.nn.functional.silu, torch.relu]),
        ("input_layernorm", "weight", [torch.ones(128), torch.full([128], 2.0)]),
    ],
)
def test_a_change_counts_whatever_its_type(path, name, values):
    """The CPU has no graph that could go stale, so this looks at the runner."""
    model = tiny_model()
    decoder, module = nn.Decoder(model, 2, 24), model.model.layers[1].get_submodule(path)
    for value in values:
        earlier = decoder._runner
        delattr(module, name)
        setattr(module, name, value)
        assert_decodes(model, decoder)
        assert decoder._runner is not earlier


@pytest.mark.parametrize("kind", [None, "longrope"])
def test_an_unchanged_model_is_neither_checked_nor_captured_again(kind, monkeypatch):
    model = scaled_rope_model(kind) if kind else tiny_model()
    decoder = nn.Decoder(model, 2, 24)
    runner = decoder._runner
    monkeypatch.setattr(admission, "check", None)
    assert_decodes(model, decoder)
    assert_decodes(model, decoder)
    assert_decodes(model)
    assert decoder._runner is runner


@pytest.mark.hopper
def test_a_step_never_waits_and_survives_the_loss_of_the_weights():
    model, ids = tiny_model(device="cuda"), random_ids(2, 9, device="cuda")
    decoder = nn.Decoder(model, 2, 9)
    expected = decoded(decoder, ids, 4)[:, 1]
    decoder.prefill(ids[:, :4])
    model.cpu()
    litter = [torch.full_like(each, torch.nan, device="cuda") for each in model.parameters()]
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = decoder.step(ids[:, 4])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(logits, expected)
    del litter


def test_a_step_that_fails_ends_the_sequences(monkeypatch):
    decoder = nn.Decoder(tiny_model(), 2, 9)
    decoder.prefill(random_ids(2, 3))
    monkeypatch.setattr(step, "feed_forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        decoder.step(random_ids(2))
    with pytest.raises(RuntimeError, match="Call prefill first"):
        decoder.step(random_ids(2))


def test_a_head_that_is_wider_than_the_embedding():
    model = tiny_model()
    model.lm_head = torch.nn.Linear(128, 4 * VOCABULARY)
    assert_decodes(model)


def test_it_stops_at_max_length(device):
    decoder = nn.Decoder(tiny_model(device=device), 2, 5)
    tokens = random_ids(2, device=device)
    with pytest.raises(RuntimeError, match="Call prefill first"):
        decoder.step(tokens)
    decoder.prefill(*left_padded([random_ids(4), random_ids(2)], width=9))
    decoder.step(tokens[:, None])
    with pytest.raises(RuntimeError, match="already has max_length=5 tokens"):
        decoder.step(tokens)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d.prefill([[1], [2]]), TypeError, "tensor as input_ids, got list"),
        (lambda d: d.prefill(torch.ones(2, 3)), TypeError, "got torch.float32"),
        (lambda d: d.prefill(random_ids(3, 2)), ValueError, r"shape \[2, T\], got \[3, 2\]"),
        (lambda d: d.prefill(random_ids(2, 6)), ValueError, "max_length=5 tokens, got one of 6"),
        (lambda d: d.prefill(random_ids(2, 0)), ValueError, "got one of 0"),
        (lambda d: d.prefill(random_ids(2, 2), torch.zeros(2, 2)), ValueError, "got one of 0"),
        (lambda d: d.prefill(random_ids(2, 2), torch.ones(2)), ValueError, r"mask.*got \[2\]"),
        (lambda d: d.step(random_ids(1)), ValueError, r"shape \[2\], got \[1\]"),
        (lambda d: d.step(torch.tensor([3, 320])), ValueError, "tokens from 0 to 319, got 320"),
        (lambda d: d.prefill(torch.tensor([[3], [-1]])), ValueError, "from 0 to 319, got -1"),
        (lambda d: d.step(3), TypeError, "tensor as tokens, got int"),
        (lambda d: nn.Decoder(d._model, 0, 4), ValueError, "batch_size >= 1"),
        (lambda d: nn.Decoder(d._model, 1, 4.0), TypeError, "an int as max_length"),
        (lambda d: nn.Decoder(d._model, 1, 4, batch_invariant=1), TypeError, "a bool"),
        (lambda d: nn.Decoder("llama", 1, 4), TypeError, "torch.nn.Module"),
    ],
)
def test_bad_input_raises_and_leaves_the_sequences(call, error, message):
    model, ids = tiny_model(), random_ids(2, 4)
    decoder = nn.Decoder(model, 2, 5)
    decoder.prefill(ids[:, :3])
    with pytest.raises(error, match=message):
        call(decoder)
    assert_same_logits(decoder.step(ids[:, 3]), forward(model, ids, 4)[:, 0])
