"""Tiny checkpoints that the formats' own tools wrote, and the weights that they read back.

`python -m tests.checkpoints.writers [name ...]` fills the cache and prints the folders.
"""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from tests.checkpoints import by_auto_round, by_compressed_tensors

HERE = Path(__file__).parent
WRITERS = {"compressed_tensors": by_compressed_tensors, "auto_round": by_auto_round}
# Too heavy for a test dependency, so its output is committed.
STORED = ("gptq-v2", "gptq-desc-act", "gptq-borrow")
# Each checkpoint's name, and the tool that writes it.
CHECKPOINTS = {name: tool for tool, writer in WRITERS.items() for name in writer.SETTINGS}
CHECKPOINTS |= dict.fromkeys(STORED, "gptqmodel")


def checkpoint(name, cache=None):
    """The checkpoint's folder. It is shared: copy it before changing it."""
    if name in STORED:
        return HERE / "data" / name
    tool, root = CHECKPOINTS[name], _root(cache)
    if not (root / name).exists():
        # Not importorskip: importing auto_round patches transformers.
        if importlib.util.find_spec(tool) is None:
            pytest.skip(f"{tool} is not installed, and {root} does not hold {name}")
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{tool}.lock"):
            if not (root / name).exists():
                _write_all(tool, root)
    return root / name


def layers(name, cache=None):
    """The names of the quantised modules."""
    return list(_digests(name) if name in STORED else _expected(checkpoint(name, cache)))


def assert_values(name, layer, dense, cache=None):
    """Checks that a float32 [N, K] weight is exactly the tool's, but for the sign of zero."""
    assert dense.dtype == torch.float32, dense.dtype
    dense, where = dense.detach().cpu(), f"{name}, {layer}"
    if name in STORED:
        found = {"shape": list(dense.shape), "sha256": digest(dense)}
        wanted = _digests(name)[layer]
        assert found == wanted, f"{where}: {found} is not {wanted}"
    else:
        wanted = _expected(checkpoint(name, cache))[layer].float()
        torch.testing.assert_close(dense, wanted, rtol=0, atol=0, msg=lambda m: f"{where}: {m}")


def digest(dense):
    # Adding zero turns -0 into +0.
    return hashlib.sha256((dense + 0.0).contiguous().numpy().tobytes()).hexdigest()


def _digests(name):
    return json.loads((checkpoint(name) / "expected.json").read_text())


@functools.lru_cache(maxsize=1)
def _expected(folder):
    return torch.load(folder / "expected.pt")


def _root(cache):
    if folder := os.environ.get("TORCH_OPS_TEST_CHECKPOINTS"):
        return Path(folder).absolute()
    return Path(cache or tempfile.gettempdir()).absolute() / f"torch_ops-checkpoints-{_key()}"


@functools.cache
def _key():
    key = hashlib.sha256(str(os.getuid()).encode())  # Users share the temporary folder.
    for package in ("torch", "transformers", *WRITERS):
        for found in importlib.metadata.distributions(name=package):
            key.update(f"{package} {found.version}".encode())
    for source in ("by_auto_round.py", "by_compressed_tensors.py", "tiny_models.py"):
        key.update((HERE / source).read_bytes())
    return key.hexdigest()[:12]


def _write_all(tool, root):
    # Another process keeps the tool's patches out of the tests. Its imports take longer than
    # its writing, so it writes all that is missing.
    done = subprocess.run(
        [sys.executable, "-m", WRITERS[tool].__name__, root],
        cwd=HERE.parents[1],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{tool} could not write its checkpoints:\n{done.stderr[-4000:]}")


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        print(checkpoint(name))
