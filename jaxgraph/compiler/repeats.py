"""Finds the layers that a graph repeats, from its structure alone.

The nodes are put in an order in which each layer is one stretch, and spelled as a text with a
letter for each kind of node. Cutting before each occurrence of the right letter gives equal words:

    e m n q a o n q a o n q a o h   ->   e m | n q a o | n q a o | n q a o | h

Any cut of a topological order computes the same, so a poor choice here costs only time.
"""

from __future__ import annotations

import collections
import itertools
import math
import statistics
import sys
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxgraph.ir.graph import Graph, Node
from jaxgraph.ops.registry import OPS

# Work is counted in bytes read and written, of which a CPU moves about ten megabytes in 1 ms.
_NODE_WORK = 64 << 10  # what even the smallest node costs
_PRODUCT_WORK = 1 << 20  # and the smallest product, which wakes the threads
_TERMS_PER_BYTE = 16  # of a product, in the same time
LEAST_WORK = 8 << 20  # of a piece, to which its call adds 0.04 ms
EXECUTABLE_COST = 8  # the nodes that take as long to compile as an empty executable
_ROUNDS = 10  # each of which may read the whole text again
_FEWEST_READERS = 3  # of a value that the layers share

_Span = tuple[int, int]


def pieces_of(graph: Graph) -> list[list[Node]]:
    """All nodes but the constants, producers first, cut so that many pieces are alike."""
    nodes = [node for node in graph if not node.is_constant]
    letters: dict[Hashable, str] = {}
    letter_of = {
        node: letters.setdefault(_kind(node), chr(len(letters) % sys.maxunicode)) for node in nodes
    }
    order = _by_layer(nodes, letter_of)
    cuts = _Text(order, "".join(map(letter_of.__getitem__, order))).cuts()
    return [order[start:stop] for start, stop in itertools.pairwise(cuts)]


def operation_of(node: Node) -> Hashable:
    """The op and its attributes. Their text tells apart those that compare equal, as ±0.0 do."""
    if node.op == "custom":
        return node.attrs["function"].content
    return node.op, *node.attrs.values(), repr(node.attrs)


def _kind(node: Node) -> Hashable:
    return operation_of(node), *[(value.type.dtype, value.type.shape) for value in node.inputs]


def _work(node: Node) -> int:
    """What is no product is mostly fused, and so reads nothing from memory."""
    if not OPS[node.op].product:
        return _NODE_WORK + sum(value.type.nbytes for value in node.outputs)
    rows = sum(math.prod(value.shape[:-1]) for value in node.outputs)
    terms = rows * max((x.type.size for x in node.inputs if x.constant), default=0)
    return _PRODUCT_WORK + sum(x.type.nbytes for x in node.inputs) + terms // _TERMS_PER_BYTE


def _by_layer(nodes: list[Node], letter_of: dict[Node, str]) -> list[Node]:
    """An order in which each layer's nodes are together.

    What all layers read, such as a mask, precedes them. What the deepest result needs comes just
    before its first reader. The rest, such as a layer's new KV cache, follows its last operand.
    """
    operands = {node: [x for x in node.producers if not x.is_constant] for node in nodes}
    depth = _depths(operands)
    by_depth = sorted(nodes, key=depth.__getitem__)
    shared = [node for node in by_depth if _is_shared(node, letter_of, depth)]
    # A mask may be deeper than the first layer, which would then get an order of its own.
    own_depth = _depths(operands, set(shared))
    entered, place = set[Node](), dict[Node, int]()

    def ancestors_first(roots: Sequence[Node]) -> Iterator[Node]:
        """Those that have no place yet. The deepest operand comes first, and side branches last."""
        stack = [*reversed(roots)]
        while stack:
            if (node := stack[-1]) not in entered:
                entered.add(node)
                stack += sorted(operands[node], key=own_depth.__getitem__)
            elif stack.pop() not in place:
                yield node

    for node in ancestors_first([*shared, *by_depth[-1:]]):
        place[node] = len(place)
    for node in ancestors_first(by_depth[::-1]):
        place[node] = max(map(place.__getitem__, operands[node]), default=-1)
    return sorted(place, key=place.__getitem__)


def _depths(operands: Mapping[Node, list[Node]], tops: Container[Node] = ()) -> dict[Node, int]:
    """The longest way to each node from the inputs, or from one of `tops`."""
    depth: dict[Node, int] = {}
    for node, own in operands.items():
        depth[node] = 0 if node in tops else 1 + max(map(depth.__getitem__, own), default=0)
    return depth


def _is_shared(node: Node, letter_of: Mapping[Node, str], depth: Mapping[Node, int]) -> bool:
    """Whether nodes of one kind read it at several depths. Q, K and V read theirs at one."""
    users = [user for value in node.outputs for user, _ in value.uses if user in depth]
    if len(users) < _FEWEST_READERS:
        return False
    places = {(letter_of[user], depth[user]) for user in users}
    return max(collections.Counter(letter for letter, _ in places).values()) >= _FEWEST_READERS


class _Choice(NamedTuple):
    """A way to cut a stretch: the spans whose word comes more than once, and the others."""

    repeats: list[_Span]
    gaps: list[_Span]
    # First the nodes that need no compiling. Then few calls, and few bytes across the cuts.
    merit: tuple[int, int, int]


class _Text:
    """The nodes in order, as letters. A position lies before the node of that index."""

    def __init__(self, order: Sequence[Node], letters: str) -> None:
        self._letters, position = letters, {node: i for i, node in enumerate(order)}
        changes = [0] * (len(order) + 1)
        for i, node in enumerate(order):
            for value in node.outputs:
                last = max((position.get(user, len(order)) for user, _ in value.uses), default=i)
                changes[i] += value.type.nbytes
                changes[last] -= value.type.nbytes
        self._work_before = [0, *itertools.accumulate(map(_work, order))]
        self._live_bytes = [0, *itertools.accumulate(changes)]

    def cuts(self) -> list[int]:
        """With both ends. What one letter leaves may repeat too, as in a ResNet's next stage."""
        cuts, stretches = {0, len(self._letters)}, [(0, len(self._letters))]
        for _ in range(_ROUNDS):
            found = (max(self._choices(x), key=lambda c: c.merit, default=None) for x in stretches)
            gainful = [choice for choice in found if choice and choice.merit[0] > 0]
            cuts.update(end for choice in gainful for span in choice.repeats for end in span)
            stretches = [gap for choice in gainful for gap in choice.gaps]
        return sorted(cuts)

    def _choices(self, stretch: _Span) -> Iterator[_Choice]:
        occurrences, work = collections.defaultdict(list), self._work_before
        for i in range(*stretch):
            occurrences[self._letters[i]].append(i)
        for each in (each for each in occurrences.values() if len(each) > 1):
            # Small layers are called several at once. Of a few counts, one may leave none over.
            between = statistics.median_low(work[b] - work[a] for a, b in itertools.pairwise(each))
            fewest = max(math.ceil(LEAST_WORK / between), 1)
            for stride in range(fewest, min(fewest * 3 // 2 + 2, len(each))):
                choice = self._choice(each[::stride], stretch)
                if sum(work[b] - work[a] - LEAST_WORK for a, b in choice.repeats) >= 0:
                    yield choice

    def _choice(self, cuts: list[int], stretch: _Span) -> _Choice:
        start, stop = stretch
        last = min(2 * cuts[-1] - cuts[-2], stop)  # no letter marks the last layer's end
        words = {(a, b): self._letters[a:b] for a, b in itertools.pairwise([*cuts, last])}
        counts = {word: n for word, n in collections.Counter(words.values()).items() if n > 1}
        repeats = [span for span, word in words.items() if word in counts]
        ends = [start, *itertools.chain.from_iterable(repeats), stop]
        gaps = [(a, b) for a, b in zip(ends[::2], ends[1::2], strict=True) if a < b]
        saving = sum(len(word) * (count - 1) for word, count in counts.items())
        saving -= EXECUTABLE_COST * (len(counts) + len(gaps) - 1)
        crossing = sum(self._live_bytes[a] for a, _ in repeats)
        return _Choice(repeats, gaps, (saving, -len(repeats), -crossing))
