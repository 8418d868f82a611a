"""A model that keeps some of its outputs, and feeds them back in its next step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxgraph.compiler.state import State
from jaxgraph.ir.printer import printable
from jaxgraph.program import Program, profile
from jaxgraph.provenance.profile import Profile
from jaxgraph.provenance.source_map import Explanation, Kernels, SourceMap
from jaxgraph.util.atomic import PathLike
from jaxgraph.util.display import shortened

if TYPE_CHECKING:
    from jaxgraph.views.explorer import Report


class StatefulProgram:
    """Made by `Model.with_state`, for one conversation or stream, and one thread at a time.

    All that have the same model, state and options share their compiled steps. What it shows of
    itself is the step that ran last.
    """

    def __init__(self, state: State) -> None:
        self._state = state

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """One step. It returns the outputs that feed no input, as NumPy arrays by name.

        An input of the state that is given replaces the held one. After an error the state is as
        it was, or else the next step raises an error that asks for a `reset`.
        """
        return self._state.step(inputs)

    def reset(self) -> None:
        """Forget the state. The compiled steps stay."""
        self._state.reset()

    def profile(self, inputs: Mapping[str, Any], *, runs: int = 5) -> Profile:
        """As `Program.profile`, of the step that `run` would take next. The state is unchanged."""
        execute = self._state.rehearsal(inputs)
        return profile(self._state.compilation, execute, runs)

    def hlo(self) -> str:
        """As `Program.hlo`."""
        return self._program.hlo()

    def source_map(self) -> SourceMap:
        """As `Program.source_map`."""
        return self._program.source_map()

    def kernels(self, pattern: str | None = None) -> Kernels:
        """As `Program.kernels`."""
        return self._program.kernels(pattern)

    def explain(self, node_id: str) -> Explanation:
        """As `Program.explain`."""
        return self._program.explain(node_id)

    def report(self, path: PathLike | None = None, *, profile: Profile | None = None) -> Report:
        """As `Program.report`."""
        return self._program.report(path, profile=profile)

    @property
    def _program(self) -> Program:
        return Program(self._state.compilation)

    def __repr__(self) -> str:
        return f"<StatefulProgram -> {shortened(printable(', '.join(self._state.outputs)))}>"
