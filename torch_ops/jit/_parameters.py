"""A kernel's parameters, from the types that the compiler reports."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

Kind = Literal[
    "pointer",
    "bool",
    "signed",
    "unsigned",
    "float",
    "bfloat",
    "texture",
    "surface",
    "vector",
    "bytes",
    "word",
    "untyped",
]


@dataclass(frozen=True)
class Parameter:
    """A "word" is an integer or a pointer of PTX. Of an "untyped" one, only the size is known."""

    name: str
    type_name: str
    kind: Kind
    size: int
    dtypes: tuple[torch.dtype, ...] = ()  # That a pointer takes; empty if any will do.
    alignment: int = 1  # Of what it points to.
    is_written: bool = False
    elements: tuple["Parameter", ...] = ()  # Of a vector type.

    def __str__(self) -> str:
        return f"{self.type_name} {self.name}"


# By the demangler's spelling.
_DTYPES = {
    "bool": torch.bool,
    "signed char": torch.int8,
    "unsigned char": torch.uint8,
    "short": torch.int16,
    "unsigned short": torch.uint16,
    "int": torch.int32,
    "unsigned int": torch.uint32,
    "long long": torch.int64,
    "unsigned long long": torch.uint64,
    "long": torch.int64,
    "unsigned long": torch.uint64,
    "char": torch.int8,
    "__half": torch.float16,
    "__nv_bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
    "__nv_fp8_e4m3": torch.float8_e4m3fn,
    "__nv_fp8_e5m2": torch.float8_e5m2,
}
_COMPLEX = {"float": torch.complex64, "double": torch.complex128}

# Appended to the source, so that the compiler spells out each parameter in the mangled name of an
# instance of $of. Typedefs, macros and templates are then all resolved. A prefix in place of each $
# keeps the source's macros out of it.
PROBE = """
template <class $Declared, class $Element, int $size, int $alignment, int $pointer> struct $entry;
template <class... $Entries> struct $list;
template <class $T, bool = __is_enum($T)> struct $plain { using $is = $T; };
template <class $T> struct $plain<$T, true> { using $is = __underlying_type($T); };
template <class $T, size_t $n> struct $plain<$T[$n], false> : $plain<$T> {};
template <class $T, bool = true> struct $aligned { static constexpr int $to = 1; };
template <class $T> struct $aligned<$T, sizeof($T) != 0> {
  static constexpr int $to = alignof($T);
};
template <class $T> struct $pointee : $plain<$T>, $aligned<$T> { static constexpr int $use = 2; };
template <class $T> struct $pointee<const $T> : $pointee<$T> { static constexpr int $use = 1; };
template <class $T> struct $pointee<volatile $T> : $pointee<$T> {};
template <class $T> struct $pointee<const volatile $T> : $pointee<const $T> {};
template <class $T> struct $describe {
  using $is = $entry<$T, typename $plain<$T>::$is, sizeof($T), 1, 0>;
};
template <class $T> struct $describe<$T*> {
  using $is = $entry<$T*, typename $pointee<$T>::$is, 8, $pointee<$T>::$to, $pointee<$T>::$use>;
};
template <class... $Ts> __device__ $list<typename $describe<$Ts>::$is...>* $read(void (*)($Ts...));
template <class $List> __global__ void $of() {}
""".replace("$", "torch_ops_")


def probe_of(function: str) -> str:
    return f"torch_ops_of<decltype(torch_ops_read({function}))>"


def type_name(dtype: torch.dtype) -> str:
    """The C++ type of a dtype's elements, to name an instance of a template."""
    for name, each in _DTYPES.items():
        if each == dtype:
            return name
    raise TypeError(f"type_name: expected a real dtype that CUDA has a type for, got {dtype}")


def split_list(text: str, start: int) -> tuple[list[str], int]:
    """The items in the bracket that opens at `start`, and the position behind it."""
    opened: list[str] = []
    items, first = [], start + 1
    for token in re.compile(r"->|[][(){}<>,]").finditer(text, start):
        mark = token[0]
        # Within round or square brackets, < and > may be operators, and no comma there counts.
        is_angle = mark in "<>"
        if mark == "->" or (is_angle and len(opened) > 1 and opened[-1] != "<"):
            continue
        if mark in "([{<":
            opened.append(mark)
            continue
        while not is_angle and mark != "," and len(opened) > 1 and opened[-1] == "<":
            opened.pop()
        if len(opened) == 1 and (mark != ">" or opened == ["<"]):
            items.append(text[first : token.start()].strip())
            first = token.end()
            if mark != ",":
                return ([] if items == [""] else items), token.end()
        elif mark != "," and opened:
            opened.pop()
    raise ValueError(f"a bracket is never closed in {text[start : start + 80]!r}")


class Spelling(NamedTuple):
    """What the source says of a parameter, and its type does not."""

    name: str | None = None
    text: str = ""


def spellings_of(declarations: Sequence[Sequence[str]]) -> dict[int, list[Spelling]]:
    """The parameters' spellings, by the length of the list. A name that differs becomes None."""
    spellings = {}
    for length in set(map(len, declarations)):
        fitting = (each for each in declarations if len(each) == length)
        spellings[length] = [_spelling(texts) for texts in zip(*fitting, strict=True)]
    return spellings


def _spelling(texts: Sequence[str]) -> Spelling:
    names = set(map(_declared_name, texts)) - {None}
    return Spelling(names.pop() if len(names) == 1 else None, " ".join(texts))


def parse_probe(demangled: str, spellings: Mapping[int, list[Spelling]]) -> tuple[Parameter, ...]:
    """`spellings` are those of the source's parameter lists that may be this kernel's."""
    entries, _ = split_list(demangled, demangled.index("<", demangled.index("torch_ops_list")))
    spelled = spellings.get(len(entries), [Spelling()] * len(entries))
    parameters = []
    for index, (entry, (name, text)) in enumerate(zip(entries, spelled, strict=True), 1):
        (declared, element, *numbers), _ = split_list(entry, entry.index("<"))
        parameters.append(
            _parameter(name or f"arg{index}", declared, element, text, *map(int, numbers))
        )
    return tuple(parameters)


_NOT_NAMES = {*" ".join(_DTYPES).split(), "const", "volatile", "void", "__restrict__", "__restrict"}


def _declared_name(declaration: str) -> str | None:
    bare = re.sub(r"=.*|\[.*|\bconst\b|\b__grid_constant__\b", " ", declaration, flags=re.DOTALL)
    match = re.search(r"\S.*?[\s*&>]([A-Za-z_]\w*)\s*$", bare, re.DOTALL)
    return match[1] if match and match[1] not in _NOT_NAMES else None


def _parameter(
    name: str, declared: str, element: str, spelling: str, size: int, alignment: int, pointer: int
) -> Parameter:
    if pointer:
        readable = re.sub(r"^([^*]*) const\*$", r"const \1*", declared)
        return Parameter(
            name, readable, "pointer", size, _dtypes_of(element), alignment, pointer == 2
        )
    if element == "unsigned long long":
        # To the compiler, both are just that integer.
        if "cudaTextureObject_t" in spelling:
            return Parameter(name, "cudaTextureObject_t", "texture", size)
        if "cudaSurfaceObject_t" in spelling:
            return Parameter(name, "cudaSurfaceObject_t", "surface", size)
    if vector := _split_vector(element):
        dtype, count = _DTYPES[vector[0]], vector[1]
        elements = (Parameter(name, vector[0], _kind_of(dtype), dtype.itemsize),) * count
        return Parameter(name, declared, "vector", size, elements=elements)
    return Parameter(name, declared, _kind_of(_DTYPES.get(element)), size)


def _kind_of(dtype: torch.dtype | None) -> Kind:
    if dtype is None or (dtype.is_floating_point and dtype.itemsize == 1):
        return "bytes"
    if dtype.is_floating_point:
        return "bfloat" if dtype == torch.bfloat16 else "float"
    if dtype == torch.bool:
        return "bool"
    return "signed" if dtype.is_signed else "unsigned"


def _dtypes_of(element: str) -> tuple[torch.dtype, ...]:
    if element == "char":
        return torch.int8, torch.uint8
    if element in _DTYPES:
        return (_DTYPES[element],)
    if element.endswith("*"):
        return torch.int64, torch.uint64
    if match := re.fullmatch(r"(?:\w+::)*complex<(float|double)>", element):
        return (_COMPLEX[match[1]],)
    if vector := _split_vector(element):
        scalar, count = vector
        is_pair = count == 2 and scalar in _COMPLEX
        return (_DTYPES[scalar], _COMPLEX[scalar]) if is_pair else (_DTYPES[scalar],)
    return ()


def _split_vector(name: str) -> tuple[str, int] | None:
    """The elements of a type like uint4, and their number."""
    if not (match := re.fullmatch(r"(u?)(\w+?)([1-4])(_\d\da)?", name.replace("dim3", "uint3"))):
        return None
    scalar = ("unsigned " if match[1] else "") + match[2].replace("longlong", "long long")
    return (scalar, int(match[3])) if scalar in _DTYPES else None
