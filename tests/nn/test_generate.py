"""nn.generate gives what model.generate gives."""

import concurrent.futures
import copy
import gc
import os
import pickle
import warnings
import weakref

import pytest
import torch

from tests.nn.decoding_models import (
    DEVICES,
    FAMILIES,
    VOCABULARY,
    assert_same_logits,
    forward,
    left_padded,
    random_ids,
    tiny_model,
    transformers,
)
from tests.nn.test_decoder import scaled_rope_model
from tests.nn.test_models import PRETRAINED, linear_by_float32
from tests.nn.test_pack import quietly_packed
from tests.support.oracle import assert_equal
from torch_ops import nn
from torch_ops.nn._decoding import admission, generate, loop, progress, runner, spares

pytestmark = pytest.mark.filterwarnings("error:nn.generate")

HARDWARE_OBSTACLE = generate._hardware_obstacle
RECORDED = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
# A tenth of the tokens, so that sequences end at different steps.
ENDS = {"eos_token_id": [*range(5, VOCABULARY, 10)], "max_new_tokens": 60}


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _our_loop_on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(generate, "_hardware_obstacle", lambda model: None)


def padded_inputs(device="cpu", lengths=(9, 4, 15)):
    ids, mask = left_padded([random_ids(each, device=device) for each in lengths])
    return {"input_ids": ids, "attention_mask": mask}


class Streamer:
    def __init__(self):
        self.got = []

    def put(self, tokens):
        assert tokens.is_cpu
        self.got.append(tokens)

    def end(self):
        self.got.append(torch.tensor(-1))


class StatefulProcessor(transformers.LogitsProcessor):
    def __init__(self):
        self.got = []

    def __call__(self, input_ids, scores):
        self.got.append(input_ids)
        scores[:, 7] = len(self.got) % 5
        return scores


class StopsAtMultiples(transformers.StoppingCriteria):
    def __init__(self):
        self.got = []

    def __call__(self, input_ids, scores, **kwargs):
        self.got.append(input_ids)
        return input_ids[:, -1] % 6 == 0


SETTINGS = {
    "greedy": lambda: {},
    "one token": lambda: {"max_new_tokens": 1},
    "max_length": lambda: {"max_new_tokens": None, "max_length": 19},
    "ends": lambda: ENDS,
    "ends without a pad token": lambda: ENDS | {"pad_token_id": None},
    "min_new_tokens": lambda: ENDS | {"min_new_tokens": 6},
    "sampled": lambda: ENDS | {"do_sample": True},
    "warped": lambda: {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
    "several": lambda: ENDS | {"do_sample": True, "num_return_sequences": 2},
    "penalties": lambda: {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    "allowed": lambda: {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, len(ids)]},
    "processor": lambda: ENDS | {"logits_processor": [StatefulProcessor()]},
    "criterion": lambda: {"stopping_criteria": [StopsAtMultiples()], "max_new_tokens": 60},
    "criterion and ends": lambda: ENDS | {"stopping_criteria": [StopsAtMultiples()]},
    "no time": lambda: {"max_time": 0.0},
    "no cache": lambda: {"use_cache": False},
}


def observed(run, inputs, settings, **more):
    """The result, what the caller's objects were given, and the generator's next number."""
    options = {"max_new_tokens": 8, "streamer": Streamer()} | settings() | more
    torch.manual_seed(1)
    result = run(**inputs, **options)
    own = (*options.get("logits_processor", ()), *options.get("stopping_criteria", ()))
    got = [each.got for each in (options["streamer"], *own)]
    return result, [got, torch.rand(1, device=inputs["input_ids"].device)]


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_result_is_transformers(setting, device):
    model, inputs, settings = tiny_model(device=device), padded_inputs(device), SETTINGS[setting]

    def run(**options):
        return nn.generate(model, **options)

    ours, our_effects = observed(run, inputs, settings, **RECORDED)
    assert_equal(observed(run, inputs, settings), (ours.sequences, our_effects))
    if device == "cuda":  # In 16 bits a near tie may fall either way, so both get our logits.
        logits = iter([each.clone() for each in ours.logits])
        model.lm_head.register_forward_hook(lambda *_: next(logits)[:, None])
    theirs, their_effects = observed(model.generate, inputs, settings, **RECORDED)
    assert (type(ours), [*ours]) == (type(theirs), [*theirs])
    assert_equal((ours.sequences, our_effects), (theirs.sequences, their_effects))
    assert_same_logits(ours.scores, theirs.scores)
    if settings().get("max_new_tokens") == 60 and device == "cpu":
        assert 1 < len(ours.scores) < 60


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_and_going_on_from_the_returned_cache(family):
    model, inputs = tiny_model(family), padded_inputs()
    ours = nn.generate(model, **inputs, max_new_tokens=6, **RECORDED)
    theirs = model.generate(**inputs, max_new_tokens=9, **RECORDED)
    assert_same_logits(ours.logits, theirs.logits[:6])
    name, cache = [*ours.items()][-1]
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
    options = {"attention_mask": mask, "max_new_tokens": 3, name: cache}
    assert_same_logits(
        model.generate(ours.sequences, **options, **RECORDED).logits, theirs.logits[6:]
    )


def test_other_ways_to_pass_the_arguments():
    model, ids = tiny_model(), random_ids(1, 4)
    config = transformers.GenerationConfig(max_new_tokens=5, repetition_penalty=2.0)
    expected = model.generate(ids, config)
    assert_equal(nn.generate(model, ids, config), expected)
    assert_equal(nn.generate(model, inputs=ids, generation_config=config), expected)
    streamer = Streamer()
    nn.generate(model, ids, config, None, None, None, None, None, streamer)
    assert len(streamer.got) == 1 + 5 + 1
    model.generation_config.update(max_new_tokens=5, repetition_penalty=2.0)
    assert_equal(nn.generate(model, ids, cache_implementation="static"), expected)
    assert_equal(nn.generate(model), model.generate())
    with pytest.raises(ValueError, match="max_new_tokns"):
        nn.generate(model, ids, max_new_tokns=3)
    with pytest.raises(TypeError, match="a model with generate"):
        nn.generate(torch.nn.Linear(2, 2), ids)


def test_the_argmax_in_two_stages_takes_the_first_of_equals(device):
    scores = torch.randn(5, 128256, device=device)
    scores[1, [70000, 70001, 128255]] = 9
    scores[2, 128255] = 9
    scores[3] = -torch.inf
    scores[4, [300, 9000]] = torch.nan
    out = torch.empty(5, dtype=torch.int64, device=device)
    loop._argmax(scores, out)
    assert_equal(out, scores.argmax(1))


def assert_falls_back(model, reason, make_options):
    """With one warning, in the first call."""
    for count in (1, 0):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours = nn.generate(model, **make_options(), max_new_tokens=3)
        caught = [each for each in caught if "nn.generate" in str(each.message)]
        assert [(reason in str(e.message), e.filename) for e in caught] == [
            (True, __file__)
        ] * count
        assert_equal(ours, model.generate(**make_options(), max_new_tokens=3))
    with pytest.raises(nn.CannotDecode, match=reason):
        nn.generate(model, **make_options(), max_new_tokens=3, batch_invariant=True)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("beam search", lambda: {"num_beams": 2}),
        ("assisted generation", lambda: {"prompt_lookup_num_tokens": 2}),
        ("output_hidden_states", lambda: {"output_hidden_states": True}),
        ("position_ids", lambda: {"position_ids": torch.tensor([[0, 2, 4, 6]])}),
        ("past_key_values", lambda: {"past_key_values": transformers.DynamicCache()}),
        ("inputs_embeds", lambda: {"inputs_embeds": torch.ones(1, 4, 128)}),
        ("is_causal", lambda: {"is_causal": False}),
        ("prefill_chunk_size", lambda: {"prefill_chunk_size": 2}),
        ("padding on the left", lambda: {"attention_mask": torch.tensor([[1, 1, 1, 0]])}),
        ("padding on the left", lambda: {"attention_mask": torch.tensor([[1, 0, 1, 1]])}),
    ],
)
def test_unserved_arguments_run_transformers_loop(reason, options):
    ids = random_ids(1, 4)
    assert_falls_back(tiny_model(), reason, lambda: {"input_ids": ids} | options())


def test_unserved_models_run_transformers_loop(monkeypatch):
    inputs = {"input_ids": random_ids(1, 31)}
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=VOCABULARY)
    assert_falls_back(transformers.GPT2LMHeadModel(config).eval(), "known family", inputs.copy)
    assert_falls_back(scaled_rope_model("dynamic"), "beyond 32 tokens", inputs.copy)
    model = tiny_model()
    with model.lm_head.register_forward_hook(lambda module, x, y: -y):
        assert_falls_back(model, "lm_head has a hook", inputs.copy)
    monkeypatch.setattr(generate, "_hardware_obstacle", HARDWARE_OBSTACLE)
    assert_falls_back(model, "Hopper GPU", inputs.copy)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_window_that_only_transformers_cache_obeys(cache):
    model, ids = tiny_model(sliding_window=8), random_ids(1, 7)
    options = {"input_ids": ids, "cache_implementation": cache}
    ours = nn.generate(model, **options, max_new_tokens=2, **RECORDED)
    assert_same_logits(ours.logits, model.generate(**options, max_new_tokens=2, **RECORDED).logits)
    assert_falls_back(model, "only the last 8 tokens", options.copy)


def test_phi_3_keeps_its_context_beyond_its_original_length():
    model = tiny_model("phi3", original_max_position_embeddings=8)
    ours = nn.generate(model, random_ids(1, 6), max_new_tokens=6, **RECORDED)
    assert_same_logits(torch.stack(ours.logits, 1), forward(model, ours.sequences[:, :-1], 6))


def test_no_limit_runs_transformers_loop_with_one_warning_for_all_lengths():
    model, options = tiny_model(), ENDS | {"max_new_tokens": 2**62, "max_time": 0.0}
    with pytest.warns(UserWarning, match="does not fit"):
        nn.generate(model, random_ids(1, 4), **options)
    ids = random_ids(1, 5)
    assert_equal(nn.generate(model, ids, **options), model.generate(ids, **options))


def test_a_cache_that_does_not_fit_runs_transformers_loop_and_streams_once(monkeypatch):
    def no_room(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(runner, "Buffers", no_room)
    streamer = Streamer()
    with pytest.warns(UserWarning, match="does not fit"):
        nn.generate(tiny_model(), random_ids(1, 4), max_new_tokens=3, streamer=streamer)
    assert len(streamer.got) == 1 + 3 + 1


def test_the_check_and_the_runner_are_reused(device, monkeypatch):
    model, inputs = tiny_model(device=device), padded_inputs(device)
    first = nn.generate(model, **inputs, max_new_tokens=8)
    monkeypatch.setattr(admission, "check", None)
    monkeypatch.setattr(spares, "Runner", None)
    nn.generate(model, **padded_inputs(device, (30, 1, 2)), max_new_tokens=3)
    assert_equal(nn.generate(model, **inputs, max_new_tokens=8), first)


def test_a_large_cache_is_not_kept(device, monkeypatch):
    model, inputs = tiny_model(device=device), padded_inputs(device)
    monkeypatch.setattr(spares, "_MOST_KEPT_BYTES", 1000)
    results, reserved = [], []
    for _ in range(4):
        results.append(nn.generate(model, **inputs, max_new_tokens=8).cpu())
        reserved.append(torch.cuda.memory_reserved() if device == "cuda" else 0)
    assert spares._SPARES[model].runner is None
    assert_equal(results[-1], results[0])
    assert reserved[-1] == reserved[1]


def test_nothing_of_the_model_is_kept_alive(device):
    model, inputs = tiny_model(device=device), padded_inputs(device)
    nn.generate(model, **inputs, max_new_tokens=4)
    dense = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    quietly_packed(model)
    assert dense() is None
    packed = nn.generate(model, **inputs, max_new_tokens=4)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_equal(nn.generate(twin, **inputs, max_new_tokens=4), packed)
    remains = [weakref.ref(each) for each in (model, model.model, spares._SPARES[model].runner)]
    del model
    gc.collect()
    assert [each() for each in remains] == [None] * 3


def test_an_error_in_the_loop_leaves_the_next_call_right(device):
    model, inputs = tiny_model(device=device), padded_inputs(device)
    expected = nn.generate(model, **inputs, max_new_tokens=8)
    failing = [lambda ids, scores: scores if ids.shape[1] < 18 else 1 / 0]
    with pytest.raises(ZeroDivisionError):
        nn.generate(model, **inputs, max_new_tokens=8, logits_processor=failing)
    assert_equal(nn.generate(model, **inputs, max_new_tokens=8), expected)


def test_threads_share_a_model(device):
    model = tiny_model(device=device)
    prompts = [random_ids(1, 4 + index, device=device) for index in range(6)]

    def run(ids):
        return nn.generate(model, ids, max_new_tokens=8, do_sample=True, top_k=1)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = [*pool.map(run, prompts)]
    assert_equal(results, [*map(run, prompts)])


def test_batch_invariance(device):
    model = tiny_model(device=device, dtype=torch.bfloat16)
    length, new = (300, 200) if device == "cuda" else (9, 4)
    inputs = padded_inputs(device, (3, length, length + 20))
    options = {"batch_invariant": True, **RECORDED}
    alone = nn.generate(model, inputs["input_ids"][1:2, 20:], max_new_tokens=new + 60, **options)
    batch = nn.generate(model, **inputs, max_new_tokens=new, **options)
    assert_equal(torch.stack(batch.logits)[:, 1], torch.stack(alone.logits)[:new, 0])


def test_an_invariant_model_is_told_what_the_fallback_loses():
    model = tiny_model()
    nn.accelerate(model, batch_invariant=True)
    with pytest.warns(UserWarning, match="may depend on the batch"):
        nn.generate(model, random_ids(1, 3), max_new_tokens=2, num_beams=2)


@pytest.mark.hopper
@pytest.mark.parametrize("setting", ["greedy", "min_new_tokens", "warped", "criterion and ends"])
def test_the_loop_never_lets_the_gpu_run_dry(setting, monkeypatch):
    """Its only wait is for an event, with the next step queued behind it."""
    monkeypatch.setattr(generate, "_hardware_obstacle", HARDWARE_OBSTACLE)
    prefill, receive = runner.Runner.prefill, progress.Progress.receive

    def strict_after(*args):
        prefill(*args)
        torch.cuda.set_sync_debug_mode("error")

    def lenient_at_the_end(self):
        is_last = receive(self) or next(left) == 1
        torch.cuda.set_sync_debug_mode("default" if is_last else "error")
        return is_last

    monkeypatch.setattr(runner.Runner, "prefill", strict_after)
    monkeypatch.setattr(progress.Progress, "receive", lenient_at_the_end)
    left = iter(range(30, 0, -1))
    # With dozens of EOS tokens, the torch.isin in transformers' processor would wait.
    options = SETTINGS[setting]() | {"max_new_tokens": 30, "eos_token_id": [5, 15, 25]}
    options["streamer"] = Streamer()
    try:
        nn.generate(tiny_model(device="cuda"), **padded_inputs("cuda"), **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.hopper
def test_on_a_stream_of_the_callers():
    model, inputs = tiny_model(device="cuda"), padded_inputs("cuda")
    expected = nn.generate(model, **inputs, **ENDS)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_equal(nn.generate(model, **inputs, **ENDS), expected)


def test_a_pretrained_model_writes_the_stock_models_tokens(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.nn.functional, "linear", linear_by_float32)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.bfloat16)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{PRETRAINED} cannot be loaded: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["One, two, three,", "The planets of the solar system, in their order, are"]
    inputs = tokenizer(texts, return_tensors="pt", padding=True).to(device)
    new = 100 if device == "cuda" else 5
    options = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False}
    ids = nn.generate(model.to(device), **inputs, **options)

    # The stock model on our tokens, so that one near tie does not end the comparison.
    mask = torch.nn.functional.pad(inputs.attention_mask, (0, new), value=1)
    with torch.no_grad():
        logits = model(ids, attention_mask=mask).logits[:, -new - 1 : -1].float()
    logits[..., model.generation_config.eos_token_id] = -torch.inf
    best, ours = logits.amax(2), logits.gather(2, ids[:, -new:, None])[..., 0]
    assert (best - ours <= 3 * torch.finfo(torch.bfloat16).eps * best.abs().clamp(min=16)).all()
    assert (best == ours).float().mean() >= 0.9

    first = tokenizer(texts[:1], return_tensors="pt").to(device)
    stopped = nn.generate(model, **first, **options, stop_strings=[","], tokenizer=tokenizer)
    assert tokenizer.decode(stopped[0], skip_special_tokens=True) == "One, two, three, four,"
