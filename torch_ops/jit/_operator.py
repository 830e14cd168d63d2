"""A kernel as an operator of PyTorch's dispatcher."""

import keyword
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from torch_ops.jit._parameters import Parameter

if TYPE_CHECKING:
    from torch._ops import OpOverloadPacket

LaunchOptions = Mapping[str, Any] | Callable[..., Mapping[str, Any]]

_SCALARS = {
    "bool": "bool",
    "signed": "SymInt",
    "unsigned": "SymInt",
    "float": "float",
    "bfloat": "float",
}
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


@dataclass
class _Definition:
    library: torch.library.Library  # An operator lasts as long as its library.
    schema: str
    # The op objects that callers may hold, those of replaced definitions included.
    handles: list[object]
    was_traced: bool = False


_definitions: dict[str, _Definition] = {}
_defining = threading.Lock()


def describe_operators() -> str:
    """The schemas and tags, for cache keys. Compiled code looks the kernel up when it runs."""
    with _defining:
        return str((sorted(name + each.schema for name, each in _definitions.items()), _TAGS))


def schema_of(parameters: Sequence[Parameter]) -> str:
    arguments: dict[str, str] = {}
    for index, parameter in enumerate(parameters):
        name = parameter.name.lstrip("_")  # Functionalisation has keywords that start so.
        if not (name.isidentifier() and name.isascii()):
            name = f"arg{index + 1}"
        while keyword.iskeyword(name) or name in ("self", *arguments):
            name += "_"
        if parameter.kind == "pointer":
            arguments[name] = f"Tensor(a{index}!)?" if parameter.is_written else "Tensor?"
        elif parameter.kind in _SCALARS:
            arguments[name] = _SCALARS[parameter.kind]
        else:
            hint = " Give load_ptx a signature." if parameter.kind in ("word", "untyped") else ""
            raise TypeError(f"as_op: expected only pointers and numbers, got `{parameter}`.{hint}")
    if not any(parameter.is_written for parameter in parameters):
        raise TypeError("as_op: expected a pointer that is not const, or the op would do nothing")
    return f"({', '.join(f'{kind} {name}' for name, kind in arguments.items())}) -> ()"


def define_operator(
    qualified_name: str,
    parameters: Sequence[Parameter],
    kernel: Callable[..., None],
    launch: LaunchOptions,
) -> "OpOverloadPacket":
    """One that was defined here before is replaced, as when a notebook's cell runs again."""
    if not (match := re.fullmatch(r"([A-Za-z_]\w*)::([A-Za-z_]\w*)", qualified_name, re.ASCII)):
        raise ValueError(f"as_op: expected a name like 'mylib::add', got {qualified_name!r}")
    if not (callable(launch) or isinstance(launch, Mapping)):
        raise TypeError(f"as_op: expected `launch` to be a function or a dict, got {launch!r}")
    namespace, name = match.groups()
    schema = schema_of(parameters)

    def run(*arguments: object) -> None:
        kernel(*arguments, **(launch(*arguments) if callable(launch) else launch))

    def check_traced(*arguments: object) -> None:
        """Compiled code runs with gradients off, so the launch would not see what is lost."""
        definition.was_traced = True
        for parameter, tensor in zip(parameters, arguments, strict=True):
            if not isinstance(tensor, torch.Tensor):
                continue
            if parameter.dtypes and tensor.dtype not in parameter.dtypes:
                raise TypeError(
                    f"{name}: `{parameter}` expects {parameter.dtypes[0]}, got {tensor.dtype}"
                )
            if parameter.is_written and tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name}: `{parameter}` is written, but its tensor requires grad")

    with _defining:
        if replaced := _definitions.pop(qualified_name, None):
            replaced.library._destroy()
        elif hasattr(getattr(torch.ops, namespace), name):
            raise ValueError(f"as_op: there is another operator {qualified_name} already")
        library = torch.library.Library(namespace, "FRAGMENT")
        definition = _Definition(library, schema, replaced.handles if replaced else [])
        library.define(name + schema, tags=_TAGS)
        # For every device, so that a tensor on the wrong one gets the kernel's own error.
        library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(qualified_name, check_traced, lib=library)
        _definitions[qualified_name] = definition
        operator: OpOverloadPacket = getattr(getattr(torch.ops, namespace), name)
        for stale in definition.handles:
            _redirect(stale, operator)
        definition.handles += [operator, operator.default]
    if replaced and replaced.was_traced:
        # A compiled caller that holds the old operator passes its guards, yet calls the new one.
        torch.compiler.reset()
    return operator


def _redirect(stale: object, operator: "OpOverloadPacket") -> None:
    """A replaced operator's handle points to freed memory. This makes it the new one's twin."""
    current = operator if type(stale) is type(operator) else operator.default
    vars(stale).clear()
    vars(stale).update(vars(current))
