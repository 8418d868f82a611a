"""`replace`, the one point that every edit of a graph passes through.

Symbols flow from *donors* (the replaced nodes, the non-constant nodes that die with them, and
matched nodes that were bypassed) to *recipients* (the fresh non-constant nodes and the producers
of the replacement values). The cost is the size of the edit, never of the graph.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from jaxgraph.ir.builder import NodeBuilder
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ir.ledger import Ledger, Reason
from jaxgraph.ir.symbols import Symbols
from jaxgraph.ir.types import compose
from jaxgraph.ir.verify import InvalidGraphError


def replace(
    builder: NodeBuilder,
    replacements: Mapping[Value, Value],
    *,
    rule: str = "edit",
    matched: Sequence[Node] = (),
    discard: Sequence[Node] = (),
) -> list[Node]:
    """Send each old value's users to the new value, and delete what that leaves unused.

    `builder` made the fresh nodes, and serves one edit. `matched` are the nodes that the rule
    looked through. `discard` are nodes whose results were never needed: they and what dies behind
    them go to the ledger as dead. Returns the nodes whose surroundings changed.
    """
    _check(builder, replacements)
    ledger, fresh, live = builder.graph.ledger, builder.fresh, builder.graph._nodes
    discard = [*discard, *builder.discarded]
    replaced = _unique([old.producer for old in replacements])

    redirected = [user for old, new in replacements.items() for user in _redirect(old, new, fresh)]
    died = _delete_unused([*replaced, *fresh], spare=set(discard))
    dead = _delete_unused(discard) if discard else []
    built = [node for node in fresh if node in live]

    bypassed = _bypassed(matched, built, replacements.values())
    excluded = {*[fresh[node] for node in built], *fresh, *discard, *dead}
    donors = [
        node
        for node in dict.fromkeys([*reversed(died), *bypassed, *replaced])
        if node not in excluded and (node in replaced or not node.is_constant)
    ]
    gift = _hand_on(builder, donors, built, replacements.values(), rule) if donors else ()
    # A constant that was part of a donor, such as the zero of its add, shares the donor's fate.
    constants = [node for node in died if node.is_constant and node.symbols]
    if ids := [id for node in constants for id in node.symbols.working if id not in gift]:
        ledger.depart(ids, "folded", rule)
    if dead:
        _depart(ledger, dead, "dead", rule)
    involved = [*donors, *[fresh[node] or node for node in built], *dead]
    ledger.record(rule, [id for node in involved for id in node.symbols.working])

    gone = died + dead
    if owners := [node for node in gone if node.bodies]:
        _empty_bodies(owners, built)
    for node in gone:
        node.outputs = ()  # they refer back to it, so only the cycle collector could free it
    orphaned = [value.producer for node in gone for value in node.inputs]
    return [node for node in _unique([*built, *redirected, *orphaned]) if node.is_live]


def _hand_on(
    builder: NodeBuilder,
    donors: list[Node],
    built: list[Node],
    results: Collection[Value],
    rule: str,
) -> Symbols:
    """Give the donors' symbols to the recipients, or to the ledger. Returns those symbols."""
    ledger, fresh = builder.graph.ledger, builder.fresh
    working = [node for node in built if not node.is_constant]
    recipients = [
        node
        for node in _unique([*working, *[value.producer for value in results]])
        if fresh.get(node) is None and node.is_live
    ]
    gift = Symbols()
    for node in _with_bodies(donors):
        gift.merge(node.symbols)
    is_no_op = _only_passes_on(donors, results, fresh)
    for recipient in recipients:
        recipient.symbols.merge(gift, riding=is_no_op)

    if is_no_op or not recipients:
        _depart(ledger, [node for node in donors if not node.is_live], "removed", rule)
    elif all(node.is_constant for node in recipients):
        _depart(ledger, donors, "folded", rule)
    return gift


def sweep(nodes: Iterable[Node], reason: Reason, cause: str) -> None:
    """Delete the unused among `nodes`, and what dies behind them. Only for the importer."""
    for node in _delete_unused(nodes):
        _depart(node.graph.ledger, [node], reason, cause)


def _check(builder: NodeBuilder, replacements: Mapping[Value, Value]) -> None:
    for old, new in replacements.items():
        for value in (old, new):
            if not isinstance(value, Value) or value.graph is not builder.graph:
                raise InvalidGraphError(f"{value!r} is not a value of this graph")
            if value.producer is not None and not value.producer.is_live:
                raise InvalidGraphError(f"{value!r} was deleted earlier")
        if old.producer in builder.fresh:
            raise InvalidGraphError(
                f"this builder made {old!r}: an edit needs a builder of its own"
            )
        if new is old:
            raise InvalidGraphError(f"{old!r} cannot replace itself")
        if new in replacements:
            raise InvalidGraphError(f"the replacement {new!r} is itself being replaced")
        if new.type is not old.type and new.type != old.type:
            raise InvalidGraphError(f"a value of type {new.type} cannot replace one of {old.type}")


def _unique(nodes: Iterable[Node | None]) -> dict[Node, None]:
    return {node: None for node in nodes if node is not None}


def _redirect(old: Value, new: Value, fresh: Mapping[Node, object]) -> list[Node]:
    # A fresh node may read the value that it replaces, and must not end up reading itself.
    moved = [use for use in old.uses if use[0] not in fresh]
    for user, position in moved:
        user.inputs[position], user.graph._order = new, None
        new.uses[user, position] = old.uses.pop((user, position))
    new.tensors.update(old.tensors)
    if new.producer is not None and new.producer in fresh and new.producer.op == "transpose":
        # The transpose may cancel later. Its operand is the same tensor in another layout.
        outer = new.producer.attrs["perm"]
        for name, perm in old.tensors.items():
            new.producer.inputs[0].tensors[name] = compose(outer, perm) if perm else outer
    old.tensors.clear()
    return [user for user, _ in moved]


def _delete_unused(nodes: Iterable[Node], spare: set[Node] | None = None) -> list[Node]:
    deleted, stack = [], list(nodes)
    while stack:
        node = stack.pop()
        if node in node.graph._nodes and not node.is_used and not (spare and node in spare):
            node.graph._detach(node)
            deleted.append(node)
            if node.inputs:
                stack += node.producers
    return deleted


def _bypassed(matched: Sequence[Node], built: list[Node], results: Iterable[Value]) -> list[Node]:
    """The matched nodes that live on for other users, but no longer feed the replacement."""
    inner = {node: None for node in matched if node.is_live and not node.is_constant}
    if not inner:
        return []
    feeding = [value.producer for value in results]
    feeding += [producer for node in built for producer in node.producers]
    while feeding:
        node = feeding.pop()
        if node in inner:
            del inner[node]
            feeding.extend(node.producers)
    return list(inner)


def _only_passes_on(
    donors: list[Node], results: Collection[Value], fresh: Mapping[Node, object]
) -> bool:
    """Whether the donors did nothing, their result being one of their own operands."""
    for value in results:
        if value.producer in fresh:
            return False
    return {value for donor in donors for value in donor.inputs}.issuperset(results)


def _with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from body.walk()


def _empty_bodies(deleted: list[Node], built: list[Node]) -> None:
    """What a deleted node held is no longer live, unless a fresh node has taken the body over."""
    kept = {body for node in _with_bodies(built) for body in node.bodies}
    for body in [body for node in _with_bodies(deleted) for body in node.bodies]:
        if body not in kept:
            body._nodes.clear()
            body._order = None


def _depart(ledger: Ledger, nodes: Iterable[Node], reason: Reason, cause: str) -> None:
    for node in _with_bodies(nodes):
        ledger.depart(node.symbols.working, reason, cause)
