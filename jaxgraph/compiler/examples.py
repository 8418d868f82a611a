"""Seeded random inputs, for trying a model when there is no real data."""

from __future__ import annotations

import ast
import bisect
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxgraph.compiler.inputs import Interface, dimension_name
from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.importing.frontier import Frontier, import_stage, types_of
from jaxgraph.converters.reading.source import Declared, SourceGraph
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType, is_float
from jaxgraph.limits import exhaustion_as_error, require_bytes

_LONGEST_FORMULA = 200  # characters, which keeps Python's parser from nesting too deeply
_IMAGE_SIDE = 64  # which the strides of most convolutional networks divide
_SOUND_SAMPLES = 500  # enough for one frame, and few enough for a table of positions
_MOST_EMPTIED = 4  # dimensions
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": math.floor,
    "ceiling": math.ceil,
    "Max": max,
    "Min": min,
}


@exhaustion_as_error
def complete(
    interface: Interface,
    given: Mapping[str, Any],
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    *,
    is_blank: bool = False,
    model: tuple[SourceGraph, Dialect] | None = None,
) -> tuple[dict[str, Any], list[str]]:
    """All inputs, and the dimensions that nothing gave a size and so were taken to be 1.

    `given` has an array, or a shape as a tuple, for some of them. Integers are 0 or 1, which suits
    masks and indices alike. Blank inputs take no memory, and are good only for their types.
    With the `model`, a KV cache gets the head size that its attention needs.
    """
    sizes = interface.named_sizes(given, dims or {})
    if model:
        sizes |= _head_sizes(interface, *model, sizes)
    sizes |= implied_sizes(interface, sizes)
    rng, assumed = np.random.default_rng(seed), dict[str, None]()

    def size(name: str, axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int):
            return dim
        if dim not in sizes:
            assumed[dimension_name(name, axis, dim)] = None
        return sizes.get(dim or "", 1)

    def example(name: str, declared: Declared, shape: tuple[int, ...] | None) -> Any:
        if declared.kind == "optional":
            return None
        if declared.kind == "sequence" and declared.element:
            return [example(name, declared.element, shape)]
        if shape is None and declared.shape is not None:
            shape = tuple(size(name, axis, dim) for axis, dim in enumerate(declared.shape))
        if shape is None or declared.dtype is None:
            raise Error(f"input {name!r} is {declared}, which is too little to make up an example")
        require_bytes(interface.limits, f"the input {name!r}", TensorType(declared.dtype, shape))
        if is_blank:
            return np.broadcast_to(np.zeros((), declared.dtype), shape)
        numbers = (
            rng.standard_normal(shape) if is_float(declared.dtype) else rng.integers(2, size=shape)
        )
        # A decoder takes the sum of its mask for the number of tokens.
        is_mask = name.endswith("attention_mask") and declared.dtype.kind in "iu"
        array = np.ones(shape, int) if is_mask else np.asarray(numbers)
        return (array.astype(str) if declared.dtype == np.object_ else array).astype(declared.dtype)

    inputs = {name: data for name, data in given.items() if not isinstance(data, tuple)}
    for name, declared in interface.declared.items():
        if name not in inputs and (name in given or name in interface.required):
            inputs[name] = example(name, declared, given.get(name))
    return inputs, list(assumed)


def at_several_sizes(
    interface: Interface, model: tuple[SourceGraph, Dialect], fixed: Mapping[str, Any], seed: int
) -> Iterator[dict[str, Any]]:
    """Inputs that try the open dimensions at unequal sizes, at 1 and at 0. Not all need be valid.

    `fixed` has the sizes of some dimensions, and the shapes of some inputs.
    """
    shapes = {name: x for name, x in fixed.items() if isinstance(x, tuple)}
    known = {name: x for name, x in fixed.items() if name not in shapes}
    known |= _head_sizes(interface, *model, known)
    declared = {k: x.shape or () for k, x in interface.required.items() if k not in shapes}
    axes = {
        (name, axis): dimension_name(name, axis, dim)
        for name, shape in declared.items()
        for axis, dim in enumerate(shape)
        if not isinstance(dim, int)
    }
    formulas = _formulas(interface)
    free = [dim for dim in dict.fromkeys(axes.values()) if dim not in known and dim not in formulas]

    def trial(batch: int, other: int, step: int) -> dict[str, int]:
        """Exporters often leave unnamed the axes that must agree."""
        named = {dim for shape in declared.values() for dim in shape}
        return {
            dim: batch if interface.is_batch(dim) else other + step * i * (dim in named)
            for i, dim in enumerate(free)
        }

    trials = [trial(2, 3, 2), trial(1, 1, 0), trial(1, _IMAGE_SIDE, 0), trial(2, 96, 32)]
    floats = (k for k, x in interface.required.items() if x.dtype is not None and is_float(x.dtype))
    if any(len(declared.get(name, ())) == 2 and (name, 1) in axes for name in floats):
        trials.append(trial(1, _SOUND_SAMPLES, 0))
    trials += [trial(3, 4, 0) | {dim: 0} for dim in free[:_MOST_EMPTIED]]
    distinct = {tuple(each.values()): each for each in trials}.values()
    for number, sizes in enumerate(distinct):
        sizes |= known | implied_sizes(interface, sizes | known)
        given = shapes | {
            name: tuple(sizes.get(axes.get((name, i), ""), dim) for i, dim in enumerate(shape))
            for name, shape in declared.items()
            if shape and interface.declared[name].kind == "tensor"
        }
        inputs, _ = complete(interface, given, {}, seed + number)
        yield {name: _varied(name, data, number) for name, data in inputs.items()}


def _varied(name: str, data: Any, number: int) -> Any:
    """A flag takes both values in turn, and a mask's later rows begin with padding."""
    if getattr(data, "dtype", None) == np.bool_ and data.size == 1:
        return np.full_like(data, number % 2 == 0)
    if name.endswith("attention_mask") and np.ndim(data) == 2 and data.shape[1] > 1:
        data[1:, 0] = 0
    return data


def implied_sizes(interface: Interface, known: Mapping[str, int]) -> dict[str, int]:
    """The sizes that follow from dimensions named by a formula, if those not known are 1.

    With `past + new`, nothing known gives it the size 2, and its size 8 gives `past` the size 7.
    """
    formulas, sizes = _formulas(interface), dict(known)
    for name in (name for name in formulas if name in known):
        if unknown := [each for each in _names_in(formulas[name]) if each not in sizes]:
            sizes |= _solved(formulas[name], sizes, unknown[0], known[name])
    for name, formula in formulas.items():
        if (size := _size(formula, sizes)) >= 0:
            sizes.setdefault(name, size)
    return {name: size for name, size in sizes.items() if name not in known}


def _formulas(interface: Interface) -> dict[str, ast.expr]:
    shapes = (each.shape or () for each in interface.declared.values())
    names = dict.fromkeys(dim for shape in shapes for dim in shape if isinstance(dim, str))
    formulas = {}
    for name in (name for name in names if len(name) <= _LONGEST_FORMULA):
        # ONNX Runtime's tools call the sum of `past_length` and `length` the `total_length`.
        new = name.removeprefix("total_")
        text = f"past_{new} + {new}" if new != name and {new, f"past_{new}"} <= {*names} else name
        try:
            formula = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError):
            continue
        # A name such as `batch-size` is no formula: no input has a `batch` or a `size`.
        if not isinstance(formula, ast.Name) and not names.keys().isdisjoint(_names_in(formula)):
            formulas[name] = formula
    return formulas


def _names_in(formula: ast.expr) -> list[str]:
    names = (node.id for node in ast.walk(formula) if isinstance(node, ast.Name))
    return [name for name in names if name not in _FUNCTIONS]


def _size(formula: ast.expr, sizes: Mapping[str, int]) -> int:
    """Negative if it has none. Nothing but arithmetic is evaluated."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return sizes.get(name, 1)
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Call(ast.Name(id=name), arguments):
                return _FUNCTIONS[name](*map(value, arguments))
        return math.nan

    try:
        return math.floor(value(formula))
    except (ArithmeticError, KeyError, TypeError, ValueError):
        return -1


def _solved(formula: ast.expr, sizes: Mapping[str, int], name: str, wanted: int) -> dict[str, int]:
    """The size of `name` at which a formula that grows with it has the wanted size, if any."""

    def result(size: int) -> int:
        return _size(formula, {**sizes, name: size})

    size = bisect.bisect_left(range(2**31), wanted, key=result)
    return {name: size} if result(size) == wanted else {}


def _head_sizes(
    interface: Interface, graph: SourceGraph, dialect: Dialect, known: Mapping[str, int]
) -> dict[str, int]:
    """ONNX Runtime's model builder leaves them open. They show once an empty cache has grown."""
    empty, presents = dict[str, int](), dict[str, str]()
    for node in (node for node in graph.nodes if node.op_type == "GroupQueryAttention"):
        for past, present in zip(node.inputs[3:5], node.outputs[1:3], strict=False):
            match interface.declared.get(past, Declared()).shape:
                case (_, _, str(length), str(head_size)) if head_size not in known:
                    empty |= {length: 0, head_size: 0}
                    presents.setdefault(head_size, present)
    if not presents:
        return {}
    try:
        types = types_of(complete(interface, {}, empty, is_blank=True)[0])
        found = import_stage(Frontier.of(graph), types, {}, dialect).types
    except Error:  # compiling the model says what is wrong with it
        return {}
    return {dim: found[name].shape[-1] for dim, name in presents.items() if name in found}
