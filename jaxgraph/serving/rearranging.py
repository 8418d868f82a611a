"""Reads, reorders and shortens a state's buffers on the device, each in one program."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.compiler.forms import Form
from jaxgraph.compiler.state_pairs import Pair
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType, invert
from jaxgraph.ops.axes import Shape
from jaxgraph.ops.registry import Array, onnx_semantics
from jaxgraph.serving.held import Held


def read(held: Held) -> tuple[jax.Array, ...]:
    """Copies of the tensors, as the model declares them."""
    with onnx_semantics():
        return _as_declared(held.buffers, held.forms, held.types)


def batch_size(held: Held, pairs: Sequence[Pair]) -> int:
    axes = ((type, pair.batch_axis) for pair, type in zip(pairs, held.types, strict=True))
    sizes = {type.shape[axis] for type, axis in axes if axis is not None}
    if len(sizes) != 1:
        raise Error(f"the state has no batch axis of one size: its tensors are {_listed(held)}")
    return sizes.pop()


def cache_length(held: Held, pairs: Sequence[Pair]) -> int:
    for pair in pairs:
        if pair.cache_axis is None and not pair.is_set_once:
            raise Error(f"the state {pair.input!r} ({pair.declared}) is no cache that steps extend")
    axes = ((type, pair.cache_axis) for pair, type in zip(pairs, held.types, strict=True))
    sizes = {type.shape[axis] for type, axis in axes if axis is not None}
    if len(sizes) != 1:
        raise Error(f"the state has no caches of one length: its tensors are {_listed(held)}")
    return sizes.pop()


def selected(held: Held, pairs: Sequence[Pair], rows: Array, caches_only: bool = False) -> Held:
    """With these rows of the batch. If their number stays, so do the capacities."""
    slots = held.slots()
    axes = {
        slot: pair.batch_axis
        for slot, pair in enumerate(pairs)
        if pair.batch_axis is not None and not (caches_only and pair.is_set_once)
    }
    for slot, axis in axes.items():
        type, buffer, form = slots[slot]
        if type.shape[axis] != len(rows):
            form = form._replace(shape=_with(form.shape, axis, len(rows)))
            slots[slot] = TensorType(type.dtype, _with(type.shape, axis, len(rows))), buffer, form
    places = tuple((slots[i][2].perm.index(x), slots[i][2].shape[x]) for i, x in axes.items())
    with onnx_semantics():
        taken = _take_rows([held.buffers[slot] for slot in axes], rows, places)
    return _with_buffers(Held.of(slots), dict(zip(axes, taken, strict=True)))


def shortened(held: Held, pairs: Sequence[Pair], length: int) -> Held:
    """The caches cut to `length`. No data moves: the next step has the rest cleared."""
    slots = held.slots()
    for slot, (pair, (type, buffer, form)) in enumerate(zip(pairs, slots, strict=True)):
        if pair.cache_axis is not None and length < type.shape[pair.cache_axis]:
            shorter = TensorType(type.dtype, _with(type.shape, pair.cache_axis, length))
            slots[slot] = shorter, buffer, form._replace(is_zeroed=False)
    return Held.of(slots)


def shifted(held: Held, pairs: Sequence[Pair], shifts: np.ndarray) -> Held:
    """Each row of the caches rolled towards the end of its capacity, by its own shift."""
    places = {
        slot: (form.perm.index(pair.batch_axis), form.perm.index(pair.cache_axis))
        for slot, (pair, form) in enumerate(zip(pairs, held.forms, strict=True))
        if pair.cache_axis is not None and pair.batch_axis is not None
    }
    with onnx_semantics():
        rolled = _roll_rows([held.buffers[slot] for slot in places], shifts, (*places.values(),))
    forms = (
        x._replace(is_zeroed=x.is_zeroed and i not in places) for i, x in enumerate(held.forms)
    )
    return _with_buffers(held._replace(forms=tuple(forms)), dict(zip(places, rolled, strict=True)))


def checked_rows(rows: Any, batch: int) -> np.ndarray:
    indices = whole_numbers(rows)
    if indices is None or indices.ndim != 1 or not indices.size:
        raise Error(f"select takes a list of one or more row numbers, not {rows!r}")
    if (outside := indices[(indices < -batch) | (indices >= batch)]).size:
        raise Error(f"there is no row {outside[0]} in a batch of {batch}")
    return (indices % batch).astype(np.int32)


def checked_length(length: Any, longest: int) -> int:
    number = whole_numbers(length)
    if number is None or number.ndim or not 0 <= number <= longest:
        raise Error(f"rewind takes a length from 0 to {longest}, not {length!r}")
    return int(number)


def whole_numbers(data: Any) -> np.ndarray | None:
    """As an int64 array, or None if it holds anything else."""
    try:
        array = np.asarray(data)
    except (ValueError, TypeError, RuntimeError):
        return None
    is_whole = array.dtype.kind in "iu" and array.max(initial=0) <= np.iinfo(np.int64).max
    return array.astype(np.int64) if is_whole or not array.size else None


@functools.partial(jax.jit, static_argnums=(1, 2))
def _as_declared(
    buffers: Sequence[Array], forms: Sequence[Form], types: Sequence[TensorType]
) -> tuple[jax.Array, ...]:
    def tensor(buffer: Array, form: Form, type: TensorType) -> jax.Array:
        true_part = buffer.transpose(invert(form.perm))[tuple(map(slice, type.shape))]
        return jnp.array(true_part, type.dtype)

    return tuple(map(tensor, buffers, forms, types))


@functools.partial(jax.jit, static_argnums=2)
def _take_rows(buffers: Sequence[Array], rows: Array, places: Sequence[Shape]) -> list[Array]:
    """`places` has each buffer's batch axis, and the capacity that it is to have."""

    def take(buffer: Array, axis: int, capacity: int) -> Array:
        pads = [(0, capacity - len(rows) if i == axis else 0) for i in range(buffer.ndim)]
        return jnp.pad(jnp.take(buffer, rows, axis, mode="clip"), pads)

    return [take(buffer, *place) for buffer, place in zip(buffers, places, strict=True)]


@functools.partial(jax.jit, static_argnums=2)
def _roll_rows(buffers: Sequence[Array], shifts: Array, places: Sequence[Shape]) -> list[Array]:
    """`places` has each buffer's batch axis and cache axis."""

    def roll(buffer: Array, batch: int, axis: int) -> Array:
        roll_row = functools.partial(jnp.roll, axis=axis - (axis > batch))
        each = jnp.pad(shifts, (0, buffer.shape[batch] - len(shifts)))
        return jax.vmap(roll_row, (batch, 0), batch)(buffer, each)

    return [roll(buffer, *place) for buffer, place in zip(buffers, places, strict=True)]


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _with_buffers(held: Held, new: dict[int, Array]) -> Held:
    return held._replace(buffers=tuple(new.get(i, old) for i, old in enumerate(held.buffers)))


def _listed(held: Held) -> str:
    return ", ".join(map(str, dict.fromkeys(held.types)))
