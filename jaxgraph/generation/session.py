"""What a `StatefulProgram` holds: a `State` for `run`, or a `Conversation` for `generate`.

Either goes on from the other, so a prompt may be `run`, and the reply generated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxgraph.errors import Error
from jaxgraph.generation.columns import Columns, after_step
from jaxgraph.generation.conversation import Conversation
from jaxgraph.generation.decoder import Decoder
from jaxgraph.generation.request import Request, require_count
from jaxgraph.generation.roles import Roles, roles_of
from jaxgraph.generation.warm_up import warm_up
from jaxgraph.runtime.processes import ProcessLocal
from jaxgraph.serving import rearranging
from jaxgraph.serving.run import Caller
from jaxgraph.serving.runner import Runner
from jaxgraph.serving.state import State

_WARM_LENGTH = 1024  # ids


class Session(ProcessLocal):
    """`names` are the user's, for the roles. If `is_for_run`, `warm_up` is not for `generate`."""

    def __init__(self, state: State, names: Mapping[str, str] | None, is_for_run: bool) -> None:
        self.state, self.shown, self._is_for_run = state, state.runner, is_for_run
        self._columns: Columns | None = None
        self._conversation: Conversation | None = None
        self._streaming: object = None  # stands for the one stream that may go on
        self._roles: Roles | None = None
        try:
            self._roles = roles_of(state.runner.source.graph, state.pairs, names)
        except Error as error:
            if names is not None:
                raise
            self._obstacle = str(error)  # it may be no language model, and never generate

    def step(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        state, columns = self._stepping() if self._conversation else (self.state, self._columns)
        self.shown, values = state.runner, state.runner.accept(inputs)
        outputs = state.step(values)
        self.state, self._conversation, self._streaming = state, None, None
        if self._roles and state.held:
            self._columns = after_step(columns, self._roles, values, state.pairs, state.held)
        return outputs

    def rehearsal(self, inputs: Mapping[str, Any]) -> Callable[[Caller], dict[str, Any]]:
        self.shown = self.state.runner
        return self._stepping()[0].rehearsal(inputs)

    def generate(self, arguments: Mapping[str, Any]) -> list[list[int]]:
        steps = self.stream(arguments)
        assert self._conversation is not None
        before = self._conversation.transcript
        try:
            return [[id for id in row if id is not None] for row in zip(*steps, strict=True)]
        except BaseException:
            self._conversation.transcript = before
            raise

    def stream(self, arguments: Mapping[str, Any]) -> Iterator[list[int | None]]:
        conversation = self._conversation or self._begin_conversation()
        steps = conversation.turn(Request.of(conversation.decoder.bounds.vocabulary, **arguments))
        self._conversation, self.shown = conversation, conversation.runner
        self.state.reset()
        self._streaming = own = object()
        return self._while_current(steps, own)

    def read(self) -> dict[str, jax.Array]:
        state = self._stepping()[0]
        state.require_whole()
        if state.held is None:
            return {}
        with jax.default_device(state.runner.options.target.device):
            tensors = rearranging.read(state.held)
        return {pair.input: x for pair, x in zip(state.pairs, tensors, strict=True)}

    def copy(self) -> Session:
        twin = object.__new__(Session)
        vars(twin).update(vars(self), state=self.state.copy(), _streaming=None)
        twin.shown = twin.state.runner
        if self._conversation:
            twin._conversation = self._conversation.copy()
            twin.shown = twin._conversation.runner
        return twin

    def select(self, rows: Any) -> None:
        if self._conversation:
            self._conversation.select(rows)
        else:
            rows = self.state.select(rows)
            self._columns = self._columns and self._columns.selected(rows)
        self._streaming = None

    def rewind(self, length: Any) -> None:
        if self._conversation:
            self._conversation.rewind(length)
        else:
            self.state.rewind(length)
            self._columns = self._columns and self._columns.shortened(length)
        self._streaming = None

    def reset(self) -> None:
        self.state.reset()
        self._columns = self._conversation = self._streaming = None

    def warm_up(self, batch: Any, max_length: Any, inputs: Mapping[str, Any] | None) -> None:
        expected = self.state.runner.expected
        is_asked = any(each is not None for each in (batch, max_length, inputs))
        has_caches = any(pair.cache_axis is not None for pair in self.state.pairs)
        can_generate = self._roles and has_caches and self.state.runner.options.target.can_run
        generates = is_asked or (can_generate and not self._is_for_run)
        if expected or not generates:
            self.state.warm_up()
        if not generates:
            return
        decoder, runner = self._decoder(in_regions=False)
        batches, longest = decoder.sizes_in(expected) if expected else ([1], _WARM_LENGTH)
        batches = batches if batch is None else [require_count("batch_size", batch)]
        longest = longest if max_length is None else require_count("max_length", max_length)
        for each in batches:
            warm_up(decoder, runner, each, longest, {} if inputs is None else inputs)
        self.shown = self.shown if self.shown.has_begun else runner

    def _decoder(self, in_regions: bool = True) -> tuple[Decoder, Runner]:
        if self._roles is None:
            raise Error(self._obstacle)
        runner = self.state.runner
        if not (target := runner.options.target).can_run:
            raise Error(
                f'the target {target.name!r} only compiles: to generate, use "gpu" or "cpu"'
            )
        decoder = Decoder.of(runner.compiler, self.state.pairs, self._roles)
        return decoder, decoder.runner(runner.options, in_regions)

    def _begin_conversation(self) -> Conversation:
        conversation = Conversation(*self._decoder())
        self.state.require_whole()
        if held := self.state.held:
            width = rearranging.cache_length(held, self.state.pairs)
            if self._columns is None or self._columns.ids.shape[1] != width:
                raise Error("generation cannot go on from the cache that run left: call reset()")
            conversation.take_over(held, self._columns)
        return conversation

    def _stepping(self) -> tuple[State, Columns | None]:
        """The state for `run`. While there is a conversation, that is made from a copy of it."""
        if self._conversation is None:
            return self.state, self._columns
        state = self.state.copy()
        state.runner = self.state.runner
        state.held, columns = self._conversation.snapshot() or (None, None)
        return state, columns

    def _while_current(
        self, steps: Iterator[list[int | None]], own: object
    ) -> Iterator[list[int | None]]:
        while self._streaming is own:
            if (ids := next(steps, None)) is None:
                return
            yield ids
        raise Error("this stream was left behind: its conversation has changed since")
