"""Refuses a model that needs the host, for what must be one JAX function."""

from __future__ import annotations

from collections.abc import Iterable

from jaxgraph.converters.dialect import NO_LOWERING, Dialect
from jaxgraph.converters.importing.frontier import ImportedStage
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.errors import Error


def require_one_stage(stage: ImportedStage, outputs: Iterable[str], dialect: Dialect) -> None:
    """Names every node at which the first stage ends, and the later ones that have no lowering."""
    causes = [f"{node.source}: {node.reason}" for node in stage.host_nodes]
    causes += [f"node {id!r}: a shape depends on data" for id in dict(list(stage.questions))]
    causes += _without_lowering(stage.rest.nodes if stage.rest else (), dialect)
    refuse(causes or [f"output {x!r} holds strings" for x in outputs if x not in stage.results])


def require_lowerings(nodes: Iterable[SourceNode], dialect: Dialect) -> None:
    """As much as can be told without shapes."""
    refuse(_without_lowering(nodes, dialect))


def refuse(causes: list[str]) -> None:
    if causes:
        raise Error(f"the model is not one JAX function: {'; '.join(causes)}")


def _without_lowering(nodes: Iterable[SourceNode], dialect: Dialect) -> list[str]:
    return [f"{node}: {NO_LOWERING}" for node in nodes if dialect.place(node) == "host"]
