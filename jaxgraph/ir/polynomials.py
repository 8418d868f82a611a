"""Polynomials with whole coefficients, in a form that is equal whenever they are.

    3 x₀² x₁ + 2  is  (((0, 0, 1), 3), ((), 2))

Each term is its atoms, by number, and its coefficient. The term of the highest degree comes first.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterable

Term = tuple[tuple[int, ...], int]
Polynomial = tuple[Term, ...]


def of_int(number: int) -> Polynomial:
    return (((), number),) if number else ()


def to_int(p: Polynomial) -> int:
    """Its constant term."""
    return p[-1][1] if p and not p[-1][0] else 0


def of_atom(index: int) -> Polynomial:
    return (((index,), 1),)


def is_constant(p: Polynomial) -> bool:
    return not p or not p[0][0]


def _collected(terms: Iterable[Term]) -> Polynomial:
    totals: dict[tuple[int, ...], int] = collections.defaultdict(int)
    for atoms, factor in terms:
        totals[atoms] += factor
    return tuple(sorted(((a, n) for a, n in totals.items() if n), key=lambda t: (-len(t[0]), t[0])))


@functools.lru_cache(maxsize=4096)
def add(p: Polynomial, q: Polynomial) -> Polynomial:
    return _collected((*p, *q))


@functools.lru_cache(maxsize=4096)
def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    return _collected((tuple(sorted(a + b)), m * n) for a, m in p for b, n in q)


def divide(p: Polynomial, q: Polynomial) -> Polynomial | None:
    """The quotient, if nothing remains."""
    quotient: Polynomial = ()
    while p:
        atoms = collections.Counter(p[0][0])
        atoms.subtract(q[0][0])
        if min(atoms.values(), default=0) < 0 or p[0][1] % q[0][1]:
            return None
        step = ((tuple(sorted(atoms.elements())), p[0][1] // q[0][1]),)
        quotient, p = add(quotient, step), add(p, multiply(multiply(step, of_int(-1)), q))
    return quotient


def split(p: Polynomial, divisor: int) -> tuple[Polynomial, Polynomial, int]:
    """`whole`, `rest` and `count`, such that `p // divisor` is `whole + rest // count`."""
    whole = _collected((atoms, factor // divisor) for atoms, factor in p)
    rest = [(atoms, factor % divisor) for atoms, factor in p]
    common = math.gcd(divisor, *(factor for atoms, factor in rest if atoms))
    return whole, _collected((atoms, n // common) for atoms, n in rest), divisor // common


@functools.lru_cache(maxsize=4096)
def primitive(p: Polynomial) -> tuple[Polynomial, int, int]:
    """`key`, `scale` and `offset`, such that `p` is `key * scale + offset`."""
    terms = [(atoms, factor) for atoms, factor in p if atoms]
    scale = math.gcd(*(factor for _, factor in terms)) * (1 if terms[0][1] > 0 else -1)
    return tuple((atoms, factor // scale) for atoms, factor in terms), scale, dict(p).get((), 0)


def lone_atom(p: Polynomial) -> int | None:
    """The atom that is all of `p`, if one is."""
    return p[0][0][0] if len(p) == 1 and len(p[0][0]) == p[0][1] == 1 else None


def total(parts: Iterable[Polynomial]) -> Polynomial:
    return functools.reduce(add, parts, ())


def substitute(p: Polynomial, value_of: Callable[[int], Polynomial]) -> Polynomial:
    """With a polynomial in place of each atom."""
    return total(functools.reduce(multiply, map(value_of, atoms), of_int(n)) for atoms, n in p)


def cancel(p: Polynomial, q: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Both without the factors that all of their terms share."""
    terms = (*p, *q)
    atoms = functools.reduce(operator.and_, (collections.Counter(each) for each, _ in terms))
    common = ((tuple(sorted(atoms.elements())), math.gcd(*(n for _, n in terms))),)
    return divide(p, common) or (), divide(q, common) or ()
