"""Our parsers, fed garbled text: they give the right answer or their own error."""

import contextlib
import json
import re

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.support.jit_kernels import ADD_PTX, AXPY
from tests.support.oracle import ROOT
from torch_ops import jit, linear
from torch_ops.jit import _ptx, _source
from torch_ops.tuning import _cache

STORED = ROOT / "tests/released/4805ace/tuning-nvidia-h100-80gb-hbm3-132sm.json"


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
    anything = st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats()
        | st.text(st.characters(), max_size=9),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
        max_leaves=4,
    )

    @st.composite
    def with_one_field_changed(draw):
        document = json.loads(text)
        fields = draw(st.sampled_from([document, *document["entries"]]))
        fields[draw(st.sampled_from([*fields]))] = draw(anything)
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
