"""Installing outside the checkout, and living through a change of PyTorch."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

import torch_ops
from tests.support.oracle import ROOT

MAIN_JOB = """
import torch, torch_ops
device = "cuda" if torch.cuda.is_available() and torch_ops._build_info.CUDA_OPS else "cpu"
x, weight = (torch.randint(-1, 2, (rows, 4096), device=device).half() for rows in (8, 6144))
assert torch.equal(torch_ops.gemm_n6144_k4096(x, weight), (x.double() @ weight.double().T).half())
torch_ops.linear(x.requires_grad_(), weight).sum().backward()
print(torch.__file__, torch_ops.__file__, torch_ops._ops.__file__, sep="\\n")
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.long
@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_a_new_environment_keeps_its_pytorch(route, tmp_path):
    """Each builds the last commit from nothing, in isolation, and needs a package index."""
    source, python = tmp_path / "source", tmp_path / "venv/bin/python"
    run("git", "clone", ROOT, source, cwd=tmp_path)
    venv.create(tmp_path / "venv", with_pip=True)
    # It has this Python's PyTorch, which spares a download of gigabytes.
    inherited = next(tmp_path.glob("venv/lib/*/site-packages")) / "inherited.pth"
    inherited.write_text("\n".join(each for each in sys.path if each.endswith("-packages")))
    target = f"git+file://{source}"
    if route == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    if route == "sdist":
        make_sdist = f"import setuptools.build_meta as b; b.build_sdist({str(tmp_path)!r})"
        run(sys.executable, "-c", make_sdist, cwd=source)
        (target,) = tmp_path.glob("*.tar.gz")
    log = run(python, "-m", "pip", "install", "--no-cache-dir", target, cwd=tmp_path).stdout
    assert re.search(r"Successfully installed torch.ops-\S+( wrapt-\S+)?$", log, re.MULTILINE), log
    shutil.rmtree(source)
    isolated = (python, "-I")  # PYTHONPATH may name the checkout.
    pytorch, *ours = run(*isolated, "-c", MAIN_JOB, cwd=tmp_path).stdout.splitlines()
    assert pytorch == torch.__file__
    assert all(Path(each).is_relative_to(tmp_path / "venv") for each in ours)
    assert "--formats" in run(*isolated, "-m", "torch_ops", "bench", "--help", cwd=tmp_path).stdout


@pytest.fixture
def start_import(tmp_path, cache_directory):
    """Starts the main job on a copy of the package whose glue is for some other PyTorch."""
    package = shutil.copytree(ROOT / "torch_ops", tmp_path / "site/torch_ops")
    next(package.glob("_ops.*.so")).write_text("not for this PyTorch")
    with (package / "_build_info.py").open("a") as info:
        info.write('TORCH_VERSION = "2.99.0"\n')

    def start(**environment):
        command, pipes = (
            [sys.executable, "-c", MAIN_JOB],
            dict.fromkeys(["stdout", "stderr"], subprocess.PIPE),
        )
        return subprocess.Popen(
            command, cwd=package.parent, env=os.environ | environment, text=True, **pipes
        )

    return start


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_glue_is_rebuilt_once_for_all_processes(
    start_import, cache_directory, tmp_path, compiles
):
    # Compiling takes minutes. The quick stand-in hands over the glue that the build made.
    work = 'c++ "$@"' if compiles else f'cp {torch_ops._ops.__file__} "${{@: -1}}"'
    (tmp_path / "cxx.sh").write_text(f"until [ -e {tmp_path}/go ]; do sleep 0.1; done; {work}")
    processes = [start_import(CXX=f"bash {tmp_path}/cxx.sh") for _ in range(3)]
    messages = [next((line for line in each.stderr if "glue" in line), "") for each in processes]
    (tmp_path / "go").touch()
    outputs, errors = zip(*(each.communicate() for each in processes), strict=True)
    assert [each.returncode for each in processes] == [0] * 3, errors
    assert sorted("Rebuilding its glue" in each for each in messages) == [False, False, True]
    assert sum("waiting for another process" in each for each in messages) == 2
    (glue,) = cache_directory.glob("glue/*/_ops.so")
    assert {each.splitlines()[-1] for each in outputs} == {str(glue)}

    later = start_import(CXX="no-such-compiler")
    assert "glue" not in later.communicate()[1]
    assert later.returncode == 0
    glue.write_text("damaged")
    assert f"Delete {glue.parent} to build it again" in start_import().communicate()[1]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"CXX": "no-such-compiler"}, "no C++ compiler (no-such-compiler). Run `apt install g++`"),
        ({"CXX": "c++ -no-such-flag"}, "-no-such-flag"),
        ({"TORCH_OPS_CACHE_DIR": "/dev/null"}, "at a writable folder"),
    ],
)
def test_without_a_rebuild_both_versions_are_named(
    start_import, cache_directory, environment, message
):
    error = start_import(**environment).communicate()[1].split("ImportError: ")[-1]
    assert f"built for PyTorch 2.99.0, but this is PyTorch {torch.__version__}" in error
    assert message in error
    assert not [*cache_directory.glob("glue/*/_ops.so")]


def test_a_server_that_the_compiler_leaves_running_does_not_keep_the_lock(
    start_import, cache_directory, tmp_path
):
    (tmp_path / "cxx.sh").write_text(f"sleep 600 & echo $! > {tmp_path}/server; exit 1")
    assert "the compiler failed" in start_import(CXX=f"sh {tmp_path}/cxx.sh").communicate()[1]
    try:
        with next(cache_directory.glob("glue/*/lock")).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.kill(int((tmp_path / "server").read_text()), signal.SIGKILL)


def test_an_unbuilt_checkout_says_that_it_may_hide_an_installed_copy(start_import, tmp_path):
    (tmp_path / "site/torch_ops/_build_info.py").unlink()
    error = start_import().communicate()[1]
    assert f"not built in {tmp_path / 'site'}" in error
    assert "start Python in another folder" in error
