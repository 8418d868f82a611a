"""Open sizes without an example, for a graph that must be right at every size, 0 and 1 included.

A comparison is answered only if it comes out alike for all inputs that the model accepts, and
otherwise raises `Undecided`. What the model accepts is learnt from its ops:

    MatMul(x[b, n], w[384, 64])      n is 384
    Reshape(x[b, s, 384], [0, 0, -1])   b and s are at least 1, or the -1 would have no value
    Add(x[a], y[b])                  nothing: the result's size is the new atom broadcast(a, b)

Each axis of an input is a variable of its own, whatever it is named. No atom is negative.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from jaxgraph.errors import Error
from jaxgraph.ir import polynomials
from jaxgraph.ir.dims import Dim, Dimensions, SizeOf, _parts, is_open, same
from jaxgraph.ir.polynomials import Polynomial

# No size reaches it, which decides a comparison with the "no end" of a slice or a type's limit.
_OUT_OF_REACH = 2**31 - 1
_LONGEST_EXPRESSION = 64  # atoms, with those nested in them


class Undecided(Error):
    """The answer depends on the sizes."""


def broadcast(*sizes: int) -> int:
    return next((size for size in sizes if size != 1), 1)


class Facts(Dimensions):
    """The variables of one graph, and what is known of them. A body has its own."""

    def __init__(self) -> None:
        super().__init__(())
        self._variables: dict[Hashable, int] = {}
        self._lowest: dict[Polynomial, int] = {}
        self._unsolved: list[Any] = []  # sizes that are zero
        self._names: dict[int, str] = {}
        self._named: dict[str, int] = {}
        self._nominal: dict[Polynomial, Polynomial] | None = None

    def variable(self, key: Hashable, name: str | None = None) -> Any:
        """The same one for the same key. Only `nominally` goes by its `name`."""
        if key not in self._variables:
            self._variables[key] = index = len(self._atoms)
            self._atoms.append(None)
            if name:
                self._names[index] = name
                self._named.setdefault(name, index)
        return self.size(polynomials.of_atom(self._variables[key]))

    def size(self, polynomial: Polynomial) -> Any:
        polynomial = self._substituted(polynomial)
        if polynomials.is_constant(polynomial):
            return polynomials.to_int(polynomial)
        return Dim(self, polynomial, 1)

    def assume_equal(self, a: int, b: int) -> None:
        for size, other in (a, b), (b, a):
            self.assume_at_least(size, max(self.bounds(other)[0], 0))  # type: ignore[arg-type]
        if is_open(zero := a - b):
            self._unsolved.append(zero)
            while any(map(self._eliminate, self._unsolved[::-1])):
                self._unsolved = [each for each in self._unsolved if is_open(each)]

    def assume_at_least(self, size: Any, lowest: int) -> None:
        if not is_open(size) or self.bounds(size)[0] >= lowest:
            return
        key, scale, offset = polynomials.primitive(size.polynomial)
        if scale < 0:
            return
        self._lowest[key] = lowest = -((offset - lowest) // scale)
        for index in key[0][0] if len(key) == 1 and lowest > 0 else ():
            self.assume_at_least(self.size(polynomials.of_atom(index)), 1)
            if (atom := self._atoms[index]) and atom.function in (broadcast, min):
                for operand in atom.operands:
                    self.assume_at_least(self.size(operand), 1)
                own = polynomials.of_atom(index)
                if atom.function is broadcast and index not in self.replaced:
                    simpler = self.broadcast(*map(self.size, atom.operands))
                    self._eliminate(self.size(own) - simpler)

    def bounds(self, size: Any) -> tuple[float, float]:
        return self._bounds(_parts(size)[0])

    def is_positive(self, size: int) -> bool:
        """Whether it is known to be."""
        return self.bounds(size)[0] > 0

    def is_unwieldy(self, size: int) -> bool:
        """Each of a chain of slices, for one, doubles the length of its size's expression."""
        pending, count = [_parts(size)[0]], 0
        while pending and count <= _LONGEST_EXPRESSION:
            for index in (index for atoms, _ in pending.pop() for index in atoms):
                count += 1
                pending += atom.operands if (atom := self._atoms[index]) else ()
        return count > _LONGEST_EXPRESSION

    def vanishes_with(self, size: int, other: int) -> bool:
        """Whether `other` is known to be zero whenever `size` is."""
        if same(size, other) or self.is_positive(size):
            return True
        (atoms, _), *more = _parts(size)[0] or [((), 0)]
        causes = [each for each in atoms if self._bounds(polynomials.of_atom(each))[0] < 1]
        terms = [self._zeroing(factors) for factors, _ in _parts(other)[0]]
        return bool(causes) and not more and all(each.issuperset(causes) for each in terms)

    def quotient(self, dividend: int, divisor: int) -> int:
        """Of a division that the model needs to be exact, by a divisor that it needs to be > 0."""
        self.assume_at_least(divisor, 1)
        p, q = polynomials.cancel(_parts(dividend)[0], _parts(divisor)[0])
        result = self.size(self._quotient(p, q))
        self.assume_equal(result * self.size(q), self.size(p))
        return result

    def minimum(self, *sizes: int) -> int:
        """Of sizes that are not negative."""
        kept = self._members(min, sizes)
        for size in list(kept):
            if any(each is not size and self.bounds(size - each)[0] >= 0 for each in kept):
                kept = [each for each in kept if each is not size]
        return self._joined(min, kept)

    def broadcast(self, *sizes: int) -> int:
        kept = [size for size in self._members(broadcast, sizes) if not same(size, 1)]
        # A size of at least 1 that is cut to another one's is 1 or is that one.
        kept = [
            size
            for size in kept
            if not self.is_positive(size) or not any(self._is_cut_to(size, each) for each in kept)
        ]
        fixed = [size for size in kept if not is_open(size)]
        wide = fixed or [size for size in kept if self.bounds(size)[0] > 1]
        return wide[0] if wide else self._joined(broadcast, kept or [1])

    def name_of(self, size: int) -> str:
        """A text that sizes share if they are equal `nominally`."""
        with self.nominally():
            return self.spell(self.structure(size))

    @contextlib.contextmanager
    def nominally(self) -> Iterator[None]:
        """Here `==` also holds for sizes that are equal if the names of the inputs' axes are true.

        That is for fused ops, which a runtime refuses where their operands disagree.
        """
        before = self._nominal, self.is_structural
        self._nominal, self.is_structural = {}, True
        try:
            yield
        finally:
            self._nominal, self.is_structural = before

    def structure(self, size: Any) -> Polynomial:
        own = _parts(size)[0]
        if self._nominal is None:
            return own
        if own not in self._nominal:
            self._nominal[own] = self._rebuilt(own, self._by_name)
        return self._nominal[own]

    def is_negative(self, size: Dim) -> bool:
        low, high = self.bounds(size)
        if low < 0 <= high:
            raise Undecided(f"whether {size!r} is negative")
        return high < 0

    def is_zero(self, size: Dim) -> bool:
        low, high = self.bounds(size)
        if low <= 0 <= high and not self.is_structural:
            raise Undecided(f"whether {size!r} is zero")
        return False

    def example(self, size: Dim) -> int:
        raise Undecided(f"what {size!r} is")

    pin = example

    def decide(self, test: Callable[[SizeOf], bool]) -> bool:
        return test(int)

    def extent(self, size: Dim) -> Any:
        return size

    def _size(self, polynomial: Polynomial, value: int) -> Any:
        return self.size(polynomial)

    def _quotient(self, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        if not polynomials.is_constant(divisor) and self._bounds(dividend)[0] < 0:
            raise Undecided("the sign of a quotient")
        return super()._quotient(dividend, divisor)

    def _bounds(self, polynomial: Polynomial) -> tuple[float, float]:
        offset = polynomials.to_int(polynomial)
        low: float = offset
        high: float = offset
        if polynomials.is_constant(polynomial):
            return low, high
        if abs(offset) >= _OUT_OF_REACH * max(abs(n) for atoms, n in polynomial if atoms):
            return (1, math.inf) if offset > 0 else (-math.inf, -1)
        for atoms, factor in (term for term in polynomial if term[0]):
            least = factor * math.prod(map(self._least, atoms))
            low, high = (low + least, math.inf) if factor > 0 else (-math.inf, high + least)
        key, scale, _ = polynomials.primitive(polynomial)
        end = self._lowest.get(key, -math.inf) * scale + offset
        return (max(low, end), high) if scale > 0 else (low, min(high, end))

    def _least(self, index: int) -> int:
        own = self._lowest.get(polynomials.of_atom(index), 0)
        if (atom := self._atoms[index]) is None:
            return own
        lows = [max(self._bounds(self._substituted(each))[0], 0) for each in atom.operands]
        if atom.function is not operator.floordiv:
            return max(own, int(min(lows)))
        is_fixed = polynomials.is_constant(atom.operands[1])
        return max(own, int(lows[0] // lows[1]) if is_fixed else 0)

    def _zeroing(self, atoms: Iterable[int]) -> set[int]:
        """The atoms, of which any one that is zero makes the product of these zero."""
        found = set(atoms)
        for atom in filter(None, [self._atoms[index] for index in found]):
            for operand in atom.operands if atom.function in (broadcast, min) else ():
                found |= self._zeroing(operand[0][0]) if len(operand) == 1 else set()
        return found

    def _members(self, function: Callable[..., Any], sizes: Iterable[int]) -> list[int]:
        """The distinct sizes, with the operands of a nested `function` in its place."""
        members = dict[Polynomial, None]()
        for polynomial in (_parts(size)[0] for size in sizes):
            index = polynomials.lone_atom(polynomial)
            atom = None if index is None else self._atoms[index]
            is_nested = atom is not None and atom.function is function
            members |= dict.fromkeys(atom.operands if atom and is_nested else [polynomial])
        return [self.size(each) for each in sorted(members)]

    def _is_cut_to(self, size: int, limit: int) -> bool:
        members = self._members(min, [size])
        return len(members) > 1 and any(same(each, limit) for each in members)

    def _joined(self, function: Callable[..., Any], sizes: list[int]) -> int:
        if len(sizes) == 1:
            return sizes[0]
        return self.size(self._atom(function, *(_parts(size)[0] for size in sizes)))

    def _eliminate(self, zero: Any) -> bool:
        """Replace the youngest atom, so that no size comes to depend on a later node."""
        if not is_open(zero):
            return False
        polynomial = zero.polynomial
        youngest = max(
            (index for atoms, _ in polynomial for index in atoms),
            key=lambda index: (max(self.variables_of(polynomials.of_atom(index))), index),
        )
        (atoms, factor), *more = (term for term in polynomial if youngest in term[0])
        others = tuple(term for term in polynomial if youngest not in term[0])
        solution = polynomials.divide(others, polynomials.of_int(-factor))
        if more or len(atoms) > 1 or solution is None:
            return False
        least = self._least(youngest)
        self.replaced[youngest] = solution
        self.assume_at_least(self.size(solution), least)
        return True

    def _substituted(self, polynomial: Polynomial) -> Polynomial:
        return self._rebuilt(polynomial, self.replaced.get) if self.replaced else polynomial

    def _by_name(self, index: int) -> Polynomial | None:
        """The first variable of its name, or for a name such as `past + new` the sum of those."""
        if (name := self._names.get(index)) is None or index in self.replaced:
            return self.replaced.get(index)
        parts = [self._named.get(part.strip(), -1) for part in name.split("+")]
        parts = [self._named[name]] if -1 in parts else parts
        total = polynomials.total(map(polynomials.of_atom, parts))
        return None if index in self.variables_of(self._substituted(total)) else total

    def _rebuilt(
        self, polynomial: Polynomial, replace: Callable[[int], Polynomial | None]
    ) -> Polynomial:
        def rebuilt(index: int) -> Polynomial:
            if (replacement := replace(index)) is not None:
                return self._rebuilt(replacement, replace)
            if (atom := self._atoms[index]) is None:
                return polynomials.of_atom(index)
            operands = tuple(self._rebuilt(each, replace) for each in atom.operands)
            if operands == atom.operands:
                return polynomials.of_atom(index)
            if atom.function is operator.floordiv and operands[1]:
                return self._substituted(self._quotient(*operands))
            join = self.minimum if atom.function is min else self.broadcast
            return _parts(join(*map(self.size, operands)))[0]

        return polynomials.substitute(polynomial, rebuilt)
