"""Sequences whose length a run decides. The host keeps the list, and no program depends on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgraph.converters.importing.context import HostSequence
from jaxgraph.converters.ops.sequence import checked_position
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import Limits, require_bytes


def kept_on_host(data: Any) -> Any:
    return HostSequence(data) if type(data) is list else data


def handles(node: SourceNode, inputs: Sequence[Any]) -> bool:
    is_ours = not node.domain and node.op_type in _OPS
    return is_ours and isinstance(inputs[0], HostSequence)


def evaluate(node: SourceNode, inputs: Sequence[Any]) -> list[Any]:
    try:
        return [_OPS[node.op_type](*inputs, **node.attrs)]
    except (Error, ValueError) as error:  # NumPy's is for shapes that do not go together
        raise Error(f"{node}: {error}") from error


def require_room(node: SourceNode, sequence: HostSequence, limits: Limits) -> None:
    if node.op_type == "ConcatFromSequence" and sequence:
        joined = TensorType(sequence[0].dtype, [sum(each.size for each in sequence)])
        require_bytes(limits, f"{node}: a result", joined)


def _index(position: Any, length: int, last: int) -> int:
    return checked_position(np.asarray(position).item(), length, last)


def _at(sequence: HostSequence, position: Any) -> Any:
    return sequence[_index(position, len(sequence), len(sequence) - 1)]


def _insert(sequence: HostSequence, tensor: Any, position: Any = None) -> HostSequence:
    if sequence and sequence[0].dtype != tensor.dtype:
        raise Error("a sequence has one element type")
    longer, length = HostSequence(sequence), len(sequence)
    longer.insert(length if position is None else _index(position, length, length), tensor)
    return longer


def _erase(sequence: HostSequence, position: Any = None) -> HostSequence:
    shorter, length = HostSequence(_filled(sequence)), len(sequence)
    del shorter[-1 if position is None else _index(position, length, length - 1)]
    return shorter


def _concat(sequence: HostSequence, *, axis: int, new_axis: int = 0) -> np.ndarray:
    arrays = [np.asarray(each) for each in _filled(sequence)]
    return np.stack(arrays, axis) if new_axis else np.concatenate(arrays, axis)


def _filled(sequence: HostSequence) -> HostSequence:
    if not sequence:
        raise Error("the sequence is empty")
    return sequence


_OPS: Mapping[str, Callable[..., Any]] = {
    "ConcatFromSequence": _concat,
    "SequenceAt": _at,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda sequence: np.array(len(sequence), np.int64),
    **dict.fromkeys(["Identity", "Optional", "OptionalGetElement"], lambda sequence, **_: sequence),
}
