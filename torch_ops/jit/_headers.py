"""The headers that kernels expect: stand-ins for the C library, which NVRTC lacks, and CUDA's."""

import re

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}  # As CCCL has them.


def _macros(**values: object) -> str:
    return "".join(
        f"#ifndef {name}\n#define {name} ({value})\n#endif\n" for name, value in values.items()
    )


def _limits(name: str, bits: int) -> str:
    suffix, most = "LL" if bits == 64 else "", 2 ** (bits - 1) - 1
    unsigned = f"{2 * most + 1}{'U' if bits >= 32 else ''}{suffix}"
    return _macros(
        **{
            f"{name}_MAX": f"{most}{suffix}",
            f"{name}_MIN": f"-{most}{suffix} - 1",
            f"U{name}_MAX": unsigned,
        }
    )


def _typedefs(**types: str) -> str:
    return "".join(
        f"typedef {of} {name}; namespace std {{ using ::{name}; }}\n" for name, of in types.items()
    )


_C_HEADERS = {
    "stdint": "".join(
        _typedefs(**{f"int{bits}_t": f"signed {name}", f"uint{bits}_t": f"unsigned {name}"})
        + _limits(f"INT{bits}", bits)
        for bits, name in _INTEGERS.items()
    )
    + _typedefs(intptr_t="int64_t", uintptr_t="uint64_t"),
    "limits": _limits("SHRT", 16) + _limits("INT", 32) + _limits("LLONG", 64) + _macros(CHAR_BIT=8),
    "float": _macros(
        FLT_MAX="0x1.fffffep127f",
        FLT_MIN="0x1p-126f",
        FLT_EPSILON="0x1p-23f",
        DBL_MAX="0x1.fffffffffffffp1023",
        DBL_MIN="0x1p-1022",
        DBL_EPSILON="0x1p-52",
    ),
    "math": _macros(
        INFINITY="__builtin_bit_cast(float, 0x7f800000)",
        NAN="__builtin_bit_cast(float, 0x7fc00000)",
        M_PI="3.141592653589793",
    ),
    # What kernels use of these is built in.
    **dict.fromkeys(
        ["assert", "stddef", "stdio", "stdlib", "string"], "namespace std { using ::size_t; }\n"
    ),
}
# CCCL defines the same macros in other words, which is warning 47.
_PREAMBLE = "#pragma once\n#pragma nv_diag_suppress 47\n"
STANDARD_HEADERS = {
    **{f"{name}.h": _PREAMBLE + text for name, text in _C_HEADERS.items()},
    **{f"c{name}": f"#include <{name}.h>\n" for name in _C_HEADERS},
}

# Names that only the toolkit may define.
_SURE_SIGNS = {
    "cuda_fp16.h": r"\b__(half|\w+2half)",
    "cuda_bf16.h": r"\b__(nv_bfloat16|\w+2bfloat16)",
    "cuda_fp8.h": r"\b__nv_fp8",
}
# The source may define these itself, so they count only if it does not compile.
_LIKELY_SIGNS = {
    "cuda_fp16.h": r"\bhalf2?\b",
    "cuda_bf16.h": r"\bnv_bfloat162?\b",
    "stdint.h": r"\bu?int(\d+|ptr)_t\b",
    "float.h": r"\b(FLT|DBL)_(MAX|MIN|EPSILON)\b",
    "math.h": r"\b(INFINITY|NAN|M_PI)\b",
}


def implied_includes(code: str, *, likely: bool) -> list[str]:
    """Options that include what the code uses without saying so."""
    signs = _LIKELY_SIGNS if likely else _SURE_SIGNS
    return [f"--pre-include={header}" for header, sign in signs.items() if re.search(sign, code)]
