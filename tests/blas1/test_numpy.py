"""torch_ops.numpy, on the GPU if there is one. The last tests cover the other way too."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tests.support.oracle import launched_kernels, run_python
from torch_ops import _C
from torch_ops.numpy import dot, nv_available, nv_device_name, saxpy, scale_array

CHUNK_BYTES = 2 << 20


@pytest.fixture(params=[np.float32, np.float64])
def draw(request):
    generator = np.random.default_rng(0)
    return lambda size: generator.integers(-3, 4, size).astype(request.param)


def assert_all_exact(x, y):
    x_before, y_before = x.copy(), y.copy()
    for result, expected in ((scale_array(x, 2.5), 2.5 * x), (saxpy(y, 2.5, x), 2.5 * x + y)):
        assert_array_equal(result, expected, strict=True)
        assert result.flags.owndata
        assert result.flags.writeable
    total = dot(x, y)
    assert type(total) is float
    assert total == np.dot(x.astype(np.float64), y.astype(np.float64))
    assert_array_equal(x, x_before)
    assert_array_equal(y, y_before)


def test_the_first_examples():
    assert scale_array(input=[1, 2, 3], scale=2).tolist() == [2, 4, 6]
    assert saxpy(y=[10, 20, 30], a=2, x=[1, 2, 3]).tolist() == [12, 24, 36]
    assert dot(a=[1, 2, 3], b=[4, 5, 6]) == 32


def test_sizes_around_the_chunks(draw):
    chunk = CHUNK_BYTES // draw(0).itemsize
    for size in (0, 1, 33, chunk - 1, chunk, chunk + 1, 19 * chunk + 7):
        assert_all_exact(draw(size), draw(size))


def unaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype)
    view[:] = array
    return view


LAYOUTS = {
    "strided": lambda draw, size: draw(3 * size)[::3],
    "reversed": lambda draw, size: draw(size)[::-1],
    "reversed and strided": lambda draw, size: draw(2 * size)[::-2],
    "read-only": lambda draw, size: np.frombuffer((a := draw(size)).tobytes(), a.dtype),
    "broadcast": lambda draw, size: np.broadcast_to(draw(1) + 4, size),
    "unaligned": lambda draw, size: unaligned(draw(size)),
    "byte-swapped": lambda draw, size: (a := draw(size)).astype(a.dtype.newbyteorder()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [0, 100, 1_200_001])
def test_layouts(draw, layout, size):
    assert_all_exact(LAYOUTS[layout](draw, size), draw(size))
    assert_all_exact(draw(size), LAYOUTS[layout](draw, size))


@pytest.mark.parametrize(
    "values",
    [[1.0, 0], (1, 0), range(1, -1, -1), *(np.array([1, 0], kind) for kind in "?Bqeg")],
    ids=repr,
)
def test_lists_and_other_types_become_float32(values):
    assert_array_equal(scale_array(values, 2), np.float32([2, 0]), strict=True)


def test_one_float64_array_makes_it_all_float64():
    tenth = np.float64([0.1])
    assert_array_equal(saxpy(np.float32([1]), 1, tenth), 1 + tenth, strict=True)
    assert_array_equal(saxpy(0 * tenth, 1, [0.1]), tenth, strict=True)
    assert_array_equal(scale_array(np.ones(1), 0.1), tenth, strict=True)


def test_every_kind_of_factor():
    for a in (2, 2.0, np.float32(2), np.int8(2), np.array(2.0), torch.tensor(2.0)):
        assert_array_equal(scale_array([1.5], a), np.float32([3]), strict=True)


def test_dot_is_accurate_and_repeatable():
    x, y = np.random.default_rng(0).random((2, 2**24 + 5), np.float32)
    result = dot(x, y)
    assert result == pytest.approx(np.dot(x.astype(np.float64), y.astype(np.float64)), rel=2e-7)
    assert {dot(x, y) for _ in range(3)} == {result}


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, r"scale_array: .* shape \(2, 3\)", lambda: scale_array(np.ones((2, 3)), 2)),
        (ValueError, r"one-dimensional .* shape \(\)", lambda: scale_array(1.0, 2)),
        (ValueError, r"y of shape \(2,\) and x of shape \(1,\)", lambda: saxpy([1, 2], 2, [1])),
        (ValueError, r"a of shape \(1,\) and b of shape \(1, 1\)", lambda: dot([1], [[1]])),
        (ValueError, "dot: b is not an array", lambda: dot([1, 2], [1, [2]])),
        (ValueError, "a has masked", lambda: dot(np.ma.array([1, 2], mask=[0, 1]), [1, 2])),
        (TypeError, "real numbers in x, got complex128", lambda: saxpy([1], 2, [1j])),
        (TypeError, "real numbers in input, got <U1", lambda: scale_array(["1"], 2)),
        (TypeError, "real numbers in input, got object", lambda: scale_array([None], 2)),
        (TypeError, "a real number as scale, got '2'", lambda: scale_array([1], "2")),
        (TypeError, "a real number as a, got 1j", lambda: saxpy([1], 1j, [1])),
        (TypeError, "a real number as a, got array", lambda: saxpy([1], np.ones(1), [1])),
    ],
)
def test_errors(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_threads_get_their_own_results(draw):
    vectors = [draw(1_500_000 + index) for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert len([*pool.map(lambda x: assert_all_exact(x, x), vectors)]) == 8


def test_other_threads_run_meanwhile():
    x = np.broadcast_to(np.float32(1), 2**29)
    dot(x[: 2**24], x[: 2**24])
    results = []
    worker = threading.Thread(target=lambda: results.append(dot(x, x)))
    times = [time.perf_counter()]
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        times.append(time.perf_counter())
    assert results == [2**29]
    assert np.diff(times).max() < 0.5 * (times[-1] - times[0])


@pytest.mark.gpu
def test_our_kernels_run_once_for_each_chunk():
    assert nv_available()
    assert nv_device_name() == torch.cuda.get_device_name()
    x = np.ones(20 * CHUNK_BYTES // 4, np.float32)
    names = launched_kernels(lambda: (saxpy(x, 2, x), dot(x, x)))
    for kernel in ("flat_axpy_kernel", "partial_dot_kernel"):
        assert sum(kernel in name for name in names) == 20
    assert not [name for name in names if "Pageable" in name]


def test_without_a_gpu_the_host_computes():
    script = """
from torch_ops.numpy import *
assert (nv_available(), nv_device_name()) == (False, "No CUDA devices available")
assert saxpy([10, 20], 2, [1, 2]).tolist() == [12, 24] and dot([1, 2], [3, 4]) == 11
"""
    run_python("-c", script, CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
def test_a_forked_child_computes_on_the_host():
    script = """
import os
from torch_ops.numpy import *
assert nv_available() and dot([1, 2], [3, 4]) == 11
if os.fork() == 0:
    os._exit(0 if dot([1, 2], [3, 4]) == 11 and not nv_available() else 1)
assert os.wait()[1] == 0
"""
    run_python("-c", script)


@pytest.mark.parametrize(
    ("function", "arguments", "result"),
    [(dot, ([2], [3]), 6), (saxpy, ([1], 2, [3]), 7), (scale_array, ([2], 4), 8)],
)
def test_a_full_gpu_empties_the_cache_or_raises_pytorchs_error(
    monkeypatch, function, arguments, result
):
    def full(*_):
        raise _C.OutOfMemoryError("no room")

    with pytest.MonkeyPatch.context() as gpu:
        gpu.setattr(_C, "dot_of_arrays", full)
        gpu.setattr(_C, "axpy_of_arrays", full)
        with pytest.raises(torch.OutOfMemoryError, match=f"{function.__name__}: no room"):
            function(*arguments)
        monkeypatch.setattr(torch.cuda, "empty_cache", gpu.undo)
        assert function(*arguments) == result


@pytest.mark.gpu
@pytest.mark.alone
def test_the_buffers_come_out_of_pytorchs_cache():
    script = """
import contextlib, numpy as np, pytest, torch
from torch_ops.numpy import dot
held = []
for size in (1 << 30, 1 << 24, 1 << 20):
    with contextlib.suppress(torch.OutOfMemoryError):
        while True:
            held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
x = np.ones(1 << 23, np.float32)
with pytest.raises(torch.OutOfMemoryError, match="dot: "):
    dot(x, x)
held.clear()
assert dot(x, x) == len(x)
"""
    run_python("-c", script)
