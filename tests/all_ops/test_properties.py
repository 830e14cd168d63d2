"""Every tensor op against float64, over shapes, dtypes, strides, offsets, formats and options.

The cases follow from --seed and from the test files that are collected, since Hypothesis borrows
constants from imported modules.
"""

import collections
from types import SimpleNamespace

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from tests.all_ops.properties import blas, decoding, dense, experts, packed, runtime, sparse  # noqa: F401
from tests.all_ops.properties.draws import PROPERTIES
from tests.support.guarded import Operands

SHARDS = 8  # For pytest-xdist to spread.


def test_the_long_run_has_a_hundred_thousand_cases():
    assert sum(cases for _, cases, _ in PROPERTIES.values()) >= 100_000


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("name", PROPERTIES)
def test_property(name, shard, device, pytestconfig, record_property):
    function, cases, guards_result = PROPERTIES[name]
    cases //= SHARDS * (1 if pytestconfig.getoption("--long") else 48)
    counts = collections.Counter()

    @hypothesis.seed(SHARDS * pytestconfig.getoption("--seed") + shard)
    @hypothesis.settings(
        max_examples=cases,
        print_blob=True,
        deadline=None,
        database=None,
        phases=["generate"] if device == "cuda" else ["generate", "shrink"],  # A fault lingers.
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def run(data):
        function(data.draw, operands := Operands(data, device))
        counts.update(["cases", *operands.notes])

    run()
    for each in counts.items():
        record_property(*each)
    assert counts["cases"] >= cases
    if guards_result:
        assert counts["result outside its guards"] + counts["refused"] <= max(cases // 6, 10)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [-1, 100, 512])
def test_a_write_beside_a_new_result_is_seen(offset):
    def stray():
        result = torch.zeros(100, dtype=torch.uint8, device="cuda")
        byte = {"shape": (1,), "typestr": "|u1", "data": (result.data_ptr() + offset, False)}
        torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=byte | {"version": 2}), device="cuda"
        ).zero_()
        return result

    torch.cuda.empty_cache()
    with pytest.raises(AssertionError, match="guard was written"):
        Operands(SimpleNamespace(draw=lambda *_, **__: 0), "cuda").run(stray, 100)
