"""The standard headers, which NVRTC lacks, and which header has a name that nvcc knows unasked.

The C++ library is libcu++ under the name std. So is the rarer part of the C library, which is
included only once the compiler has missed a name.
"""

import itertools
import re
from collections.abc import Collection

from torch_ops.jit._c_library import C_LIBRARY
from torch_ops.jit._source import without_literals

# The toolkit declares these in a header that NVRTC cannot include without a warning.
_DEPENDENT_LAUNCH = {
    name: f'inline void {name}() {{ asm volatile("griddepcontrol.{action};" ::: "memory"); }}'
    for name, action in [
        ("cudaGridDependencySynchronize", "wait"),
        ("cudaTriggerProgrammaticLaunchCompletion", "launch_dependents"),
    ]
}
_SYSTEM_TYPES = {
    "ssize_t": "long",
    **{f"u{name}": f"unsigned {name}" for name in ("short", "int", "long")},
}
_OWN = {
    **{f"{name}.h": declarations for name, declarations in C_LIBRARY.items()},
    "sys/types.h": {name: f"typedef {of} {name};" for name, of in _SYSTEM_TYPES.items()},
    "torch_ops_dependent_launch.h": _DEPENDENT_LAUNCH,
}
# libcu++ defines the same macros in other words, which is warning 47.
_PREAMBLE = "#pragma once\n#pragma nv_diag_suppress 47\nnamespace std { using ::size_t; }"

_LIBCUDACXX = """
    array atomic barrier bit bitset chrono concepts expected functional initializer_list
    iterator latch limits mdspan memory numbers numeric optional ranges ratio semaphore
    source_location span tuple type_traits utility variant"""
_AS_STD = "namespace std { using namespace ::cuda::std; }\n"
_RARE_GLOBAL_NAMES = """
    div div_t fpclassify isgreater isgreaterequal isless islessequal islessgreater isnormal
    isunordered ldiv lldiv max_align_t memchr memcmp memmove"""
_REST_OF_C = "torch_ops_rest_of_c.h"
# For nvcc int64_t is long, so it has a min with a long or a size_t. Here it is long long.
_MIXED_LONGS = "torch_ops_mixed_longs.h"
_LONG_PAIRS = "\n".join(
    f"template <> struct __longs<{pair}> {{ typedef {first or second}long long __to; }};"
    for first, second in itertools.product(["", "unsigned "], repeat=2)
    for pair in (f"{first}long, {second}long long", f"{first}long long, {second}long")
)
_OF_MIXED_LONGS = """
template <class... __T> typename __torch_ops::__longs<__T...>::__to {name}(__T... __x) {{
  return ::{name}(typename __torch_ops::__longs<__T...>::__to(__x)...);
}}"""
# What <cmath> declares in std hides libcu++'s overloads of that name, so these lead to them.
_OF_COMPLEX = (
    "abs acos acosh asin asinh atan atanh cos cosh exp log log10 pow sin sinh sqrt tan tanh"
)
_TO_LIBCUDACXX = """
template <class... __T, ::cuda::std::enable_if_t<(__is_class(__T) || ...), int> = 0>
auto {name}(const __T&... __x) -> decltype(::cuda::std::{name}(__x...)) {{
  return ::cuda::std::{name}(__x...);
}}"""


def _for_each(names: str, template: str) -> str:
    return "".join(template.format(name=name) for name in names.split())


_CPP_HEADERS = {
    "new": "",  # NVRTC has placement new built in.
    _REST_OF_C: f"""#if __cplusplus >= 201703 && __has_include(<cuda/std/version>)
#include <cuda/std/cmath>
#include <cuda/std/cstddef>
#include <cuda/std/cstdlib>
#include <cuda/std/cstring>
#include <cuda/std/ctime>
using {", ".join(f"::cuda::std::{name}" for name in _RARE_GLOBAL_NAMES.split())};
{_AS_STD}#endif
""",
    **{name: f"#include <cuda/std/{name}>\n{_AS_STD}" for name in _LIBCUDACXX.split()},
    _MIXED_LONGS: f"""namespace __torch_ops {{
template <class...> struct __longs {{}};
{_LONG_PAIRS}
}}{_for_each("min max", _OF_MIXED_LONGS)}
""",
    "complex": f"""#pragma once
#include <cuda/std/complex>
#include <math.h>
{_AS_STD}namespace std {{{_for_each(_OF_COMPLEX, _TO_LIBCUDACXX)}
}}
""",
    "algorithm": f"""#if __has_include(<cuda/std/algorithm>)
#include <cuda/std/algorithm>
#else
#include <cuda/std/__algorithm_>
#endif
{_AS_STD}""",
}


# Among the include directories these are the host's, which NVRTC cannot read. A time.h or an
# inttypes.h may well be the user's.
_NEVER_THE_USERS = {
    header
    for name in C_LIBRARY.keys() - {"inttypes", "stdbool", "time"}
    for header in (f"{name}.h", f"c{name}")
}


def standard_headers(code: str, users_own: Collection[str]) -> dict[str, str]:
    """Without those that the user has as files, to which NVRTC would prefer these."""
    return {
        name: text
        for name, text in (_c_headers(code) | _CPP_HEADERS).items()
        if name in _NEVER_THE_USERS or name not in users_own
    }


def _c_headers(code: str) -> dict[str, str]:
    # A macro would break the code's own `constexpr double M_E = ...`.
    own_constants = set(re.findall(r"\b([A-Z]\w*)\s*=(?!=)", without_literals(code)))
    headers = {f"c{name}": f"#include <{name}.h>\n" for name in C_LIBRARY}
    for header, declarations in _OWN.items():
        wanted = (text for name, text in declarations.items() if name not in own_constants)
        headers[header] = "\n".join([_PREAMBLE, *wanted, ""])
    headers["inttypes.h"] += "#include <stdint.h>\n"
    return headers


# Names that only the toolkit may define.
_RESERVED_NAMES = {
    "cuda_fp16.h": r"\b__(half|\w+2half)",
    "cuda_bf16.h": r"\b__(nv_bfloat16|\w+2bfloat16)",
    "cuda_fp8.h": r"\b__nv_fp8",
}
# The source may define these itself, so they count only once the compiler has missed them.
_HEADER_OF = {
    **{name: header for header, names in _OWN.items() for name in names},
    **dict.fromkeys(_RARE_GLOBAL_NAMES.split(), _REST_OF_C),
    **dict.fromkeys(["half", "half2"], "cuda_fp16.h"),
    **dict.fromkeys(["nv_bfloat16", "nv_bfloat162"], "cuda_bf16.h"),
}


def implied_includes(code: str) -> list[str]:
    """Options that include what the code uses without saying so."""
    used = (header for header, sign in _RESERVED_NAMES.items() if re.search(sign, code))
    return [f"--pre-include={header}" for header in used]


def missed_includes(log: str) -> list[str]:
    """Options that include the names which the compiler's errors are about."""
    errors = "\n".join(re.findall(r"\berror\b.*", log))
    # Only the quoted source names the type of a conversion operator.
    names = re.findall(r'[":](\w+)"', errors) + re.findall(r"\boperator (\w+)", log)
    headers = {_HEADER_OF[name] for name in names if name in _HEADER_OF}
    if not headers and 'namespace "std" has no member' in errors:
        headers = {_REST_OF_C}
    if re.search(r'more than one instance of overloaded function "(min|max)"', errors):
        headers.add(_MIXED_LONGS)
    return [f"--pre-include={header}" for header in sorted(headers)]
