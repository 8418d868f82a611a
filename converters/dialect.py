"""Decides how each ONNX node is run, before any shape is known."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import onnx

from jaxgraph.converters import ops  # noqa: F401  (registers the converters)
from jaxgraph.converters.fallback import host
from jaxgraph.converters.fallback.functions import expand_schema_function, has_function_body
from jaxgraph.converters.importing.context import Context, NeedsHost
from jaxgraph.converters.importing.registry import CONVERTERS, Converter
from jaxgraph.converters.importing.schemas import check_node
from jaxgraph.converters.reading.source import SourceNode, walk
from jaxgraph.errors import Error
from jaxgraph.ir.graph import Value
from jaxgraph.limits import DEFAULT_LIMITS, Limits
from jaxgraph.ops.control import BoundFunction

NO_LOWERING = "the op has no lowering to XLA"


class Dialect:
    """The ops that one model may use: ours, and the user's own by (domain, op type)."""

    def __init__(
        self,
        custom_ops: Mapping[tuple[str, str], Callable[..., Any]],
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self.limits, self.custom_ops = limits, custom_ops
        self._converters = CONVERTERS | {
            key: Converter(functools.partial(_call_custom, function), is_custom=True)
            for key, function in custom_ops.items()
        }

    def converter(self, node: SourceNode) -> Converter:
        """A converter of the op's own, else its schema's function body, else the host."""
        if converter := self._converters.get((node.domain, node.op_type)):
            return converter
        if has_function_body(node):
            return _FUNCTION_BODY
        if host.can_evaluate(node):
            return _HOST
        raise Error("the op is not supported")

    def place(self, node: SourceNode) -> str:
        """Where the node's op runs, in the manual's words."""
        return {_HOST: "host", _FUNCTION_BODY: "XLA, expanded"}.get(self.converter(node), "XLA")

    def converted_ops(self) -> list[tuple[str, str]]:
        return list(self._converters)

    def complaint(self, node: SourceNode) -> str | None:
        """Why the node cannot run at all, if it cannot."""
        newest = onnx.defs.C.schema_version_map().get(node.domain, (0, node.opset))[1]
        if node.opset < 1:
            return "opsets begin at 1"
        if node.opset > newest:
            return f"the installed onnx {onnx.__version__} knows opsets only up to {newest}"
        try:
            converter = self.converter(node)
            if not converter.is_custom:
                check_node(node)
            converter.check(node)
        except Error as error:
            return str(error)
        return None

    def require_support(self, nodes: Iterable[SourceNode]) -> None:
        """Raises one error that lists everything that cannot run."""
        ids = defaultdict(list)
        complaints: dict[Hashable, str | None] = {}  # a model repeats a few forms many times
        for node in walk(nodes):
            if (form := _form(node)) not in complaints:
                complaints[form] = self.complaint(node)
            if complaint := complaints[form]:
                ids[node.op_type, node.domain or "ai.onnx", node.opset, complaint].append(node.id)
        lines = [
            f"  {op_type} ({domain} opset {opset}) at {_some(names)}: {complaint}"
            for (op_type, domain, opset, complaint), names in ids.items()
        ]
        if lines:
            raise Error("\n".join(["the model has nodes that cannot run:", *lines]))


def _form(node: SourceNode) -> Hashable:
    """All that a complaint about the node depends on."""
    attributes = *node.attrs, *[each.SerializeToString() for each in node.raw_attrs]
    given = tuple(map(bool, node.inputs)), tuple(map(bool, node.outputs))
    return node.domain, node.op_type, node.opset, attributes, given


def _some(ids: list[str]) -> str:
    return ", ".join(map(repr, ids[:5])) + (f" and {len(ids) - 5} more" if len(ids) > 5 else "")


def _call_custom(function: Callable[..., Any], c: Context, /, *inputs: Value, **attrs: Any) -> Any:
    bound = BoundFunction(function, attrs, tuple(value is not None for value in inputs))
    return c.custom(*(value for value in inputs if value is not None), function=bound)


def _leave_to_host(c: Context, /, *inputs: Any, **attrs: Any) -> None:
    raise NeedsHost(NO_LOWERING)


_FUNCTION_BODY = Converter(expand_schema_function, structural=True)
_HOST = Converter(_leave_to_host, structural=True)
