"""Derives from a module's class one whose ``forward`` shares launches.

It is the original source with each site replaced by "the fused result, or else the original
expression". Nothing is kept between calls, so threads, exceptions and direct calls of the layers
need no care.
"""

import abc
import ast
import contextlib
import copyreg
import dataclasses
import functools
import linecache
import warnings
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, SupportsIndex

from torch.compiler import is_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.nn import Module

from torch_ops.nn import _fused_calls
from torch_ops.nn._class_change import members_posing_as
from torch_ops.nn._fusion_sites import Sites

# Packages whose metaclasses and __init_subclass__ hooks accept a second class of the same name.
_KNOWN_PACKAGES = ("abc", "builtins", "torch", "torch_ops", "transformers", "typing")
# Hugging Face's decorators only prepare a call and pass it on.
_WRAPPING_PACKAGES = ("kernels", "transformers")
_CALLS = "_torch_ops_calls"
_RESULTS = "_torch_ops_results"


class CannotFuse(Exception):
    """A module's ``forward`` cannot be rewritten. The message says why."""


@dataclasses.dataclass
class Fusion:
    sites: Sites
    derived_class: type[Module] | None  # None if there are no sites.


def fuse(base: type[Module], layers: frozenset[str], children: frozenset[str]) -> Fusion:
    """``layers`` names the children that are our ``Linear``."""
    for owner in base.__mro__[1:]:
        # FSDP and parametrisations derive from a module's class, which may be fused already.
        if "_torch_ops_sites" in vars(owner) and owner.forward is base.forward:  # type: ignore[attr-defined]
            return Fusion(vars(owner)["_torch_ops_sites"], base)
    for owner in (*base.__mro__, type(base)):
        is_known = owner.__module__.partition(".")[0] in _KNOWN_PACKAGES
        if (owner is type(base) or "__init_subclass__" in vars(owner)) and not is_known:
            raise CannotFuse(f"{owner.__name__} would notice the subclass that this takes")
    return _fuse(base, base.forward, layers, children)  # type: ignore[arg-type]


@functools.cache
def _fuse(
    base: type[Module], original: FunctionType, layers: frozenset[str], children: frozenset[str]
) -> Fusion:
    *wrappers, body = _unwrap(original)
    file, definition = _parse(body)
    sites = Sites(definition, layers, children)
    if not (sites.siblings or sites.gatings):
        return Fusion(sites, None)
    _Rewriter(sites).generic_visit(definition)
    definition.args.kwonlyargs.append(ast.arg(_CALLS))
    definition.args.kw_defaults.append(None)
    code = _compile(ast.fix_missing_locations(file), body.__code__)
    assert code is not None
    fused = FunctionType(code, body.__globals__, None, body.__defaults__, body.__closure__)
    fused.__kwdefaults__ = (body.__kwdefaults__ or {}) | {_CALLS: _fused_calls}
    functools.update_wrapper(fused, body)
    for wrapper in reversed(wrappers):
        fused = _rewrap(wrapper, fused)

    def reduce(self: Module, protocol: SupportsIndex) -> Any:
        recipe = base.__reduce_ex__(self, max(int(protocol), 2))
        if recipe[:2] != (copyreg.__newobj__, (derived,)):  # type: ignore[attr-defined]
            return recipe
        return (blank_instance, (base, layers, children), *recipe[2:])

    members = members_posing_as(base) | {
        "__reduce_ex__": reduce,
        "_torch_ops_launches": sites.launches(),  # For the tuner.
        "_torch_ops_recipe": (base, layers, children),
        "_torch_ops_sites": sites,
        "forward": _switching_forward(base, original, fused),
    }
    metaclass: type = type(base)
    derived = _picklable(metaclass)(base.__name__, (base,), members)
    return Fusion(sites, derived)


def _switching_forward(
    base: type[Module], original: FunctionType, fused: FunctionType
) -> FunctionType:
    def _torch_ops_body() -> Callable[..., Any]:
        # A traced graph is fused by the compiler, and somebody may have patched the class since.
        is_stock = is_compiling() or is_tracing() or base.forward is not original
        return base.forward if is_stock else fused

    def template(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return _torch_ops_body()(self, *args, **kwargs)

    # TorchScript reads the original's source, but looks its names up in this function's scope.
    scope = original.__globals__
    if original.__closure__:
        scope = scope | _closure_values(original)
    # Dynamo counts recompilations by code object, and the classes should not share one allowance.
    code = template.__code__.replace(co_name=f"{base.__name__}_forward")
    forward = FunctionType(code, scope, closure=template.__closure__)
    functools.update_wrapper(forward, original)
    return forward


def _closure_values(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            values[name] = cell.cell_contents
    return values


@functools.cache
def _picklable(metaclass: type) -> type:
    """pickle finds a class by its name, which is the base's, unless its metaclass has a reducer."""

    def reduce(kind: type) -> Any:
        recipe = vars(kind).get("_torch_ops_recipe")
        return (fused_class, recipe) if recipe else kind.__qualname__

    # With ABCMeta, so that a subclass can still mix in an abstract class.
    bases = (metaclass,) if issubclass(metaclass, abc.ABCMeta) else (abc.ABCMeta, metaclass)
    derived = type("FusedModuleType", bases, {"__module__": __name__})
    copyreg.pickle(derived, reduce)
    return derived


def fused_class(
    base: type[Module], layers: frozenset[str], children: frozenset[str]
) -> type[Module]:
    """For unpickling, perhaps beside another version of the class. Pickles hold this name."""
    try:
        return fuse(base, layers, children).derived_class or base
    except CannotFuse:
        return base


def blank_instance(base: type[Module], layers: frozenset[str], children: frozenset[str]) -> Module:
    """Pickles hold this name too."""
    chosen = fused_class(base, layers, children)
    return chosen.__new__(chosen)


def _unwrap(function: object) -> list[FunctionType]:
    """From the outermost wrapper to the body."""
    if isinstance(function, FunctionType):
        if not hasattr(function, "__wrapped__"):
            return [function]
        package = function.__globals__.get("__name__", "").partition(".")[0]
        if package in _WRAPPING_PACKAGES and any(
            _holds_wrapped(cell, function) for cell in function.__closure__ or ()
        ):
            return [function, *_unwrap(function.__wrapped__)]
    raise CannotFuse("its forward is decorated")


def _holds_wrapped(cell: CellType, wrapper: FunctionType) -> bool:
    try:
        return cell.cell_contents is vars(wrapper)["__wrapped__"]
    except ValueError:  # The cell is empty.
        return False


def _rewrap(wrapper: FunctionType, inner: FunctionType) -> FunctionType:
    """A copy of the wrapper that calls ``inner`` in place of what it wrapped."""
    cells = (
        CellType(inner) if _holds_wrapped(cell, wrapper) else cell
        for cell in wrapper.__closure__ or ()
    )
    copy = FunctionType(
        wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, (*cells,)
    )
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    functools.update_wrapper(copy, wrapper)
    return copy


def _parse(function: FunctionType) -> tuple[ast.Module, ast.FunctionDef]:
    """The function's file and its definition there, if they compile to the code that is loaded."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            file = ast.parse(source)
        recompiled = _compile(file, code)
    except SyntaxError:
        recompiled = None
    if recompiled == code:
        for node in ast.walk(file):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first_line = (node.decorator_list[0] if node.decorator_list else node).lineno
                if first_line == code.co_firstlineno:
                    return file, node
    raise CannotFuse("the source of its forward is missing, or differs from the loaded code")


def _compile(file: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file, so that closures and private names come out as they did. Nothing is run."""

    def nested(code: CodeType) -> Iterator[CodeType]:
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield constant
                yield from nested(constant)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = compile(file, like.co_filename, "exec", dont_inherit=True)
    place = (like.co_name, like.co_firstlineno)
    return next((c for c in nested(module) if (c.co_name, c.co_firstlineno) == place), None)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, sites: Sites) -> None:
        # For each site: the fused value, and the test under which it is there.
        self.alternatives: dict[ast.AST, tuple[str, str]] = {}
        for run in sites.siblings:
            layers = ", ".join(ast.unparse(call.func) for call in run.calls)
            launch = f"({_RESULTS} := {_CALLS}.siblings({run.input}, {layers}))"
            for call in run.calls:
                # Popped, so that a result lives no longer than it did.
                test = launch if call is run.calls[0] else _RESULTS
                self.alternatives[call] = (f"{_RESULTS}.pop(0)", test)
        for site in sites.gatings:
            operands = (site.gate.args[0], site.gate.func, site.up.func, site.activation)
            launch = f"({_RESULTS} := {_CALLS}.gated({', '.join(map(ast.unparse, operands))}))"
            self.alternatives[site.product] = (f"{_RESULTS}.pop()", launch)

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        if node not in self.alternatives:
            return node
        assert isinstance(node, ast.expr)
        value, test = (ast.parse(text, mode="eval").body for text in self.alternatives[node])
        for new in (*ast.walk(value), *ast.walk(test)):
            ast.copy_location(new, node)
        return ast.copy_location(ast.IfExp(test, value, node), node)
