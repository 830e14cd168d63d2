"""Finds, in the source of a ``forward``, the layer calls that provably can share a launch.

Sharing moves the later calls up to the first. That is sound if all of them are reached whenever the
first is, and nothing evaluated in between can change their input. So the search follows Python's
order of evaluation, and whatever it does not know to be harmless ends a run of calls.
"""

import ast
import dataclasses
from collections.abc import Collection
from typing import TypeGuard

# Tensor methods that write nothing.
_PURE_METHODS = frozenset(
    {"view", "reshape", "unflatten", "flatten", "squeeze", "unsqueeze", "transpose", "permute"}
    | {"chunk", "split", "contiguous", "clone", "to", "float"}
)


@dataclasses.dataclass(eq=False)
class Siblings:
    """Calls of the form ``self.layer(input)``, in their order of evaluation."""

    input: str
    calls: list[ast.Call] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Gating:
    """``activation(self.gate(input)) * self.up(input)``, either way round."""

    product: ast.BinOp
    activation: ast.expr
    gate: ast.Call
    up: ast.Call


def layer_name(call: ast.Call) -> str:
    assert isinstance(call.func, ast.Attribute)
    return call.func.attr


def is_dotted_name(node: ast.expr) -> bool:
    return is_dotted_name(node.value) if type(node) is ast.Attribute else type(node) is ast.Name


class Sites:
    def __init__(
        self, forward: ast.FunctionDef, layers: Collection[str], children: Collection[str]
    ) -> None:
        self.siblings: list[Siblings] = []
        self.gatings: list[Gating] = []
        self._layers, self._children = layers, children
        self._run: Siblings | None = None
        # The locals that hold results of the current run. They cannot alias its input.
        self._results: set[str] = set()

        parameters = [*forward.args.posonlyargs, *forward.args.args]
        self.self_name = parameters[0].arg if parameters else ""
        rebinds_self = any(
            type(node) is ast.Name and node.id == self.self_name and type(node.ctx) is not ast.Load
            for node in ast.walk(forward)
        )
        if not rebinds_self:
            self._visit_block(forward.body)

    def launches(self) -> list[tuple[bool, tuple[str, ...]]]:
        """For each site, whether it is gated, and its layers' names."""
        gated = [(True, (layer_name(site.gate), layer_name(site.up))) for site in self.gatings]
        pairs = {names for _, names in gated}
        runs = (tuple(map(layer_name, run.calls)) for run in self.siblings)
        # A gating's layers are siblings too, but only where it cannot be fused.
        return gated + [(False, run) for run in runs if not {run, run[::-1]} & pairs]

    def _end_run(self) -> None:
        if self._run and len(self._run.calls) > 1:
            self.siblings.append(self._run)
        self._run = None
        self._results.clear()

    def _visit_block(self, statements: list[ast.stmt]) -> None:
        self._end_run()
        for statement in statements:
            match statement:
                case ast.Assign(targets=[target], value=value):
                    self._assign(target, self._visit(value))
                case ast.Return(value=ast.expr() as value):
                    self._visit(value)
                    self._end_run()
                case ast.If() | ast.For() | ast.While():
                    self._visit_block(statement.body)
                    self._visit_block(statement.orelse)
                case ast.With():
                    self._visit_block(statement.body)
                case _:
                    self._end_run()
        self._end_run()

    def _assign(self, target: ast.expr, origin: Siblings | None) -> None:
        if isinstance(target, ast.Tuple):
            for element in target.elts:
                self._assign(element, origin)
        elif not (isinstance(target, ast.Name) and self._run and target.id != self._run.input):
            self._end_run()
        elif origin is self._run:
            self._results.add(target.id)
        else:
            self._results.discard(target.id)

    def _visit(self, node: ast.expr) -> Siblings | None:
        """Returns the run of whose results the value is made, if any."""
        if gating := self._gating(node):
            self.gatings.append(gating)
            # The fused form takes the whole product's place, so no run may reach in or out.
            self._end_run()
            self._visit(gating.product.left)
            self._visit(gating.product.right)
            self._end_run()
            return None
        match node:
            case ast.Name():
                return self._run if node.id in self._results else None
            case ast.Call():
                return self._visit_call(node)
            case ast.BinOp():
                left, right = self._visit(node.left), self._visit(node.right)
                is_scaling = isinstance(node.op, ast.Mult | ast.Div)  # `+` also joins tuples.
                return left if is_scaling or left is right else None
            case (
                ast.Attribute()
                | ast.Constant()
                | ast.List()
                | ast.Slice()
                | ast.Starred()
                | ast.Subscript()
                | ast.Tuple()
                | ast.UnaryOp()
            ):
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.expr):
                        self._visit(child)
            case _:
                self._end_run()
        return None

    def _visit_call(self, call: ast.Call) -> Siblings | None:
        if self._is_layer_call(call):
            if not self._run or self._run.input != ast.unparse(call.args[0]):
                self._end_run()
                self._run = Siblings(ast.unparse(call.args[0]))
            self._run.calls.append(call)
            return self._run
        is_method = isinstance(call.func, ast.Attribute)
        receiver = self._visit(
            call.func.value if isinstance(call.func, ast.Attribute) else call.func
        )
        arguments = [self._visit(each) for each in (*call.args, *(k.value for k in call.keywords))]
        if self._run and is_method:
            if receiver is self._run and layer_name(call) in _PURE_METHODS:
                return self._run
            # Such as Qwen3's q_norm: a submodule that is handed nothing but results.
            if self._is_call_of(call, self._children) and set(arguments) == {self._run}:
                return self._run
        self._end_run()
        return None

    def _gating(self, node: ast.expr) -> Gating | None:
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
            return None
        for activated, up in ((node.left, node.right), (node.right, node.left)):
            match activated:
                case ast.Call(func=activation, args=[gate], keywords=[]) if (
                    is_dotted_name(activation)
                    and self._is_layer_call(gate)
                    and self._is_layer_call(up)
                    and ast.unparse(gate.args[0]) == ast.unparse(up.args[0])
                ):
                    return Gating(node, activation, gate, up)
        return None

    def _is_layer_call(self, node: ast.expr) -> TypeGuard[ast.Call]:
        match node:
            case ast.Call(args=[ast.Name()], keywords=[]):
                return self._is_call_of(node, self._layers)
        return False

    def _is_call_of(self, call: ast.Call, names: Collection[str]) -> bool:
        match call.func:
            case ast.Attribute(value=ast.Name(id=owner), attr=name):
                return owner == self.self_name and name in names
        return False
