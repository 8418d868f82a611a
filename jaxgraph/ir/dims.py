"""Sizes that change from call to call.

A `Dim` is an expression over the open dimensions, with its value in the call at hand. It stands
wherever an `int` would, and whatever is learnt from that value is recorded, so that the graph is
only used for sizes that would have led to the same one:

    n + 2, n // 2     are Dims
    n < 512           is True or False, and records a *guard*
    int(n), range(n)  *pin* the dimension: the graph serves only its present size

Code that knows nothing of Dims is therefore slow at worst. Annotations call a Dim an `int`.
Every such question goes to the Dim's `Dimensions`. Those in `facts.py` have no call at hand.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.ir import polynomials
from jaxgraph.ir.polynomials import Polynomial

SMALLEST_OPEN = 2  # 0 and 1 are never open, since they change what broadcasts and what is empty
_SMALL_OFFSET = 8  # such as a convolution takes off a length

SizeOf = Callable[[Any], int]  # gives a size, or its polynomial, its value in one call


class Pin(NamedTuple):
    node: str
    reason: str


class _Atom(NamedTuple):
    """A factor that is no polynomial, such as a quotient."""

    function: Callable[..., Any]
    operands: tuple[Polynomial, ...]


class Dimensions:
    """The variables of one import, and the guards on them."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = tuple(sizes)
        self.pins: dict[int, Pin] = {}
        self.cause = Pin("", "")  # what a pin would be blamed on now
        self.is_structural = False
        self.differences: list[Polynomial] | None = None  # the padded sizes that subtract
        self._atoms: list[_Atom | None] = [None] * len(sizes)  # the variables come first
        self._numbers: dict[_Atom, int] = {}
        self._own = own = [polynomials.of_atom(index) for index in range(len(sizes))]
        self.replaced: dict[int, Polynomial] = {}  # variables that are known to equal another size
        self.variables: list[Any] = [Dim(self, *each) for each in zip(own, sizes, strict=True)]
        self._ranges: dict[Polynomial, tuple[float, float]] = dict.fromkeys(
            own, (SMALLEST_OPEN, math.inf)
        )
        self._decisions: list[tuple[Callable[[SizeOf], bool], bool]] = []
        self._excluded: dict[tuple[Polynomial, int], None] = {}

    @property
    def free(self) -> list[int]:
        """The variables that are neither pinned nor decided by the others."""
        return [index for index in range(len(self.sizes)) if index not in self.replaced]

    @property
    def guards(self) -> Guards:
        ranges = [(each, low, high) for each, (low, high) in self._ranges.items()]
        return Guards(tuple(ranges), tuple(self._excluded), tuple(self._decisions))

    def at(self, sizes: Sequence[int]) -> SizeOf:
        values = dict(enumerate(sizes))
        known = dict(zip(self._own, sizes, strict=True))

        def size_of(size: Any) -> int:
            if type(size) is Dim:
                size = size._polynomial
            if type(size) is tuple and size not in known:
                known[size] = self.evaluate(size, values)
            return known[size] if type(size) is tuple else size

        return size_of

    def decide(self, test: Callable[[SizeOf], bool]) -> bool:
        """The test's outcome for the sizes at hand, which becomes a guard."""
        self._decisions.append((test, outcome := test(self.at(self.sizes))))
        return outcome

    def example(self, size: Dim) -> int:
        return size.value

    def is_negative(self, size: Dim) -> bool:
        self._require(size.polynomial, *((-math.inf, -1) if size.value < 0 else (0, math.inf)))
        return size.value < 0

    def is_zero(self, size: Dim) -> bool:
        if size.value:
            self._exclude_zero(size.polynomial)
        else:
            self._require(size.polynomial, 0, 0)
        return not size.value

    def pin(self, size: Dim) -> int:
        for index in sorted(variables_in(size)):
            self.pins.setdefault(index, self.cause)
            equal(self.variables[index], self.sizes[index])
        return size.value

    def structure(self, size: Any) -> Polynomial:
        """What `==` and `hash` go by while sizes compare `structurally`."""
        return _parts(size)[0]

    def extent(self, size: Dim) -> int:
        if self._ranges.get(size.polynomial, (0,))[0] < SMALLEST_OPEN and size < SMALLEST_OPEN:
            equal(size, size.value)
            return size.value
        return simplified(size)

    def broadcast(self, a: int, b: int) -> int:
        """Of two sizes that are not 1, one of them open."""
        if not (same(a, b) or equal(a, b)):
            raise ValueError(f"the sizes {a} and {b} do not broadcast")
        return simplified(b if is_open(a) and not is_open(b) else a)

    def pin_of(self, variable: int) -> Pin | None:
        """Why the variable has only one size, if it has."""
        if is_open(self.variables[variable]):
            return None
        others = self.variables_of(self.replaced[variable])
        return self.pins.get(variable) or next(filter(None, map(self.pin_of, others)), None)

    def atom(self, index: int) -> _Atom | None:
        """None for a variable."""
        return self._atoms[index]

    def range_of(self, variable: int) -> tuple[float, float]:
        return self._ranges[polynomials.of_atom(variable)]

    @contextlib.contextmanager
    def structurally(self) -> Iterator[None]:
        """For code that may take two sizes to differ unless they are the same expression.

        Here `==` and `hash` record nothing, so a size that happens to equal another costs nothing.
        """
        before, self.is_structural = self.is_structural, True
        try:
            yield
        finally:
            self.is_structural = before

    def evaluate(self, polynomial: Polynomial, values: dict[int, Any]) -> Any:
        """`values` has each variable as an int, an array or a Dim, and gains the other atoms."""
        total = 0
        for atoms, term in polynomial:
            for index in atoms:
                if index not in values:
                    function, operands = self._atoms[index]  # type: ignore[misc]
                    values[index] = function(*(self.evaluate(each, values) for each in operands))
                term = term * values[index]
            total = total + term
        return total

    def variables_of(self, polynomial: Polynomial) -> set[int]:
        found = set[int]()
        for index in {index for atoms, _ in polynomial for index in atoms}:
            atom = self._atoms[index]
            found.update(*map(self.variables_of, atom.operands) if atom else [[index]])
        return found

    def subtracts(self, polynomial: Polynomial) -> bool:
        """Whether it has a negative term, so that it may be far smaller than its variables."""
        atoms = (self._atoms[index] for indices, _ in polynomial for index in indices)
        operands = (each for atom in atoms if atom for each in atom.operands)
        is_own = any(factor < (0 if indices else -_SMALL_OFFSET) for indices, factor in polynomial)
        return is_own or any(map(self.subtracts, operands))

    def spell(self, polynomial: Polynomial) -> str:
        def name(index: int) -> str:
            if (atom := self._atoms[index]) is None:
                return f"d{index}"
            return f"{atom.function.__name__}({', '.join(map(self.spell, atom.operands))})"

        terms = ([*[str(n)] * (n != 1 or not atoms), *map(name, atoms)] for atoms, n in polynomial)
        return "+".join(map("*".join, terms)).replace("+-", "-") or "0"

    def _size(self, polynomial: Polynomial, value: int) -> Any:
        return value if polynomials.is_constant(polynomial) else Dim(self, polynomial, value)

    def _atom(self, function: Callable[..., Any], *operands: Polynomial) -> Polynomial:
        atom = _Atom(function, operands)
        if atom not in self._numbers:
            self._numbers[atom] = len(self._atoms)
            self._atoms.append(atom)
        return polynomials.of_atom(self._numbers[atom])

    def _quotient(self, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        """Rounded down, for a positive divisor, and in one form however it came about."""
        if (exact := polynomials.divide(dividend, divisor)) is not None:
            return exact
        if not polynomials.is_constant(divisor):
            return self._atom(operator.floordiv, dividend, divisor)
        whole, rest, count = polynomials.split(dividend, divisor[0][1])
        if polynomials.is_constant(rest):
            return whole
        (atoms, factor), *others = rest
        inner = self._atoms[atoms[0]] if len(atoms) == factor == 1 else None
        is_nested = inner is not None and inner.function is operator.floordiv
        if inner and is_nested and polynomials.is_constant(tuple(others)):
            # (a // b + c) // d is (a + b c) // (b d), which a chain of strides would hide.
            a, b = inner.operands
            shifted = polynomials.add(a, polynomials.multiply(b, tuple(others)))
            part = self._quotient(shifted, polynomials.multiply(b, polynomials.of_int(count)))
        else:
            part = self._atom(operator.floordiv, rest, polynomials.of_int(count))
        return polynomials.add(whole, part)

    def _substituted(self, polynomial: Polynomial) -> Polynomial:
        stale = self.variables_of(polynomial)
        if self.replaced.keys().isdisjoint(stale):
            return polynomial
        values = {}
        for index in stale:
            own = (
                self._substituted(self.replaced[index])
                if index in self.replaced
                else polynomials.of_atom(index)
            )
            values[index] = self._size(own, self.sizes[index])
        return _parts(self.evaluate(polynomial, values))[0]

    def _require(self, polynomial: Polynomial, low: float, high: float) -> None:
        """Guard `low <= polynomial <= high`."""
        key, scale, offset = polynomials.primitive(polynomial)
        ends = [end * scale if math.isinf(end) else end - offset for end in (low, high)]
        low, high = ends if scale > 0 else ends[::-1]
        low = low if math.isinf(low) else -(-low // scale)
        high = high if math.isinf(high) else high // scale
        before = self._ranges.get(key, (-math.inf, math.inf))
        low, high = self._ranges[key] = max(low, before[0]), min(high, before[1])
        if low == high:
            self._solve(polynomials.add(key, polynomials.of_int(-int(low))))

    def _exclude_zero(self, polynomial: Polynomial) -> None:
        key, scale, offset = polynomials.primitive(polynomial)
        low, high = self._ranges.get(key, (-math.inf, math.inf))
        if offset % scale == 0 and low <= -offset // scale <= high:
            self._excluded[key, -offset // scale] = None

    def _solve(self, zero: Polynomial) -> None:
        """Replace the last variable that the equation gives in terms of the others."""
        for term in sorted(zero, reverse=True):
            (atoms, factor), others = term, tuple(each for each in zero if each != term)
            is_lone = len(atoms) == abs(factor) == 1 and atoms[0] < len(self.sizes)
            if is_lone and atoms[0] not in self.variables_of(others):
                if polynomials.is_constant(others):
                    reason = f"it needs the size {self.sizes[atoms[0]]}"
                    self.pins.setdefault(atoms[0], Pin(self.cause.node, reason))
                self.replaced[atoms[0]] = polynomials.multiply(others, polynomials.of_int(-factor))
                return


class Guards(NamedTuple):
    ranges: tuple[tuple[Polynomial, float, float], ...]
    excluded: tuple[tuple[Polynomial, int], ...]
    decisions: tuple[tuple[Callable[[SizeOf], bool], bool], ...]

    def hold(self, size_of: SizeOf) -> bool:
        # In the order of their making, so that a divisor is seen to be positive before it divides.
        return (
            all(low <= size_of(each) <= high for each, low, high in self.ranges)
            and all(size_of(each) != number for each, number in self.excluded)
            and all(test(size_of) == outcome for test, outcome in self.decisions)
        )


def _binary(method: Callable[[Any, Any], Any], plain: Callable[[Any, Any], Any]) -> Any:
    """With anything but a whole number, such as a float or an array, a Dim is pinned."""

    def apply(a: Any, b: Any) -> Any:
        a, b = simplified(a), simplified(b)
        if type(a) is not Dim and type(b) is not Dim:
            return plain(a, b)
        if isinstance(a, _WHOLE) and isinstance(b, _WHOLE):
            return method(a, b)
        if not isinstance(b if type(a) is Dim else a, numbers.Number | np.ndarray | np.generic):
            return NotImplemented
        return plain(*(int(each) if type(each) is Dim else each for each in (a, b)))

    return apply


def _both_ways(method: Callable[[Any, Any], Any], plain: Callable[[Any, Any], Any]) -> Any:
    apply = _binary(method, plain)
    return apply, lambda a, b: apply(b, a)


def _parts(size: Any) -> tuple[Polynomial, int]:
    if type(size) is Dim:
        return size.polynomial, size.value
    return polynomials.of_int(int(size)), int(size)


def _owner(*sizes: Any) -> Dimensions:
    return next(size.dimensions for size in sizes if type(size) is Dim)


def _add(a: Any, b: Any) -> Any:
    (p, x), (q, y) = _parts(a), _parts(b)
    return _owner(a, b)._size(polynomials.add(p, q), x + y)


def _multiply(a: Any, b: Any) -> Any:
    (p, x), (q, y) = _parts(a), _parts(b)
    return _owner(a, b)._size(polynomials.multiply(p, q), x * y)


def _floor_divide(a: Any, b: Any) -> Any:
    if b <= 0:
        return -a // -b if b < 0 else value_of(a) // 0
    (p, x), (q, y), owner = _parts(a), _parts(b), _owner(a, b)
    return owner._size(owner._quotient(p, q), x // y)


def _at_least(a: Any, b: Any) -> bool:
    if type(difference := simplified(a - b)) is not Dim:
        return difference >= 0
    return not difference.dimensions.is_negative(difference)


def equal(a: Any, b: Any) -> bool:
    """`a == b` with its guard, even where Dims compare `structurally`."""
    if type(difference := simplified(a - b)) is not Dim:
        return difference == 0
    return difference.dimensions.is_zero(difference)


def _equal_or_alike(a: Any, b: Any) -> bool:
    owner = _owner(a, b)
    return owner.structure(a) == owner.structure(b) if owner.is_structural else equal(a, b)


def _pinned(plain: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: plain(int(a), int(b))


class Dim:
    """It is no subclass of `int`, which `range` and NumPy would read without pinning it."""

    __slots__ = ("_polynomial", "_replacements", "dimensions", "value")
    __array_ufunc__ = None  # so that an array leaves its operators to ours

    def __init__(self, dimensions: Dimensions, polynomial: Polynomial, value: int) -> None:
        self.dimensions, self._polynomial, self.value = dimensions, polynomial, value
        self._replacements = len(dimensions.replaced)

    @property
    def polynomial(self) -> Polynomial:
        """In the variables that are free by now."""
        if self._replacements != (count := len(self.dimensions.replaced)):
            self._polynomial = self.dimensions._substituted(self._polynomial)
            self._replacements = count
        return self._polynomial

    __add__, __radd__ = _both_ways(_add, operator.add)
    __sub__, __rsub__ = _both_ways(lambda a, b: a + b * -1, operator.sub)
    __mul__, __rmul__ = _both_ways(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _both_ways(lambda a, b: a - a // b * b, operator.mod)
    __truediv__, __rtruediv__ = _both_ways(_pinned(operator.truediv), operator.truediv)
    __pow__, __rpow__ = _both_ways(_pinned(operator.pow), operator.pow)
    __ge__, __le__ = _both_ways(_at_least, operator.ge)
    __lt__, __gt__ = _both_ways(lambda a, b: not _at_least(a, b), operator.lt)
    __eq__ = _binary(_equal_or_alike, operator.eq)
    __ne__ = _binary(lambda a, b: not operator.eq(a, b), operator.ne)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __index__(self) -> int:
        return self.dimensions.pin(self) if is_open(self) else simplified(self)

    def __hash__(self) -> int:
        is_free = self.dimensions.is_structural and is_open(self)
        return hash(self.dimensions.structure(self) if is_free else int(self))

    def __repr__(self) -> str:
        return self.dimensions.spell(self.polynomial)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


_WHOLE = (int, Dim, np.integer)


def simplified(size: Any) -> Any:
    """A Dim that has become a constant as that `int`; anything else as it is."""
    if type(size) is not Dim:
        return size
    polynomial = size.polynomial
    return polynomials.to_int(polynomial) if polynomials.is_constant(polynomial) else size


def is_open(size: Any) -> bool:
    return type(simplified(size)) is Dim


def open_polynomial(size: Any) -> Polynomial | None:
    return size.polynomial if is_open(size) else None


def variables_in(size: Any) -> set[int]:
    return size.dimensions.variables_of(size.polynomial) if is_open(size) else set()


def value_of(size: Any) -> int:
    """The size in the call at hand, without a guard. Nothing may be decided by it."""
    return size.dimensions.example(size) if type(size) is Dim else size


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or tuples of them, are known to be equal. It records no guard."""
    if type(a) is int and type(b) is int:
        return a == b
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    return _parts(a)[0] == _parts(b)[0]


def minimum(a: int, b: int) -> int:
    """Of equal sizes it gives the open one, so that its guard also holds on one side of the tie."""
    return min(a, b) if is_open(a) else min(b, a)


def maximum(a: int, b: int) -> int:
    return max(a, b) if is_open(a) else max(b, a)


def as_extent(size: Any) -> int:
    """A size for a shape, in which 0 and 1 are never open."""
    return size.dimensions.extent(size) if is_open(size) else simplified(size)


def broadcast_extent(a: int, b: int) -> int:
    a, b = as_extent(a), as_extent(b)
    if same(a, 1) or same(b, 1):
        return b if same(a, 1) else a
    if is_open(a) or is_open(b):
        return _owner(a, b).broadcast(a, b)
    if a != b:
        raise ValueError(f"the sizes {a} and {b} do not broadcast")
    return a


def broadcast_shapes(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(a), len(b))
    return tuple(map(broadcast_extent, *((1,) * (rank - len(x)) + tuple(x) for x in (a, b))))


def call(function: Callable[..., int], *sizes: int) -> int:
    """`function(*sizes)` as a size, for what is no polynomial, such as a product with a float."""

    def apply(*arguments: Any) -> Any:
        if any(isinstance(each, np.ndarray) for each in arguments):
            return np.vectorize(function, [np.int64])(*arguments)
        value = int(function(*map(value_of, arguments)))
        if not any(map(is_open, arguments)):
            return value
        owner = _owner(*arguments)
        return Dim(owner, owner._atom(apply, *(_parts(each)[0] for each in arguments)), value)

    return apply(*sizes)


def map_sizes(function: Callable[[Any], Any], item: Any) -> Any:
    """An attribute or a shape, with the function applied to each Dim in it."""
    if isinstance(item, tuple):
        return tuple([map_sizes(function, each) for each in item])
    return function(item) if type(item) is Dim else item


def dims_in(items: Iterable[Any]) -> Iterator[Any]:
    """The Dims among attributes or sizes, pinned ones too."""
    for item in items:
        if type(item) is Dim:
            yield item
        elif isinstance(item, tuple | list):
            yield from dims_in(item)
