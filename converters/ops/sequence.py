"""Sequences and optionals. During import they are Python lists and None, so they cost nothing."""

from __future__ import annotations

from typing import Any

from jaxgraph.converters.importing.context import Context, Item
from jaxgraph.converters.importing.importer import require_in_xla
from jaxgraph.converters.importing.registry import converts
from jaxgraph.errors import Error
from jaxgraph.ir.graph import Value


def _elements(sequence: Item) -> list[Value]:
    require_in_xla(sequence)
    if not isinstance(sequence, list):
        raise Error("its input is not a sequence")
    return list(sequence)


def _sequence(c: Context, elements: list[Value]) -> list[Value]:
    c.require(all(isinstance(each, Value) for each in elements), "an element is not a tensor")
    c.require(len({each.dtype for each in elements}) <= 1, "a sequence has one element type")
    return elements


def _position(c: Context, position: Value, length: int, last: int) -> int:
    return checked_position(c.scalar(position), length, last)


def checked_position(index: int, length: int, last: int) -> int:
    if not -length <= index <= last:
        raise Error(f"the position {index} is outside a sequence of {length}")
    return index


@converts("SequenceEmpty")
def sequence_empty(c: Context, *, dtype: int = 1) -> list[Value]:
    return []


@converts("SequenceConstruct")
def sequence_construct(c: Context, *tensors: Value) -> list[Value]:
    return _sequence(c, list(tensors))


@converts("SequenceLength", structural=True)
def sequence_length(c: Context, sequence: Item) -> Value:
    return c.literal(len(_elements(sequence)), "int64")


@converts("SequenceAt", structural=True)
def sequence_at(c: Context, sequence: Item, position: Value) -> Value:
    elements = _elements(sequence)
    return elements[_position(c, position, len(elements), len(elements) - 1)]


@converts("SequenceInsert", structural=True)
def sequence_insert(
    c: Context, sequence: Item, tensor: Value, position: Value | None = None
) -> list[Value]:
    require_in_xla(sequence, tensor)
    elements = _elements(sequence)
    length = len(elements)
    elements.insert(length if position is None else _position(c, position, length, length), tensor)
    return _sequence(c, elements)


@converts("SequenceErase", structural=True)
def sequence_erase(c: Context, sequence: Item, position: Value | None = None) -> list[Value]:
    elements = _elements(sequence)
    length = len(elements)
    c.require(length > 0, "the sequence is empty")
    del elements[-1 if position is None else _position(c, position, length, length - 1)]
    return elements


@converts("ConcatFromSequence", structural=True)
def concat_from_sequence(c: Context, sequence: Item, *, axis: int, new_axis: int) -> Value:
    elements = _elements(sequence)
    c.require(bool(elements), "the sequence is empty")
    axis = c.axis(axis, elements[0].rank + new_axis)
    if new_axis:
        elements = [c.reshape(x, shape=(*x.shape[:axis], 1, *x.shape[axis:])) for x in elements]
    return c.concat(*elements, axis=axis)


@converts("SplitToSequence")
def split_to_sequence(
    c: Context, x: Value, split: Value | None = None, *, axis: int, keepdims: int
) -> list[Value]:
    axis = c.axis(axis, x.rank)
    extent = x.shape[axis]
    if split is not None and split.rank:
        sizes = c.ints(split)
    else:
        chunk = 1 if split is None else c.scalar(split)
        c.require(chunk > 0, f"the size of a part must be positive, not {chunk}")
        c.require_nodes(-(-extent // chunk))
        sizes = [min(chunk, extent - start) for start in range(0, extent, chunk)]
    c.require(sum(sizes) == extent and min(sizes, default=0) >= 0, f"{sizes} do not make {extent}")
    parts = c.split(x, axis=axis, sizes=sizes) if len(sizes) > 1 else [x] * len(sizes)
    if split is None and not keepdims:
        return [c.reshape(part, shape=x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    return list(parts)


@converts("Optional", structural=True)
def optional(c: Context, content: Item = None, *, type: Any = None) -> Item:
    require_in_xla(content)
    return content


@converts("OptionalHasElement", structural=True)
def optional_has_element(c: Context, optional: Item = None) -> Value:
    return c.literal(optional is not None)


@converts("OptionalGetElement", structural=True)
def optional_get_element(c: Context, optional: Item) -> Item:
    require_in_xla(optional)
    c.require(optional is not None, "the optional is empty")
    return optional
