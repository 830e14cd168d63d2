"""The torch.compile pass: folds into our linears what follows them, and merges those of one input.

It works on Inductor's post-grad graph, which is functional. There a value that the backward pass
needs has a second user, so it is never folded away.
"""

import functools
import hashlib
import itertools
import operator
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import is_mutation_op
from torch._inductor.virtualized import V
from torch._prims_common import make_contiguous_strides_for
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_ops import _linear, _ops, _route, packing
from torch_ops._integration import activation_patterns
from torch_ops._integration.activation_patterns import CAST
from torch_ops._integration.aot_arguments import make_arguments_safe
from torch_ops._integration.schema import (
    GATED_LINEAR,
    LINEAR,
    LINEAR_MULTI,
    PACKED_GATED_LINEAR,
    PACKED_LINEAR,
    PACKED_LINEAR_MULTI,
    Op,
    by_name,
)

aten = torch.ops.aten


class _Operators(NamedTuple):
    """The operators for dense weights, or for packed ones. The two kinds never share a launch."""

    linear: Op
    gated: Op
    multi: Op


_KINDS = (
    _Operators(LINEAR, GATED_LINEAR, LINEAR_MULTI),
    _Operators(PACKED_LINEAR, PACKED_GATED_LINEAR, PACKED_LINEAR_MULTI),
)


class _Rewriter:
    def __init__(self, graph: Graph, ops: _Operators) -> None:
        self.graph, self.ops = graph, ops
        # A product may move only between two writes to memory, and within one annotation.
        writes = itertools.accumulate(map(is_mutation_op, graph.nodes))
        self.writes_before = dict(zip(graph.nodes, writes, strict=True))

    def run(self) -> None:
        if not config.emulate_precision_casts:  # Folding would skip eager mode's roundings.
            for fold in (self.fold_activation, self.fold_gating, self.fold_residual):
                for node in [*self.graph.nodes]:
                    if node.op == "call_function" and not node._erased:
                        fold(node)
        self.merge_siblings()

    def fold_activation(self, node: Node) -> None:
        if match := activation_patterns.activation_ending_at(node):
            layer = self.foldable(match.source, match.result)
            if layer and not layer["activation"]:
                self.replace(
                    match.result, self.ops.linear, layer | {"activation": match.activation}
                )

    def fold_gating(self, node: Node) -> None:
        for first, second in _operand_orders(node, aten.mul.Tensor):
            gate, up = self.foldable(first, node), self.foldable(second, node)
            if (
                gate
                and up
                and len(second.users) == 1
                and _is_plain(up)
                and _is_plain(gate | {"activation": None})
                and gate["bias"] is up["bias"] is None
                and _input_of(gate) == _input_of(up)
            ):
                arguments = {"gate_weight": gate["weight"], "up_weight": up["weight"]}
                self.replace(node, self.ops.gated, gate | arguments | _formats_of([gate, up]))
                return

    def fold_residual(self, node: Node) -> None:
        for product, residual in _operand_orders(node, aten.add.Tensor):
            if layer := self.foldable(product, node):
                self.replace(node, self.ops.linear, layer | {"residual": residual})
                return

    def foldable(self, node: Node, into: Node) -> dict[str, Any] | None:
        """The arguments of a linear that can take the place of ``into``."""
        if node.target is not self.ops.linear or self.region(node) != self.region(into):
            return None
        layer = by_name(self.ops.linear, node.args, node.kwargs)
        result = into.meta["val"]
        fits = (
            layer["residual"] is layer["plan"] is None
            # Folding saves a rounding, and whether it is possible can depend on the batch's size.
            and not layer["batch_invariant"]
            and _route.fuses_epilogues(_route_of(layer))
            and _same(result.stride(), make_contiguous_strides_for(result.shape))
        )
        return layer if fits else None

    def merge_siblings(self) -> None:
        position = {node: float(index) for index, node in enumerate(self.graph.nodes)}
        groups: dict[object, dict[Node, dict[str, Any]]] = {}
        for node in self.graph.find_nodes(op="call_function", target=self.ops.linear):
            layer = by_name(self.ops.linear, node.args, node.kwargs)
            if not _is_plain(layer):
                continue
            group = groups.setdefault((_input_of(layer), self.region(node)), {})
            first = next(iter(group), node)
            operands = filter(None, (layer["weight"], layer["bias"]))
            late = [each for each in operands if position[each] > position[first]]
            chains = [_chain_from_an_input(each) for each in late]
            if all(chains):
                for each in itertools.chain(*chains):
                    if position[each] > position[first]:
                        first.prepend(each)
                        position[each] = position[first] - 0.5
                group[node] = layer
        for group in groups.values():
            if len(group) > 1:
                self.merge(group)

    def merge(self, group: dict[Node, dict[str, Any]]) -> None:
        first = next(iter(group))
        # Read afresh: an earlier merge may have replaced an operand.
        layers = [by_name(self.ops.linear, node.args, node.kwargs) for node in group]
        weights, biases = ([layer[name] for layer in layers] for name in ("weight", "bias"))
        arguments = layers[0] | {"weights": weights, "biases": biases} | _formats_of(layers)
        merged = self.insert(first, self.ops.multi, arguments)
        merged.meta["val"] = [node.meta["val"] for node in group]
        for index, node in enumerate(group):
            with self.graph.inserting_after(merged):
                item = self.graph.call_function(operator.getitem, (merged, index))
            item.meta["val"] = node.meta["val"]
            self.supersede(node, item)

    def replace(self, old: Node, op: Op, arguments: dict[str, Any]) -> None:
        self.supersede(old, self.insert(old, op, arguments))

    def insert(self, before: Node, op: Op, arguments: dict[str, Any]) -> Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, tuple(arguments[n] for n in by_name(op, (), {})))
        kept = before.meta.keys() & {"val", "custom", "stack_trace", "nn_module_stack"}
        node.meta.update({key: before.meta[key] for key in kept})
        self.writes_before[node] = self.writes_before[before]
        counters["torch_ops"][op._opname] += 1
        return node

    def supersede(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        unused = [old]
        for node in unused:
            if not (node.users or node._erased or node.op == "placeholder"):
                unused += node.all_input_nodes
                self.graph.erase_node(node)

    def region(self, node: Node) -> tuple[int, str]:
        return self.writes_before[node], repr(node.meta.get("custom") or None)


def _same(a: Any, b: Any) -> bool:
    """Whether sizes are provably equal. It adds no guard, which would specialise the graph."""
    return statically_known_true(sym_eq(a, b))


def _operand_orders(node: Node, op: Op) -> list[tuple[Node, Node]]:
    """The operands in both orders, if ``node`` is ``op`` on two tensors shaped like its result.

    An order is left out if its first operand has another user, and so cannot be folded away.
    """
    if node.target is not op or node.kwargs or len(node.all_input_nodes) != 2:
        return []
    result = node.meta["val"]
    for operand in node.all_input_nodes:
        value = operand.meta.get("val")
        if not (
            isinstance(value, torch.Tensor)
            and (value.dtype, value.device, value.dim())
            == (result.dtype, result.device, result.dim())
            and _same(value.shape, result.shape)
        ):
            return []
    a, b = node.all_input_nodes
    return [(first, second) for first, second in ((a, b), (b, a)) if len(first.users) == 1]


def _route_of(layer: dict[str, Any]) -> _ops.LinearRoute:
    x, weight = layer["x"].meta["val"], layer["weight"].meta["val"]
    is_transposed = "format" not in layer and not _same(weight.stride(1), 1)
    is_unaligned = is_transposed and not all(
        _same(row % _route.TMA_ELEMENTS, 0) for row in (weight.stride(1), weight.size(1))
    )
    return _route.route_for(x.device, x.dtype, is_unaligned, layer["batch_invariant"])


def _formats_of(layers: list[dict[str, Any]]) -> dict[str, list[int]]:
    """The argument that a fused operator needs if the weights are packed."""
    return {"formats": [number for layer in layers for number in layer.get("format", ())]}


def _is_plain(layer: dict[str, Any]) -> bool:
    return all(layer[name] is None for name in ("activation", "residual", "out_dtype", "plan"))


def _input_of(layer: dict[str, Any]) -> tuple[object, ...]:
    """Equal for layers that can share a launch. Autocast casts x once for each of them."""
    x = layer["x"]
    return x.args if x.target is CAST else x, layer["batch_invariant"], layer.get("quantize_x")


def _chain_from_an_input(node: Node) -> list[Node]:
    """The nodes that make ``node`` of a graph input, if they only cast or transpose it."""
    if node.op in ("placeholder", "get_attr"):
        return [node]
    if node.target not in (CAST, aten.permute.default):
        return []
    chain = _chain_from_an_input(node.all_input_nodes[0])
    return chain and [*chain, node]


class FuseLinears(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        for ops in _KINDS:
            if graph.find_nodes(op="call_function", target=ops.linear):
                _Rewriter(graph, ops).run()
        if V.aot_compilation is True:
            make_arguments_safe(graph)

    apply = __call__

    def uuid(self) -> bytes:
        return _fingerprint()


@functools.cache
def _fingerprint() -> bytes:
    """A hash of all of our code that shapes a compiled graph, for Inductor's cache keys."""
    files = [
        *sorted(Path(__file__).parent.glob("*.py")),
        *sorted(Path(packing.__file__).parent.glob("*.py")),
        Path(_linear.__file__),
        Path(_route.__file__),
        Path(_ops.__file__),
    ]
    switch = os.environ.get("TORCH_OPS_DISABLE_SM90", "").encode()
    return hashlib.sha256(b"".join([switch, *(file.read_bytes() for file in files)])).digest()


# Inductor's settings hold one custom pass each, and those belong to the user. So this one joins
# the built-in patterns, and enters the cache keys as the pass of a device that no graph has.
pass_patterns.append(FuseLinears())  # type: ignore[arg-type]
custom_backend_passes["torch_ops"] = FuseLinears()  # type: ignore[assignment]
