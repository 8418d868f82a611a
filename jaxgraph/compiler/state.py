"""The tensors that one conversation or stream carries from step to step."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.held import Held, StepCompilation
from jaxgraph.compiler.inputs import Accepted, require_shape
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.run import Caller
from jaxgraph.compiler.state_pairs import Pair, pairs_of
from jaxgraph.converters.importing.frontier import Data, DataType, types_of
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import exhaustion_as_error, require_bytes
from jaxgraph.ops.folding import evaluate
from jaxgraph.runtime import host_arrays
from jaxgraph.runtime.buffers import wait_for
from jaxgraph.runtime.processes import ProcessLocal

Tensors = dict[str, Held]


class State(ProcessLocal):
    def __init__(
        self, compiler: Compiler, patterns: Mapping[str, str | None], options: Options
    ) -> None:
        if options.partitioning or options.dump:
            raise Error("a state cannot be combined with a mesh or with dump_to")
        self._compiler, self._pairs = compiler, pairs_of(compiler.source.graph, patterns)
        names = {pair.input: pair.output for pair in self._pairs}
        self._options = dataclasses.replace(options, state=tuple(names.items()))
        compiler.require_support(options)
        compiler.ladders({}, options)
        self._interface = interface = copy.copy(compiler.interface)
        interface.required = {k: x for k, x in interface.required.items() if k not in names}
        fed_back = set(names.values())
        self.outputs = [name for name in compiler.source.graph.outputs if name not in fed_back]
        self._held: Tensors = {}
        self._lock = threading.Lock()
        self._compilation: StepCompilation | None = None

    @property
    def compilation(self) -> StepCompilation:
        if self._compilation is None:
            raise Error("no step has been compiled yet: run one, or give with_state its dims")
        return self._compilation

    def compile(self, types: dict[str, DataType]) -> None:
        compilation = self._compiler.opened(types, self._options, StepCompilation)
        compilation.serve_types(types)
        self._compilation = compilation

    def reset(self) -> None:
        with self._alone():
            self._held = {}

    def step(self, inputs: Mapping[str, Any]) -> dict[str, Data]:
        with self._alone(), exhaustion_as_error:
            before = self._held
            try:
                _, outputs, self._held = self._first_that_fits(*self._accept(inputs, before))
                # A result that is also the state's is not ours to give away.
                kept = {id(each.buffer) for each in self._held.values()}
                take = host_arrays.ZeroCopyReader(spared=kept)
                read = take if self.compilation.first.is_last else host_arrays.copied
                return {name: host_arrays.map_tensors(read, outputs[name]) for name in self.outputs}
            except BaseException:  # Ctrl-C too. If the step has taken it, the next one says so.
                self._held = before
                raise

    def rehearsal(self, inputs: Mapping[str, Any]) -> Callable[[Caller], dict[str, Data]]:
        """What runs the next step as often as it is called, on a copy of the state."""
        with self._alone():
            values, held = self._accept(inputs, self._held)
            copies = {name: Held(np.array(each), each.shape) for name, each in held.items()}
        start, _, after = self._first_that_fits(values, copies)

        def again(caller: Caller) -> dict[str, Data]:
            nonlocal after
            for name in [name for name, each in start.items() if each.is_lost]:
                start[name] = Held(after[name].buffer, start[name].shape, after[name].is_zeroed)
            outputs, after = self._advance(values, start, caller)
            return outputs

        return again

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise Error("another thread is using this state: call with_state once for each thread")
        try:
            yield
        finally:
            self._lock.release()

    def _accept(self, inputs: Mapping[str, Any], held: Tensors) -> tuple[dict[str, Data], Tensors]:
        """The other inputs, and the state with what is given of it."""
        values, held = self._interface.accept(inputs, sizes_change=True), dict(held)
        if any(isinstance(value, jax.core.Tracer) for value in values.values()):
            raise Error("a step cannot be traced: use model.to_jax() inside JAX")
        for pair in self._pairs:
            if pair.input in values:  # copied, since a step writes into it
                given = np.array(values.pop(pair.input), order="C")
                held[pair.input] = Held(given, given.shape)
            elif pair.input in held and held[pair.input].is_lost:
                raise Error(
                    f"a step failed or was interrupted while it was writing the state "
                    f"{pair.input!r}, so the state must be reset: call reset()"
                )
        return values, held

    def _first_that_fits(
        self, values: dict[str, Data], held: Tensors
    ) -> tuple[Tensors, dict[str, Data], Tensors]:
        """The state before a step, its outputs, and the state after. What is missing is zeros."""
        if not (missing := [pair for pair in self._pairs if pair.input not in held]):
            return held, *self._advance(values, held)
        errors = []
        for guess in self._guesses(missing, values | held):
            try:
                outputs, after = self._advance(values, start := held | guess)
                for pair in missing:
                    self._require_right_guess(pair, start[pair.input], after[pair.input])
                return start, outputs, after
            except Error as error:
                name, first = next(iter(guess.items()))
                began = f"The state {name!r} began as {TensorType(first.dtype, first.shape)}"
                errors.append(Error(f"{error}. {began}: if that is wrong, give it as an input"))
                if any(each.is_lost for each in held.values()):
                    break
        raise errors[0]

    def _guesses(self, missing: list[Pair], others: Mapping[str, Any]) -> Iterator[Tensors]:
        shapes = {name: x.shape for name, x in others.items() if hasattr(x, "shape")}
        declared = (
            zip(self._interface.declared[k].shape or (), x, strict=False) for k, x in shapes.items()
        )
        sizes = {dim: size for each in declared for dim, size in each if isinstance(dim, str)}
        batch = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
        constants: Mapping[str, Any] = self._compiler.source.graph.constants

        def first(pair: Pair, attempt: int) -> Held:
            if pair.input in constants:
                default = np.array(evaluate(constants[pair.input]))
                return Held(default, default.shape)
            type = pair.first_types(sizes, batch)[attempt]
            require_bytes(self._interface.limits, f"the state {pair.input!r}", type)
            return Held(np.zeros(type.shape, type.dtype), type.shape)

        yield (guess := {pair.input: first(pair, 0) for pair in missing})
        other = {pair.input: first(pair, 1) for pair in missing}
        if any(other[name].shape != each.shape for name, each in guess.items()):
            yield other

    def _require_right_guess(self, pair: Pair, before: Held, after: Held) -> None:
        """An axis that began empty must have grown, and one that was given a size must not have."""
        if pair.input in self._compiler.source.graph.constants or after is before:
            return
        for axis, (old, new) in enumerate(zip(before.shape, after.shape, strict=True)):
            if bool(old) != (old == new):
                raise Error(
                    f"the model does not say how long axis {axis} of {pair.input!r} is at first"
                )

    def _advance(
        self, values: dict[str, Data], held: Tensors, caller: Caller | None = None
    ) -> tuple[dict[str, Data], Tensors]:
        inputs: dict[str, Any] = values | held
        inputs = {name: inputs[name] for name in self._interface.declared if name in inputs}
        compilation = self._compiler.opened(types_of(inputs), self._options, StepCompilation)
        outputs = compilation.execute(Accepted(inputs), caller)
        wait_for(outputs.values())
        self._compilation, after, taken = compilation, dict(held), set[int]()
        for pair in self._pairs:
            result: Any = outputs[pair.output] if pair.output else held[pair.input]
            if getattr(result, "shape", None) not in pair.placeholders:
                _require_feeds(pair, result)
                buffer = getattr(result, "buffer", result)
                is_foreign = any(buffer is value for value in values.values())
                if id(buffer) in taken or is_foreign or isinstance(result, np.ndarray):
                    result = np.array(result)  # each has memory of its own for a step to write to
                taken.add(id(buffer))
                after[pair.input] = (
                    result if isinstance(result, Held) else Held(result, result.shape)
                )
        return outputs, after


def _require_feeds(pair: Pair, result: Any) -> None:
    try:
        if not hasattr(result, "dtype") or result.dtype != (pair.declared.dtype or result.dtype):
            raise Error(f"input {pair.input!r} must be {pair.declared}")
        require_shape(pair.input, result.shape, pair.declared)
    except Error as error:
        raise Error(f"the output {pair.output!r} cannot feed the state: {error}") from None
