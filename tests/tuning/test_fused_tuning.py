"""Tuning the launches that several layers share."""

import dataclasses
import sys

import pytest
import torch

from tests.support.oracle import Glu, assert_gated_exact, assert_multi_exact, ternary
from tests.tuning.test_cache import GPU, warnings_of
from tests.tuning.test_tuning import SPLIT_K, this_gpu
from torch_ops import __main__ as command_line
from torch_ops import gated_linear, nn, pack, tuning
from torch_ops.tuning import _cache, _stopwatch
from torch_ops.tuning._cache import Entry
from torch_ops.tuning._layers import Layer, layers_of

pytestmark = pytest.mark.usefixtures("cache_directory")

PLAIN = Entry("bfloat16", 256, 512, 1, 8, SPLIT_K)
GATED = dataclasses.replace(PLAIN, is_gated=True)
SIBLINGS = dataclasses.replace(PLAIN, siblings=(64, 72))


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(64, n) for n in (96, 32, 32))

    def forward(self, x):
        return [self.q(x), self.k(x), self.v(x)]


def shared_launches(model):
    return [layer for layer in layers_of(model, None) if len(layer.widths) > 1]


def test_an_accelerated_model_has_shared_launches():
    model = torch.nn.Sequential(Glu(), Heads()).half()
    assert shared_launches(model) == []
    nn.accelerate(model)
    assert shared_launches(model) == [
        Layer(128, 64, torch.float16, is_gated=True),
        Layer(96, 64, torch.float16, siblings=(32, 32)),
    ]
    model[1].k.bfloat16()
    assert [layer.is_gated for layer in shared_launches(model)] == [True]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("64+8+16x32", Layer(64, 32, torch.float16, siblings=(8, 16))),
        ("--gated 64x32", Layer(64, 32, torch.float16, is_gated=True)),
    ],
)
def test_the_command_takes_shared_launches(monkeypatch, words, expected):
    def tune(shapes, dtype, gated, **_):
        asked.extend(layers_of(shapes, dtype, gated))
        return []

    asked = []
    monkeypatch.setattr(tuning, "tune", tune)
    monkeypatch.setattr(sys, "argv", ["torch_ops", "tune", "--dtype", "fp16", *words.split()])
    command_line.main()
    assert asked == [expected]


@pytest.mark.parametrize(
    ("source", "gated", "message"),
    [
        ([((8, 8), 8)], True, "one N for a gated layer"),
        ([((8,) * 5, 8)], False, "at most 4 siblings"),
        ([((), 8)], False, "pairs of positive sizes"),
        ([((8, 0), 8)], False, "pairs of positive sizes"),
        (Glu(), True, "gated=True only with shapes"),
    ],
)
def test_bad_requests(source, gated, message):
    with pytest.raises(ValueError, match=message):
        tuning.tune(source, gated=gated)


def test_their_entries_stay_out_of_the_first_releases_sight(cache_directory):
    _cache.store(GPU, [GATED, SIBLINGS, PLAIN])
    [visible] = cache_directory.glob("tuning-*.json")
    assert _cache.read(visible)[1] == [PLAIN]
    assert warnings_of(_cache.activate_cache) == []
    assert _cache.active_entries(GPU) == [PLAIN, SIBLINGS, GATED]


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ('"siblings": 64', "expected a list as 'siblings', got 64"),
        ('"siblings": [64, "72"]', "as 'siblings', got '72'"),
        ('"siblings": [8, 8, 8, 8]', "at most 3 'siblings'"),
        ('"siblings": [8], "is_gated": true', "none if 'is_gated'"),
        ('"is_gated": 1', "true or false as 'is_gated', got 1"),
        ('"is_gated": false', "belongs in tuning-nvidia"),
    ],
)
def test_a_bad_entry_never_applies(cache_directory, field, message):
    _cache.store(GPU, [GATED])
    path = cache_directory / f"fused-{GPU.file_name}"
    path.write_text(path.read_text().replace('"is_gated": true', field))
    [warning] = warnings_of(_cache.activate_cache)
    assert message in warning
    assert _cache.active_entries(GPU) == []


@pytest.mark.hopper
@pytest.mark.parametrize("entry", [PLAIN, GATED, SIBLINGS], ids=lambda entry: entry.scope)
def test_a_winner_applies_to_its_own_launch_only(entry):
    x, weight = ternary(5, 512), ternary(256, 512)
    _cache.store(this_gpu(), [entry])
    explanations = {
        PLAIN: tuning.explain(x, weight),
        GATED: tuning.explain(x, weight, up_weight=weight, activation="gelu"),
        SIBLINGS: tuning.explain(x, [weight, weight[:64], weight[:72]]),
        None: tuning.explain(x, [weight, weight[:64]]),
    }
    assert [key for key, text in explanations.items() if "tuning cache" in text] == [entry]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:tune")
def test_winners_are_stored_and_then_run(any_dtype):
    options = {"dtype": any_dtype, "batch_sizes": 5, "progress": False}
    [gated] = tuning.tune([(256, 4096)], gated=True, **options)
    [siblings] = tuning.tune([((256, 64), 4096)], **options)
    _cache.activate_cache()
    x, a, b = (ternary(rows, 4096, dtype=any_dtype) for rows in (5, 256, 256))
    assert tuning.explain(x, a, up_weight=b) == f"{gated.plan}: the tuning cache names it"
    assert tuning.explain(x, [a, b[:64]]) == f"{siblings.plan}: the tuning cache names it"
    assert_gated_exact(x, a, b)
    assert_multi_exact(x, [a, b[:64]])


@pytest.mark.hopper
@pytest.mark.filterwarnings("error:tune")
def test_packed_launches_are_tuned_too():
    [entry] = tuning.tune([(256, 1024)], gated=True, format="int4", batch_sizes=5, progress=False)
    x, weight = ternary(5, 1024), pack(ternary(256, 1024), "int4")
    assert tuning.explain(x, weight, up_weight=weight) == f"{entry.plan}: the tuning cache names it"


@pytest.mark.hopper
def test_a_gated_plan_with_wrong_results_is_not_kept(monkeypatch):
    def with_an_idle_cublaslt(x, gate, up, activation, plan):
        if plan != "cublaslt":
            return gated_linear(x, gate, up, activation=activation, plan=plan)
        return x.new_zeros(len(x), len(gate))

    monkeypatch.setattr(_stopwatch, "gated_linear", with_an_idle_cublaslt)
    with pytest.warns(UserWarning, match="leaving out cublaslt, .* gated 4096 x 4096"):
        [entry] = tuning.tune([(4096, 4096)], gated=True, batch_sizes=4, progress=False)
    assert entry.plan.startswith("sm90")
