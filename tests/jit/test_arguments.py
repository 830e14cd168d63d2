"""What a run-time kernel takes and refuses. The checks precede the launch, and need no GPU."""

import ctypes
import functools
import struct

import numpy as np
import pytest
import torch

from tests.support.jit_kernels import ADD_PTX, ADD_SIGNATURE
from torch_ops import jit

pytestmark = pytest.mark.cuda_build


@functools.cache
def taking(parameters):
    types = "struct Pair { int a; float b; }; enum class Mode : short {};"
    return jit.compile(f"#include <cstdint>\n{types} __global__ void k({parameters}) {{}}").k


def test_scalars_arrive_exactly():
    packed = taking("float a, long long b, __half c")._pack(2.5, 2**33, 1.5)
    assert packed == [struct.pack("f", 2.5), struct.pack("q", 2**33), struct.pack("e", 1.5)]
    packed = taking("double a, float b, bool c, Mode d, int e")._pack(
        3, np.float16(2), True, -2, np.int8(7)
    )
    assert b"".join(packed) == struct.pack("=df?hi", 3, 2, True, -2, 7)


def test_16_bit_floats_are_rounded_once():
    just_above_a_tie = 1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40
    packed = taking("__half a, __nv_bfloat16 b")._pack(*just_above_a_tie)
    assert packed == [struct.pack("e", 1 + 2**-10), struct.pack("f", 1 + 2**-7)[2:]]
    assert taking("__half a")._pack(-float("inf")) == [struct.pack("e", -float("inf"))]


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
@pytest.mark.parametrize("signed", [True, False])
def test_integer_ranges(bits, signed):
    kernel = taking(f"{'' if signed else 'u'}int{bits}_t count")
    least, most = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    for value in (least, most):
        assert kernel._pack(value) == [value.to_bytes(bits // 8, "little", signed=signed)]
    for value in (least - 1, most + 1, 2**200, -(2**200)):
        with pytest.raises(
            OverflowError, match=rf"k: argument 1 \(.* count\) .* {least} to {most}"
        ):
            kernel(value, grid=1, block=1)


def test_a_vector_is_a_tuple():
    packed = taking("float3 a, __half2 b, dim3 c, bool d")._pack(
        (1, 2, 3.5), [4, 5], (6, 7, 8), np.True_
    )
    assert b"".join(packed) == struct.pack("=3f2e3I?", 1, 2, 3.5, 4, 5, 6, 7, 8, True)


def test_a_struct_is_any_buffer_of_its_size():
    class Pair(ctypes.Structure):
        _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_float))

    expected = struct.pack("if", 3, 0.5)
    for value in (expected, Pair(3, 0.5), np.array((3, 0.5), "i4,f4")):
        assert taking("const __grid_constant__ Pair p, char c")._pack(value, 1)[0] == expected


FLOATS = torch.zeros(8)


@pytest.mark.parametrize(
    ("parameter", "value", "error", "message"),
    [
        ("int x", 2.0, TypeError, r"an integer, got 2.0 \(float\)"),
        ("int x", torch.tensor(2), TypeError, "an integer, got a tensor"),
        ("long x", FLOATS, TypeError, "an integer, got a tensor"),
        ("int x", None, TypeError, "an integer, got None"),
        ("bool x", 2, OverflowError, "an integer from 0 to 1"),
        ("float x", torch.tensor(2.0), TypeError, "a number, got a tensor"),
        ("float x", "1", TypeError, "a number, got '1'"),
        ("float x", np.complex64(1j), TypeError, "a number"),
        ("float x", 1e39, OverflowError, "a number within its range"),
        ("double x", 10**400, OverflowError, "a number within its range"),
        ("__half x", 70_000, OverflowError, "a number within its range"),
        ("float2 x", np.float64(1), TypeError, "a tuple of 2 numbers"),
        ("uchar2 x", (1, 256), OverflowError, "an integer from 0 to 255"),
        ("Pair x", b"1234", TypeError, "a buffer of 8 bytes"),
        ("Pair x", (1, 2), TypeError, "a buffer of 8 bytes"),
        ("float* x", 4096, TypeError, "a tensor or None, got 4096"),
        ("float* x", np.zeros(3, "f4"), TypeError, "a tensor or None"),
        ("float* x", FLOATS.double(), TypeError, "a tensor of float32, got float64"),
        ("const int* x", FLOATS.long(), TypeError, "a tensor of int32, got int64"),
        ("__half2* x", FLOATS.bfloat16(), TypeError, "a tensor of float16, got bfloat16"),
        ("float* x", FLOATS[::2], ValueError, r"a contiguous tensor, .* strides \[2\]"),
        ("float* x", FLOATS.to_sparse(), TypeError, "a tensor whose memory holds its values"),
        ("void* x", FLOATS.cfloat().conj(), TypeError, "a tensor whose memory holds its values"),
        ("float4* x", FLOATS[1:], ValueError, "a tensor aligned to 16 bytes, got one 4 bytes off"),
        ("float* x", FLOATS.clone().requires_grad_(), ValueError, "a tensor that it may write"),
        ("float* x", FLOATS, ValueError, "a tensor on a CUDA device, got cpu"),
        ("float* x", FLOATS.to("meta"), ValueError, "a tensor on a CUDA device, got meta"),
        ("float* x", jit.strided(FLOATS[::2]), ValueError, "a tensor on a CUDA device"),
        ("cudaTextureObject_t x", 7, TypeError, "a cuda.Texture, got 7"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mismatch_names_the_parameter(parameter, value, error, message):
    with pytest.raises(error, match=rf"k: argument 2 \(.* x\) expects {message}"):
        taking(f"void* first, {parameter}")(None, value, grid=1, block=1)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((), {"threads": 1}, TypeError, r"expected 1 arguments, got 0.*\(int n\) is missing"),
        ((1, 2), {"threads": 1}, TypeError, "expected 1 arguments, got 2"),
        ((1,), {}, TypeError, "either `grid` and `block`, or `threads`"),
        ((1,), {"grid": 1}, TypeError, "either `grid` and `block`"),
        ((1,), {"grid": 1, "block": 1, "threads": 1}, TypeError, "either `grid` and `block`"),
        ((1,), {"threads": 1, "shared": 1}, TypeError, "as a keyword, got shared"),
        ((1,), {"grid": 4 / 2, "block": 1}, TypeError, "integers for `grid`, got 2.0"),
        ((1,), {"grid": (1, -1), "block": 1}, ValueError, "`grid` from 0 to 2147483647, got -1"),
        ((1,), {"grid": 2**32 + 1, "block": 1}, ValueError, "`grid` from 0 to 2147483647"),
        ((1,), {"grid": 1, "block": [1] * 4}, ValueError, "1 to 3 sizes for `block`, got 4"),
    ],
)
def test_bad_launches(arguments, options, error, message):
    with pytest.raises(error, match=f"k: .*{message}"):
        taking("int n")(*arguments, **options)


def test_ptx_is_checked_by_its_own_types():
    add = jit.load_ptx(ADD_PTX).add
    assert [each.size for each in add.parameters] == [8, 8, 8, 4]
    assert add._pack(None, None, 16, -1)[2:] == [struct.pack("q", 16), struct.pack("i", -1)]
    for value, error in [(2**32, OverflowError), (1.5, TypeError), (FLOATS, TypeError)]:
        with pytest.raises(error, match=r"add: argument 4 \(.u32 n\) expects an integer"):
            add._pack(None, None, None, value)
    text = ".entry k(.param .f32 a, .param .b32 b, .param .b64 c, .param .align 2 .b8 d[6]) {}"
    header = ADD_PTX[: ADD_PTX.index(".visible")]
    packed = jit.load_ptx(header + text).k._pack(2, 2.5, 3, b"abcdef")
    assert b"".join(packed) == struct.pack("ffq6s", 2, 2.5, 3, b"abcdef")


def test_ptx_with_a_signature():
    add = jit.load_ptx(ADD_PTX, signatures={"add": ADD_SIGNATURE}).add
    with pytest.raises(TypeError, match=r"\(const int\* b\) expects a tensor of int32"):
        add._pack(None, FLOATS, None, 1)
    for signatures, message in [
        ({"sub": ""}, r"a signature is for sub, but there are \['add'\]"),
        ({"add": "int* a"}, "add has 4 parameters, but its signature has 1"),
        ({"add": ADD_SIGNATURE.replace("int n", "long n")}, "`.u32 n` where .* `long n`"),
        ({"add": ADD_SIGNATURE.replace("int n", "float n")}, "`.u32 n` where .* `float n`"),
    ]:
        with pytest.raises(ValueError, match=message):
            jit.load_ptx(ADD_PTX, signatures=signatures)


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig"])
def test_a_ptx_file(tmp_path, saved_as):
    (tmp_path / "add.ptx").write_text(ADD_PTX, encoding=saved_as, newline="\r\n")
    assert [*jit.load_ptx(tmp_path / "add.ptx")] == ["add"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("add.ptx", "PTX with an .entry, got 'add.ptx'"),
        (b"\x7fELF" + bytes(20), "cut off"),
        (struct.pack("<4s28xQQ6x4H2x", b"\x7fELF", 0, 64, 0, 0, 64, 3), "cut off, at 64 of 256"),
        (".entry k(.param oops) {}", "cannot read the parameter '.param oops'"),
    ],
)
def test_what_is_neither_ptx_nor_a_cubin(code, message):
    with pytest.raises(ValueError, match=message):
        jit.load_ptx(code)
