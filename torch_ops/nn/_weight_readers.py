"""Finds the modules that take another's weight and multiply by it themselves.

``TransformerEncoderLayer`` and Mamba do. Replacing that layer changes nothing unless it is called
too, and the report has to say so. It is told from the source, with every branch taken.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import NamedTuple

import torch
from torch.nn import Module, TransformerEncoder, TransformerEncoderLayer

# What looks at a weight without using its values.
_METADATA = frozenset(
    {"device", "dim", "dtype", "is_cuda", "is_meta", "ndim", "numel", "requires_grad", "shape"}
    | {"size", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}
)
_INSPECTORS = frozenset({"hasattr", "isinstance", "to", "type_as"})
_PRODUCTS = frozenset({"addmm", "bmm", "einsum", "linear", "matmul", "mm", "mv", "tensordot"})


class _Weight(NamedTuple):
    of: Module


# What an expression may be: modules, weights and functions. A collection stands for its items.
_Values = frozenset[object]
_NOTHING: _Values = frozenset()


class WeightReaders:
    def __init__(self, model: Module) -> None:
        self.reader_of: dict[Module, str] = {}  # The name of its class.
        self.multiplied: set[Module] = set()  # Their weights are plainly the factors of products.
        uses = {module: _Uses(module) for module in model.modules() if module._modules}
        for module, use in uses.items():
            self.reader_of |= dict.fromkeys(use.read, type(module).__name__)
            self.multiplied |= use.multiplied
        self.called: set[Module] = set()
        pending = [model, *(module for module, use in uses.items() if use.read)]
        while pending:
            if (module := pending.pop()) not in self.called:
                self.called.add(module)
                pending += uses[module].called if module in uses else ()


class _Uses:
    """What a module's ``forward`` does, with the methods, properties and functions it names."""

    def __init__(self, module: Module) -> None:
        self.read: set[Module] = set()
        self.called: set[Module] = set()
        self.multiplied: set[Module] = set()
        self._results: dict[object, _Values] = {}
        for function in _definitions(type(module), "forward"):
            if function is TransformerEncoderLayer.forward and _has_fast_path(module):
                self.read.update(module.children())
                if not module.training:
                    continue
            self.run(function, (frozenset({module}),))
        self.read.discard(module)

    def run(
        self, function: FunctionType, args: tuple[_Values, ...], /, **keywords: _Values
    ) -> _Values:
        key = (function, args, *keywords.items())
        if key not in self._results and (definition := _parse(function)):
            self._results[key] = _NOTHING  # It may recur.
            parameters = (each.arg for each in definition.args.posonlyargs + definition.args.args)
            frame = _Frame(self, function, dict(zip(parameters, args, strict=False)) | keywords)
            frame.visit(definition)
            self._results[key] = frame.returned
        return self._results.get(key, _NOTHING)


class _Frame:
    """Walks one function's source, and tracks which modules and weights each name may hold."""

    def __init__(self, uses: _Uses, function: FunctionType, names: dict[str, _Values]) -> None:
        self.returned = _NOTHING
        self._uses, self._names = uses, names
        self._globals = getattr(inspect.unwrap(function), "__globals__", {})
        # These take weights only for the fast path, which ``_Uses`` decides on.
        self._reads = function not in (TransformerEncoder.forward, TransformerEncoderLayer.forward)

    def visit(self, node: ast.AST, is_inspected: bool = False) -> _Values:
        match node:
            case ast.Name(id=name) if name in self._names:
                return self._names[name]
            case ast.Name(id=name) if isinstance(found := self._globals.get(name), FunctionType):
                return frozenset({found})
            case ast.Attribute(value=owner, attr=name) if name in _METADATA:
                self.visit(owner, is_inspected=True)
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(str(name)), *_])
            ):
                owners = self.visit(owner)
                return _union(self._member(each, name, is_inspected) for each in owners)
            case ast.Compare(left=value, ops=[ast.Is() | ast.IsNot()]):
                self.visit(value, is_inspected=True)
            case ast.Subscript(value=container, slice=index):
                self.visit(index)
                return _union(_items(each, index) for each in self.visit(container))
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left=left, op=ast.MatMult(), right=right):
                self._multiply(self.visit(left) | self.visit(right))
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, value)
            case (
                ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.NamedExpr(target=target, value=value)
            ):
                self._assign(target, value)
            case ast.For() | ast.comprehension():
                self._iterate(node.target, node.iter)
                self._visit_all(node.body + node.orelse if isinstance(node, ast.For) else node.ifs)
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                self._visit_all(node.generators)
                return self.visit(node.value if isinstance(node, ast.DictComp) else node.elt)
            case ast.Return(value=ast.expr() as value):
                self.returned |= self.visit(value)
            case ast.Tuple() | ast.List() | ast.IfExp() | ast.BoolOp() | ast.Starred():
                return self._visit_all(ast.iter_child_nodes(node))
            case _:
                self._visit_all(ast.iter_child_nodes(node))
        return _NOTHING

    def _visit_all(self, nodes: Iterable[ast.AST]) -> _Values:
        return _union(map(self.visit, nodes))

    def _member(self, owner: object, name: str, is_inspected: bool) -> Iterable[object]:
        if not isinstance(owner, Module):
            return [owner] if isinstance(owner, _Weight) else []  # As in weight.T
        if name == "weight" and not _definitions(type(owner), name):
            if self._reads and not is_inspected:
                self._uses.read.add(owner)
            return [_Weight(owner)]
        if name in owner._modules:
            return [owner._modules[name]]
        if name in ("forward", "__call__"):
            return [owner]
        functions = _definitions(type(owner), name)
        # A method that is only named may be called elsewhere, as by checkpoint.
        results = _union(self._uses.run(each, (frozenset({owner}),)) for each in functions)
        if isinstance(getattr(type(owner), name, None), property):
            return results
        return [MethodType(each, owner) for each in functions]

    def _call(self, call: ast.Call) -> _Values:
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        if isinstance(call.func, ast.Attribute) and name in ("children", "items", "values"):
            return self.visit(call.func.value)
        callees = self.visit(call.func)
        args = tuple(self.visit(each, name in _INSPECTORS) for each in call.args)
        keywords = {each.arg or "": self.visit(each.value) for each in call.keywords}
        given = _union([*args, *keywords.values()])
        if isinstance(call.func, ast.Name) and hasattr(builtins, name) and not callees:
            return given if name in ("enumerate", "list", "reversed", "tuple", "zip") else _NOTHING
        if name in _PRODUCTS:
            self._multiply(callees | given)
            callees = frozenset(each for each in callees if not isinstance(each, _Weight))
        results: set[object] = set()
        is_followed = False
        for callee in callees:
            if isinstance(callee, Module):
                self._uses.called.add(callee)
            elif isinstance(callee, _Weight):  # As in weight.t()
                results.add(callee)
            elif isinstance(callee, MethodType) and isinstance(callee.__func__, FunctionType):
                owner, is_followed = frozenset({callee.__self__}), True
                results |= self._uses.run(callee.__func__, (owner, *args), **keywords)
            elif isinstance(callee, FunctionType) and given:
                is_followed = True
                results |= self._uses.run(callee, args, **keywords)
        if not is_followed:  # Whoever is handed a module is taken to call it.
            self._uses.called |= {each for each in given if isinstance(each, Module)}
        return frozenset(results)

    def _multiply(self, factors: _Values) -> None:
        self._uses.multiplied |= {each.of for each in factors if isinstance(each, _Weight)}

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._assign(*pair)
        elif isinstance(target, ast.Name):  # Another branch may have left another value.
            self._names[target.id] = self.visit(value) | self._names.get(target.id, _NOTHING)
        else:
            self.visit(value)

    def _iterate(self, target: ast.expr, iterable: ast.expr) -> None:
        match target, iterable:
            case ast.Tuple(elts=targets), ast.Call(func=ast.Name(id="zip"), args=iterables):
                for pair in zip(targets, iterables, strict=False):
                    self._iterate(*pair)
            case ast.Tuple(elts=[_, item]), ast.Call(func=ast.Name(id="enumerate"), args=[of, *_]):
                self._iterate(item, of)
            case _:
                items = _union(map(_items, self.visit(iterable)))
                names = (each.id for each in ast.walk(target) if isinstance(each, ast.Name))
                self._names |= dict.fromkeys(names, items)


def _union(groups: Iterable[Iterable[object]]) -> _Values:
    return _NOTHING.union(*groups)


def _items(container: object, index: ast.expr | None = None) -> Iterable[object]:
    """The modules of a container that the index may select. Anything else stands for itself."""
    if not isinstance(container, (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)):
        return [container]
    if index is not None:
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if not isinstance(index, ast.Slice):
                return [container[ast.literal_eval(index)]]
            parts = (index.lower, index.upper, index.step)
            start, stop, step = (ast.literal_eval(each) if each else None for each in parts)
            return [*container._modules.values()][start:stop:step]
    return container.children()


def _has_fast_path(layer: Module) -> bool:
    """Whether a ``TransformerEncoderLayer`` may take PyTorch's fused path in eval mode."""
    batch_first = getattr(layer.self_attn, "batch_first", False)
    return batch_first and torch.backends.mha.get_fastpath_enabled()


def _definitions(kind: type[Module], name: str) -> list[FunctionType]:
    """The class's method or property of that name, and the overridden ones that it may call."""
    functions = []
    for owner in kind.__mro__:
        member = vars(owner).get(name)
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType) and owner is not Module:
            functions.append(function)
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            if name not in code.co_names:
                break
    return functions


@functools.lru_cache(maxsize=1024)
def _parse(function: FunctionType) -> ast.FunctionDef | None:
    try:
        source = inspect.getsource(function)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError, TypeError):
        return None
    return next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
