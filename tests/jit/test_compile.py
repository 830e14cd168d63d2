"""Compiling run-time kernels, and their cache. None of it needs a GPU."""

import os
import subprocess
import sys
import time
import timeit

import pytest
import torch

from tests.support.jit_kernels import ADD_PTX
from tests.support.oracle import ROOT, run_python
from torch_ops import _C, _toolkit, jit
from torch_ops.jit import _cache

pytestmark = pytest.mark.cuda_build

FILL = 'extern "C" __global__ void fill(float* out, int n) { out[0] = n; }'


def signature(kernel):
    return ", ".join(map(str, kernel.parameters))


@pytest.fixture
def compilations(cache_directory, monkeypatch):
    """Grows by one for each cubin that NVRTC makes."""
    texts, real = [], _C.compile

    def counting(text, name, headers, options, names):
        if "--fdevice-syntax-only" not in options:
            texts.append(text)
        return real(text, name, headers, options, names)

    monkeypatch.setattr(_C, "compile", counting)
    return texts


def test_every_way_to_define_a_kernel():
    module = jit.compile(
        """
        typedef const double* input;
        #define DEFINE(name, T) extern "C" __global__ void name(T* x) {}
        extern "C" { __global__ void f(input in, /* int a, */ unsigned n = 1 < 2) {} }
        namespace outer::inner { __global__ __launch_bounds__(64) void k(const short[], bool b) {} }
        namespace c { extern "C" __global__ void hidden(long n) {} }
        __global__ void twice(int a) {}
        __global__ void twice(float a, char b) {}
        DEFINE(made, __half)
        #if 0
        __global__ void absent(int a) {}
        #endif
        __device__ __noinline__ int helper() { return 1; }
        __global__ void none(void) {}
        """,
        kernels=["c::hidden"],
    )
    assert {name: signature(module[name]) for name in module} == {
        "f": "const double* in, unsigned int n",
        "outer::inner::k": "const short* arg1, bool b",
        "c::hidden": "long n",
        "twice(int)": "int a",
        "twice(float, char)": "float a, char b",
        "made": "__half* arg1",
        "none": "",
    }
    assert module.made is module["made"]
    with pytest.raises(AttributeError, match=r"no kernel absent in .*made"):
        _ = module.absent
    with pytest.raises(KeyError, match="no kernel absent"):
        module["absent"]


def test_templates(compilations):
    source = """
        template <class T> struct Wide { using type = float; };
        template <> struct Wide<double> { using type = double; };
        template <class T, int kN> __global__ void scale(T* x, typename Wide<T>::type by) {}
        template __global__ void scale<int, 1>(int*, float);
    """
    module = jit.compile(source, kernels=["scale<double, 2>"])
    assert signature(module["scale<double, 2>"]) == "double* x, double by"
    assert signature(module["scale<int, 1>"]) == "int* x, float by"
    assert len(compilations) == 1
    late = f"scale<{jit.type_name(torch.bfloat16)}, (4 > 3)>"
    assert signature(module[late]) == "__nv_bfloat16* x, float by"
    assert module[late] is module[late]
    assert len(compilations) == 2
    with pytest.raises(jit.CompileError, match="no_such_type"):
        module["scale<no_such_type, 1>"]


def test_the_toolkits_headers_are_found():
    source = """
        #include <cooperative_groups.h>
        #include <cstdint>
        #include <cuda/std/complex>
        __global__ void k(std::int64_t* a, uint8_t b, cuda::std::complex<float>* c) {}
    """
    parameters = jit.compile(source).k.parameters
    assert [each.dtypes for each in parameters] == [(torch.int64,), (), (torch.complex64,)]


def test_a_toolkit_among_the_systems_headers_is_left_out(monkeypatch):
    first, *others = _toolkit.include_directories()
    monkeypatch.setattr(_toolkit, "SYSTEM_HEADERS", first)
    assert [*_toolkit.include_directories.__wrapped__()] == others


def test_16_bit_floats_need_no_toolkit(monkeypatch):
    beside_nvrtc = _toolkit.include_directories()[:1]
    monkeypatch.setattr(_toolkit, "include_directories", lambda: beside_nvrtc)
    source = "__global__ void k(__half2* a, __nv_bfloat16* b) { *b = __low2float(*a); }"
    for text in (source, f"#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n{source}"):
        a, b = jit.compile(text).k.parameters
        assert (a.dtypes, a.alignment, b.dtypes) == ((torch.float16,), 4, (torch.bfloat16,))


@pytest.mark.parametrize(
    "source",
    [
        "#define T float\n#define type 1\nstatic __global__ void k(T* x) {}",
        "__global__ void k(half* x, nv_bfloat16 y, __nv_fp8x4_e4m3* z) {}",
        "__global__ void k(float* x) { *x = __half2float(__float2half(*x)); }",
        "typedef float half; typedef long int64_t; __global__ void k(half* x, int64_t n) {}",
        "__global__ void k(float* x, uint8_t n) { *x = n ? -INFINITY : FLT_MAX; }",
        "#include <cuda.h>\n__global__ void k(const __grid_constant__ CUtensorMap x) {}",
        """#include <cmath>
        #include <cstdint>
        #include <climits>
        #include <cfloat>
        #include <stdio.h>
        #include <cuda/std/limits>
        static_assert(INT32_MIN == -2147483648LL && UINT64_MAX == ~0ULL && UINT_MAX == ~0U, "");
        static_assert(FLT_MAX == cuda::std::numeric_limits<float>::max() && NAN != NAN, "");
        __global__ void k(std::uintptr_t x) { printf("%f", sqrt(M_PI)); }""",
        """template <bool> struct If { using type = void; };
        template <class T> __global__ typename If<sizeof(T) == 4>::type odd(T*) {}
        template __global__ void odd<float>(float*);
        __global__ void k(int x) {}""",
    ],
    ids=range(8),
)
@pytest.mark.filterwarnings("error")
def test_what_people_write_for_nvcc(source, cache_directory):
    assert jit.compile(source).k.parameters[0].name == "x"


@pytest.mark.filterwarnings("error")
def test_a_late_instance_warns_of_its_own_variables():
    template = """#include <cooperative_groups.h>
        template <class T> __global__ void get(T* x) { *x = total; printf("a"); }"""
    setter = '__global__ void set(int x) { printf("b"); SET; }'
    jit.compile(f"constexpr int total = 1;\n{template}\n{setter}", options=["-DSET="])["get<int>"]
    module = jit.compile(f"__device__ int total;\n{template}\n{setter}", options=["-DSET=total=x"])
    with pytest.warns(jit.CompileWarning, match="get<int> has its own copy of total[.]"):
        module["get<int>"]


def test_a_late_instance_never_sees_another_header(tmp_path):
    (tmp_path / "t.h").write_text("using T = int;")
    source = "#include <t.h>\ntemplate <int> __global__ void k(T) {}"
    module = jit.compile(source, include_dirs=[tmp_path])
    (tmp_path / "t.h").write_text("using T = float;")
    with pytest.raises(RuntimeError, match="a header has changed"):
        module["k<1>"]


@pytest.fixture(params=[("\ufeff", "\n"), ("\ufeff", "\r\n"), ("", "\r\n"), ("", "\r")], ids=ascii)
def saved(request):
    """A text as an editor may have saved it."""
    mark, line_end = request.param
    return lambda text: mark + text.replace("\n", line_end)


HEADER = "// A comment\n#pragma once\n#define T \\\n  short\nstruct Once {};\n"


def test_source_and_headers_as_they_are_saved(saved):
    source = '// A comment\n#include "t.h"\n__global__ void k(T* x,  // Another\n int n) {}'
    module = jit.compile(saved(source), headers={"t.h": saved(HEADER)})
    assert signature(module.k) == "short* x, int n"


def test_header_files_as_they_are_saved(saved, cache_directory, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/outer.h").write_bytes(saved('// A comment\n#include "t.h"\n').encode())
    source = "#include <deep/outer.h>\n#include <deep/t.h>\n__global__ void k(T* x) {}"
    for name in ("short", "float"):
        (tmp_path / "deep/t.h").write_bytes(saved(HEADER.replace("short", name)).encode())
        assert signature(jit.compile(source, include_dirs=[tmp_path]).k) == f"{name}* x"


def test_ptx_as_it_is_saved(saved):
    for ptx in (saved(ADD_PTX), saved(ADD_PTX).encode()):
        assert [each.size for each in jit.load_ptx(ptx).add.parameters] == [8, 8, 8, 4]


def test_an_error_quotes_its_line(saved):
    with pytest.raises(jit.CompileError, match=r"line 3 does not compile: \*x = oops;") as caught:
        jit.compile(saved("// A comment\n__global__ void k(int* x) {\n  *x = oops;\n}"))
    assert caught.value.line == 3
    assert 'identifier "oops" is undefined' in caught.value.log


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"options": ["--no-such"]}, jit.CompileError, "--no-such"),
        ({"arch": "sm_1"}, jit.CompileError, "architecture"),
        ({"arch": "compute_90"}, ValueError, "no cubin"),
        ({"arch": "sm_90", "options": ["-arch=sm_80"]}, ValueError, "got both"),
        ({"options": "-DA"}, TypeError, "`options` to be a list"),
        ({"source": FILL.encode()}, TypeError, "expected text, got bytes"),
        ({"source": FILL + "\0"}, ValueError, "NUL"),
        ({"source": '#include "absent.h"'}, jit.CompileError, "line 1 .*absent.h"),
        ({"source": '__global__ void k() { asm("oops;"); }'}, jit.CompileError, "oops"),
        ({"source": f"namespace n {{ {FILL} }}"}, jit.CompileError, "list it in `kernels`"),
    ],
)
def test_bad_requests(arguments, error, message):
    with pytest.raises(error, match=message):
        jit.compile(**{"source": FILL} | arguments)


def test_a_warning_is_passed_on(cache_directory):
    with pytest.warns(jit.CompileWarning, match="take care"):
        jit.compile("#warning take care\n__global__ void k() {}")


def test_the_key_holds_all_that_the_code_depends_on(compilations, monkeypatch):
    source = '#include "t.h"\n__global__ void k(T* x, U y) {}'
    base = {"source": source, "headers": {"t.h": "using T = int;"}, "options": ["-DU=int"]}
    changes = [
        ({}, "int* x, int y"),
        ({"source": source.replace("x", "z")}, "int* z, int y"),
        ({"headers": {"t.h": "using T = float;"}}, "float* x, int y"),
        ({"options": ["-DU=long"]}, "int* x, long y"),
        ({"arch": "sm_75"}, "int* x, int y"),
    ]
    for change, expected in changes * 2:
        assert signature(jit.compile(**base | change).k) == expected
    assert len(compilations) == len(changes)
    jit.compile(**base, cache=False)
    monkeypatch.setattr(_C, "nvrtc_version", lambda: 99_000)
    jit.compile(**base)
    assert len(compilations) == len(changes) + 2


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("#include <outer.h>", {"include_dirs": ["include"]}),
        ('# /* */ include \\\n "outer.h"', {"options": ["-Iinclude"]}),
        ('#include "include/outer.h"', {}),
        ("#include <deep//inner.h>", {"options": ["-Iinclude "]}),
        ('#include "include/given.h"', {"headers": {"include/given.h": '#include "outer.h"'}}),
        ("", {"options": ["--include-path=include", "--pre-include=outer.h"]}),
        ("#include NAME", {"options": ["-DNAME=<outer.h>"], "include_dirs": ["include"]}),
    ],
)
def test_an_edit_to_a_nested_header_is_seen(compilations, tmp_path, monkeypatch, line, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "include/deep").mkdir(parents=True)
    (tmp_path / "include/outer.h").write_text('#include "deep/inner.h"')
    inner = tmp_path / "include/deep/inner.h"
    for name in ("char", "bool", "char"):
        inner.write_bytes(b"// caf\xe9\nusing T = " + name.encode() + b";")
        os.utime(inner, (0, 0))
        module = jit.compile(f"{line}\n__global__ void k(T x) {{}}", **arguments)
        assert signature(module.k) == f"{name} x"
    assert len(compilations) == (3 if "NAME" in line else 2)


@pytest.mark.parametrize(
    "kernel",
    ["__global__ void k#(float* x, int n) {}", "__global__ void k(float* x, Tag<#> n) {}"],
    ids=["names", "overloads"],
)
def test_the_time_from_the_cache_is_linear_in_the_kernels(kernel, cache_directory):
    def seconds_each(count):
        kernels = (kernel.replace("#", str(index)) for index in range(count))
        source = "\n".join(["template <int> struct Tag {};", *kernels])
        assert len([*jit.compile(source)]) == count
        times = timeit.repeat(lambda: jit.compile(source), timer=time.process_time, number=1)
        return min(times) / count

    assert seconds_each(800) < 3 * seconds_each(40)


def test_loading_ptx_makes_room(monkeypatch):
    cached = [True]

    def load(image):
        if cached or b"huge" in image:
            raise _C.OutOfMemoryError("no room")

    monkeypatch.setattr(_C, "load_parameter_bytes", load)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", cached.clear)
    assert [*jit.load_ptx(ADD_PTX)] == ["add"]
    with pytest.raises(torch.OutOfMemoryError, match=r"jit\.load_ptx: no room"):
        jit.load_ptx(f"{ADD_PTX}// huge")


def test_a_damaged_entry_is_compiled_again(compilations, cache_directory):
    jit.compile(FILL)
    (path,) = cache_directory.glob("jit/*.kernels")
    whole = path.read_bytes()
    flipped = whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:]
    for count, damaged in enumerate([b"", whole[:40], whole[:-1], flipped], 2):
        path.write_bytes(damaged)
        assert signature(jit.compile(FILL).fill) == "float* out, int n"
        assert (len(compilations), path.read_bytes()) == (count, whole)


def test_a_cache_that_cannot_be_written_warns_once(cache_directory):
    (cache_directory / "jit").write_text("not a folder")
    with pytest.warns(UserWarning, match="not being cached") as caught:
        assert [*jit.compile(FILL), *jit.compile(FILL)] == ["fill"] * 2
    assert len(caught) == 1


def test_concurrent_and_killed_writers(cache_directory):
    script = """
import sys, types
for name in ("torch_ops", "torch_ops.jit"):  # Without PyTorch's slow import.
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [name.replace(".", "/")]
from torch_ops.jit import _cache
while True:
    _cache.store(_cache.path_for("key"), "description", bytes(1 << 20))
    print(flush=True)
"""
    command = [sys.executable, "-c", script]
    writers = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) for _ in range(8)]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        for writer in writers:
            for _ in range(10):
                assert _cache.load(_cache.path_for("key")) == ("description", bytes(1 << 20))
            writer.kill()
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    drafts = cache_directory / "jit/drafts"
    (drafts / "abandoned").touch()
    for draft in drafts.iterdir():
        os.utime(draft, (0, time.time() - 7200))
    jit.compile(FILL)
    assert not [*drafts.iterdir()]


def test_another_process_needs_no_compiler(cache_directory):
    jit.compile(FILL)
    script = f"from torch_ops import _C, jit; del _C.compile; print(jit.compile({FILL!r}).fill)"
    assert "fill(float* out, int n)" in run_python("-c", script).stdout
