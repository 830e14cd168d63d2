import functools
import os
import tempfile

import pytest

# Before torch_ops is imported: the user's tuning cache must neither steer the tests nor change.
_CACHE = tempfile.TemporaryDirectory()
os.environ["TORCH_OPS_CACHE_DIR"] = _CACHE.name

import torch  # noqa: E402

import torch_ops._build_info as build  # noqa: E402
from torch_ops import _C  # noqa: E402
from torch_ops.tuning import _cache  # noqa: E402

pytest.register_assert_rewrite("tests.support.oracle", "tests.all_ops.properties")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the GPU tests that would be skipped"
    )
    parser.addoption("--long", action="store_true", help="many more cases, and the slow tests")
    parser.addoption("--seed", type=int, default=0, help="of the property tests' cases")


@functools.cache
def obstacle(marker):
    if marker == "cuda_build":
        return "" if build.CUDA_OPS else "this build has no CUDA"
    if not (build.CUDA_OPS and torch.cuda.is_available()):
        return "no GPU is in use"
    return _C.describe_device(0).sm90_obstacle if marker == "hopper" else ""


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("it needs --long")
    is_shared = "PYTEST_XDIST_WORKER" in os.environ and not obstacle("gpu")
    if item.get_closest_marker("alone") and is_shared:
        pytest.skip("other test processes share the GPU")
    for marker in ("cuda_build", "gpu", "hopper"):
        if item.get_closest_marker(marker) and obstacle(marker):
            refuse = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
            refuse(f"GPU test: {obstacle(marker)}")


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    torch.manual_seed(0)
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()  # Other test processes may share the GPU.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def any_dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(
    params=[
        pytest.param(("cpu", None), id="cpu"),
        pytest.param(("cuda", None), id="planner", marks=pytest.mark.gpu),
        pytest.param(("cuda", "cublaslt"), id="cublaslt", marks=pytest.mark.gpu),
        pytest.param(
            ("cuda", "sm90_48x24x128_cluster2x1_split1_full"), id="sm90", marks=pytest.mark.hopper
        ),
    ]
)
def backend(request):
    """A device and a plan: each way in which a product can be computed."""
    return request.param


@pytest.fixture
def cache_directory(tmp_path):
    """An empty tuning cache, for this process and its children."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_OPS_CACHE_DIR", str(tmp_path))
        _cache.activate_cache()
        yield tmp_path
    _cache.activate_cache()
