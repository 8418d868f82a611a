"""Folds what repeats across a model's layers into one row with a count."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

_T = TypeVar("_T")
_NUMBER = re.compile(r"(\d+)")


def pattern(name: str) -> tuple[str, ...]:
    """The same for names that differ only in their numbers."""
    return tuple(_NUMBER.split(name)[::2])


def merged(names: Sequence[str]) -> str:
    """`layer.*/dense` of `layer.0/dense` and `layer.1/dense`, which have one pattern."""
    parts = zip(*map(_NUMBER.split, names), strict=True)
    return "".join(each[0] if len(set(each)) == 1 else "*" for each in parts)


def label(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{merged(names)} (x{len(names)})"


def grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    """In the order in which the groups begin."""
    groups: dict[Hashable, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def folded(rows: Iterable[tuple[str, _T]]) -> list[tuple[str, _T]]:
    """Names with a fact each. Those with one pattern and the same fact become one."""
    groups = grouped(rows, lambda row: (pattern(row[0]), row[1]))
    return [(label([name for name, _ in group]), group[0][1]) for group in groups]
