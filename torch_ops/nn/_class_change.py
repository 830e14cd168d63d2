"""Changes a module's class beneath whatever wraps its ``forward``.

Offloading, ``device_map`` and transformers' tensor parallelism put a wrapper on the instance. It
holds ``forward`` as a bound method of the old class, and has to get that of the new one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from torch.nn import Module

_Setter = Callable[[MethodType], None]


def change_class(module: Module, new_class: type[Module]) -> None:
    setters = [*_holders_of_forward(module)]
    module.__class__ = new_class
    for hand_over in setters:
        hand_over(MethodType(new_class.forward, module))


def members_posing_as(base: type[Module]) -> dict[str, Any]:
    """For a subclass that takes its base's name, since libraries recognise modules by that."""
    return {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "_torch_ops_original_class": base,
    }


def original_class(module: Module) -> type[Module]:
    """The class that the module had before ``accelerate`` gave it such a subclass."""
    original: type[Module] = vars(type(module)).get("_torch_ops_original_class", type(module))
    return original


def reaches_class_forward(module: Module) -> bool:
    """False if the instance has a ``forward`` of its own that a new class would not affect."""
    return "forward" not in vars(module) or any(_holders_of_forward(module))


def _holders_of_forward(module: Module) -> Iterator[_Setter]:
    """A setter for each place where a wrapper on the instance holds the class's ``forward``."""
    if "forward" not in vars(module):
        return
    forward = MethodType(type(module).forward, module)
    places: list[tuple[object, _Setter | None]] = [*_entries(vars(module))]
    seen = set()
    for value, setter in places:
        if setter and isinstance(value, MethodType) and value == forward:
            yield setter
        elif id(value) not in seen:
            seen.add(id(value))
            places += _held_by(value)


def _held_by(wrapper: object) -> Iterator[tuple[object, _Setter | None]]:
    if isinstance(wrapper, MethodType):
        yield wrapper.__func__, None
    elif isinstance(wrapper, FunctionType):
        for cell in wrapper.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    elif isinstance(wrapper, functools.partial):
        for index, value in enumerate((wrapper.func, *wrapper.args)):
            yield value, functools.partial(_replace_in_partial, wrapper, index)
        yield from _entries(wrapper.keywords)


def _entries(mapping: dict[str, Any]) -> Iterator[tuple[object, _Setter]]:
    for key, value in mapping.items():
        if callable(value):
            yield value, functools.partial(mapping.__setitem__, key)


def _replace_in_partial(partial: Any, index: int, value: object) -> None:
    parts = [partial.func, *partial.args]
    parts[index] = value
    partial.__setstate__((parts[0], (*parts[1:],), partial.keywords, vars(partial)))
