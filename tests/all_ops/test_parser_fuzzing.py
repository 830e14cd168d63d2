"""Our parsers, fed garbled text: they give the right answer or their own error."""

import argparse
import contextlib
import copy
import json
import re

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.checkpoints.writers import checkpoint
from tests.support.jit_kernels import ADD_PTX, AXPY
from tests.support.oracle import ROOT
from tests.support.packed import FEW, exact_weight
from torch_ops import PackedWeight, jit, linear, nn
from torch_ops.__main__ import weight_shape
from torch_ops.jit import _ptx, _source
from torch_ops.nn._checkpoints.formats.layer_format import Layer
from torch_ops.nn._checkpoints.stored_matrix import StoredMatrix
from torch_ops.packing._contents import Contents
from torch_ops.tuning import _cache

STORED = ROOT / "tests/released/4805ace/tuning-nvidia-h100-80gb-hbm3-132sm.json"

ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=9),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
# Values that are right somewhere get further than noise does.
PLAUSIBLE = st.sampled_from(
    [0, 1, -1, 4, 8, 32, 128, 2**40, "int4", "fp8", "gptq", "group", "re:(", [32, 32], {"(": {}}]
)


@pytest.fixture
def fuzz(pytestconfig):
    def run(strategy, cases):
        options = settings(
            max_examples=cases * (20 if pytestconfig.getoption("--long") else 1),
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        return lambda test: seed(pytestconfig.getoption("--seed"))(options(given(strategy)(test)))()

    return run


@st.composite
def garbled(draw, *texts):
    text = draw(st.sampled_from(texts))
    pieces = st.one_of(
        st.text("0123456789-+.,_x <>()[]{}\"'\\/*#\n\0é", max_size=3), st.just("9" * 30)
    )
    for _ in range(draw(st.integers(0, 4))):
        at, cut = draw(st.integers(0, len(text))), draw(st.integers(0, 3))
        text = text[:at] + draw(pieces) + text[at + cut :]
    return text


def test_plan_names(fuzz):
    empty = torch.empty(0, 0, device="meta")
    grammar = r"sm90_(N)x(N)x(N)_cluster(N)x(N)_split(N)_(?:half|full)|cublaslt(?:(?:_\d+){9})?"

    @fuzz(garbled("sm90_48x16x128_cluster2x1_split1_half", "cublaslt_66_23_35_1_0_0_2_0_3"), 500)
    def _(name):
        is_valid = re.fullmatch(grammar.replace("N", r"-?\d+"), name) is not None
        limit = 2**32 if name.startswith("cublaslt") else 2**31
        is_valid &= all(-limit <= int(each) < limit for each in re.findall(r"-?\d+", name))
        with (
            contextlib.nullcontext() if is_valid else pytest.raises(RuntimeError, match="plan must")
        ):
            linear(empty, empty, plan=name)


def test_the_tuning_cache(fuzz, tmp_path):
    path, text = tmp_path / STORED.name, STORED.read_text()
    assert [each.m_max for each in _cache.read(STORED)[1]] == [8, 320, 384]

    @st.composite
    def with_one_field_changed(draw):
        document = json.loads(text)
        fields = draw(st.sampled_from([document, *document["entries"]]))
        fields[draw(st.sampled_from([*fields]))] = draw(ANYTHING)
        return json.dumps(document)

    @fuzz(
        st.one_of(
            garbled(text).map(str.encode), with_one_field_changed().map(str.encode), st.binary()
        ),
        500,
    )
    def _(content):
        path.write_bytes(content)
        try:
            gpu, entries = _cache.read(path)
        except _cache.UnusableCacheError:
            return
        stored = json.loads(content)["entries"]
        assert [(e.n, e.m_max, e.plan) for e in entries] == [
            (e["n"], e["m_max"], e["plan"]) for e in stored
        ]
        # What was read can be written and read again.
        _cache._write_merged(path, gpu, [])
        assert _cache.read(path)[1] == _cache.merged(entries, [])


@st.composite
def with_a_value_changed(draw, document):
    """A copy, in which one value at any depth is replaced or gone."""
    changed = copy.copy(document)
    key = draw(st.sampled_from([*document] if isinstance(document, dict) else range(len(document))))
    if isinstance(document[key], dict | list) and document[key] and draw(st.integers(0, 3)):
        changed[key] = draw(with_a_value_changed(document[key]))
    elif draw(st.integers(0, 5)) == 5:
        del changed[key]
    else:
        changed[key] = draw(PLAUSIBLE | ANYTHING)
    return changed


@pytest.mark.parametrize(
    "name", ["ct-int4-zeros", "ct-fp8-block", "ct-mxfp4", "awq", "gptq-desc-act", "fp8-block"]
)
def test_a_checkpoints_quantization_config(name, fuzz):
    safetensors = pytest.importorskip("safetensors.torch")
    folder, layer = checkpoint(name), "model.layers.0.mlp.down_proj"
    config = json.loads((folder / "config.json").read_text())
    stored = {
        key.removeprefix(f"{layer}."): tensor
        for key, tensor in safetensors.load_file(folder / "model.safetensors").items()
        if key.startswith(layer)
    }
    shape = config["hidden_size"], config["intermediate_size"]

    def read(settings):
        codes = StoredMatrix(settings, Layer((layer, layer), *shape, stored)).codes(stored)
        return PackedWeight(Contents.encode(codes, torch.float32)).unpack()

    settings = config["quantization_config"]
    settings |= {"dynamic": {"+:nothing": {"bits": 8}}} if name.startswith("gptq") else {}
    right = read(settings)

    @fuzz(with_a_value_changed(settings), 100)
    def _(changed):
        with contextlib.suppress(nn.CheckpointError):
            assert torch.equal(read(changed), right)


@pytest.mark.parametrize("variant", FEW, ids=str)
def test_an_exported_programs_weight_format(variant, fuzz):
    """Numbers that do not fit the bytes are refused, and those that do are safe to read by."""
    contents = exact_weight(variant, 40, 256)[0]._contents
    data, numbers = contents.data, [*contents.layout.operator_format]
    near = st.integers(-2, 300) | st.sampled_from([2**31, 2**32 + 40, 2**62, -(2**63)])

    @fuzz(st.dictionaries(st.integers(0, len(numbers)), near, max_size=3), 100)
    def _(changes):
        changed = [*(dict(enumerate(numbers)) | changes).values()]
        try:
            dense = torch.ops.torch_ops.unpack(data, changed, torch.float32)
        except RuntimeError as error:
            assert changed != numbers
            assert str(error).startswith("unpack:")  # noqa: PT017
        else:
            assert dense.numel() <= 2 * data.nbytes


def test_shapes_on_the_command_line(fuzz):
    @fuzz(garbled("6144x4096", "4096+1024+1024x4096"), 300)
    def _(text):
        with contextlib.suppress(argparse.ArgumentTypeError):
            widths, k = weight_shape(text)
            assert f"{'+'.join(map(str, widths))}x{k}" == text


def test_garbled_ptx_and_source(fuzz):
    whole_ptx, whole_source = (each[: each.index("{")] for each in (ADD_PTX, AXPY))
    assert [each.size for each in _ptx.parse_entries(whole_ptx)["add"]] == [8, 8, 8, 4]
    assert [len(each) for each in _source.declarations_of("axpy", whole_source)] == [5]

    @fuzz(garbled(whole_ptx), 300)
    def _(ptx):
        try:
            entries = _ptx.parse_entries(ptx)
        except ValueError as error:
            assert str(error).startswith("jit.load_ptx:")  # noqa: PT017
            return
        assert all(each.size > 0 for parameters in entries.values() for each in parameters)

    @fuzz(garbled(whole_source, "__global__ void axpy(A<B<1>, (2>3)> a = {1, 2}, int b[2])"), 300)
    def _(source):
        for declaration in _source.declarations_of("axpy", _source.without_comments(source)):
            assert all(each in _source.without_comments(source) for each in declaration)


# The spelling, the kind, the size and a pointer's dtype.
TYPES = [
    ("float", "float", 4, torch.float32),
    ("real", "float", 8, torch.float64),
    ("unsigned", "unsigned", 4, torch.uint32),
    ("long long int", "signed", 8, torch.int64),
    ("size_t", "unsigned", 8, torch.uint64),
    ("bool", "bool", 1, torch.bool),
    ("Mode", "unsigned", 1, torch.uint8),
    ("short4", "vector", 8, torch.int16),
    ("Array<Array<char, 3>, (5 > 4) + 1>", "bytes", 6, None),
    ("Array<int, 2>::Element", "signed", 4, torch.int32),
]
PRELUDE = """
    typedef double real;
    enum Mode : unsigned char {};
    template <class T, int kN> struct Array { using Element = T; T items[kN]; };
"""
# With whether it is a pointer, and whether that may be written through.
FORMS = {
    "T N": (False, False),
    "const T /* a, b) */ N": (False, False),
    "T*N": (True, True),
    "T * const\n__restrict__ N": (True, True),
    "const T* N": (True, False),
    "T const volatile* N // c, d\n": (True, False),
    "T N[]": (True, True),
    "const T N[4][2]": (True, False),
}


@pytest.mark.cuda_build
def test_random_signatures(fuzz):
    parameter = st.tuples(st.sampled_from(TYPES), st.sampled_from([*FORMS]))
    kernel = st.tuples(
        st.sampled_from(['extern "C"', "", "static"]), st.lists(parameter, max_size=7)
    )

    @fuzz(st.lists(kernel, min_size=1, max_size=6), 15)
    def _(kernels):
        source = PRELUDE
        for index, (linkage, parameters) in enumerate(kernels):
            declared = (
                form.replace("N", f"p{i}").replace("T", of[0])
                for i, (of, form) in enumerate(parameters)
            )
            source += f"{linkage} __global__ void k{index}({', '.join(declared)}) {{}}\n"
        module = jit.compile(source, cache=False)
        for index, (_, parameters) in enumerate(kernels):
            found = module[f"k{index}"].parameters
            for i, (each, ((_, kind, size, dtype), form)) in enumerate(
                zip(found, parameters, strict=True)
            ):
                is_pointer, is_written = FORMS[form]
                right = (
                    ("pointer", 8, (dtype,) if dtype else ()) if is_pointer else (kind, size, ())
                )
                assert (each.kind, each.size, each.dtypes) == right
                assert (each.name, each.is_written) == (f"p{i}", is_written)
