"""Loops: invariants hoisted out, and a fixed length for reverse mode."""

from __future__ import annotations

from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import is_random
from jaxgraph.rewrites.engine.pattern import Op
from jaxgraph.rewrites.engine.rules import Outcome, rule

# Their results are larger than their operands, and cost nothing once fused into their users.
_EXPANDING = ("broadcast", "iota", "dequantize")
# Undefined or endless for some operands, which a loop that never runs may be there to guard.
_PARTIAL = ("gather", "scatter", "grouped_matmul", "while")
_DIVISIONS = ("div", "mod", "fmod")


@rule(Op(("while", "scan")))
def hoist_invariants(b: Builder, root: Node) -> Outcome:
    """Compute before a loop what depends on neither its state nor its iteration."""
    (body,) = root.bodies
    count = root.attrs["captures"]
    own_operands, own_inputs = (each[: len(each) - count] for each in (root.inputs, body.inputs))
    outside = dict(
        zip(body.inputs[len(own_inputs) :], root.inputs[len(own_operands) :], strict=True)
    )
    nodes = list(body)
    hoisted = _invariants(nodes, set(outside), surely_runs=root.attrs.get("length", 0) > 0)
    if not hoisted:
        return None

    def is_only_for_hoisted(value: Value) -> bool:
        return bool(value.uses) and all(user in hoisted for user, _ in value.uses)

    captured = [value for value in outside if not is_only_for_hoisted(value)]
    for node in hoisted:
        for value in node.inputs:
            if value not in outside and value.producer is not None:
                _rebuild(b, value.producer, outside)  # a constant
        _rebuild(b, node, outside)
        captured += [v for v in node.outputs if v.uses and not is_only_for_hoisted(v)]

    rest = Graph(body.ledger)
    inside = {value: rest.add_input(value.type) for value in (*own_inputs, *captured)}
    for value in body.inputs:
        if value in inside:
            inside[value].tensors.update(value.tensors)
    builder = Builder(rest)
    for node in nodes:
        if node not in hoisted and not (node.is_constant and is_only_for_hoisted(node.output)):
            _rebuild(builder, node, inside)
    rest.outputs = [inside[value] for value in body.outputs]

    operands = [*own_operands, *(outside[value] for value in captured)]
    attrs, types = {**root.attrs, "captures": len(captured)}, [v.type for v in root.outputs]
    return b.node(root.op, operands, attrs, types, bodies=[rest], like=root).outputs


def _invariants(nodes: list[Node], fixed: set[Value], surely_runs: bool) -> dict[Node, None]:
    found: dict[Node, None] = {}
    for node in nodes:
        if node.is_constant:
            fixed.add(node.output)
        elif fixed.issuperset(node.inputs) and node.is_used and _can_move(node, surely_runs):
            found[node] = None
            fixed.update(node.outputs)
    return found


def _can_move(node: Node, surely_runs: bool) -> bool:
    if node.op in _EXPANDING or is_random(node):
        return False
    nodes = [node, *(inner for body in node.bodies for inner in body.walk())]
    return surely_runs or not any(map(_is_partial, nodes))


def _is_partial(node: Node) -> bool:
    return node.op.startswith(_PARTIAL) or (node.op in _DIVISIONS and node.output.type.is_integer)


def _rebuild(b: Builder, node: Node, twins: dict[Value, Value]) -> None:
    """The node in the builder's graph, with its symbols and the names of its results."""
    inputs, types = [twins[value] for value in node.inputs], [v.type for v in node.outputs]
    twin = b.node(node.op, inputs, node.attrs, types, bodies=node.bodies, like=node)
    for old, new in zip(node.outputs, twin.outputs, strict=True):
        new.tensors.update(old.tensors)
        twins[old] = new


# Reverse mode stores something for every iteration that may run. Exporters write a huge limit for
# a loop that has none.
_MOST_ITERATIONS = 4096


@rule(Op("while"))
def bound_loop(b: Builder, root: Node) -> Outcome:
    """Give a loop with a known limit a fixed length, which reverse mode needs."""
    limit, *operands = root.inputs
    if limit.literal is None or limit.literal > _MOST_ITERATIONS:
        return None
    attrs = {**root.attrs, "length": max(int(limit.literal), 0)}
    types = [value.type for value in root.outputs]
    return b.node("while_as_scan", operands, attrs, types, bodies=root.bodies, like=root).outputs
