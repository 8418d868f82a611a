"""The record of every ONNX node that entered a graph, and of what was done to it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Reason = Literal["folded", "removed", "dead", "inlined", "host"]

# When an ONNX node's parts leave for different reasons, the later one in this list stands.
_PRECEDENCE: tuple[Reason, ...] = ("dead", "removed", "folded", "inlined", "host")


@dataclass(frozen=True, slots=True)
class Origin:
    """An ONNX node. `parent` is the call or the control-flow node that it lies in."""

    op_type: str
    parent: str | None = None
    module: str = ""  # where the exporter says that it came from, if its name does not


@dataclass(frozen=True, slots=True)
class Application:
    number: int
    rule: str
    ids: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Departure:
    reason: Reason
    cause: str  # a rule's name, or "import"


@dataclass(frozen=True, slots=True)
class Decline:
    """A rule that matched at these ids, and chose not to fire."""

    rule: str
    ids: tuple[str, ...]
    reason: str


@dataclass
class Ledger:
    """Shared by a graph and its bodies.

    An ONNX node may become several IR nodes, so a departure says that *one* of them left. It is
    the ONNX node's fate only when no live IR node still does that node's work.
    """

    origins: dict[str, Origin] = field(default_factory=dict)
    applications: list[Application] = field(default_factory=list)
    departures: dict[str, Departure] = field(default_factory=dict)
    declines: dict[Decline, None] = field(default_factory=dict)  # a set with an order

    def record(self, rule: str, ids: Iterable[str]) -> None:
        number = len(self.applications) + 1
        self.applications.append(Application(number, rule, tuple(dict.fromkeys(ids))))

    def depart(self, ids: Iterable[str], reason: Reason, cause: str) -> None:
        rank = _PRECEDENCE.index(reason)
        for id in ids:
            earlier = self.departures.get(id)
            if earlier is None or _PRECEDENCE.index(earlier.reason) < rank:
                self.departures[id] = Departure(reason, cause)

    def adopt(self, body: Ledger) -> None:
        """Take over what the import of a body recorded."""
        self.origins |= body.origins
        for id, departure in body.departures.items():
            self.depart([id], departure.reason, departure.cause)

    def copy(self) -> Ledger:
        return Ledger(**{name: records.copy() for name, records in vars(self).items()})
