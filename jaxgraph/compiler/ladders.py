"""Which bucket a size falls into."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.errors import Error
from jaxgraph.ir.dims import SMALLEST_OPEN

Capacities = tuple[tuple[str, tuple[int, ...]], ...]  # by the name of a dimension

_LARGEST = 2**63 - 1  # a deciding value may be any int64


def _steps(octaves: range, count: int) -> tuple[int, ...]:
    return tuple(2**k + 2**k * i // count for k in octaves for i in range(count))


# A small bucket's padding costs less than another compilation, and a large one's more.
FOR_SIZES = (8, *_steps(range(4, 8), 2), *_steps(range(8, 62), 4))  # 8 16 24 32 48 … 256 320 384 …
# A few more tokens cost little beside reading the weights, but a few more examples do not.
FOR_BATCHES = (2, 4, 6, 8, 12, *FOR_SIZES[1:])
# A cache passes through every size, and a compilation costs as much as hundreds of steps.
FOR_CACHES = (64, 128, 256, *_steps(range(9, 62), 2))  # … 512 768 1024 1536 …
OCTAVES = _steps(range(2, 62), 1)  # for when there are many buckets


class Ladder(NamedTuple):
    """Beyond the last of the user's `capacities`, the default ones go on."""

    capacities: tuple[int, ...] = ()
    sizes: range | None = None  # the only ones that a program takes
    default: tuple[int, ...] = FOR_SIZES

    def bucket(self, size: int) -> range:
        """The sizes that share this one's program. The last is its capacity."""
        is_own = bool(self.capacities) and size <= self.capacities[-1]
        rungs = self.capacities if is_own else self.default
        i = bisect.bisect_left(rungs, size)
        below = max(rungs[i - 1] if i else 0, 0 if is_own else max(self.capacities, default=0))
        first, last = max(below + 1, SMALLEST_OPEN), rungs[i] if i < len(rungs) else _LARGEST
        if self.sizes is not None:
            first, last = max(first, self.sizes[0]), min(last, self.sizes[-1])
        return range(first, last + 1)

    def buckets(self) -> list[range]:
        """The `sizes`, parted by their buckets. 0 and 1 each have their own."""
        parts, sizes = [], self.sizes or range(0)
        while sizes:
            last = self.bucket(sizes[0])[-1] if sizes[0] >= SMALLEST_OPEN else sizes[0]
            count = bisect.bisect_right(sizes, last)
            parts.append(sizes[:count])
            sizes = sizes[count:]
        return parts

    def rungs(self) -> tuple[int, ...]:
        """The capacities, as far as they are known before a call."""
        firsts = (part[0] for part in self.buckets() if part[0] >= SMALLEST_OPEN)
        return tuple(self.bucket(size)[-1] for size in firsts) or self.capacities

    def takes(self, size: int) -> bool:
        return self.sizes is None or size in self.sizes

    def __str__(self) -> str:
        return "any size" if self.sizes is None else repr(self.sizes)


def checked_capacities(buckets: Any) -> Capacities | None:
    """The option `buckets`, with None for False."""
    if buckets is None or isinstance(buckets, bool):
        return None if buckets is False else ()
    if not isinstance(buckets, Mapping):
        raise Error(f"buckets must map dimensions to capacities, or be False, not {buckets!r}")
    checked = []
    for name, given in buckets.items():
        sizes = list(given) if isinstance(given, Iterable) else []
        if not sizes or not all(isinstance(n, int | np.integer) and 0 < n < 2**31 for n in sizes):
            raise Error(f"the buckets of {name!r} must be a list of sizes from 1 up, not {given!r}")
        checked.append((name, tuple(sorted(set(map(int, sizes))))))
    return tuple(checked)
