"""The symbols of an exported model, as its metadata stores them. docs/export.md has the format."""

from __future__ import annotations

import json
import typing
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx

from jaxgraph.errors import Error
from jaxgraph.ir.ledger import Ledger, Origin, Reason
from jaxgraph.ir.symbols import Symbols

VERSION = 1
LEDGER_KEY = "jaxgraph.ledger"
_WORKING_KEY = "jaxgraph.symbols"
_RIDING_KEY = "jaxgraph.removed"
NODE_KEYS = _WORKING_KEY, _RIDING_KEY

Entries = Iterable[onnx.StringStringEntryProto]


@dataclass(frozen=True, slots=True)
class Lineage:
    """The nodes of the original model that a node of an exported one stands for."""

    working: Mapping[str, Origin]
    riding: tuple[str, ...]

    @property
    def symbols(self) -> Symbols:
        symbols = Symbols(self.working)
        symbols.merge(Symbols(self.riding), riding=True)
        return symbols


def write_symbols(node: onnx.NodeProto, symbols: Symbols) -> None:
    working = dict.fromkeys(symbols.working)
    node.metadata_props.add(key=_WORKING_KEY, value=_dumps(list(working)))
    if riding := [id for id in symbols if id not in working]:
        node.metadata_props.add(key=_RIDING_KEY, value=_dumps(riding))


def working_ids(node: onnx.NodeProto) -> list[str]:
    """Of a node in a model that was just written."""
    entries = (json.loads(each.value) for each in node.metadata_props if each.key == _WORKING_KEY)
    return next(entries, [node.name])


def take_ledger(model: onnx.ModelProto) -> Ledger | None:
    """Reads it, and removes its entry."""
    ledger = read_ledger(model.metadata_props)
    for entry in [each for each in model.metadata_props if each.key == LEDGER_KEY]:
        model.metadata_props.remove(entry)
    return ledger


def write_ledger(model: onnx.ModelProto, ledger: Ledger) -> None:
    document = {"version": VERSION, "nodes": list(_rows(ledger).values())}
    model.metadata_props.add(key=LEDGER_KEY, value=_dumps(document))


def write_short_ledger(model: onnx.ModelProto, ledger: Ledger) -> None:
    """In fewer bytes than the nodes that left the graph took.

    A node that is still the original of its name loses its entry. An id that no entry names gets
    no row: it joins a group of ids with equal rows, if there is anything to say of it.
    """
    rows, named = _rows(ledger), _drop_evident_entries(model.graph, ledger)
    told = {id for id, row in rows.items() if id in named or row.keys() & {"rules", "left"}}
    for id, origin in reversed(ledger.origins.items()):
        if origin.parent is not None and (id in told or id in named):
            named.add(origin.parent)
    groups: dict[str, dict[str, Any]] = {}
    for id, row in rows.items():
        if id in told and id not in named:
            del row["id"]
            groups.setdefault(_dumps(row), row | {"ids": []})["ids"].append(id)
    if named or groups:
        own = [row for id, row in rows.items() if id in named]
        document = {"version": VERSION, "nodes": own, "groups": list(groups.values())}
        model.metadata_props.add(key=LEDGER_KEY, value=_dumps(document))


def _drop_evident_entries(graph: onnx.GraphProto, ledger: Ledger) -> set[str]:
    """Returns the ids in those that remain."""
    named = set[str]()
    pending: list[tuple[onnx.NodeProto, str | None]] = [(node, None) for node in graph.node]
    for node, parent in pending:
        pending += [(inner, node.name) for each in node.attribute for inner in each.g.node]
        own = [each for each in node.metadata_props if each.key in NODE_KEYS]
        origin = ledger.origins.get(node.name)
        is_itself = [each.value for each in own] == [_dumps([node.name])]
        if is_itself and origin and (origin.op_type, origin.parent) == (node.op_type, parent):
            node.metadata_props.remove(own[0])
        else:
            named.update(id for each in own for id in json.loads(each.value))
    return named


def _rows(ledger: Ledger) -> dict[str, dict[str, Any]]:
    rules: dict[str, dict[str, None]] = defaultdict(dict)
    for application in ledger.applications:
        for id in application.ids:
            rules[id][application.rule] = None
    rows = {}
    for id, origin in ledger.origins.items():
        left = ledger.departures.get(id)
        optional = {
            "parent": origin.parent,
            "module": origin.module,
            "rules": list(rules[id]),
            "left": left and {"reason": left.reason, "cause": left.cause},
        }
        rows[id] = {"id": id, "op_type": origin.op_type} | {k: v for k, v in optional.items() if v}
    return rows


def read_ledger(entries: Entries) -> Ledger | None:
    """What became of the original model's nodes, or None for a model that was not exported."""
    text = next((entry.value for entry in entries if entry.key == LEDGER_KEY), None)
    if text is None:
        return None
    try:
        document = json.loads(text)
        version = _checked(document["version"], int)
        if version != VERSION:
            raise Error(
                f"the model's metadata {LEDGER_KEY!r} is of "
                f"{'a newer' if version > VERSION else 'an unknown'} version, {version}. "
                f"This jaxgraph reads version {VERSION}: upgrade it, or delete that entry."
            )
        ledger = Ledger()
        for row in _checked(document["nodes"], list):
            _read_row(ledger, _checked(row, dict))
        for group in _checked(document.get("groups", []), list):
            for id in _checked(_checked(group, dict)["ids"], list):
                _read_row(ledger, group | {"id": id})
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise Error(f"the model's metadata {LEDGER_KEY!r} is damaged: {error!r}") from None
    return ledger


def read_lineage(entries: Entries, ledger: Ledger, subject: str) -> Lineage | None:
    """None for a node that another tool added."""
    texts = {entry.key: entry.value for entry in entries}
    if _WORKING_KEY not in texts:
        return None
    try:
        working, riding = (
            {id: ledger.origins[id] for id in _checked(json.loads(texts.get(key, "[]")), list)}
            for key in (_WORKING_KEY, _RIDING_KEY)
        )
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise Error(f"{subject}: the symbols in its metadata are damaged: {error!r}") from None
    return Lineage(working, tuple(riding))


def _read_row(ledger: Ledger, row: dict[str, Any]) -> None:
    """Keys that it does not know are passed over, so that a later release may add some."""
    id, parent = _checked(row["id"], str), _checked(row.get("parent"), str | None)
    if id in ledger.origins or not (parent is None or parent in ledger.origins):
        raise ValueError(f"{id!r} is listed twice, or before its parent")
    op_type, module = _checked(row["op_type"], str), _checked(row.get("module", ""), str)
    ledger.origins[id] = Origin(op_type, parent, module)
    for rule in _checked(row.get("rules", []), list):
        ledger.record(_checked(rule, str), [id])
    if "left" in row:
        reason = row["left"]["reason"]
        if reason not in typing.get_args(Reason):
            raise ValueError(f"{reason!r} is no reason to leave a graph")
        ledger.depart([id], reason, _checked(row["left"]["cause"], str))


def _checked(item: Any, kind: Any) -> Any:
    if not isinstance(item, kind):
        raise TypeError(f"{item!r:.80} is of the wrong type")
    return item


def _dumps(document: Any) -> str:
    # Only the lone surrogates of a name that is not UTF-8 are escaped, and as JSON escapes them.
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace").decode()
