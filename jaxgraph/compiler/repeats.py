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
from collections.abc import Hashable, Iterable, Iterator, Sequence

from jaxgraph.ir.graph import Graph, Node
from jaxgraph.ops.registry import OPS

# Work is counted in bytes read and written, of which a CPU moves about ten megabytes in 1 ms.
_NODE_WORK = 64 << 10  # what even the smallest node costs
_PRODUCT_WORK = 1 << 20  # and the smallest product, which wakes the threads
_TERMS_PER_BYTE = 16  # of a product, in the same time
LEAST_WORK = 24 << 20  # of a piece, to which its call adds 0.1 ms
LEAST_SAVING = 24  # nodes, which take as long to compile as two more executables do
_FEWEST_READERS = 3  # of a value that the layers share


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


def _kind(node: Node) -> Hashable:
    types = [(value.type.dtype, value.type.shape) for value in node.inputs]
    return node.op, *node.attrs.values(), *types


def _work(node: Node) -> int:
    """What is no product is mostly fused, and so reads nothing from memory."""
    result = node.outputs[0].type
    if not OPS[node.op].product:
        return _NODE_WORK + result.nbytes
    rows = math.prod(result.shape[:-1])
    terms = rows * max((x.type.size for x in node.inputs if x.constant), default=0)
    return _PRODUCT_WORK + sum(x.type.nbytes for x in node.inputs) + terms // _TERMS_PER_BYTE


def _by_layer(nodes: list[Node], letter_of: dict[Node, str]) -> list[Node]:
    """An order in which each layer's nodes are together.

    What all layers read, such as a mask, precedes them. What the deepest result needs comes just
    before its first reader. The rest, such as a layer's new KV cache, follows its last operand.
    """
    operands = {node: [x for x in node.producers if not x.is_constant] for node in nodes}
    depth: dict[Node, int] = {}
    for node in nodes:
        depth[node] = 1 + max(map(depth.__getitem__, operands[node]), default=0)

    def is_shared(node: Node) -> bool:
        uses = [user for value in node.outputs for user, _ in value.uses if user in depth]
        if len(uses) < _FEWEST_READERS:
            return False
        places = {(letter_of[user], depth[user]) for user in uses}
        return max(collections.Counter(x for x, _ in places).values()) >= _FEWEST_READERS

    def ancestors_first(roots: Iterable[Node]) -> Iterator[Node]:
        """Those that have no place yet. The deepest operand comes first, and side branches last."""
        stack = list(roots)[::-1]
        while stack:
            if (node := stack[-1]) not in entered:
                entered.add(node)
                stack += sorted(operands[node][::-1], key=depth.__getitem__)
            elif stack.pop() not in place:
                yield node

    entered, place = set[Node](), dict[Node, int]()
    by_depth = sorted(nodes, key=depth.__getitem__)
    for node in ancestors_first([*filter(is_shared, by_depth), *by_depth[-1:]]):
        place[node] = len(place)
    for node in ancestors_first(reversed(by_depth)):
        place[node] = max(map(place.__getitem__, operands[node]), default=-1)
    return sorted(place, key=place.__getitem__)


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
        while stretches:
            start, stop = stretches.pop()
            occurrences = collections.defaultdict(list)
            for i in range(start, stop):
                occurrences[self._letters[i]].append(i)
            choices = (
                self._repeats(each[::stride], stop)
                for each in occurrences.values()
                for stride in self._strides(each)
            )
            best = max(choices, key=self._merit, default=[])
            if self._saving(best) >= LEAST_SAVING:
                ends = [*itertools.chain.from_iterable(best)]
                cuts.update(ends)
                gaps = zip([start, *ends[1::2]], [*ends[::2], stop], strict=True)
                stretches += (gap for gap in gaps if gap[1] - gap[0] > LEAST_SAVING)
        return sorted(cuts)

    def _strides(self, occurrences: list[int]) -> range:
        """How many small layers to call at once. Of a few counts, one may leave none over."""
        work = self._work_before
        if not (between := [work[b] - work[a] for a, b in itertools.pairwise(occurrences)]):
            return range(0)
        fewest = max(math.ceil(LEAST_WORK / statistics.median_low(between)), 1)
        return range(fewest, min(fewest + 3, len(occurrences)))

    def _repeats(self, cuts: list[int], stop: int) -> list[tuple[int, int]]:
        """The spans between these cuts whose word comes more than once."""
        cuts.append(min(2 * cuts[-1] - cuts[-2], stop))  # no letter marks the last layer's end
        spans = list(itertools.pairwise(cuts))
        counts = collections.Counter(words := self._words(spans))
        return [span for span, word in zip(spans, words, strict=True) if counts[word] > 1]

    def _words(self, spans: Iterable[tuple[int, int]]) -> list[str]:
        return [self._letters[start:stop] for start, stop in spans]

    def _saving(self, spans: list[tuple[int, int]]) -> int:
        """The nodes that need not be compiled."""
        words = self._words(spans)
        return sum(map(len, words)) - sum(map(len, set(words)))

    def _merit(self, spans: list[tuple[int, int]]) -> tuple[int, int, int]:
        """Nothing fuses across a cut, so of equal savings the narrowest cut is best."""
        return self._saving(spans), -len(spans), -sum(self._live_bytes[i] for i, _ in spans)
