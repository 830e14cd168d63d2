"""The scripts in bench/ check before they time, and show losses."""

import json

import pytest
import torch

from bench import random_calls, report, workloads
from tests.support.oracle import run_python
from torch_ops import nn
from torch_ops.bench._measure import Timing


def test_the_listed_workloads():
    assert len(set(workloads.LISTED)) == 268
    assert workloads.FLAGSHIP == (6144, 4096)
    assert not set(workloads.HELD_OUT) & {each[:2] for each in workloads.LISTED}


def test_the_table_marks_losses_and_takes_the_geometric_mean():
    results = [
        report.Result(
            workloads.Workload(6144, 4096, m),
            "chained",
            "a plan",
            Timing(m, {"torch": 8.0, "ours": us}, {"ours": 1.0}),
        )
        for m, us in [(1, 1.0), (2, 16.0)]
    ]
    lines = report.table(results).splitlines()
    assert ["LOSS" in line for line in lines[2:4]] == [False, True]
    assert lines[-1].split()[-4:] == ["2", "2.000", "0.500", "1"]


def test_random_calls_follow_their_seed_and_agree_with_pytorch(monkeypatch):
    cases = [*random_calls.random_cases(100, seed=3)]
    assert cases == [*random_calls.random_cases(100, 3)] != [*random_calls.random_cases(100, 4)]
    assert len({case.op for case in cases}) == 4
    for case in cases:
        weights = [torch.randn(16, 8) for _ in case.widths]
        biases = [torch.randn(16) if case.has_bias else None for _ in weights]
        operands = (torch.randn(9, 8), weights, biases, torch.randn(9, 16))
        random_calls.check(case, *operands[:3], operands[3] if case.has_residual else None)
    monkeypatch.setattr(random_calls, "ours", lambda *_: lambda x, _: [torch.zeros(9, 16)])
    with pytest.raises(SystemExit, match="ours is off by"):
        random_calls.check(cases[0], *operands[:3], None)


def test_random_calls_show_their_losses():
    first, second = random_calls.random_cases(2, seed=0)
    lines = random_calls.summary([(8.0, first), (0.5, second)]).splitlines()
    assert lines[1].split() == ["all", "2", "2.00", "50.0%", "0.50"]
    assert lines[-2] == f"0.50  {second}"


def test_the_plain_step_computes_llama():
    models = pytest.importorskip("tests.nn.decoding_models")
    from bench.plain_step import PlainStep

    model, ids = models.tiny_model(), models.random_ids(2, 6)
    decoder = nn.Decoder(model, 2, 6)
    decoder.prefill(ids[:, :5])
    caches = [cache.clone() for cache in decoder._runner.buffers.caches]
    logits = PlainStep(model, compiles=False).on(caches, ids[:, 5])()
    models.assert_same_logits(logits, decoder.step(ids[:, 5]))


@pytest.mark.gpu
@pytest.mark.alone
def test_the_command_writes_every_mode(tmp_path):
    modes = ["chained", "mixed", "alone", "host"]
    arguments = ["--shapes", "4096x4096", "--m", 4, "--modes", *modes, "--out", tmp_path / "run"]
    run_python("bench/gemm.py", *arguments)
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    assert [each["mode"] for each in results] == modes
    for each in results[:3]:
        assert min(each["us"].values()) > 0.5 * each["floor_us"]
