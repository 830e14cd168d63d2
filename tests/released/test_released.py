"""What each release offered is still there, and what users stored with it still opens.

A folder beside this file is named after a release's commit, and holds files that it wrote.
"""

import functools
import inspect
import json
import re
from pathlib import Path

import pytest
import torch

import torch_ops
from tests.support.oracle import run_python

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def surface(release):
    return json.loads((release / "surface.json").read_text())


@pytest.fixture
def stored(release):
    pytest.importorskip("transformers")
    return torch.load(release / "pickled.pt", weights_only=False)


def parameters_of(value):
    """As surface.json lists them: name, kind and the default's repr."""

    def default(parameter):
        if parameter.default is not parameter.empty:
            return re.sub(r" at 0x\w+", "", repr(parameter.default))

    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return []
    return [[each.name, each.kind.name, default(each)] for each in signature.parameters.values()]


def test_every_name_takes_the_calls_that_it_took(surface):
    for name, before in surface["names"].items():
        now = parameters_of(functools.reduce(getattr, name.split(".")[1:], torch_ops))
        positional = [each for each in before if each[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert all(each in now for each in before), name
        added = [each for each in now if each not in before]
        assert all(default or kind.startswith("VAR") for _, kind, default in added), name


def test_every_operator_takes_the_calls_that_it_took(surface):
    for before in map(torch._C.parse_schema, surface["schemas"]):
        packet = getattr(torch.ops.torch_ops, before.name.removeprefix("torch_ops::"))
        now = getattr(packet, before.overload_name or "default")._schema
        assert now.is_backward_compatible_with(before), before


def test_every_header_is_installed(surface):
    include = Path(torch_ops.__file__).parent / "include"
    assert [each for each in surface["headers"] if not (include / each).is_file()] == []


def test_every_flag_is_taken(surface):
    usage = run_python("-m", "torch_ops", "tune", "--help").stdout
    assert {*surface["flags"]} <= {*re.findall(r"--[a-z-]+", usage)}


def test_pickles_compute_what_they_did(stored):
    x, layer = stored["x"], stored["layer"]
    results = [stored["mlp"](x), layer(x), stored["fixed"](x, layer.weight), stored["matrix"] @ x]
    torch.testing.assert_close(results, stored["want"][:4])


def test_an_exported_program_computes_what_it_did(release, stored):
    program = torch.export.load(release / "exported.pt2")
    torch.testing.assert_close(program.module()(stored["x"]), stored["want"][4])
