"""What is known before a run: literals, which rules may read, and weights, which they may not.

Constants are equal when their digests are. A digest is built from the operands' digests, so
comparing two recipes never walks them, and a recipe has the same digest in every signature.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxgraph.ir.types import TensorType, swaps_last_axes


@functools.lru_cache(maxsize=4096)
def _heading(kind: str, dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    return f"{kind}\0{TensorType(dtype, shape)}\0".encode()


class Constant:
    __slots__ = ("digest", "type")

    def __init__(self, type: TensorType, identity: bytes) -> None:
        self.type = type
        content = _heading(self.__class__.__name__, type.dtype, type.shape) + identity
        self.digest = hashlib.blake2b(content, digest_size=16).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


class Literal(Constant):
    """A scalar, a shape or an index table. It is compiled into the program."""

    __slots__ = ("array",)

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(TensorType.of(array), array.tobytes())
        self.array = array

    def __repr__(self) -> str:
        shown = ", ".join(map(str, self.array.flat[:6]))
        return shown + (", ..." if self.array.size > 6 else "")


class Initializer(Constant):
    """A weight as the model stores it. Its name is unique in the model.

    The content of `array` never changes, but the memory and the strides behind it may.
    """

    __slots__ = ("array", "name")

    def __init__(self, name: str, array: np.ndarray) -> None:
        super().__init__(TensorType.of(array), ascii(name).encode())
        self.name, self.array = name, array

    def __repr__(self) -> str:
        return repr(self.name)


class Recipe(Constant):
    """One result of an op over other constants: a folded, merged or re-laid weight.

    `name` is that of the first initializer behind it, or empty when there are only literals.
    """

    __slots__ = ("attrs", "index", "name", "op", "operands")

    def __init__(
        self,
        op: str,
        attrs: Mapping[str, Any],
        operands: Sequence[Constant],
        type: TensorType,
        index: int = 0,
    ) -> None:
        call = ascii((op, sorted(attrs.items()), index)).encode()
        super().__init__(type, b"\0".join([call, *[operand.digest for operand in operands]]))
        self.op, self.attrs, self.operands, self.index = op, attrs, tuple(operands), index
        self.name: str = next(filter(None, map(weight_name, operands)), "")

    def __repr__(self) -> str:
        return f"{self.op} of {self.name!r}" if self.name else self.op


def weight_name(constant: Constant) -> str:
    return constant.name if isinstance(constant, Initializer | Recipe) else ""


def before_swap(constant: Constant | None) -> Constant | None:
    """The constant that this one is with its last two axes swapped, if it is made so."""
    if not (isinstance(constant, Recipe) and constant.op == "transpose"):
        return None
    return constant.operands[0] if swaps_last_axes(constant.attrs["perm"]) else None
