"""Finds the modules that take a child's weight and multiply by it themselves.

``TransformerEncoderLayer`` and Mamba do. Replacing such a child changes nothing, and the report has
to say so.
"""

import ast
import functools
import inspect
import warnings
from types import FunctionType

from torch.nn import Module

# What looks at a weight without using its values.
_METADATA = frozenset(
    {"device", "dim", "dtype", "is_cuda", "is_meta", "ndim", "numel", "requires_grad", "shape"}
    | {"size", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}
)
_INSPECTORS = frozenset({"hasattr", "isinstance", "to", "type_as"})


@functools.cache
def children_read_by(kind: type[Module]) -> frozenset[str]:
    """The dotted names of those whose weight is used by ``forward`` or the methods it names."""
    children, methods = set(), ["forward"]
    for method in methods:
        for tree in _definitions(kind, method):
            harmless = _merely_inspected(tree)
            for node in ast.walk(tree):
                if not isinstance(node, ast.Attribute):
                    continue
                owner, *path = ast.unparse(node.value).split(".")
                if owner != "self":
                    continue
                if path and node.attr == "weight" and node not in harmless:
                    children.add(".".join(path))
                elif not path and node.attr not in methods:
                    methods.append(node.attr)
    return frozenset(children)


def _definitions(kind: type[Module], name: str) -> list[ast.Module]:
    """Of the method, and of those that it overrides if it may call them."""
    trees = []
    for owner in kind.__mro__:
        function = vars(owner).get(name)
        if not isinstance(function, FunctionType) or owner is Module:
            continue
        try:
            source = inspect.getsource(function)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                trees.append(ast.parse(f"if True:\n{source}" if source[0].isspace() else source))
        except (OSError, SyntaxError):
            break
        if f").{name}(" not in source:
            break
    return trees


def _merely_inspected(tree: ast.Module) -> set[ast.expr]:
    found = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=value, attr=name) if name in _METADATA:
                found.add(value)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _INSPECTORS:
                found.update(node.args)
            case ast.Compare(left=value, ops=[ast.Is() | ast.IsNot()]):
                found.add(value)
    return found
