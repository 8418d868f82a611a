"""Checks what a user feeds against what the model declares."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxgraph.converters.importing.context import ON_HOST
from jaxgraph.converters.importing.frontier import DataType, type_of
from jaxgraph.converters.reading.source import Declared, SourceGraph
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.types import TensorType, is_float
from jaxgraph.limits import DEFAULT_LIMITS, Limits, exhaustion_as_error
from jaxgraph.runtime.host_arrays import ARRAY_TYPES
from jaxgraph.util.memory import aligned_copy

ANY_SIZE = range(2**63)
_WORTH_ALIGNING = 1 << 16  # bytes. JAX copies an unaligned array once more.
_TEXT = "OSTU"  # NumPy's kinds of array that can hold strings


class Interface:
    """A model's inputs. One with an initializer may be left out, and so may an optional."""

    def __init__(self, graph: SourceGraph, limits: Limits = DEFAULT_LIMITS) -> None:
        self.declared, self.limits = graph.inputs, limits
        self.required = {k: v for k, v in graph.inputs.items() if k not in graph.constants}
        self._plain = {
            name: (
                each.dtype,
                tuple(range(n, n + 1) if isinstance(n, int) else ANY_SIZE for n in each.shape),
            )
            for name, each in graph.inputs.items()
            if each.kind == "tensor" and each.shape is not None and each.dtype != np.object_
        }

    def accept(
        self, inputs: Mapping[str, Any], sizes_change: bool = False, is_traced: bool = True
    ) -> dict[str, Any]:
        """The inputs as arrays of the declared types, in the model's order."""
        if (
            type(inputs) is not dict
            or not self.required.keys() <= inputs.keys() <= self.declared.keys()
        ):
            self._require_names(inputs)
        values = {}
        for name, declared in self.declared.items():
            if name not in inputs and name not in self.required:
                continue
            values[name] = data = inputs.get(name)
            if type(data) in ARRAY_TYPES and name in self._plain:  # the usual case, without a call
                (dtype, ranges), shape = self._plain[name], data.shape  # type: ignore[union-attr]
                fits = len(shape) == len(ranges) and all(map(operator.contains, ranges, shape))
                if fits and data.dtype is dtype:  # type: ignore[union-attr]
                    continue
            if isinstance(data, jax.core.Tracer) and not is_traced:
                raise Error("a compiled program cannot be traced: use model.to_jax() inside JAX")
            values[name] = _accept(
                name, _convertible(data, declared) if sizes_change else data, declared
            )
        return values

    def _require_names(self, inputs: Mapping[str, Any]) -> None:
        self._check_names(inputs)
        missing = [
            f"{name!r} ({declared})"
            for name, declared in self.required.items()
            if name not in inputs and declared.kind != "optional"
        ]
        if missing:
            raise Error(f"missing input: {', '.join(missing)}")

    def signature(
        self, examples: Mapping[str, Any], dims: Mapping[str, int]
    ) -> dict[str, DataType]:
        """The types of all inputs, from examples or shapes of some, and named dimensions."""
        sizes = self.named_sizes(examples, dims)
        given = self._example_types(examples)
        return {
            name: given[name] if name in given else _declared_type(name, declared, sizes)
            for name, declared in self.declared.items()
            if name in given or name in self.required
        }

    def named_sizes(self, examples: Mapping[str, Any], dims: Mapping[str, int]) -> dict[str, int]:
        """The sizes that examples or shapes give the named dimensions, along with `dims`."""
        self._check_names(examples)
        if not isinstance(dims, Mapping):
            raise Error(f"dims must be a mapping from names to sizes, not {type(dims).__name__}")
        for name, size in dims.items():
            self.require_dimension(name)
            if not isinstance(size, int | np.integer) or size < 0:
                raise Error(
                    f"the dimension {name!r} must be a whole number or a range, not {size!r}"
                )
        found = self._sizes(self._example_types(examples))
        for name, size in dims.items():
            for other, input in found.get(name, {}).items():
                if other != size:
                    raise Error(f"the dimension {name!r} is {size}, but {other} in input {input!r}")
        return {**{name: next(iter(seen)) for name, seen in found.items()}, **dims}

    def shapes_among(self, examples: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        """The examples that are only shapes, in any of their forms."""
        given = {
            k: x.shape if isinstance(x, jax.ShapeDtypeStruct) else x for k, x in examples.items()
        }
        tensors = (name for name in given if self.declared[name].kind == "tensor")
        return {k: tuple(given[k]) for k in tensors if _is_shape(given[k], self.declared[k])}

    def _example_types(self, examples: Mapping[str, Any]) -> dict[str, DataType]:
        return {name: _example_type(name, x, self.declared[name]) for name, x in examples.items()}

    def conflicts(self, types: Mapping[str, DataType]) -> str:
        """A sentence for each named dimension on which the inputs disagree.

        Exporters often give unrelated axes one name, so this alone is no reason to refuse.
        """
        return " ".join(
            f"The dimension {name!r} should have one size, but is "
            + " and ".join(f"{size} in input {input!r}" for size, input in seen.items())
            + "."
            for name, seen in self._sizes(types).items()
            if len(seen.keys() - {0}) > 1  # an empty tensor may stand for an absent one
        )

    def is_batch(self, dimension: str) -> bool:
        """Whether it is the first of an input's several axes."""
        shapes = ((name, each.shape or ()) for name, each in self.declared.items())
        return any(len(x) > 1 and dimension_name(name, 0, x[0]) == dimension for name, x in shapes)

    def require_dimension(self, name: str) -> None:
        dims = (dim for declared in self.declared.values() for dim in declared.shape or ())
        if name not in (names := [dim for dim in dict.fromkeys(dims) if isinstance(dim, str)]):
            raise Error(f"no input has the dimension {name!r}.{did_you_mean(str(name), names)}")

    def _sizes(self, types: Mapping[str, DataType]) -> dict[str, dict[int, str]]:
        """For each named dimension, its sizes, and an input that has each."""
        sizes: dict[str, dict[int, str]] = defaultdict(dict)
        for input, type in types.items():
            shape = getattr(type, "shape", ())
            for dim, size in zip(self.declared[input].shape or (), shape, strict=False):
                if isinstance(dim, str):
                    sizes[dim].setdefault(size, input)
        return sizes

    def _check_names(self, inputs: Collection[str]) -> None:
        if isinstance(inputs, Mapping) and inputs.keys() <= self.declared.keys():
            return
        expected = ", ".join(f"{name!r} ({declared})" for name, declared in self.required.items())
        if not isinstance(inputs, Mapping):
            raise Error(f"the inputs must be a mapping from names to arrays. Expected: {expected}")
        name = next(name for name in inputs if name not in self.declared)
        hint = did_you_mean(str(name), self.declared)
        raise Error(f"the model has no input {name!r}.{hint} Expected: {expected or 'none'}")


def detached(value: Any) -> Any:
    """An input that its owner is free to change while XLA, which reads it in place, still runs."""
    if isinstance(value, list):
        return [detached(item) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if value.nbytes < _WORTH_ALIGNING or value.dtype == np.object_:
        return np.array(value, order="C")
    return aligned_copy(value)


def dimension_name(input: str, axis: int, declared: int | str | None) -> str:
    return declared if isinstance(declared, str) and declared else f"axis {axis} of {input}"


def _convertible(data: Any, declared: Declared) -> Any:
    """On the host, if converting it on its device would compile for each new size."""
    is_array = isinstance(data, jax.Array) and not isinstance(data, jax.core.Tracer)
    if is_array and data.dtype != declared.dtype and data.shape != declared.shape:
        return np.asarray(data) if data.is_fully_addressable else data
    return data


def _accept(name: str, data: Any, declared: Declared) -> Any:
    if declared.element is None:
        return _accept_tensor(name, data, declared)
    if declared.kind == "optional":
        return None if data is None else _accept(name, data, declared.element)
    if declared.kind == "map" and isinstance(data, Mapping):
        values = Declared(dtype=declared.element.dtype, shape=())
        is_plain = declared.element.kind == "tensor"
        return {key: _accept(name, x, values)[()] if is_plain else x for key, x in data.items()}
    if declared.kind == "sequence" and isinstance(data, list | tuple):
        # The shape of a sequence's elements is only a hint, as it is to ONNX Runtime.
        element = declared.element
        loose = element if element.element else Declared(dtype=element.dtype)
        return [_accept(name, item, loose) for item in data]
    raise Error(f"input {name!r} must be a {declared}, not {type(data).__name__}")


def _accept_tensor(name: str, data: Any, declared: Declared) -> Any:
    try:
        array = _as_array(data)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise Error(f"input {name!r} is not an array: {error}") from None
    require_shape(name, array.shape, declared)
    dtype = declared.dtype or (np.dtype(object) if array.dtype.kind in _TEXT else array.dtype)
    if dtype.kind == "O" and array.dtype.kind in _TEXT:
        return _strings(name, array)
    if isinstance(data, list | tuple) and array.dtype == np.float64:
        return _with_exact_integers(name, data, _converted(name, array, dtype))
    if array.dtype == dtype:
        return array
    if isinstance(array, jax.core.Tracer):  # a jit with 64-bit mode off has narrowed it already
        if is_float(array.dtype) and not is_float(dtype):
            raise Error(f"input {name!r} must be {dtype}, not {array.dtype}")
        return array.astype(dtype)
    if isinstance(array, jax.Array):
        if _always_fits(array.dtype, dtype):  # as int32 for int64, which needs no trip to the host
            with jax.enable_x64(True):
                return array.astype(dtype)
        if not array.is_fully_addressable:
            raise Error(f"input {name!r} lies in several processes, and must be {dtype} already")
    return _converted(name, np.asarray(array), dtype)


@exhaustion_as_error
def _strings(name: str, array: np.ndarray) -> np.ndarray:
    """As in ONNX Runtime, an object stands for its `str`: pandas' NaN is "nan"."""
    read = bytes.decode if array.dtype.kind == "S" else str
    try:
        return np.fromiter(map(read, array.flat), object, array.size).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise Error(f"input {name!r} holds bytes that are not UTF-8: {error}") from None


def _with_exact_integers(name: str, data: Any, array: np.ndarray) -> np.ndarray:
    """Of a list with 2**63 + 1 and 1, or with an integer and a float, NumPy makes only floats."""
    items = np.array(data, object)
    wholes = map(isinstance, items.flat, itertools.repeat(int | np.integer))
    is_whole = np.fromiter(wholes, bool, items.size).reshape(items.shape)
    integers = list(map(int, items[is_whole]))
    array[is_whole] = integers
    if array[is_whole].tolist() != integers:
        raise Error(f"input {name!r} must be {array.dtype}, which cannot hold all its integers")
    return array


def _as_array(data: Any) -> Any:
    if isinstance(data, jax.Array):
        return data
    if isinstance(data, np.ndarray) or not hasattr(data, "__dlpack__"):
        return np.asarray(data)
    if hasattr(data, "resolve_conj"):  # PyTorch hands over only the data, and none with a gradient
        data = data.detach().resolve_conj().resolve_neg()
    try:
        return np.from_dlpack(data)  # takes any strides, but neither bfloat16 nor a GPU's memory
    except (BufferError, RuntimeError, TypeError):
        return _adopted(getattr(data, "contiguous", lambda: data)())


def _adopted(data: Any) -> jax.Array:
    """JAX keeps the layout of a transposed array, but a compiled program takes only row-major."""
    from jax.experimental.layout import Format, Layout

    with jax.enable_x64(True):
        array = jax.dlpack.from_dlpack(data)
        array = jax.device_put(array, Format(Layout(tuple(range(array.ndim))), array.sharding))
        return jax.block_until_ready(array.copy())  # its owner may change it while a program runs


def _always_fits(given: np.dtype, dtype: np.dtype) -> bool:
    # NumPy also calls it safe to make a float64 of an int64, and an object of anything.
    return given.itemsize < dtype.itemsize and dtype.kind != "O" and np.can_cast(given, dtype)


@exhaustion_as_error
def _converted(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    is_other = array.dtype.names or (array.dtype.kind in "cMm" and dtype.kind != "c")
    if is_other or array.dtype.kind in _TEXT or dtype.kind == "O":
        raise Error(f"input {name!r} must hold {Declared(dtype=dtype)}, not {array.dtype}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if all(is_float(each) or each.kind == "c" for each in (array.dtype, dtype)):
            fits = np.isfinite(result) == np.isfinite(array)  # it may round, but not overflow
        else:
            fits = (result.astype(array.dtype) == array) & (result == array)
    if not fits.all():
        raise Error(f"input {name!r} must be {dtype}, which cannot hold its {array.dtype} values")
    return result


def require_shape(name: str, shape: tuple[int, ...], declared: Declared) -> None:
    if declared.shape is None:
        return
    if len(shape) != len(declared.shape) or any(
        isinstance(dim, int) and dim != size
        for dim, size in zip(declared.shape, shape, strict=True)
    ):
        raise Error(f"input {name!r} has the shape {list(shape)}, but must be {declared}")


def _example_type(name: str, example: Any, declared: Declared) -> DataType:
    if isinstance(example, jax.ShapeDtypeStruct):
        declared = dataclasses.replace(declared, dtype=declared.dtype or example.dtype)
        example = example.shape
    if declared.kind != "tensor" or not _is_shape(example, declared):
        return type_of(_accept(name, example, declared))
    if min(example, default=0) < 0:
        raise Error(f"input {name!r} cannot have the shape {list(example)}")
    require_shape(name, tuple(example), declared)
    return _tensor_type(name, declared, example)


def _is_shape(example: Any, declared: Declared) -> bool:
    """A tuple of integers is a shape. So is a list of them, unless it could be the data."""
    if not isinstance(example, tuple | list):
        return False
    if not all(isinstance(dim, int | np.integer) for dim in example):
        return False
    could_be_data = declared.shape is not None and len(declared.shape) == 1 != len(example)
    return isinstance(example, tuple) or not could_be_data


def _declared_type(name: str, declared: Declared, sizes: Mapping[str, int]) -> DataType:
    if declared.kind == "optional":
        return None
    if declared.kind != "tensor" or declared.shape is None or None in declared.shape:
        raise Error(f"input {name!r} is {declared}: give an example of it, or its shape")
    if open_dims := [dim for dim in declared.shape if isinstance(dim, str) and dim not in sizes]:
        needed = " and ".join(map(repr, dict.fromkeys(open_dims)))
        raise Error(f"input {name!r} is {declared}: give a size for {needed}, or an example")
    shape = [sizes[dim] if isinstance(dim, str) else dim for dim in declared.shape]
    return _tensor_type(name, declared, shape)


def _tensor_type(name: str, declared: Declared, shape: Any) -> DataType:
    if declared.dtype is None:
        raise Error(f"the model declares no element type for input {name!r}: give an example")
    return ON_HOST if declared.dtype == np.object_ else TensorType(declared.dtype, shape)
