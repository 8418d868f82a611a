"""The builder that importers, rules and users write graphs with."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxgraph.errors import did_you_mean
from jaxgraph.ir import dims
from jaxgraph.ir.builder import NodeBuilder
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ir.types import is_integer
from jaxgraph.ir.verify import InvalidGraphError
from jaxgraph.ops.inference import result_types
from jaxgraph.ops.open_shapes import open_result_types
from jaxgraph.ops.registry import OPS

Operand = Value | np.ndarray | np.generic | float

_ONLY_VALUES = {Value}
_PLAIN = {int, bool, float, str}
_NUMPY = (np.ndarray, np.generic)
_SEQUENCES = (tuple, list, range)

if TYPE_CHECKING:
    from jaxgraph.ops.methods import OpMethods
else:

    class OpMethods:
        def __getattr__(self, name: str) -> Callable[..., Any]:
            if name.startswith("_"):
                raise AttributeError(name)
            return functools.partial(self.emit, name.rstrip("_"))


class Builder(NodeBuilder, OpMethods):
    """Has a method for each op: `b.add(x, 1)`, `b.transpose(x, perm=(1, 0), like=old)`.

    A Python number becomes a literal of the other operands' type, and an array one of its own.
    Trailing operands may be None. An op with several results returns a tuple.
    """

    def emit(
        self, op: str, *operands: Operand | None, like: Node | None = None, **attrs: Any
    ) -> Any:
        if op not in OPS:
            raise InvalidGraphError(f"there is no op {op!r}.{did_you_mean(op, OPS)}")
        inputs = self._values(operands)
        attrs = {name: _hashable(value) for name, value in attrs.items()}
        try:
            infer = result_types if self.graph._dimensions is None else open_result_types
            types = infer(op, attrs, [value.type for value in inputs])
        except (TypeError, ValueError, IndexError, ZeroDivisionError, NotImplementedError) as error:
            given = ", ".join(str(value.type) for value in inputs)
            raise InvalidGraphError(f"{op}({given}): {error}") from error
        outputs = self.node(op, inputs, attrs, types, like=like).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    def literal(self, content: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        """Content with an open size is no constant, but is read when the graph runs."""
        if (
            self.graph._dimensions is not None
            and getattr(content, "dtype", np.object_) == np.object_
        ):
            items = np.array(content, object)
            if any(map(dims.is_open, items.flat)):
                return self.sizes(
                    values=list(items.flat), shape=items.shape, dtype=np.dtype(dtype or np.int64)
                )
        return super().literal(content, dtype)

    def _values(self, operands: tuple[Operand | None, ...]) -> list[Value]:
        given: list[Any] = list(operands)
        while given and given[-1] is None:
            given.pop()
        if _ONLY_VALUES.issuperset(map(type, given)):
            return given
        # The last one, so that `where(mask, x, 0)` takes the type of x.
        dtype = next((each.dtype for each in reversed(given) if isinstance(each, Value)), None)
        values = []
        for operand in given:
            if operand is None:
                raise InvalidGraphError("only trailing operands may be left out")
            if not isinstance(operand, Value):
                _require_fit(operand, dtype)
                operand = self.literal(operand, getattr(operand, "dtype", dtype))
            values.append(operand)
        return values


def _require_fit(number: Any, dtype: np.dtype | None) -> None:
    """NumPy would truncate a fraction without a word."""
    if type(number) in (int, float) and dtype is not None and is_integer(dtype):
        limits = jnp.iinfo(dtype)
        if not limits.min <= number <= limits.max or number % 1:
            raise InvalidGraphError(f"{dtype} cannot hold {number}")


def _hashable(value: Any) -> Any:
    """An attribute in its one canonical form, which makes equal nodes compare equal."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, _SEQUENCES):
        return tuple([each if type(each) is int else _hashable(each) for each in value])
    if isinstance(value, _NUMPY):
        return _hashable(value.tolist())
    if isinstance(value, type):
        return np.dtype(value)
    return dims.simplified(value)
