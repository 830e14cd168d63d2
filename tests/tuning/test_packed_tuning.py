"""Plans, explanations and tuning for packed weights."""

import dataclasses
import json
import sys

import pytest
import torch

from tests.support.oracle import assert_equal, ternary
from tests.support.packed import BY_NAME, FEW, VARIANTS, exact_weight, value_of
from tests.tuning.test_cache import FORMAT_1, GPU, ITS_ENTRIES, PLAN, warnings_of
from tests.tuning.test_tuning import this_gpu
from torch_ops import __main__ as command_line
from torch_ops import linear, nn, pack, tuning
from torch_ops.tuning import _cache, _exact_products
from torch_ops.tuning._cache import Entry
from torch_ops.tuning._layers import Layer, layers_of, packed
from torch_ops.tuning._stopwatch import MOST_WEIGHTS, PlanStopwatch
from torch_ops.tuning._weight_format import WeightFormat

pytestmark = pytest.mark.usefixtures("cache_directory")

INT4 = WeightFormat("int4", "bfloat16", False, 128)
# As docs/tuning.md has it. Later releases must still open this.
PACKED_FILE = """{"format_version": 1, "gpu": "NVIDIA H100 80GB HBM3", "sm_count": 132, "entries": [
  {"dtype": "bfloat16", "n": 6144, "k": 4096, "m_min": 1, "m_max": 8,
   "plan": "sm90_48x8x512_cluster2x1_split1_full", "cublas_version": null, "weight_format":
   {"encoding": "int4", "group_scale": "bfloat16", "has_zero_points": false, "group_size": 128}}
]}"""
ITS_ENTRY = Entry("bfloat16", 6144, 4096, 1, 8, PLAN, None, INT4)


def test_the_cpu_unpacks_in_every_form():
    x, dense = ternary(3, 64, device="cpu"), ternary(32, 64, device="cpu")
    weight = pack(dense, "fp8")
    for first, options in [
        (weight, {"activation": "relu", "quantize_x": True}),
        (weight, {"up_weight": weight}),
        (weight, {"up_weight": dense}),
        ([weight, weight], {}),
        ([dense, weight], {}),
    ]:
        assert tuning.plans(x, first, **options) == ["unpack"]
        assert tuning.explain(x, first, **options).startswith("unpack: the tensors are on the CPU")
    left_at_16_bits = pack(dense, "lossless")
    assert tuning.plans(x, left_at_16_bits) == ["cpu"]


def test_a_question_is_checked_as_the_call_would_be():
    x = ternary(3, 64, device="cpu")
    with pytest.raises(RuntimeError, match="explain: expected an fp8 weight for quantize_x"):
        tuning.explain(x, pack(x, "int8"), quantize_x=True)
    with pytest.raises(RuntimeError, match="plans: expected weight in x's dtype"):
        tuning.plans(x.half(), pack(x, "int8"))


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_tuner_makes_weights_of_the_very_format(variant, device):
    weight_format = WeightFormat.of(exact_weight(variant, 64, 300, device=device)[0])
    assert weight_format.native().is_packed()
    dense = torch.randn(64, 300, device=device).bfloat16()
    x, signs = (_exact_products.random_signs(rows, 300, dense) for rows in (3, 64))
    timed, checked = weight_format.pack(dense), weight_format.from_signs(signs)
    assert WeightFormat.of(timed) == WeightFormat.of(checked) == weight_format
    assert timed.dtype == checked.dtype == torch.bfloat16
    values = value_of(checked)
    assert (values * signs).unique().tolist() == ([1] if variant.format == "lossless" else [1, 2])
    assert_equal(_exact_products.product(x, checked), (x.double() @ values.T).bfloat16())


def test_a_models_layers_are_told_apart_by_format():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 64) for _ in range(4))).bfloat16()
    nn.pack(model, "int4", skip=["2", "3"], progress=False)
    nn.pack(model, "fp8", skip="3", progress=False)
    expected = [Layer(64, 256, torch.bfloat16, each) for each in (INT4, WeightFormat("fp8"), None)]
    assert layers_of(model, None) == expected


@pytest.mark.parametrize(
    ("words", "formats"),
    [
        ("--format lossless", [WeightFormat("lossless")]),
        ("--format int4", [INT4, dataclasses.replace(INT4, group_scale="float16")]),
        (
            "--format int8 --group-size 64 --zero-points --dtype bf16",
            [WeightFormat("int8", "float32", True, 64)],
        ),
    ],
)
def test_the_command_takes_a_format(monkeypatch, words, formats):
    def tune(shapes, dtype, batch_sizes, gated, **packing):
        asked.extend(packed(layers_of(shapes, dtype, gated), **packing))
        return []

    asked = []
    monkeypatch.setattr(tuning, "tune", tune)
    monkeypatch.setattr(sys, "argv", ["torch_ops", "tune", *words.split(), "256x512"])
    command_line.main()
    assert [layer.weight_format for layer in asked] == formats


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([(64, 64)], {"format": "int3"}, "as format, got 'int3'"),
        ([(64, 64)], {"group_size": 32}, "as format, got None"),
        ([(64, 64)], {"format": "lossless", "dtype": "fp16"}, "got torch.float16"),
        (torch.nn.Linear(64, 64), {"format": "int4"}, "Pack the model beforehand"),
    ],
)
def test_bad_requests(source, options, message):
    with pytest.raises(ValueError, match=message):
        tuning.tune(source, **options)


def test_packed_entries_stay_out_of_the_first_releases_sight(cache_directory):
    path = cache_directory / GPU.file_name
    path.write_text(FORMAT_1)
    other = dataclasses.replace(ITS_ENTRY, weight_format=WeightFormat("fp8"))
    _cache.store(GPU, [ITS_ENTRY, ITS_ENTRIES[0], other])
    assert [*cache_directory.glob("tuning-*.json")] == [path]  # All that it reads and writes.
    assert json.loads(path.read_text()) == json.loads(FORMAT_1)
    assert warnings_of(_cache.activate_cache) == []
    assert _cache.active_entries(GPU) == [ITS_ENTRIES[0], other, ITS_ENTRY]


def test_the_packed_file_opens_as_documented(cache_directory):
    (cache_directory / f"packed-{GPU.file_name}").write_text(PACKED_FILE)
    assert warnings_of(_cache.activate_cache) == []
    assert _cache.active_entries(GPU) == [ITS_ENTRY]


@pytest.mark.parametrize(
    ("prefix", "old", "new", "message"),
    [
        ("packed-", '"int4"', '"int3"', "expected a packed format as 'weight_format'"),
        ("packed-", '"group_size": 128', '"group_size": 100', "expected a packed format"),
        ("packed-", "false", "0", "true or false as 'has_zero_points', got 0"),
        ("packed-", PLAN, "cublaslt", "cuBLASLt takes no 'weight_format'"),
        ("packed-", '"weight_format"', '"format"', "belongs in tuning-nvidia"),
        ("", "", "", "belongs in packed-tuning-nvidia"),
    ],
)
def test_a_bad_entry_never_applies(cache_directory, prefix, old, new, message):
    (cache_directory / f"{prefix}{GPU.file_name}").write_text(PACKED_FILE.replace(old, new))
    [warning] = warnings_of(_cache.activate_cache)
    assert message in warning
    assert _cache.active_entries(GPU) == []


@pytest.mark.hopper
@pytest.mark.filterwarnings("error:tune")
@pytest.mark.parametrize("variant", FEW, ids=str)
def test_a_winner_runs_for_its_own_format_only(variant):
    k = 1024 if variant.format == "lossless" else 1100  # Dense rows of that length are unaligned.
    x, (weight, values) = ternary(5, k), exact_weight(variant, 256, k, device="cuda")
    stopwatch = PlanStopwatch(Layer(256, k, torch.bfloat16, WeightFormat.of(weight)))
    assert len({each._data.data_ptr() for [each] in stopwatch.weights}) == MOST_WEIGHTS
    assert stopwatch.untuned_plan(x) == tuning.explain(x, *stopwatch.weights[0]).plan

    model = torch.nn.Linear(k, 256)
    model.weight = torch.nn.Parameter(weight, requires_grad=False)
    [entry] = tuning.tune(model, batch_sizes=5, progress=False)
    _cache.activate_cache()
    assert _cache.active_entries(this_gpu()) == [entry]
    assert tuning.explain(x, weight) == f"{entry.plan}: the tuning cache names it"
    assert_equal(linear(x, weight), (x.double() @ values.T).bfloat16())
    other_format = exact_weight(BY_NAME["int4-128"], 256, k, device="cuda")[0]
    for other in (weight.unpack(), other_format):
        assert "tuning cache" not in tuning.explain(x, other).reason


@pytest.mark.gpu
def test_a_layer_with_one_plan_is_left_out():
    with pytest.warns(UserWarning, match="leaving out 64 x 256 as int8: "):
        entries = tuning.tune([(64, 256)], dtype="fp32", format="int8", progress=False)
    assert entries == []
