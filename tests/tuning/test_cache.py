"""The tuning cache's file: what opens, what is refused, and that nothing stored is lost."""

import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.oracle import ROOT, run_python
from torch_ops.__main__ import describe_tuning
from torch_ops.tuning import _cache as cache
from torch_ops.tuning._cache import Entry, Gpu

GPU = Gpu("NVIDIA H100 80GB HBM3", 132)
PLAN = "sm90_48x8x512_cluster2x1_split1_full"
# Format 1 as it is released. This file never changes: later releases must still open it.
FORMAT_1 = (ROOT / "tests/released/4805ace" / GPU.file_name).read_text()
ITS_ENTRIES = [
    Entry("bfloat16", 6144, 4096, 1, 8, PLAN),
    Entry("bfloat16", 6144, 4096, 257, 320, None),
    Entry("float16", 128, 2048, 321, 384, "cublaslt_66_23_35_1_0_0_2_0_3", 130000),
]
NEW = Entry("float16", 64, 64, 1, 8, PLAN)


@pytest.fixture
def path(cache_directory):
    return cache_directory / GPU.file_name


def warnings_of(*actions):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for action in actions:
            action()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    "content",
    [
        FORMAT_1.encode(),
        FORMAT_1.encode("utf-8-sig"),
        FORMAT_1.replace("\n", "\r\n").encode("utf-8-sig"),
        FORMAT_1.encode("utf-16"),
        json.dumps(json.loads(FORMAT_1), indent="\t", sort_keys=True).encode(),
    ],
    ids=["as written", "BOM", "BOM and CRLF", "UTF-16", "reformatted"],
)
def test_format_1_opens_whole_however_it_was_saved(path, content):
    path.write_bytes(content)
    assert cache.read(path) == (GPU, ITS_ENTRIES)
    assert warnings_of(cache.activate_cache) == []
    # Ours outlives upgrades; the one for an older cuBLAS has expired.
    assert cache.active_entries(GPU) == ITS_ENTRIES[:1]


UNUSABLE = {
    "truncated": (FORMAT_1[:200], "damaged"),
    "empty": ("", "damaged"),
    "binary": ("\0\1\2\x80", "damaged"),
    "a list": ("[1, 2]", "damaged"),
    "nested without end": ("[" * 200_000, "damaged"),
    "another program's": ('{"version": 1}', "'format_version' is missing"),
    "entry of no fields": (FORMAT_1.replace('"entries": [', '"entries": [3,'), "damaged"),
    "size as text": (FORMAT_1.replace("6144", '"6144"'), "as 'n', got '6144'"),
    "fraction": (FORMAT_1.replace("2048", "2048.5"), "in entry 3, expected a positive whole"),
    "SMs as text": (FORMAT_1.replace("132", '"132"'), "as 'sm_count', got '132'"),
    "version of zero": (FORMAT_1.replace("130000", "0"), "as 'cublas_version', got 0"),
    "misspelt field": (FORMAT_1.replace('"m_max": 320', '"m_mx": 320'), "2, 'm_max' is missing"),
    "empty plan": (FORMAT_1.replace(PLAN, ""), "in entry 1, plan must be"),
    "huge size": (FORMAT_1.replace("6144", "9" * 30), "positive whole number"),
    "backward range": (FORMAT_1.replace('"m_min": 1,', '"m_min": 9,'), "m_min <= m_max"),
    "unknown dtype": (FORMAT_1.replace("bfloat16", "int4"), "as 'dtype', got 'int4'"),
    "unknown plan": (FORMAT_1.replace(PLAN, "fastest"), "got 'fastest'"),
    "oversized": (FORMAT_1 + " " * cache.MAX_FILE_BYTES, "16 MiB"),
    "another GPU's": (FORMAT_1.replace("H100 80GB HBM3", "H200"), "it describes NVIDIA H200"),
    "newer": (FORMAT_1.replace('"format_version": 1', '"format_version": 2'), "newer torch_ops"),
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_file_gives_one_warning_and_the_defaults(path, kind):
    content, cause = UNUSABLE[kind]
    path.write_text(content)
    [warning] = warnings_of(cache.activate_cache, cache.activate_cache)
    assert str(path) in warning
    assert cause in warning
    assert cache.active_entries(GPU) == []


def with_typed_entry(**fields):
    document = json.loads(FORMAT_1)
    document["entries"].append({"dtype": "bf16", "n": 6144, "k": 4096} | fields)
    return json.dumps(document)


@pytest.mark.parametrize("version", [{}, {"cublas_version": None}])
def test_a_typed_entry_for_cublaslt_needs_no_version_and_overrides_an_earlier_one(path, version):
    path.write_text(with_typed_entry(m_min=5, m_max=16, plan="cublaslt", **version))
    assert warnings_of(cache.activate_cache) == []
    assert cache.active_entries(GPU) == [
        Entry("bfloat16", 6144, 4096, 1, 4, PLAN),
        Entry("bfloat16", 6144, 4096, 5, 16, "cublaslt"),
    ]


@pytest.mark.parametrize(
    ("dtype", "plan", "field"),
    [("bfloat16", ITS_ENTRIES[2].plan, "'cublas_version'"), ("float32", PLAN, "'dtype'")],
)
def test_an_entry_that_can_never_apply_is_left_out_with_a_warning(path, dtype, plan, field):
    path.write_text(with_typed_entry(dtype=dtype, m_min=5, m_max=16, plan=plan))
    [warning] = warnings_of(cache.activate_cache)
    assert f"{dtype} 6144 x 4096, M = 5..16" in warning
    assert field in warning
    assert cache.active_entries(GPU) == ITS_ENTRIES[:1]


def test_a_plan_of_the_float32_kernel_is_kept(path):
    plan = "sm90_8x8x512_cluster1x1_split1_half"
    path.write_text(with_typed_entry(dtype="float32", m_min=5, m_max=16, plan=plan))
    assert not warnings_of(cache.activate_cache)
    assert Entry("float32", 6144, 4096, 5, 16, plan) in cache.active_entries(GPU)


def test_info_counts_the_entries_that_have_expired(path):
    path.write_text(FORMAT_1)
    cache.activate_cache()
    assert describe_tuning(GPU) == "1 tuned plans, and 1 for another cuBLASLt: tune again"


def test_a_pipe_in_its_place_does_not_hang_the_import(path):
    os.mkfifo(path)
    assert run_python("-c", "import torch_ops").stderr.count("it is not a file") == 1


def test_storing_keeps_what_was_there(path):
    path.write_text(FORMAT_1)
    cache.store(GPU, [NEW])
    assert set(cache.read(path)[1]) == {*ITS_ENTRIES, NEW}


def test_a_new_range_replaces_only_what_it_covers():
    wide, narrow = Entry("float16", 8, 8, 1, 100, PLAN), Entry("float16", 8, 8, 20, 30, None)
    assert [(e.m_min, e.m_max, e.plan) for e in cache.merged([wide], [narrow])] == [
        (1, 19, PLAN),
        (20, 30, None),
        (31, 100, PLAN),
    ]
    assert cache.merged([narrow], [wide]) == [wide]
    across = Entry("float16", 8, 8, 19, 31, "cublaslt")
    spans = [(e.m_min, e.m_max) for e in cache.merged([wide, narrow], [across])]
    assert spans == [(1, 18), (19, 31), (32, 100)]


def test_a_damaged_file_is_set_aside_and_not_overwritten(path):
    path.write_text(FORMAT_1[:200])
    assert len(warnings_of(cache.activate_cache, lambda: cache.store(GPU, [NEW]))) == 1
    assert path.with_suffix(".damaged").read_text() == FORMAT_1[:200]
    assert cache.read(path)[1] == [NEW]


def test_a_newer_file_is_left_alone(path):
    path.write_text(UNUSABLE["newer"][0])
    assert len(warnings_of(lambda: cache.store(GPU, [NEW]))) == 1
    assert path.read_text() == UNUSABLE["newer"][0]


@pytest.mark.parametrize("step", ["os.fsync", "pathlib.Path.open"], ids=["disk full", "read-only"])
def test_a_failed_write_leaves_the_file_whole_and_the_winners_in_use(path, step):
    def refuse(*_, **__):
        raise PermissionError("refused")

    path.write_text(FORMAT_1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, refuse)  # Permissions would not stop root.
        [warning] = warnings_of(*[lambda: cache.store(GPU, [NEW])] * 2)
    assert "cannot write" in warning
    assert path.read_text() == FORMAT_1
    assert cache.active_entries(GPU) == [NEW]


def test_eight_processes_lose_no_entry(path):
    script = f"""
import sys, time
from torch_ops.tuning._cache import *
me = int(sys.argv[1])
(cache_directory() / f"ready{{me}}").touch()
deadline = time.time() + 120
while len([*cache_directory().glob("ready*")]) < 8 and time.time() < deadline:
    time.sleep(0.01)
for k in range(1, 21):
    store({GPU!r}, [Entry("float16", me, k, 1, 8, {PLAN!r})])
"""
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda me: run_python("-c", script, me), range(1, 9)))
    assert not any("torch_ops:" in result.stderr for result in results)
    stored = {(entry.n, entry.k) for entry in cache.read(path)[1]}
    assert stored == {(me, k) for me in range(1, 9) for k in range(1, 21)}
