"""Inputs whose right answer is known, and ways to look at what ran."""

import collections
import os
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F

from torch_ops import gated_linear, linear, linear_multi

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # Newer PyTorch has dropped it.
ROOT = Path(__file__).resolve().parents[2]

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
}


class Glu(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(64, 128, bias=False) for _ in range(2))
        self.down = torch.nn.Linear(128, 64, bias=False)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def ternary(*shape, dtype=torch.bfloat16, device="cuda"):
    """Drawn from {-1, 0, 1}, so that every sum is exact in any order."""
    return torch.randint(-1, 2, shape, device=device, dtype=dtype)


def nan_like(tensor):
    return torch.full_like(tensor, torch.nan)


def in_float64(x, weight, bias=None, activation=None, residual=None, **_):
    sums = F.linear(x.double(), weight.double()) + (0 if bias is None else bias.double())
    return ACTIVATIONS[activation](sums) + (0 if residual is None else residual.double())


def rounded_once(x, weight, bias=None, **options):
    return in_float64(x, weight, bias, **options).to(options.get("out_dtype") or x.dtype)


def assert_equal(actual, expected, context=""):
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{context}\n{text}"
    )


def assert_exact(x, weight, bias=None, **options):
    """Both forms of the op give the once-rounded result in every element."""
    expected = rounded_once(x, weight, bias, **options)
    out = nan_like(expected)
    assert linear(x, weight, bias, out=out, **options) is out
    assert_equal(out, expected, options.get("plan"))
    result = linear(x, weight, bias, **options)
    assert result.is_contiguous()
    assert_equal(result, expected, options.get("plan"))


def gated_in_float64(x, gate, up, activation="silu"):
    return in_float64(x, gate, activation=activation) * in_float64(x, up)


def assert_gated_exact(x, gate, up, **options):
    """With relu, the product of two exact sums is exact too."""
    expected = gated_in_float64(x, gate, up, "relu").float().to(x.dtype)
    poison([expected])
    result = gated_linear(x, gate, up, activation="relu", **options)
    assert result.is_contiguous()
    if not torch.equal(result, expected):
        assert_equal(result, expected, f"{options} on {x.shape} and {gate.shape}")


def assert_multi_exact(x, weights, biases=None, **options):
    layers = zip(weights, biases or [None] * len(weights), strict=True)
    expected = [rounded_once(x, weight, bias) for weight, bias in layers]
    poison(expected)
    results = linear_multi(x, weights, biases, **options)
    for index, (result, right) in enumerate(zip(results, expected, strict=True)):
        assert result.is_contiguous()
        if not torch.equal(result, right):
            assert_equal(result, right, f"layer {index}, {options} on {x.shape}")


def poison(results):
    """Leaves NaN in the memory that PyTorch's allocator will hand out next for such tensors."""
    [nan_like(each) for each in results]


def our_calls(function):
    """How often one call reaches each of our operators, from compiled code too."""
    function()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            function()

    # An operator shows once more for each layer of the dispatcher that calls it again.
    def count(events):
        for event in events:
            if event.name.startswith("torch_ops::"):
                yield event.name.removeprefix("torch_ops::")
            else:
                yield from count(event.cpu_children)

    return dict(collections.Counter(count(e for e in profile.events() if e.cpu_parent is None)))


def shifted(tensor, elements=1):
    """A contiguous copy that starts off its allocation's alignment."""
    storage = tensor.new_empty(tensor.numel() + elements)
    return storage[elements:].view(tensor.shape).copy_(tensor)


def launched_kernels(function):
    """The names of the kernels that one call launches."""
    function()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            function()
            torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert names, "the profiler saw no kernel"
    return names


def run_python(*arguments, succeeds=True, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result
