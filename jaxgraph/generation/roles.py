"""Which of a decoder's inputs are its ids, mask and positions, and how its rows can be padded."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxgraph.compiler.state_pairs import Pair
from jaxgraph.converters.reading.source import SourceGraph, walk
from jaxgraph.errors import Error, did_you_mean

_RANKS = {
    "input_ids": 2,
    "logits": 3,
    "attention_mask": 2,
    "position_ids": 2,
    "cache_position": 1,
    "use_cache_branch": 1,
}
HOW_TO_NAME = 'give its name, as in with_state(names={"input_ids": "tokens", "logits": "scores"})'


class Padding(enum.Enum):
    """Where the KV cache of a row that is shorter than the others has its unused columns."""

    LEFT = enum.auto()  # the mask hides them, and the positions are given
    RIGHT = enum.auto()  # GroupQueryAttention writes each row at the length that its mask gives
    NONE = enum.auto()  # the model may count positions by columns, so all rows go in lockstep


class Roles(NamedTuple):
    """The model's name for each tensor, or None if it has no such input."""

    input_ids: str
    logits: str
    attention_mask: str | None
    position_ids: str | None
    cache_position: str | None
    use_cache_branch: str | None  # in a merged decoder
    padding: Padding
    others: tuple[str, ...]  # the inputs that only the user can give, such as an encoder's states

    @property
    def names(self) -> dict[str, str]:
        return {role: name for role in _RANKS if (name := getattr(self, role))}


def roles_of(graph: SourceGraph, pairs: Sequence[Pair], given: Mapping[str, str] | None) -> Roles:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise Error(f"names must map roles such as 'input_ids' to the model's names, not {given!r}")
    for role in given.keys() - _RANKS.keys():
        raise Error(f"names has no role {role!r}: the roles are {', '.join(_RANKS)}")
    found = {role: _find(graph, role, given.get(role)) for role in _RANKS}
    if not found["attention_mask"]:
        padding = Padding.NONE
    elif any(node.op_type == "GroupQueryAttention" for node in walk(graph.nodes)):
        padding = Padding.RIGHT
    else:
        padding = Padding.LEFT if found["position_ids"] else Padding.NONE
    taken = {*found.values(), *(pair.input for pair in pairs if pair.output)}
    others = tuple(name for name in graph.inputs if name not in taken)
    return Roles(**found, padding=padding, others=others)  # type: ignore[arg-type]


def _find(graph: SourceGraph, role: str, given: str | None) -> str | None:
    rank, usual = _RANKS[role], (f"decoder_{role}", role)
    kind = "output" if role == "logits" else "input"
    results = dict(zip(graph.outputs, graph.output_types, strict=True))
    tensors = results if kind == "output" else graph.inputs
    if given is not None and not (isinstance(given, str) and given in tensors):
        raise Error(f"the model has no {kind} {given!r}.{did_you_mean(str(given), tensors)}")
    name = given or next((each for each in usual if each in tensors), None)
    if name is None and role in ("input_ids", "logits"):
        names = " or ".join(map(repr, reversed(usual)))
        raise Error(f"generation looked for an {kind} {names}, and found none: {HOW_TO_NAME}")
    if name and (shape := tensors[name].shape) is not None and len(shape) != rank:
        raise Error(f"generation needs {rank} axes in {role}, but {name!r} is {tensors[name]}")
    return name
