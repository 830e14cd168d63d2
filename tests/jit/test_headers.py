"""The standard headers of run-time kernels, held against nvcc's. None of it needs a GPU."""

import re
import shutil
import struct
import subprocess

import pytest

from torch_ops import _C, _toolkit, jit

pytestmark = [pytest.mark.cuda_build, pytest.mark.filterwarnings("error")]

WIDTHS = ["8", "16", "32", "64", "MAX"]
INTEGERS = ["INT_LEAST8", "INT_LEAST64", "INT_FAST8", "INTPTR", *(f"INT{n}" for n in WIDTHS)]
FORMAT = "MANT_DIG DIG DECIMAL_DIG MIN_EXP MAX_EXP MIN_10_EXP MAX_10_EXP EPSILON TRUE_MIN MIN MAX"
MATH = "E LOG2E LOG10E LN2 LN10 PI PI_2 PI_4 1_PI 2_PI 2_SQRTPI SQRT2 SQRT1_2"
CONSTANTS = {
    "stdint": [
        *(f"{name}_{end}" for name in [*INTEGERS, "PTRDIFF"] for end in ("MIN", "MAX")),
        *(f"U{name}_MAX" for name in INTEGERS),
        *(f"{sign}INT{width}_C(1)" for width in WIDTHS for sign in ("", "U")),
        *["SIZE_MAX", "WCHAR_MIN", "WCHAR_MAX", "WINT_MIN", "WINT_MAX", "SIG_ATOMIC_MAX"],
    ],
    "limits": [
        *(f"{name}_MIN" for name in ["CHAR", "SCHAR", "SHRT", "INT", "LONG", "LLONG"]),
        *(f"{sign}{n}_MAX" for n in ["CHAR", "SHRT", "INT", "LONG", "LLONG"] for sign in ("", "U")),
        "SCHAR_MAX",
        "CHAR_BIT",
        "MB_LEN_MAX",
    ],
    "float": ["FLT_RADIX", *(f"{of}_{name}" for of in ("FLT", "DBL") for name in FORMAT.split())],
    "math": [
        *(f"M_{name}" for name in MATH.split()),
        *["INFINITY", "NAN", "HUGE_VAL", "HUGE_VALF", "FP_NAN", "FP_NORMAL", "FP_ILOGB0"],
    ],
    "stddef": ["offsetof(float4, z)"],
    "stdio": ["EOF"],
    "stdlib": ["EXIT_FAILURE", "RAND_MAX"],
}


@pytest.fixture
def ptx_of(monkeypatch):
    def compile_to_ptx(source, **arguments):
        results, real = [], _C.compile
        with monkeypatch.context() as patch:
            patch.setattr(_C, "compile", lambda *all_: results.append(real(*all_)) or results[-1])
            jit.compile(source, cache=False, **arguments)
        return results[0].ptx

    return compile_to_ptx


@pytest.fixture
def no_toolkit(monkeypatch):
    beside_nvrtc = _toolkit.include_directories()[:1]
    if (beside_nvrtc[0] / "cccl").exists():
        pytest.skip("this NVRTC is a toolkit's")
    monkeypatch.setattr(_toolkit, "include_directories", lambda: beside_nvrtc)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs nvcc")
def test_constants_have_nvccs_values_and_types(ptx_of, tmp_path):
    names = [name for each in CONSTANTS.values() for name in each]
    code = "".join(
        f"__device__ auto v{index} = {name};\n" for index, name in enumerate(names)
    ) + "__global__ void k(void** x) {{ {} }}".format(
        "".join(f"x[{index}] = &v{index};" for index in range(len(names)))
    )

    def values(ptx):
        found = re.findall(r"\.global \.align \d+ (\S+) v(\d+)( = \S+)?;", ptx)
        return {names[int(index)]: kind + value for kind, index, value in found}

    (tmp_path / "k.cu").write_text("".join(f"#include <c{n}>\n" for n in CONSTANTS) + code)
    subprocess.run(["nvcc", "-ptx", "k.cu"], cwd=tmp_path, check=True)
    expected = values((tmp_path / "k.ptx").read_text())
    assert len(expected) == len(names)
    for include in ("#include <c{}>\n", "#include <{}.h>\n", ""):
        assert values(ptx_of("".join(map(include.format, CONSTANTS)) + code)) == expected


@pytest.mark.parametrize("standard", [11, 17, 20])
def test_the_c_library_needs_no_toolkit(standard, no_toolkit):
    source = """
        #include <cassert>
        #include <cmath>
        #include <cinttypes>
        #include <cstddef>
        #include <cstdint>
        #include <cstdio>
        #include <cstdlib>
        #include <cstring>
        #if UINT64_C(1) << 63 < INT64_MAX || SIZE_MAX <= UINT32_MAX
        #error
        #endif
        static_assert(UINT32_C(0) - 1 > 0 && INT32_C(0) - 1 < 0 && UINT8_C(0) - 1 < 0, "");
        __global__ void k(std::uint_fast16_t* x, std::ptrdiff_t n, std::size_t bytes) {
          assert(std::isfinite(std::sqrt(M_E)));
          std::memcpy(x, x + std::abs(n), bytes);
          std::printf("%f %" PRIu64 " %" PRId32, std::expf(n), uint64_t(bytes), int32_t(n));
        }"""
    kernel = jit.compile(source, options=[f"-std=c++{standard}"]).k
    assert [each.kind for each in kernel.parameters] == ["pointer", "signed", "unsigned"]


def test_the_cpp_library_says_that_it_needs_a_toolkit(no_toolkit):
    with pytest.raises(jit.CompileError, match="point CUDA_HOME at one"):
        jit.compile("#include <limits>")


def types_of(calls, preamble):
    declared = ", ".join(f"decltype({call})" for call in calls)
    kernel = jit.compile(f"{preamble}\n__global__ void k({declared}) {{}}").k
    return [each.type_name for each in kernel.parameters]


@pytest.mark.parametrize(
    ("preamble", "prefix"),
    [
        ("#include <cmath>", "std::"),
        ("#include <cmath>\nusing namespace std;", ""),
        ("#include <math.h>", ""),
        ("", ""),
    ],
    ids=["std", "using", "global", "no include"],
)
def test_math_functions_have_the_standards_overloads(preamble, prefix):
    results = {
        "sqrt(1.0f)": "float",
        "sqrt(1.0)": "double",
        "sqrt(1)": "double",
        "pow(1.0f, 2.0f)": "float",
        "pow(1.0f, 2.0)": "double",
        "pow(2, 3)": "double",
        "pow(1.0f, 2U)": "double",
        "fmax(1.0f, 2.0)": "double",
        "fma(1.0f, 2.0f, 3.0f)": "float",
        "fma(1.0f, 2, 3.0)": "double",
        "copysign(1, 1.0f)": "double",
        "frexp(1.0f, (int*)0)": "float",
        "frexp(1, (int*)0)": "double",
        "ldexp(1.0f, 2L)": "float",
        "ldexp(1, 2)": "double",
        "lround(1.0f)": "long",
        "abs(1.0f)": "float",
        "abs(1L)": "long",
    }
    assert types_of([prefix + call for call in results], preamble) == [*results.values()]


def test_a_float_beside_an_integer_is_promoted_only_in_std():
    calls = ["fmax(1.0f, 0)", "atan2(1, 1.0f)"]
    assert types_of(calls, "") == types_of(calls, "#include <cmath>") == ["float"] * 2
    assert types_of([f"std::{call}" for call in calls], "#include <cmath>") == ["double"] * 2


def test_promoted_arguments_keep_their_values(ptx_of):
    values = {
        "fmax(1.0f, 16777217.0)": 16777217.0,
        "std::fmax(1.0f, 16777217)": 16777217.0,
        "floor(16777217)": 16777217.0,
        "copysign(3, -1.0f)": -3.0,
    }
    body = "".join(f"x[{index}] = {call};" for index, call in enumerate(values))
    ptx = ptx_of(f"#include <cmath>\n__global__ void k(volatile double* x) {{ {body} }}")
    bits = {int(each, 16) for each in re.findall(r"\b0d([0-9A-F]{16})\b", ptx)}
    bits |= {int(each) % 2**64 for each in re.findall(r"-?\d{19,}", ptx)}
    assert bits >= {int.from_bytes(struct.pack(">d", each), "big") for each in values.values()}


def test_the_rest_of_the_c_library_is_libcudacxxs():
    source = """
        #include <cmath>
        #include <cstdlib>
        #include <cstring>
        __global__ void k(float* x, int n) {
          std::memmove(x, x + 1, std::div(n, 3).quot);
          x[0] = std::fpclassify(*x) == FP_NORMAL && isnormal(*x) && std::isless(x[0], x[1]);
          x[1] = std::lerp(x[0], x[1], std::hypot(x[0], x[1], x[2])) + std::sqrt(n);
        }"""
    assert [each.name for each in jit.compile(source).k.parameters] == ["x", "n"]


@pytest.mark.parametrize("standard", [14, 17])
def test_a_name_that_nobody_has_is_the_error(standard):
    with pytest.raises(jit.CompileError, match=r'(?s)line 1 .* has no member "cout"'):
        jit.compile("__global__ void k() { std::cout; }", options=[f"-std=c++{standard}"])


def test_the_cpp_library():
    headers = """algorithm array atomic barrier bit bitset cfloat chrono climits cmath complex
        concepts cstddef cstdint cstdlib expected functional initializer_list iterator latch limits
        mdspan memory new numbers numeric optional ranges ratio semaphore source_location span tuple
        type_traits utility variant"""
    code = """
        #include <cooperative_groups.h>
        #include <cuda/std/complex>
        static_assert(std::numeric_limits<float>::max() == FLT_MAX);
        static_assert(std::is_same_v<std::make_unsigned_t<std::int64_t>, uint64_t>);
        static_assert(std::numbers::e == M_E && std::popcount(7U) == 3 && std::gcd(4, 6) == 2);
        static_assert(std::tuple_size<std::tuple<int, int>>::value == 2);
        static_assert(std::to_integer<int>(std::byte{3}) == 3);
        template <class T, std::enable_if_t<std::is_floating_point<T>::value, int> = 0>
        __global__ void k(T* x, std::array<int, 3> a) {
          auto [low, high] = std::make_pair(std::min(a[0], a[1]), std::max({a[0], a[1], a[2]}));
          std::swap(x[0], *new (x + 1) T(std::norm(std::complex<T>(x[2], x[3]))));
          *x = std::clamp<T>(std::abs(std::sqrt(std::move(*x))), low, high);
        }"""
    source = "".join(f"#include <{name}>\n" for name in headers.split()) + code
    module = jit.compile(source, kernels=["k<float>"], options=["-std=c++20"])
    assert [each.size for each in module["k<float>"].parameters] == [8, 12]


@pytest.mark.parametrize(
    ("preamble", "prefix"),
    [
        ("#include <complex>", "std::"),
        ("#include <cmath>\n#include <complex>", "std::"),
        ("#include <complex>\n#include <cstdlib>\n#include <cmath>\nusing namespace std;", ""),
    ],
    ids=["alone", "after cmath", "using"],
)
def test_math_functions_take_complex_numbers(preamble, prefix):
    names = "acos acosh asin asinh atan atanh conj cos cosh exp log log10 sin sinh sqrt tan tanh"
    calls = [f"{name}(z)" for name in names.split()] + ["pow(z, z)", "pow(z, 2.f)", "pow(2.f, z)"]
    body = "".join(f"z += {prefix}{call};" for call in calls)
    source = f"""{preamble}
        static_assert(std::is_same_v<decltype({prefix}abs(std::complex<float>())), float>);
        __global__ void k(float* x) {{
          std::complex<float> z(x[0], x[1]);
          {body}
          *x = {prefix}abs(z) * M_PI + std::exp(*x) + std::abs(-1) + std::pow(*x, 2);
        }}"""
    assert jit.compile(source).k.parameters[0].name == "x"


def test_min_and_max_take_int64_beside_long(ptx_of):
    calls = ["min(int64_t(1), 1L)", "max(1L, int64_t(1))", "min(uint64_t(1), sizeof(int))"]
    calls += ["max(int64_t(1), sizeof(int))", "int64_t(1)", "uint64_t(1)"]
    signed, unsigned = "long long", "unsigned long long"
    assert types_of(calls, "") == [signed, signed, unsigned, unsigned, signed, unsigned]
    value = "min(int64_t(-7654321), 1L) + max(uint64_t(1), sizeof(int))"
    assert "-7654317" in ptx_of(f"__global__ void k(int64_t* x) {{ *x = {value}; }}")


@pytest.mark.parametrize("preamble", ["", "#include <sys/types.h>"])
def test_the_systems_short_names_of_integers(preamble):
    types = types_of(["ushort()", "uint()", "ulong()", "ssize_t()"], preamble)
    assert types == ["unsigned short", "unsigned int", "unsigned long", "long"]


@pytest.mark.parametrize(
    "text", ['"M_PI = %f, INT_MAX=%d"', r'"\"M_PI = %f %d"', 'R"(" // \nM_PI = %f, INT_MAX = %d)"']
)
@pytest.mark.parametrize("includes", ["", "#include <cmath>\n#include <climits>\n"])
def test_a_string_defines_no_constant(includes, text):
    jit.compile(f"{includes}__global__ void k() {{ printf({text}, M_PI, INT_MAX); }}")


@pytest.mark.parametrize("include", ["<type_traits>", "<time.h>", '"sub/outer.h"'])
def test_the_users_own_file_comes_first(include, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/outer.h").write_text('#include "array"')
    for name in ("type_traits", "time.h", "sub/array"):
        (tmp_path / name).write_text("using T = short;")
    module = jit.compile(f"#include {include}\n__global__ void k(T) {{}}", include_dirs=[tmp_path])
    assert module.k.parameters[0].type_name == "short"


def test_a_file_in_the_working_directory_is_no_standard_header(tmp_path, monkeypatch):
    (tmp_path / "limits").write_text("Not C++.")
    monkeypatch.chdir(tmp_path)
    assert types_of(["std::numeric_limits<short>::max()"], "#include <limits>") == ["short"]


@pytest.mark.parametrize(
    "source",
    [
        "__global__ void k(float* x) { *x = std::sqrt(*x) * M_LN2; }",
        "__global__ void k(float* x) { *x = pow(*x, 2.0); }",
        "constexpr float M_E = 2.7f; __global__ void k(uint8_t* x) { *x = M_E * sqrt(2.0f); }",
        "#include <cmath>\nconst double M_E = 2.7; __global__ void k(float* x) { *x = M_E; }",
        "#include <cmath>\n#define M_E 2.7\n__global__ void k(float* x) { *x = M_E == M_PI; }",
        "struct A { operator uint8_t() const; }; __global__ void k(A* x) {}",
        "#include <cstddef>\ntypedef long int64_t; __global__ void k(int64_t* x) {}",
        "#include <limits>\nusing namespace std; __global__ void k(int* x) { *x = abs(*x); }",
        "void cudaGridDependencySynchronize() {}\n"
        "__global__ void k(uint8_t* x) { cudaGridDependencySynchronize(); }",
    ],
    ids=range(9),
)
def test_only_what_is_missed_is_included(source):
    assert jit.compile(source).k.parameters[0].name == "x"


@pytest.mark.parametrize("include", ["", "#include <cuda_runtime.h>\n"])
def test_programmatic_dependent_launch(ptx_of, include):
    body = "cudaGridDependencySynchronize(); *x = 1; cudaTriggerProgrammaticLaunchCompletion();"
    ptx = ptx_of(f"{include}__global__ void k(int* x) {{ {body} }}", arch="sm_90")
    assert re.findall(r"griddepcontrol\.\w+|st\.global", ptx) == [
        "griddepcontrol.wait",
        "st.global",
        "griddepcontrol.launch_dependents",
    ]
