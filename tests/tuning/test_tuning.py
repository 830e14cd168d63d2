"""Measuring plans, and what the op then does with the winners."""

import itertools
import json
import sys

import numpy as np
import pytest
import torch

from tests.support.oracle import assert_exact, launched_kernels, run_python, shifted, ternary
from torch_ops import _C, linear, tuning
from torch_ops import __main__ as command_line
from torch_ops.tuning import _cache, _exact_products, _stopwatch, _tuner
from torch_ops.tuning._cache import Entry, Gpu
from torch_ops.tuning._layers import Layer, layers_of

pytestmark = pytest.mark.usefixtures("cache_directory")

SPLIT_K = "sm90_64x16x64_cluster1x1_split2_full"


def this_gpu():
    device = _C.describe_device(0)
    return Gpu(device.name, device.sm_count)


def test_the_cpu_has_one_plan():
    x = torch.ones(2, 2)
    assert tuning.plans(x, x) == ["cpu"]
    assert tuning.explain(x, x) == "cpu: the tensors are on the CPU"
    assert linear(x, x, plan="cpu").eq(2).all()


def test_the_ranges_of_m_leave_no_gap():
    ranges = list(itertools.islice(_tuner.m_ranges(), 60))
    assert ranges[:2] == [(1, 8), (9, 16)]
    assert ranges[32:34] == [(257, 320), (321, 384)]
    assert all(low == high + 1 for (_, high), (low, _) in itertools.pairwise(ranges))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_or_shapes": (64, 64)}, "expected \\(N, K\\) pairs of positive sizes, got 64"),
        ({"model_or_shapes": [(64, 0)]}, "got \\(64, 0\\)"),
        ({"model_or_shapes": torch.nn.ReLU()}, "found no linear layer"),
        ({"model_or_shapes": [(8, 8)], "dtype": torch.int8}, "got torch.int8"),
        ({"model_or_shapes": [(8, 8)], "batch_sizes": [0]}, "positive batch sizes"),
        ({"model_or_shapes": [(8, 8)], "batch_sizes": "16"}, r"16 or \[1, 16\], got '16'"),
        ({"model_or_shapes": [(8, 8)], "batch_sizes": 1.5}, "batch sizes, .* got 1.5"),
        ({"model_or_shapes": [(8, 8)], "dtype": "int4"}, "'bfloat16' or 'bf16', got 'int4'"),
        ({"model_or_shapes": [(8, 8)], "dtype": ["bf16"]}, r"got \['bf16'\]"),
    ],
)
def test_bad_requests(arguments, message):
    with pytest.raises(ValueError, match=message):
        tuning.tune(**arguments)


@pytest.mark.parametrize("source", ["6144x4096", None, 64, torch.ones(3, 2)])
def test_what_is_neither_a_model_nor_shapes(source):
    with pytest.raises(TypeError, match=r"tune: expected a model, or \(N, K\) pairs such as"):
        tuning.tune(source)


@pytest.mark.parametrize("batch_sizes", [16, np.int64(16), np.array(16), torch.tensor([9, 16])])
def test_batch_sizes_may_be_one_number_or_an_array(batch_sizes):
    assert _tuner._ranges_holding(batch_sizes) == [(9, 16)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bfloat16", torch.bfloat16),
        ("BF16", torch.bfloat16),
        ("torch.float16", torch.float16),
        ("fp16", torch.float16),
        ("half", torch.float16),
        ("fp32", torch.float32),
        ("fp64", torch.float64),
    ],
)
def test_a_dtype_may_be_named(monkeypatch, name, expected):
    assert _tuner.tunable_dtype(name) == expected
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a CUDA device"):
        tuning.tune([(8, 8)], dtype=name, batch_sizes=16)


@pytest.mark.parametrize(
    ("words", "shapes", "dtypes", "sizes"),
    [
        ("", [(6144, 4096)], [torch.bfloat16, torch.float16], None),
        ("--dtype bfloat16 64x32", [(64, 32)], [torch.bfloat16], None),
        ("--m 1 16 64x32", [(64, 32)], [torch.bfloat16, torch.float16], [1, 16]),
        ("8x8 --m 1 4X2 --dtype fp16 half 2x2", [(8, 8), (4, 2), (2, 2)], [torch.float16], [1]),
        ("--m=1 --m 9 --dtype=bf16 -- 8x8", [(8, 8)], [torch.bfloat16], [1, 9]),
    ],
)
def test_the_command_takes_shapes_anywhere(monkeypatch, words, shapes, dtypes, sizes):
    asked = []

    def tune(shapes, dtype, batch_sizes, **packing):
        asked.append(([(*widths, k) for widths, k in shapes], dtype, batch_sizes))
        return []

    monkeypatch.setattr(tuning, "tune", tune)
    monkeypatch.setattr(sys, "argv", ["torch_ops", "tune", *words.split()])
    command_line.main()
    assert asked == [(shapes, each, sizes) for each in dtypes]


@pytest.mark.parametrize(
    ("words", "message"),
    [("--dtype bf16 int4", "got 'int4'"), ("--m 1 64x", "such as 6144x4096, got '64x'")],
)
def test_the_command_refuses_before_it_tunes(monkeypatch, capsys, words, message):
    monkeypatch.setattr(sys, "argv", ["torch_ops", "tune", *words.split()])
    with pytest.raises(SystemExit):
        command_line.main()
    assert message in capsys.readouterr().err


class ScriptedStopwatch:
    """Plans take the given times, and the planner would choose the first, or by M if `fickle`."""

    layer = Layer(64, 64, torch.float16)

    def __init__(self, times, fickle=False):
        self.times, self.fickle = times, fickle

    def inputs(self, m):
        return m

    def plans(self, m):
        return [*self.times]

    def can_run(self, m, plan):
        return plan != "sm90_illegal"

    def untuned_plan(self, m):
        return [*self.times][self.fickle and m % 2]

    def time_us(self, m, plans, rounds):
        return {plan: self.times[plan] for plan in plans}


@pytest.mark.parametrize(
    ("times", "fickle", "winner"),
    [
        (
            {"sm90_a": 10, "sm90_b": 12, "sm90_c": 9, "sm90_d": 11, "sm90_illegal": 1},
            False,
            "sm90_c",
        ),
        ({"sm90_a": 10, "sm90_b": 9.9}, False, "sm90_a"),
        ({"sm90_a": 10, "sm90_b": 9.9}, True, None),
        ({"sm90_a": 10, "sm90_b": 10, "sm90_c": 8}, True, "sm90_c"),
    ],
)
def test_the_fastest_plan_wins_if_it_is_clearly_faster(times, fickle, winner):
    assert _tuner._tune_range(ScriptedStopwatch(times, fickle), 257, 320).plan == winner


class FaultyStopwatch(ScriptedStopwatch):
    """Its plans compute on the CPU, and the `faulty` ones drop the last term at the given M."""

    def __init__(self, times, faulty, fickle):
        super().__init__(times, fickle)
        self.faulty = faulty
        self.signs = [_exact_products.random_signs(64, 64, torch.empty(0, dtype=torch.float16))]

    def untuned_plan(self, x):
        return super().untuned_plan(x if isinstance(x, int) else len(x))

    def multiply(self, x, weights, plan, activation):
        k = self.layer.k - (self.faulty.get(plan) == len(x))
        return [linear(x[:, :k], weights[0][:, :k])]


@pytest.mark.parametrize(
    ("times", "faulty", "span", "winner"),
    [
        ({"sm90_a": 10, "sm90_b": 5, "sm90_c": 8}, {"sm90_b": 4}, (1, 8), "sm90_c"),
        ({"sm90_a": 10, "sm90_b": 5, "sm90_c": 8}, {"sm90_b": 1, "sm90_c": 8}, (1, 8), "sm90_a"),
        ({"sm90_a": 10, "sm90_b": 20}, {"sm90_a": 8}, (1, 8), "sm90_b"),
        ({"sm90_a": 10, "sm90_b": 10}, {"sm90_b": 257}, (257, 320), "sm90_a"),
    ],
    ids=["the fastest", "the two fastest", "the planner's", "one of the planner's"],
)
def test_a_plan_with_wrong_results_is_not_kept(times, faulty, span, winner):
    stopwatch = FaultyStopwatch(times, faulty, fickle=span[0] > 256)
    with pytest.warns(UserWarning, match="gives wrong results for float16 64 x 64") as caught:
        assert _tuner._exact_winner(stopwatch, *span).plan == winner
    assert [str(each.message).split()[3] for each in caught] == [f"{plan}," for plan in faulty]


def test_tuning_stops_if_every_plan_is_wrong():
    stopwatch = FaultyStopwatch({"sm90_a": 10}, {"sm90_a": 3}, fickle=False)
    with (
        pytest.warns(UserWarning, match="leaving out sm90_a"),
        pytest.raises(RuntimeError, match="no plan gives the right results"),
    ):
        _tuner._exact_winner(stopwatch, 1, 8)


def test_the_tuners_oracle_is_exact_across_its_pieces(monkeypatch, device, any_dtype):
    monkeypatch.setattr(_exact_products, "PIECE_ELEMENTS", 3 * 5000)
    like = torch.empty(0, dtype=any_dtype, device=device)
    x, weight = (_exact_products.random_signs(rows, 5000, like) for rows in (7, 11))
    assert x.unique().tolist() == [-1, 1]
    in_integers = x.cpu().long() @ weight.cpu().long().T
    assert torch.equal(_exact_products.product(x, weight).cpu(), in_integers.to(any_dtype))


@pytest.mark.gpu
def test_a_fast_wrong_plan_never_reaches_the_cache(monkeypatch):
    def with_an_idle_cublaslt(x, weight, plan):
        if plan != "cublaslt":
            return linear(x, weight, plan=plan)
        return x.new_zeros(len(x), len(weight))

    monkeypatch.setattr(_stopwatch, "linear", with_an_idle_cublaslt)
    with pytest.warns(UserWarning, match="leaving out cublaslt, which gives wrong results"):
        [entry] = tuning.tune([(4096, 4096)], dtype="fp16", batch_sizes=4, progress=False)
    assert entry.plan not in (None, "cublaslt")
    assert _cache.active_entries(this_gpu()) == [entry]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:tune")
def test_right_plans_pass_the_check(any_dtype):
    entries = tuning.tune([(80, 14088)], dtype=any_dtype, batch_sizes=[4, 300], progress=False)
    assert [entry.m_max for entry in entries] == [8, 320]


def test_a_models_layers_are_tuned_once_each_in_the_dtype_that_they_will_run_in():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(4, 8))
    assert layers_of(model, None) == [Layer(8, 4, torch.float32)]
    assert layers_of(model, torch.float16) == [Layer(8, 4, torch.float16)]


def test_the_command_says_when_there_is_no_gpu():
    result = run_python("-m", "torch_ops", "tune", succeeds=False, CUDA_VISIBLE_DEVICES="")
    assert result.stderr.strip().startswith("tune: needs a CUDA device")


@pytest.mark.gpu
def test_tuning_a_model_stores_winners_that_then_run(cache_directory):
    model = torch.nn.Sequential(*(torch.nn.Linear(512, n) for n in (512, 512, 264))).half()
    state = torch.cuda.get_rng_state()
    entries = tuning.tune(model, batch_sizes=[3, 100, 300], progress=False)
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert [(e.n, e.m_min, e.m_max) for e in entries] == [
        (n, *span) for n in (512, 264) for span in [(1, 8), (97, 104), (257, 320)]
    ]
    assert set(_cache.read(cache_directory / this_gpu().file_name)[1]) == set(entries)
    for entry in entries:
        x, weight = (ternary(rows, 512, dtype=torch.float16) for rows in (entry.m_max, entry.n))
        assert entry.plan or entry.m_max > 256
        if entry.plan:
            assert tuning.explain(x, weight) == f"{entry.plan}: the tuning cache names it"
        assert_exact(x, weight)


@pytest.mark.gpu
def test_the_command_tunes_for_the_next_process(cache_directory):
    result = run_python("-m", "torch_ops", "tune", "256x512", "--m", "5", "--dtype", "float16")
    [entry] = json.loads((cache_directory / this_gpu().file_name).read_text())["entries"]
    assert f"256 x 512, M = 1..8: {entry['plan']}" in result.stdout
    assert "100%" in result.stderr
    _cache.activate_cache()
    x, weight = (ternary(rows, 512, dtype=torch.float16) for rows in (5, 256))
    assert tuning.explain(x, weight) == f"{entry['plan']}: the tuning cache names it"


@pytest.mark.hopper
def test_a_winner_applies_only_where_it_may():
    x, weight = ternary(40, 512), ternary(256, 512)
    linear(x[:9], weight)  # A choice that was already made must give way.
    _cache.store(
        this_gpu(),
        [
            Entry("bfloat16", 256, 512, 9, 16, SPLIT_K),
            Entry("bfloat16", 256, 512, 17, 24, "cublaslt", _C.cublaslt_version()),
            Entry("bfloat16", 256, 512, 25, 32, "cublaslt", _C.cublaslt_version() - 1),
        ],
    )

    def is_tuned(x, weight=weight, **options):
        return "tuning cache" in tuning.explain(x, weight, **options).reason

    assert [m for m in range(1, 41) if is_tuned(x[:m])] == [*range(9, 25)]
    assert not any(
        "linear_kernel" in name for name in launched_kernels(lambda: linear(x[:17], weight))
    )
    assert is_tuned(x[:9], activation="silu")
    assert not is_tuned(x[:17], activation="silu")
    assert not is_tuned(x[:9], batch_invariant=True)
    assert not is_tuned(x[:17], batch_invariant=True)
    assert not is_tuned(x[:9].half(), weight.half())
    assert not is_tuned(x[:9], shifted(weight))


@pytest.mark.gpu
def test_nothing_tunes_by_itself(cache_directory):
    linear(ternary(7, 320), ternary(328, 320))
    assert list(cache_directory.iterdir()) == []


@pytest.mark.gpu
def test_another_gpus_cache_gives_one_warning_and_the_defaults():
    _cache.store(Gpu("NVIDIA X1", 99), [Entry("bfloat16", 256, 512, 1, 16, SPLIT_K)])
    script = """
import torch_ops
from tests.support.oracle import *
for m in (1, 2, 9):
    assert_exact(ternary(m, 512), ternary(256, 512))
print(torch_ops.tuning.explain(ternary(1, 512), ternary(256, 512)))
"""
    result = run_python("-W", "always", "-c", script)
    assert result.stderr.count("the tuning cache is for another GPU") == 1
    assert "tuning cache" not in result.stdout


@pytest.mark.gpu
def test_the_graphs_of_one_range_are_freed_before_the_next(monkeypatch):
    reserved, winner = [], _tuner._exact_winner

    def recording(*arguments):
        reserved.append(torch.cuda.memory_reserved())
        return winner(*arguments)

    monkeypatch.setattr(_tuner, "_exact_winner", recording)
    tuning.tune([(8192, 64)], batch_sizes=[100, 110, 120, 130, 140], progress=False)
    assert max(reserved[2:]) - reserved[1] < 32 << 20, reserved


@pytest.mark.parametrize(("rival_us", "expected"), [(8, "10.0 -> 8.0"), (9.9, "10.0 -> 10.0")])
@pytest.mark.parametrize("m_range", [(1, 8), (257, 320)], ids=str)
def test_the_command_prints_a_calls_time_before_and_after(
    m_range, rival_us, expected, monkeypatch, capsys
):
    entry = _tuner._tune_range(ScriptedStopwatch({"sm90_a": 10, "sm90_b": rival_us}), *m_range)
    monkeypatch.setattr(tuning, "tune", lambda *_, **__: [entry])
    monkeypatch.setattr(sys, "argv", ["torch_ops", "tune", "--dtype", "fp16"])
    command_line.main()
    assert capsys.readouterr().out == f"{entry.scope}: {entry.plan} ({expected} us)\n"
    assert "_us" not in entry.as_json()
