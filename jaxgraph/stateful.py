"""A model that keeps some of its outputs on the device, and feeds them back in its next step."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxgraph.errors import Error
from jaxgraph.generation.session import Session
from jaxgraph.inspectable import Inspectable
from jaxgraph.ir.printer import printable
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.provenance.profile import Profile
from jaxgraph.runtime.processes import require_own_runtime
from jaxgraph.serving.runner import Runner
from jaxgraph.tuning.trial import Trial
from jaxgraph.util.display import shortened


class StatefulProgram(Inspectable):
    """Made by `Model.with_state`, for one conversation or stream, and one thread at a time.

    All that have the same model, state and options share their compiled steps. What it shows of
    itself is its own last step. A copy goes on from the same state, independently.
    """

    def __init__(self, session: Session, trials: tuple[Trial, ...] = ()) -> None:
        self._session, self._trials, self._in_use = session, trials, _InUse()

    def generate(
        self,
        input_ids: Iterable[Sequence[int]],
        *,
        max_new_tokens: int,
        eos_token_id: int | Sequence[int] | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        num_beams: int = 1,
        seed: int | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> list[list[int]]:
        """A list of new ids for each row. A second call goes on with the conversation.

        After an error or an interruption the conversation is as it was.

        Args:
            input_ids: rows of ids, which may differ in length. In a later turn, only the new ones.
            max_new_tokens: the most ids that a row gets.
            eos_token_id: one or several ids that end a row. The row's list includes it.
            temperature: 0 for greedy decoding. Else the logits are divided by it, and sampled.
            top_k: sample among so many of the likeliest ids.
            top_p: sample among the fewest likeliest ids whose probabilities add up to this.
            repetition_penalty: above 1, it makes the ids of the conversation so far less likely.
            num_beams: above 1, a beam search for the best mean log probability.
            seed: makes the sampling repeatable.
            inputs: the model's other inputs, such as an encoder's states. Later turns keep them.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        with self._in_use:
            return self._session.generate(arguments)

    def stream(
        self,
        input_ids: Iterable[Sequence[int]],
        *,
        max_new_tokens: int,
        eos_token_id: int | Sequence[int] | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        num_beams: int = 1,
        seed: int | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> Iterator[list[int | None]]:
        """As `generate`, a step at a time: an id for each row, or None for one that has ended.

        Wherever it is left, the conversation has the ids that it gave. A beam search gives its
        first ids once it is over.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        with self._in_use:
            return self._exclusively(self._session.stream(arguments))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """One step. It returns the outputs that feed no input, as NumPy arrays by name.

        An input of the state that is given replaces the held one. After a refused step the state is
        as it was.
        """
        with self._in_use:
            return self._session.step(inputs)

    @property
    def state(self) -> dict[str, jax.Array]:
        """Copies of the held tensors, on the device, by the names of their inputs.

        After `generate` the KV cache has all ids but the last, which the next turn feeds.
        """
        with self._in_use:
            return self._session.read()

    def fork(self) -> StatefulProgram:
        """Another that goes on from the same state, with buffers of its own."""
        with self._in_use:
            return StatefulProgram(self._session.copy(), self._trials)

    def select(self, rows: Sequence[int]) -> None:
        """Go on with these rows of the batch. They may be left out, reordered or repeated."""
        with self._in_use:
            self._session.select(rows)

    def rewind(self, length: int) -> None:
        """Keep the first `length` ids of each row, or after `run` as many columns of the cache."""
        with self._in_use:
            self._session.rewind(length)

    def reset(self) -> None:
        """Forget the state. The compiled steps stay."""
        with self._in_use:
            self._session.reset()

    def warm_up(
        self,
        *,
        batch_size: int | None = None,
        max_length: int | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> None:
        """Compile now, for this and every other conversation.

        That is the steps of `run` for all sizes in `dims`, and what `generate` needs. The latter is
        left out if `with_state` was given both a mapping and `dims`, and there is no argument here.

        Args:
            batch_size: the rows of `generate`. By default those in `dims`, or 1.
            max_length: its longest conversation. By default that in `dims`, or 1,024 ids.
            inputs: an example of its `inputs`.
        """
        with exhaustion_as_error:
            self._session.warm_up(batch_size, max_length, inputs)

    def profile(self, inputs: Mapping[str, Any], *, runs: int = 5) -> Profile:
        """As `Program.profile`, of the step that `run` would take next. The state is unchanged."""
        with self._in_use:
            return self._profile(self._session.rehearsal(inputs), runs)

    def _exclusively(self, steps: Iterator[list[int | None]]) -> Iterator[list[int | None]]:
        while True:
            with self._in_use:
                ids = next(steps, None)
            if ids is None:
                return
            yield ids

    def _shown(self) -> Runner:
        if not self._session.shown.has_begun:
            raise Error("no step has been compiled yet: run one, or give with_state its dims")
        return self._session.shown

    def __copy__(self) -> StatefulProgram:
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> StatefulProgram:
        return self.fork()

    def __repr__(self) -> str:
        outputs = ", ".join(self._session.state.outputs)
        return f"<StatefulProgram -> {shortened(printable(outputs))}>"


class _InUse:
    """Refuses a second thread, and makes an `Error` of running out of memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        require_own_runtime()
        if not self._lock.acquire(blocking=False):
            raise Error("another thread is using this state: call with_state once for each thread")

    def __exit__(self, *failure: Any) -> None:
        self._lock.release()
        exhaustion_as_error.__exit__(*failure)
