"""What keeps rewriting linear on long chains and wide fan-outs.

A replacement carries the symbols of all that it replaces, and the ledger lists them. A rule that
fired along a whole chain on its own result, or at every user of one shared node, would copy n
symbols n times. Such a rule leaves a node alone once it is *crowded*.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from jaxgraph.ir.graph import Node, Value
from jaxgraph.rewrites.pattern import Match, Op

_MOST_SYMBOLS = 64
_USES_SEARCHED = 32


def is_crowded(node: Node) -> bool:
    return len(node.symbols) > _MOST_SYMBOLS


class Uncrowded(Op):
    """A pattern's root, which matches only if none of the matched ops is crowded."""

    def match_node(self, node: Node, match: Match) -> list[Match]:
        matches = super().match_node(node, match)
        return [found for found in matches if not any(map(is_crowded, found.nodes))]


def newest_users(value: Value) -> Iterator[Node]:
    """Where to look for a user that a rule has just made, without reading them all each time."""
    return (user for user, _ in itertools.islice(reversed(value.uses), _USES_SEARCHED))
