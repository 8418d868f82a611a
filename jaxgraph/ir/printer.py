"""The listing: one line a node, with its symbols as a comment."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxgraph.ir.constants import Constant
    from jaxgraph.ir.graph import Graph, Node, Value

    Content = Callable[[Constant], str]


def listing(graph: Graph) -> str:
    return "\n".join(
        f"{text} # {', '.join(map(printable, node.symbols))}" if node and node.symbols else text
        for text, node in lines(graph)
    )


def lines(graph: Graph, content: Content = repr) -> Iterator[tuple[str, Node | None]]:
    """Each line without its comment, and the node on it. `content` spells out a constant."""
    return _graph_lines(graph, "graph", "", {}, content)


def printable(name: str) -> str:
    """The name itself, or its escaped form if it would break a line or drive a terminal."""
    return name if name.isprintable() else ascii(name)


def _graph_lines(
    graph: Graph, title: str, indent: str, numbers: dict[Value, int], content: Content
) -> Iterator[tuple[str, Node | None]]:
    inputs = [
        " ".join([f"{_names([value], numbers)}:", str(value.type), *map(repr, value.tensors)][:3])
        for value in graph.inputs
    ]
    yield f"{indent}{title}({', '.join(inputs)}):", None
    for node in graph:
        yield f"{indent}  {_node_line(node, numbers, content)}", node
        for body in node.bodies:
            yield from _graph_lines(body, "body", indent + "    ", numbers, content)
    yield f"{indent}  return {_names(graph.outputs, numbers)}".rstrip(), None


def _node_line(node: Node, numbers: dict[Value, int], content: Content) -> str:
    if node.is_constant:
        line = f"{node.op}[{content(node.attrs['value'])}]"
    else:
        attrs = ", ".join(f"{name}={_attribute(value)}" for name, value in node.attrs.items())
        line = f"{node.op}{f'[{attrs}]' if attrs else ''}({_names(node.inputs, numbers)})"
    if node.outputs:
        types = ", ".join(str(value.type) for value in node.outputs)
        line = f"{_names(node.outputs, numbers)} = {line} -> {types}"
    return line


def _names(values: Iterable[Value], numbers: dict[Value, int]) -> str:
    return ", ".join(f"%{numbers.setdefault(value, len(numbers))}" for value in values)


def _attribute(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(_attribute, value))})"
    return printable(getattr(value, "__name__", None) or str(value))
