"""The tensors that one conversation or stream carries from step to step."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np

from jaxgraph.compiler.forms import Form
from jaxgraph.compiler.state_pairs import Pair
from jaxgraph.converters.importing.frontier import Data
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import exhaustion_as_error, require_bytes
from jaxgraph.ops.folding import evaluate
from jaxgraph.runtime import host_arrays
from jaxgraph.runtime.processes import ProcessLocal
from jaxgraph.serving import rearranging
from jaxgraph.serving.first_step import require_one_start, require_steady_axes
from jaxgraph.serving.held import Held, Step, is_lost, slot_of
from jaxgraph.serving.run import Caller
from jaxgraph.serving.runner import Runner, Types

_Outcome = tuple[Step, dict[str, Data], Held]  # a step, its outputs, and the state after it


class State(ProcessLocal):
    def __init__(self, runner: Runner) -> None:
        """The runner's compilation says what is held."""
        if runner.options.partitioning:
            raise Error("a state cannot be combined with a mesh")
        self.runner, compiler, graph = runner, runner.compiler, runner.source.graph
        self.pairs, self._constants = runner.compilation.stages.state, graph.constants
        self._names = dict.fromkeys(pair.input for pair in self.pairs)
        self.runner.interface = interface = copy.copy(compiler.interface)
        interface.required = {k: x for k, x in interface.required.items() if k not in self._names}
        fed_back = {pair.output for pair in self.pairs}
        self.outputs = [name for name in graph.outputs if name not in fed_back]
        self.held: Held | None = None
        self._step: Step | None = None  # the one under way
        self._has_failed = False
        if runner.expected:
            self.runner.prepare(self._as_at_first)

    def copy(self) -> State:
        """One that goes on from here, with buffers of its own."""
        self.require_whole()
        twin = object.__new__(State)
        vars(twin).update(
            vars(self), runner=self.runner.copy(), held=self.held and self.held.copy()
        )
        return twin

    def reset(self) -> None:
        self.held, self._has_failed = None, False

    def step(self, values: dict[str, Any]) -> dict[str, Data]:
        """`values` are as the runner has accepted them."""
        self.require_whole(values)
        before = self.held
        try:
            with exhaustion_as_error:
                _, outputs, self.held = self._advance(dict(values), before)
                returned, self._has_failed = self.returned(outputs), False
                return returned
        except BaseException:  # Ctrl-C too. If a buffer is lost even so, the next step says so.
            self.held, self._has_failed = before, True
            if before and self._step:
                self.held = self._step.undone(before)
            raise
        finally:
            self._step = None

    def select(self, rows: Any) -> np.ndarray:
        """It returns the rows as it has understood them."""
        held = self._begun()
        rows = rearranging.checked_rows(rows, rearranging.batch_size(held, self.pairs))
        self.held = rearranging.selected(held, self.pairs, rows)
        return rows

    def rewind(self, length: Any) -> None:
        held = self._begun()
        length = rearranging.checked_length(length, rearranging.cache_length(held, self.pairs))
        self.held = rearranging.shortened(held, self.pairs, length)

    def returned(self, outputs: dict[str, Data]) -> dict[str, Data]:
        """Those that feed no input, on the host."""
        own = dict(zip(self.outputs, map(outputs.get, self.outputs), strict=True))
        return host_arrays.to_numpy(own, may_take=self.runner.first.is_last)

    def rehearsal(self, inputs: Mapping[str, Any]) -> Callable[[Caller], dict[str, Data]]:
        """What runs the next step as often as it is called, on a copy of the state."""
        twin, values = self.copy(), self.runner.accept(inputs)
        twin.runner = self.runner
        step, _, after = twin._advance(dict(values), twin.held)
        others = {name: x for name, x in values.items() if name not in self._names}

        def again(caller: Caller) -> dict[str, Data]:
            nonlocal step, after
            step, outputs, after = twin._run(others, step.rewound(after), caller)
            return outputs

        return again

    def warm_up(self) -> None:
        """Compiles the expected steps, and what moves a buffer from one's form to another's."""
        forms = collections.defaultdict[Any, tuple[set[Form], set[tuple[Form, bool]]]](
            lambda: (set(), set())
        )
        for types, call in self.runner.warm_up(self._as_at_first):
            holding = call.plan.stage.holding
            for write, type in zip(holding.writes, call.written_types, strict=True):
                forms[write.slot, type][0].add(write.form)
            for slot, _, form in holding.reads:
                has_offsets = bool(holding.offsets and slot in holding.offsets.slots)
                written, read = forms[slot, types[self.pairs[slot].input]]
                read.add((form, has_offsets))
                # A rewind, a ragged batch and a refused step leave rows to clear.
                written.update([form] if slot in holding.appended else [])
        for written, read in forms.values():
            for old, (new, has_offsets) in itertools.product(written, read):
                if old[:3] != new[:3] or new.is_zeroed or has_offsets:
                    self.runner.compilation.stages.mover(old, new, has_offsets)

    def require_whole(self, given: Container[str] = ()) -> None:
        buffers = self.held.buffers if self.held and self._has_failed else ()
        for name, buffer in zip(self._names, buffers, strict=False):
            if name not in given and is_lost(buffer):
                raise Error(
                    f"a step failed or was interrupted while it was writing the state "
                    f"{name!r}, so the state must be reset: call reset()"
                )

    def _begun(self) -> Held:
        self.require_whole()
        if self.held is None:
            raise Error("there is no state yet: run a step, or generate")
        return self.held

    def _advance(self, values: dict[str, Any], held: Held | None) -> _Outcome:
        """What is given of the state replaces what is held. What is neither begins as zeros."""
        if held and self._names.keys().isdisjoint(values):
            return self._run(values, held)
        slots = dict(zip(self._names, held.slots() if held else (), strict=False))
        slots |= {name: slot_of(values.pop(name)) for name in self._names if name in values}
        if not (missing := [pair for pair in self.pairs if pair.input not in slots]):
            return self._run(values, Held.of(map(slots.__getitem__, self._names)))
        errors = []
        for guess in self._guesses(missing, values | {k: x[0] for k, x in slots.items()}):
            firsts = {name: slot_of(self._first_value(name, type)) for name, type in guess.items()}
            start = Held.of(map((slots | firsts).__getitem__, self._names))
            try:
                outcome = self._run(values, start)
                zeros = [pair for pair in missing if pair.input not in self._constants]
                for pair, *types in zip(self.pairs, start.types, outcome[2].types, strict=True):
                    if pair in zeros:
                        require_steady_axes(pair, *types)
                arrays = {name: x[1] for name, x in (slots | firsts).items()}
                require_one_start(self.runner, zeros, values | arrays)
                return outcome
            except Error as error:
                name, type = next(iter(guess.items()))
                began = f"The state {name!r} began as {type}"
                errors.append(Error(f"{error}. {began}: if that is wrong, give it as an input"))
        raise errors[0]

    def _run(self, values: dict[str, Any], held: Held, caller: Caller | None = None) -> _Outcome:
        values = values | dict(zip(self._names, held.types, strict=True))
        self._step = step = self.runner.start_run(Step, caller)
        step.take(held)
        outputs = self.runner.finish(step, *self.runner.begin(values), values)
        return step, outputs, step.advanced(outputs)

    def _guesses(
        self, missing: list[Pair], others: Mapping[str, Any]
    ) -> Iterator[dict[str, TensorType]]:
        shapes = {name: x.shape for name, x in others.items() if hasattr(x, "shape")}
        declared = (
            zip(self.runner.interface.declared[k].shape or (), x, strict=False)
            for k, x in shapes.items()
        )
        sizes = {dim: size for each in declared for dim, size in each if isinstance(dim, str)}
        batch = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
        constants: Mapping[str, Any] = self._constants

        def guess(attempt: int) -> dict[str, TensorType]:
            defaults = {x.input: constants[x.input].type for x in missing if x.input in constants}
            zeros = (pair for pair in missing if pair.input not in constants)
            return {
                pair.input: pair.first_types(sizes, batch)[attempt] for pair in zeros
            } | defaults

        yield (first := guess(0))
        if (second := guess(1)) != first:
            yield second

    def _first_value(self, name: str, type: TensorType) -> np.ndarray:
        if name in self._constants:
            return evaluate(self._constants[name])  # type: ignore[arg-type]
        require_bytes(self.runner.interface.limits, f"the state {name!r}", type)
        return np.zeros(type.shape, type.dtype)

    def _as_at_first(self, types: Types) -> Types:
        """With each empty cache as a first step makes it up, and each default as it is held."""
        made_up = [
            pair
            for pair in self.pairs
            if pair.input not in types
            or (pair.output and not getattr(types[pair.input], "size", 1))
        ]
        others = {name: x for name, x in types.items() if name not in self._names}
        state = types | next(self._guesses(made_up, others))
        return others | {name: state[name] for name in self._names}
