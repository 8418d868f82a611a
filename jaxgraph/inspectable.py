"""What a program, a conversation and a session all show of the stages that serve them."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxgraph.errors import Error
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.provenance import trace
from jaxgraph.provenance.profile import Profile
from jaxgraph.provenance.source_map import Explanation, Kernels, SourceMap
from jaxgraph.serving.run import Caller
from jaxgraph.serving.runner import Runner
from jaxgraph.tuning.trial import Trial
from jaxgraph.util.atomic import PathLike

if TYPE_CHECKING:
    from jaxgraph.views.explorer import Report


class Inspectable(abc.ABC):
    _trials: tuple[Trial, ...] = ()

    @abc.abstractmethod
    def _shown(self) -> Runner:
        """One that has begun."""

    def hlo(self) -> str:
        """XLA's optimized module, as XLA prints it."""
        return "\n".join(stage.executable.hlo for stage in self._shown().compiled_stages())

    def source_map(self) -> SourceMap:
        """Each kernel's ONNX nodes and each node's fate, in a form that can be saved."""
        return self._shown().source_map()

    def kernels(self, pattern: str | None = None) -> Kernels:
        """The instructions that do work, or those whose name or whose node fits a glob."""
        return self.source_map().kernels(pattern)

    def explain(self, node_id: str) -> Explanation:
        """What became of one ONNX node, and what the tuner changed in its program."""
        explanation = self.source_map().explain(node_id)
        kept = tuple(trial for trial in self._trials if trial.is_kept)
        return _TunedExplanation(**vars(explanation), tuning=kept) if kept else explanation

    def report(self, path: PathLike | None = None, *, profile: Profile | None = None) -> Report:
        """The explorer, which links the ONNX nodes, the IR, StableHLO and XLA's HLO.

        A notebook shows it inline. Given a `path`, it is also written there as one HTML file.
        """
        from jaxgraph.views.explorer import report

        return report(self._shown(), path, profile)

    @exhaustion_as_error
    def _profile(self, execute: Callable[[Caller], Mapping[str, Any]], runs: int) -> Profile:
        if not isinstance(runs, int) or runs < 1:
            raise Error(f"runs must be 1 or more, not {runs!r}")
        execute(Caller())
        events, wall_seconds = trace.record(lambda: execute(Caller()), runs)
        return Profile(self.source_map(), events, wall_seconds, runs)


@dataclass(frozen=True, repr=False)
class _TunedExplanation(Explanation):
    tuning: tuple[Trial, ...]

    def __str__(self) -> str:
        return f"{super().__str__()} Tuning: {'; '.join(map(str, self.tuning))}."
