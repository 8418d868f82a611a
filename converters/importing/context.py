"""What a converter builds with, and the ways in which it can hand a node back."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.errors import Error
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.dims import SizeOf, is_open, same, value_of
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import exceeded, require_bytes
from jaxgraph.ops.builder import Builder, Operand
from jaxgraph.ops.folding import evaluate
from jaxgraph.ops.registry import as_tuple

if TYPE_CHECKING:
    from jaxgraph.converters.importing.importer import Importer
    from jaxgraph.converters.importing.index_checks import Report, Request

Question = tuple[str, int]  # a node's id, and which of its converter's requests for a value


class OnHost:
    """Stands for a value that XLA cannot hold."""


ON_HOST = OnHost()  # strings, or a map
HOST_SEQUENCE = OnHost()


class HostSequence(list[Any]):
    """In a run, a sequence that has entered or left a loop. It is imported as `HOST_SEQUENCE`.

    Any other is a list of tensors during import, so each length would be another program.
    """


# What an ONNX name means during import. A list is a sequence, and None an empty optional.
Item = Value | list[Any] | OnHost | None


class NeedsValue(Exception):
    """The node's shapes depend on data, so it waits for the next stage."""

    def __init__(self, value: Value, question: Question) -> None:
        self.value, self.question = value, question
        self.carried: Mapping[str, Value] = {}


class NeedsHost(Exception):
    """XLA cannot express the node. The argument says why."""


class NeedsHostSequence(NeedsHost):
    """The node works on a `HostSequence`, for which the host needs no `onnx.reference`."""


@dataclass(frozen=True)
class Inline:
    """A converter's result that puts other ONNX nodes in the node's place."""

    nodes: Sequence[SourceNode]
    constants: Mapping[str, Constant | np.ndarray] = field(default_factory=dict)


class Context(Builder):
    """Builds the IR of one ONNX node, all of it carrying that node's symbols."""

    def __init__(self, importer: Importer, source: SourceNode) -> None:
        super().__init__(importer.graph, source.ids)
        self.importer, self.source, self.opset = importer, source, source.opset
        self.limits = importer.dialect.limits
        self.copies = importer.copies  # how often what it builds is unrolled
        self.checks: list[Request | Report] = []  # of the node's indices, and its bodies'
        self.carried: dict[str, Value] = {}  # by `once`
        self._questions = 0

    def node(
        self,
        op: str,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
        types: Iterable[TensorType],
        *,
        bodies: Sequence[Graph] = (),
        like: Node | None = None,
    ) -> Node:
        node = super().node(op, inputs, attrs, types, bodies=bodies, like=like)
        if self.source.lineage:
            node.symbols.merge(self.source.symbols, riding=True)
        if self.importer.byte_limit.admit(node, self.source):
            self.importer.known.learn(node)
        return node

    def emit(self, op: str, *operands: Operand | None, **keywords: Any) -> Any:
        """Shape arithmetic gives way to its result, so that what is fixed in it is a constant."""
        results = super().emit(op, *operands, **keywords)
        if self.graph._dimensions is None or op == "sizes":
            return results
        values = [
            value
            if (sizes := self.importer.known.sizes(value)) is None
            else self.literal(sizes, value.dtype)
            for value in as_tuple(results)
        ]
        return values[0] if len(values) == 1 else tuple(values)

    def once(self, role: str, compute: Callable[[], Value]) -> Value:
        """Costly work that decides a size. If a stage ends here, the next one takes the result."""
        name = f"{self.source.id}'s {role}"
        if name in self.source.captures:
            return cast(Value, self.importer.read(name))
        return self.carried.setdefault(name, compute())

    def wants(self, output: int) -> bool:
        """Whether the node asks for this optional output."""
        return output < len(self.source.outputs) and bool(self.source.outputs[output])

    def known(self, value: Value) -> np.ndarray | None:
        """The value's content, if shapes and constants alone decide it."""
        return self.importer.known.content(value)

    def depends_on_data(self, value: Value) -> bool:
        """Whether only a run can tell its content."""
        known = self.importer.known
        return bool(value.type.size) and value not in known and not known.is_sized(value)

    def static(self, value: Any) -> np.ndarray:
        """The content of a value, or of an attribute. If it depends on data, a stage ends here.

        The converter is then run again in the next stage, and this call answers. If the content
        depends on open sizes, they are pinned.
        """
        content = self._content(value)
        if content.dtype == np.object_ and self.graph._dimensions:
            return content.astype(getattr(value, "dtype", np.int64))
        return content

    def dims(self, value: Value | Sequence[int]) -> list[int]:
        """Like `ints`, for a converter that can take a `Dim` for any of them."""
        return [x if is_open(x) else int(x) for x in self._content(value).reshape(-1)]

    def dim(self, value: Value | int) -> int:
        sizes = self.dims(value if isinstance(value, Value) else [value])
        self.require(len(sizes) == 1, f"expected one element, not {len(sizes)}")
        return sizes[0]

    def _content(self, value: Any) -> np.ndarray:
        if not isinstance(value, Value):
            return np.asarray(value)
        if not value.type.size:
            return np.empty(value.shape, value.dtype)
        question, known = (self.source.id, self._questions), self.importer.known
        self._questions += 1
        for content in (self.importer.answers.get(question), known.sizes(value)):
            if content is not None:
                return content
        if (content := self.known(value)) is not None:
            return content
        if (constant := known.for_sizes(value)) is None:
            raise NeedsValue(value, question)
        return evaluate(constant(int))

    def ints(self, value: Value | Sequence[int]) -> list[int]:
        return [int(item) for item in self.static(value).reshape(-1)]

    def scalar(self, value: Value | float) -> Any:
        content = self.static(value)
        self.require(content.size == 1, f"expected one element, not the shape {content.shape}")
        return content.item()

    def decide(self, test: Callable[[SizeOf], bool]) -> bool:
        """A test of sizes that no comparison can say, under a guard."""
        dimensions = self.graph._dimensions
        return dimensions.decide(test) if dimensions else test(int)

    def tables(
        self, function: Callable[..., tuple[np.ndarray, ...]], *sizes: int
    ) -> tuple[Operand, ...]:
        """`function(*sizes)`, whose results' last axes have the last size. The host computes it."""
        tables = function(*map(value_of, sizes))
        if not any(map(is_open, sizes)):
            return tables
        return tuple(
            self.table(
                function=lambda *sizes, i=i: function(*sizes)[i],
                arguments=sizes,
                shape=(*table.shape[:-1], sizes[-1]),
            )
            for i, table in enumerate(tables)
        )

    def axis(self, axis: int, rank: int) -> int:
        self.require(-rank <= axis < rank, f"the axis {axis} is out of range for rank {rank}")
        return axis % rank

    def axes(self, axes: Value | Sequence[int], rank: int) -> list[int]:
        result = [self.axis(axis, rank) for axis in self.ints(axes)]
        self.require(len(set(result)) == len(result), f"the axes {result} repeat")
        return result

    def require(self, condition: bool, complaint: str) -> None:
        if not condition:
            raise Error(complaint)

    def refuse(self, **attributes: int) -> None:
        """For attributes that are implemented only at zero."""
        for name, value in attributes.items():
            self.require(not value, f"{name} is not supported")

    def require_room(self, subject: str, shape: Iterable[int], dtype: Any) -> None:
        """For what is no node's result, or is allocated before there is a node."""
        require_bytes(self.limits, subject, TensorType(dtype, shape))

    def require_nodes(self, count: int) -> None:
        """Before it unrolls something that a shape or an attribute counts."""
        if (total := self.copies * count) > self.limits.nodes:
            raise exceeded(self.limits, "nodes", f"it unrolls to {total:,} nodes")

    def reshaped(self, x: Value, shape: Iterable[int]) -> Value:
        """`reshape`, unless the shape is already right."""
        shape = tuple(shape)
        return x if same(x.shape, shape) else self.reshape(x, shape=shape)

    def as_type(self, x: Value, dtype: Any) -> Value:
        """`cast`, unless the type is already right."""
        return x if x.dtype == dtype else self.cast(x, to=np.dtype(dtype))

    def full(self, shape: Iterable[int], fill: Any, dtype: Any) -> Value:
        return self.broadcast(self.literal(fill, dtype), shape=tuple(shape))

    def randomness(self, seed: float | None) -> dict[str, Any]:
        """The attributes of a random op. They tie its draws to the node, not to a schedule."""
        identity = ascii(self.source.id).encode() if seed is None else struct.pack("d", seed)
        return {"stream": zlib.crc32(identity), "seeded": seed is not None}
