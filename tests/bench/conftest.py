import functools

import pytest
import torch

from torch_ops import __main__, _timing
from torch_ops.bench import _command, _experts_layer, _floor, _measure


@pytest.fixture
def without_gpu(monkeypatch):
    """The command on the CPU, where all but the clock is real. Returns the contenders' times."""
    us = {"torch": 12.0, "dense": 8.0, "lossless": 6.0, "int4": 4.0}

    def race(calls, count, rounds):
        for call in calls.values():
            call(count - 1)
        return {name: us[name] for name in calls}

    monkeypatch.setattr(_command, "measure", functools.partial(_measure.measure, timer=race))
    monkeypatch.setattr(__main__, "Options", functools.partial(_command.Options, device="cpu"))
    monkeypatch.setattr(_floor, "dram_us", lambda bytes_moved: bytes_moved / 1e5)
    monkeypatch.setattr(_floor, "tensor_core_us", lambda flop, dtype: flop / 1e7)
    monkeypatch.setattr(_timing, "count_beyond_l2", lambda *_, **__: 2)
    monkeypatch.setattr(_experts_layer, "CHAIN_BYTES", 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    return us
