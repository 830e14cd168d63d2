"""Eager fusion happens only where it is provably the same computation."""

import abc
import copy
import importlib
import io
import linecache
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from tests.nn.test_nn import Doubling, Mlp, Scaled, X
from tests.support.oracle import Glu, our_calls
from torch_ops import nn


class Three(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(16, 16, bias=name == "k") for name in "qkv")
        self.norm = torch.nn.LayerNorm(16)
        self.in_place = torch.nn.ReLU(inplace=True)
        self.requires_grad_(False)


def assert_same_with_calls(model, calls, change=lambda model: None):
    """``change`` comes after accelerating."""
    stock = copy.deepcopy(model)
    report = nn.accelerate(model)
    for each in (model, stock):
        torch.manual_seed(1)
        change(each)
    torch.testing.assert_close(model(X.clone()), stock(X.clone()))
    assert our_calls(lambda: model(X.clone())) == calls
    return report


def with_views(self, x, scale=2, *, shift=1):
    shape = (-1, 4, 4)
    q = self.norm(self.q(x) * scale).view(shape).transpose(1, 2)
    k, _ = self.k(x).chunk(2)
    return q + shift, k, self.v(x).view(*shape)


def in_one_call(self, x):
    return torch.addcmul(self.q(x), self.k(x), self.v(x), value=x.size(0))


def in_a_loop(self, x):
    for _ in range(2):
        q = self.q(x)
        x = q + self.k(x)
    return x


def gating_turned_round(self, x):
    return self.v(x) * F.gelu(self.q(x))


def gating_beside_a_sibling(self, x):
    return self.k(x) + F.silu(self.q(x)) * self.v(x) + self.k(x)


def rebinding(self, x):
    q = self.q(x)
    x = x + 1
    return q, self.k(x)


def walrus(self, x):
    return self.q(x), (x := x + 1), self.k(x)


def writing(self, x):
    return self.q(x), x.mul_(2), self.k(x)


def writing_through_an_alias(self, x):
    alias = x[0]
    q = self.q(x)
    alias += 1
    return q, self.k(x)


def writing_by_a_submodule(self, x):
    return self.q(x), self.in_place(x), self.k(x)


def writing_an_earlier_result(self, x):
    x = self.q(x)
    k = self.k(x)
    ignored = self.in_place(x)
    return k, ignored, self.v(x)


def writing_an_alias_of_an_earlier_result(self, x):
    q = self.q(x)
    alias = q.view(-1)
    return self.k(q), self.in_place(alias), self.v(q)


def writing_a_weight(self, x):
    q = self.q(x)
    self.k.weight[0] = q[0]
    return self.k(x)


def conditional(self, x):
    q = self.q(x)
    if len(x) > 100:
        return self.k(x)
    return q if len(x) else self.v(x)


def returning_early(self, x):
    return self.q(x)
    return self.k(x)


def gating_of_two_inputs(self, x):
    y = x + 1
    return F.silu(self.q(x)) * self.v(y)


def gating_by_a_lookalike(self, x, F=torch):
    return F.tanh(self.q(x)) * self.v(x)


@pytest.mark.parametrize(
    ("forward", "calls"),
    [
        (with_views, {"linear_multi": 1}),
        (in_one_call, {"linear_multi": 1}),
        (in_a_loop, {"linear_multi": 2}),
        (gating_turned_round, {"gated_linear": 1}),
        (gating_beside_a_sibling, {"gated_linear": 1, "linear": 2}),
        (rebinding, {"linear": 2}),
        (walrus, {"linear": 2}),
        (writing, {"linear": 2}),
        (writing_through_an_alias, {"linear": 2}),
        (writing_by_a_submodule, {"linear": 2}),
        (writing_an_earlier_result, {"linear": 3}),
        (writing_an_alias_of_an_earlier_result, {"linear": 3}),
        (writing_a_weight, {"linear": 2}),
        (conditional, {"linear": 1}),
        (returning_early, {"linear": 1}),
        (gating_of_two_inputs, {"linear": 2}),
        (gating_by_a_lookalike, {"linear": 2}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_forward(forward, calls):
    report = assert_same_with_calls(type("Model", (Three,), {"forward": forward})(), calls)
    assert ("" in report.fused) == (calls.keys() != {"linear"}) == ("" not in report.skipped)


def test_closures_super_and_private_names_survive():
    offset = 5

    class Derived(Mlp):
        __scale = 3

        def forward(self, x):
            """A docstring
            of two lines."""
            return self.gate(x) + self.up(x) * self.__scale + super().forward(x) + offset

    assert_same_with_calls(Derived().requires_grad_(False), {"linear_multi": 1, "linear": 3})


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"activation": torch.nn.GELU()}, "gated_linear"),
        ({"activation": torch.nn.GELU("tanh")}, "gated_linear"),
        ({"activation": torch.nn.ReLU(inplace=True)}, "gated_linear"),
        ({"activation": F.silu}, "gated_linear"),
        ({"activation": torch.nn.Mish()}, "linear_multi"),
        ({"bias": True}, "linear_multi"),
    ],
)
def test_an_mlp_gets_the_most_that_is_right(options, fused):
    report = assert_same_with_calls(Mlp(**options).requires_grad_(False), {fused: 1, "linear": 1})
    assert report.fused[""].startswith(fused)


def double(module, inputs, output):
    return 2 * output


def quantise(model):
    model.up.weight = torch.nn.Parameter(model.up.weight.data.as_subclass(Scaled), False)


LATER_CHANGES = {
    "a hook": (lambda m: m.up.register_forward_hook(double), {"linear": 3}),
    "a pre-hook": (lambda m: m.gate.register_forward_pre_hook(lambda _, x: -x[0]), {"linear": 3}),
    "a hook on the activation": (
        lambda m: m.activation.register_forward_hook(double),
        {"linear_multi": 1, "linear": 1},
    ),
    "another activation": (
        lambda m: setattr(m, "activation", torch.nn.GELU()),
        {"gated_linear": 1, "linear": 1},
    ),
    "an adapter": (lambda m: setattr(m, "up", Doubling(16, 16)), {"linear": 2}),
    "a wrapped forward": (lambda m: setattr(m.up, "forward", torch.cos), {"linear": 2}),
    "a quantised weight": (quantise, {"linear": 2}),
    "a parametrisation": (
        lambda m: torch.nn.utils.parametrizations.orthogonal(m.up),
        {"linear": 3},
    ),
    "a new weight": (lambda m: m.up.weight.data.mul_(2), {"gated_linear": 1, "linear": 1}),
    "training": (lambda m: m.requires_grad_(), {"linear_multi": 1, "linear": 1}),
}


@pytest.mark.parametrize("name", LATER_CHANGES)
def test_a_later_change_is_respected(name):
    change, calls = LATER_CHANGES[name]
    assert_same_with_calls(Mlp().requires_grad_(False), calls, change)


def test_global_hooks_and_a_patched_class_are_respected(monkeypatch):
    with torch.nn.modules.module.register_module_forward_hook(double):
        assert_same_with_calls(Mlp().requires_grad_(False), {"linear": 3})
    model = Mlp()
    nn.accelerate(model)
    monkeypatch.setattr(Mlp, "forward", lambda self, x: "patched")
    assert model(X) == "patched"


def test_source_that_changed_after_the_import_is_not_trusted(tmp_path, monkeypatch):
    source = """
from tests.nn.test_fusion import Three
class Model(Three):
    def forward(self, x):
        return self.q(x) + self.k(x)
"""
    (tmp_path / "edited.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("edited").Model()
    del sys.modules["edited"]
    (tmp_path / "edited.py").write_text(source.replace("+", "-"))
    linecache.checkcache()
    assert (
        "differs from the loaded code" in assert_same_with_calls(model, {"linear": 2}).skipped[""]
    )


def test_threads_share_a_model():
    model = type("Model", (Three,), {"forward": in_one_call})()
    inputs = [X * index for index in range(200)]
    expected = [model(x) for x in inputs]
    nn.accelerate(model)
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close([*pool.map(model, inputs)], expected, rtol=1e-4, atol=0.1)


def test_a_fused_class_mixes_with_an_abstract_one():
    model, x = Glu(), torch.ones(8, 64)
    assert nn.accelerate(model).fused

    class Mixed(type(model), abc.ABC):
        pass

    expected = model(x)
    model.__class__ = Mixed
    assert torch.equal(model(x), expected)


def test_a_restored_model_loads_with_weights_only():
    model, x = Glu(), torch.ones(8, 64)
    nn.accelerate(model)
    nn.restore(model)
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([Glu, torch.nn.Linear]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(loaded(x), model(x))
