"""What kernels commonly use of the C library, as C++ that NVRTC reads.

It is written out because libcu++ has no M_E or FLT_MAX, takes a second to compile, and needs a
toolkit, which PyTorch's wheels do not bring.
"""

import math
from collections.abc import Mapping

# What a header declares: the C++ for each name, in order.
_Declarations = dict[str, str]


def _macros(values: Mapping[str, object]) -> _Declarations:
    by_name = {head.partition("(")[0]: f"{head} {value}" for head, value in values.items()}
    return {name: f"#ifndef {name}\n#define {text}\n#endif" for name, text in by_name.items()}


def _built_in(names: str) -> _Declarations:
    return {name: f"namespace std {{ using ::{name}; }}" for name in names.split()}


def _types(types: Mapping[str, str]) -> _Declarations:
    return {
        name: f"typedef {of} {name}; namespace std {{ using ::{name}; }}"
        for name, of in types.items()
    }


# Their bits, and the suffix of their literals.
_INTEGERS = {
    "char": (8, ""),
    "short": (16, ""),
    "int": (32, ""),
    "long": (64, "L"),
    "long long": (64, "LL"),
}


def _unsigned_suffix(integer: str) -> str:
    bits, suffix = _INTEGERS[integer]
    return f"U{suffix}" if bits >= 32 else suffix


def _limits(integer: str, signed: str, unsigned: str) -> _Declarations:
    bits, suffix = _INTEGERS[integer]
    most = 2 ** (bits - 1) - 1
    return _macros(
        {
            f"{signed}_MIN": f"(-{most}{suffix} - 1)",
            f"{signed}_MAX": f"{most}{suffix}",
            f"{unsigned}_MAX": f"{2 * most + 1}{_unsigned_suffix(integer)}",
        }
    )


def _limits_h() -> _Declarations:
    return {
        **_limits("char", "SCHAR", "UCHAR"),
        **_limits("short", "SHRT", "USHRT"),
        **_limits("int", "INT", "UINT"),
        **_limits("long", "LONG", "ULONG"),
        **_limits("long long", "LLONG", "ULLONG"),
        **_macros(
            {
                "CHAR_BIT": 8,
                "MB_LEN_MAX": 16,
                "CHAR_MIN": r"('\xff' > 0 ? 0 : SCHAR_MIN)",
                "CHAR_MAX": r"('\xff' > 0 ? UCHAR_MAX : SCHAR_MAX)",
            }
        ),
    }


# These are libcu++'s choices, since a source may include both.
_WIDTHS = {"8": "char", "16": "short", "32": "int", "64": "long long", "max": "long long"}
_INTEGER_TYPES = {
    f"int{kind}{width}": integer
    for width, integer in (_WIDTHS | {"ptr": "long long"}).items()
    for kind in (["", "_least", "_fast"] if width.isdigit() else [""])
}


def _stdint_h() -> _Declarations:
    declarations = {
        **_limits("long", "PTRDIFF", "SIZE"),
        **_limits("int", "WCHAR", "WINT"),
        **_limits("int", "SIG_ATOMIC", "WINT"),
        **_macros({"WINT_MIN": "0U"}),
    }
    for name, integer in _INTEGER_TYPES.items():
        declarations |= _types(
            {f"{name}_t": f"signed {integer}", f"u{name}_t": f"unsigned {integer}"}
        )
        declarations |= _limits(integer, name.upper(), f"U{name.upper()}")
    for width, integer in _WIDTHS.items():
        for sign, suffix in (("", _INTEGERS[integer][1]), ("U", _unsigned_suffix(integer))):
            literal = f"value##{suffix}" if suffix else "value"
            declarations |= _macros({f"{sign}INT{width.upper()}_C(value)": literal})
    return declarations


def _inttypes_h() -> _Declarations:
    formats: dict[str, str] = {}
    for name, integer in _INTEGER_TYPES.items():
        kind, length = name.removeprefix("int").lstrip("_").upper(), _INTEGERS[integer][1].lower()
        formats |= {f"PRI{letter}{kind}": f'"{length}{letter}"' for letter in "diouxX"}
    return _macros(formats)


def _float_format(prefix: str, digits: int, max_exponent: int, suffix: str) -> _Declarations:
    min_exponent, decimal = 3 - max_exponent, math.log10(2)
    values = {
        "MANT_DIG": digits,
        "DIG": math.floor((digits - 1) * decimal),
        "DECIMAL_DIG": math.ceil(1 + digits * decimal),
        "MIN_EXP": f"({min_exponent})",
        "MAX_EXP": max_exponent,
        "MIN_10_EXP": f"({math.ceil((min_exponent - 1) * decimal)})",
        "MAX_10_EXP": math.floor(max_exponent * decimal),
        "HAS_SUBNORM": 1,
        "EPSILON": f"0x1p{1 - digits}{suffix}",
        "TRUE_MIN": f"0x1p{min_exponent - digits}{suffix}",
        "MIN": f"0x1p{min_exponent - 1}{suffix}",
        "MAX": f"{2**digits - 1:#x}p{max_exponent - digits}{suffix}",
    }
    return _macros({f"{prefix}_{name}": value for name, value in values.items()})


def _float_h() -> _Declarations:
    return {
        **_float_format("FLT", 24, 128, "f"),
        **_float_format("DBL", 53, 1024, ""),
        **_macros({"FLT_RADIX": 2, "FLT_ROUNDS": 1, "FLT_EVAL_METHOD": 0, "DECIMAL_DIG": 21}),
    }


_CONSTANTS = {
    "M_E": math.e,
    "M_LOG2E": math.log2(math.e),
    "M_LOG10E": math.log10(math.e),
    "M_LN2": math.log(2),
    "M_LN10": math.log(10),
    "M_PI": math.pi,
    "M_PI_2": math.pi / 2,
    "M_PI_4": math.pi / 4,
    "M_1_PI": 1 / math.pi,
    "M_2_PI": 2 / math.pi,
    "M_2_SQRTPI": 2 / math.sqrt(math.pi),
    "M_SQRT2": math.sqrt(2),
    "M_SQRT1_2": math.sqrt(0.5),
}
# NVRTC has each for float and for double, and for float with an f appended.
_OF_REALS = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs
    fdim floor fma fmax fmin fmod hypot ilogb lgamma llrint llround log log10 log1p log2 logb lrint
    lround nearbyint nextafter pow remainder rint round sin sinh sqrt tan tanh tgamma trunc"""
_EXPONENT_TYPES = {"frexp": "int*", "ldexp": "int", "scalbln": "long", "scalbn": "int"}
# As the standard has it, integers and mixed arguments count as double. But NVRTC takes floats among
# integers, as in fmax(x, 0), as floats. Outside std that stays so.
_PROMOTION = """namespace __torch_ops {
template <class __T, bool = __is_class(__T)> struct __promote {};
template <class __T> struct __promote<__T, false> { typedef double __to; };
template <class __T> using __promoted = typename __promote<__T>::__to;
enum { __no_real, __float, __double };
template <class... __T> struct __widest { enum { __is = __no_real }; };
template <class __T, class... __R> struct __widest<__T, __R...> : __widest<__R...> {};
template <class... __R> struct __widest<double, __R...> { enum { __is = __double }; };
template <class... __R> struct __widest<float, __R...> {
  enum { __is = +__widest<__R...>::__is == __double ? __double : __float };
};
template <bool> struct __only_if {};
template <> struct __only_if<true> { typedef int __so; };
template <bool __wanted, class... __T>
using __if_float = typename __only_if<(+__widest<__T...>::__is == __float) == __wanted>::__so;
}"""
_PROMOTING = """
template <class... __T, __torch_ops::__if_float<{is_float}, __T...> = 0>
auto {name}(__T... __x) -> decltype(::{name}(__torch_ops::__promoted<__T>(__x)...)) {{
  return ::{name}(double(__x)...);
}}"""
_PROMOTING_THE_FIRST = """
template <class __T, class __E, __torch_ops::__if_float<false, __T> = 0>
__torch_ops::__promoted<__T> {name}(__T __x, __E __exponent) {{
  double (*__of_double)(double, {exponent}) = ::{name};
  return __of_double(__x, __exponent);
}}"""
_HYPOT_OF_THREE = """namespace std {
inline float hypot(float __x, float __y, float __z) { return norm3df(__x, __y, __z); }
inline double hypot(double __x, double __y, double __z) { return norm3d(__x, __y, __z); }
}"""


def _math_functions() -> _Declarations:
    declarations = {"__promoted": _PROMOTION}
    for name in [*_OF_REALS.split(), "isfinite", "isinf", "isnan", "signbit"]:
        everywhere = _PROMOTING.format(name=name, is_float="false")
        in_std = _PROMOTING.format(name=name, is_float="true")
        if name in ("copysign", "pow"):  # NVRTC can find a float beside an integer ambiguous.
            everywhere, in_std = everywhere + in_std, ""
        declarations[name] = f"{everywhere}\nnamespace std {{ using ::{name}; {in_std} }}"
    declarations["hypot"] += _HYPOT_OF_THREE
    for name, exponent in _EXPONENT_TYPES.items():
        everywhere = _PROMOTING_THE_FIRST.format(name=name, exponent=exponent)
        declarations[name] = f"{everywhere}\nnamespace std {{ using ::{name}; }}"
    declarations |= _built_in("modf nan remquo")
    with_f = [*_OF_REALS.split(), *_EXPONENT_TYPES, "modf", "nan", "remquo"]
    return declarations | _built_in(" ".join(f"{name}f" for name in with_f))


def _math_h() -> _Declarations:
    classes = ["FP_NAN", "FP_INFINITE", "FP_ZERO", "FP_SUBNORMAL", "FP_NORMAL"]
    return {
        **_math_functions(),
        **_built_in("abs"),
        **_types({"float_t": "float", "double_t": "double"}),
        **_macros(_CONSTANTS),
        **_macros({f"{name}f": f"{value}f" for name, value in _CONSTANTS.items()}),
        **_macros({name: value for value, name in enumerate(classes)}),
        **_macros(
            {
                "INFINITY": "(__builtin_bit_cast(float, 0x7f800000))",
                "NAN": "(__builtin_bit_cast(float, 0x7fc00000))",
                "HUGE_VALF": "INFINITY",
                "HUGE_VAL": "(__builtin_bit_cast(double, 0x7ff0000000000000))",
                "FP_ILOGB0": "(-2147483647 - 1)",
                "FP_ILOGBNAN": "FP_ILOGB0",
                "MAXFLOAT": "0x1.fffffep127f",
            }
        ),
    }


def _stddef_h() -> _Declarations:
    return {
        **_built_in("size_t ptrdiff_t"),
        "nullptr_t": "namespace std { typedef decltype(nullptr) nullptr_t; }",
        **_macros({"offsetof(type, member)": "((::size_t)__INTADDR__(&((type*)0)->member))"}),
    }


C_LIBRARY = {
    "assert": {},
    "float": _float_h(),
    "inttypes": _inttypes_h(),
    "limits": _limits_h(),
    "math": _math_h(),
    "stdbool": {},
    "stddef": _stddef_h(),
    "stdint": _stdint_h(),
    "stdio": _built_in("printf") | _macros({"EOF": "(-1)"}),
    "stdlib": _built_in("abs labs llabs malloc free")
    | _macros({"EXIT_SUCCESS": 0, "EXIT_FAILURE": 1, "RAND_MAX": 2**31 - 1}),
    "string": _built_in("memcpy memset"),
    "time": _built_in("clock clock_t"),
}
