"""A model that keeps some of its outputs, and feeds them back in its next step."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from jaxgraph.errors import Error
from jaxgraph.inspectable import Inspectable
from jaxgraph.ir.printer import printable
from jaxgraph.provenance.profile import Profile
from jaxgraph.serving.runner import Runner
from jaxgraph.serving.state import State
from jaxgraph.tuning.trial import Trial
from jaxgraph.util.display import shortened


class StatefulProgram(Inspectable):
    """Made by `Model.with_state`, for one conversation or stream, and one thread at a time.

    All that have the same model, state and options share their compiled steps. What it shows of
    itself is its own last step. A copy goes on from the same state, independently.
    """

    def __init__(self, state: State, trials: tuple[Trial, ...] = ()) -> None:
        self._state, self._trials = state, trials

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """One step. It returns the outputs that feed no input, as NumPy arrays by name.

        An input of the state that is given replaces the held one. After a refused step the state is
        as it was.
        """
        return self._state.step(inputs)

    def warm_up(self) -> None:
        """Compile the steps for all sizes in `dims` now, for this and every other conversation."""
        self._state.warm_up()

    def reset(self) -> None:
        """Forget the state. The compiled steps stay."""
        self._state.reset()

    def profile(self, inputs: Mapping[str, Any], *, runs: int = 5) -> Profile:
        """As `Program.profile`, of the step that `run` would take next. The state is unchanged."""
        return self._profile(self._state.rehearsal(inputs), runs)

    def _shown(self) -> Runner:
        if not self._state.runner.has_begun:
            raise Error("no step has been compiled yet: run one, or give with_state its dims")
        return self._state.runner

    def __copy__(self) -> StatefulProgram:
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return f"<StatefulProgram -> {shortened(printable(', '.join(self._state.outputs)))}>"
