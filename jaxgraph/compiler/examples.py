"""Seeded random inputs, for trying a model when there is no real data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgraph.compiler.inputs import Interface, dimension_name
from jaxgraph.converters.reading.source import Declared
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType, is_float
from jaxgraph.limits import exhaustion_as_error, require_bytes


@exhaustion_as_error
def complete(
    interface: Interface,
    given: Mapping[str, Any],
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    *,
    is_blank: bool = False,
) -> tuple[dict[str, Any], list[str]]:
    """All inputs, and the dimensions that nothing gave a size and so were taken to be 1.

    `given` has an array, or a shape as a tuple, for some of them. Integers are 0 or 1, which suits
    masks and indices alike. Blank inputs take no memory, and are good only for their types.
    """
    sizes = interface.named_sizes(given, dims or {})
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
        array = np.asarray(numbers)
        return (array.astype(str) if declared.dtype == np.object_ else array).astype(declared.dtype)

    inputs = {name: data for name, data in given.items() if not isinstance(data, tuple)}
    for name, declared in interface.declared.items():
        if name not in inputs and (name in given or name in interface.required):
            inputs[name] = example(name, declared, given.get(name))
    return inputs, list(assumed)
