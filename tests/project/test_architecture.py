"""Dependencies run one way. docs/architecture.md has the picture."""

import ast
import collections
import re

import pytest

from tests.support.oracle import ROOT

SHARED = {"core", "device", "runtime", "ops", "python"}
FAMILIES = {path.name for path in ROOT.glob("csrc/*")} - SHARED
OP_FAMILIES = {path.name for path in ROOT.glob("csrc/ops/*")} - {"binding"}
NATIVE = {
    "core": set(),
    "device": {"core"},
    "runtime": {"core"},
    **{family: {"core", "device", "runtime"} for family in FAMILIES},
    "ops": {"core", "runtime", *FAMILIES},
    "python": {"core", "runtime", *FAMILIES},
}
# A module may import those of earlier layers. One that is not listed is a family.
PYTHON = [
    {"_build_info", "_C", "_ops", "_atomic_write", "_cache_directory"},
    {"_activations", "_allocation", "_numbers", "_route", "_support", "_timing", "_toolkit"},
    {"packing"},
    {"a family"},
    {"_integration", "nn", "tuning"},
    {"bench"},
    {"__init__", "__main__"},
]


def files_of(part):
    folders = [ROOT / "csrc" / part, ROOT / "include/torch_ops" / part]
    found = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return [*found, *ROOT.glob(f"include/torch_ops/{part}.h")]


def test_every_family_has_one_public_header():
    assert {path.stem for path in ROOT.glob("include/torch_ops/*.h")} == FAMILIES


@pytest.mark.parametrize("part", sorted(NATIVE))
def test_native_includes(part):
    for path in files_of(part):
        text = path.read_text()
        ours = set(re.findall(r'#include "(?:torch_ops/)?(\w+)', text))
        assert ours <= NATIVE[part] | {part}, path
        assert part == "ops" or not re.search(r"#include <(ATen|c10|torch)/", text), path
        assert part in ("ops", "python") or not re.search(r"#include <(pybind11|Python)", text), (
            path
        )
        assert part != "core" or not re.search(r"#include <cu", text), path
        assert part == "device" or not re.search(r"\basm\b", text), path
        if path.is_relative_to(ROOT / "include"):
            assert not re.search(r'#include "(?!torch_ops/)', text), path


@pytest.mark.parametrize("family", [*sorted(OP_FAMILIES), "binding"])
def test_the_glues_families_share_only_the_binding(family):
    for path in files_of(f"ops/{family}"):
        assert {*re.findall(r'#include "ops/(\w+)', path.read_text())} <= {family, "binding"}, path


def test_the_glues_files_keep_their_private_names_apart():
    """They compile as one, where a shared name would be an overload that another file may pick."""
    owners = {}
    for path in ROOT.glob("csrc/ops/**/*.cpp"):
        text = path.read_text()
        namespace = re.search(r"^namespace (\S+) \{", text, re.M)[1]
        private = "".join(re.findall(r"^namespace \{$(.*?)^\}  // namespace$", text, re.M | re.S))
        for name in re.findall(
            r"^(?!template|constexpr|using|//)\w[^(=\n]*?[ *&](\w+)\(", private, re.M
        ):
            assert owners.setdefault((namespace, name), path) == path, name
    assert len(owners) > 50


def test_no_code_of_ours_needs_a_header_that_is_kept_for_users():
    core = ROOT / "include/torch_ops/core"
    kept = {path.name for path in core.glob("*.h") if "released" in path.read_text()[:30]}
    assert len(kept) == 12
    for path in (path for part in NATIVE for path in files_of(part)):
        if not (path.parent == core and path.name in kept):
            assert kept.isdisjoint(re.findall(r'"torch_ops/core/(\w+\.h)"', path.read_text())), path


def test_python_imports():
    layer_of = {name: index for index, names in enumerate(PYTHON) for name in names}
    layer_of = collections.defaultdict(lambda: PYTHON.index({"a family"}), layer_of)
    for path in ROOT.glob("torch_ops/**/*.py"):
        own = path.relative_to(ROOT / "torch_ops").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, (ast.Import, ast.ImportFrom)):
                continue
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                top, used, *_ = f"{prefix}{alias.name}.".split(".")
                if top == "torch_ops" and used not in ("", own):
                    assert layer_of[used] < layer_of[own], f"{path} imports {used}"
