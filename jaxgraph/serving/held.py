"""A state's buffers on the device, and the step that takes them to their next values."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgraph.compiler.forms import CACHE_AXIS, Form
from jaxgraph.compiler.holding import Offsets, Read
from jaxgraph.compiler.plan import Call
from jaxgraph.converters.importing.frontier import Data, Frontier, HostNode, type_of
from jaxgraph.converters.importing.index_checks import IndexCheck
from jaxgraph.ir.types import TensorType, invert
from jaxgraph.ops.registry import Array
from jaxgraph.runtime.weights import put_together
from jaxgraph.serving.run import Run
from jaxgraph.util.memory import aligned_empty

Report = tuple[Sequence[IndexCheck], Array]  # a stage's bounds checks, and how they came out


class Held(NamedTuple):
    """A slot for each tensor. One that no step has read yet is still a NumPy array."""

    types: tuple[TensorType, ...]
    buffers: tuple[Array, ...]
    forms: tuple[Form, ...]
    # For the caches that are written at offsets: each example's rows that may not be zeros.
    written: np.ndarray | None = None

    @classmethod
    def of(cls, slots: Iterable[tuple[TensorType, Array, Form]]) -> Held:
        return cls(*zip(*slots, strict=True))

    def slots(self) -> list[tuple[TensorType, Array, Form]]:
        return list(zip(self.types, self.buffers, self.forms, strict=True))

    def copy(self) -> Held:
        with jax.enable_x64(True):
            twins = (
                x if isinstance(x, np.ndarray) else jax.device_put(x, may_alias=False)
                for x in self.buffers
            )
            return self._replace(buffers=jax.block_until_ready(tuple(twins)))


def slot_of(content: Any) -> tuple[TensorType, np.ndarray, Form]:
    array = np.array(content, order="C")
    return (type := TensorType.of(array)), array, Form.plain(type)


def is_lost(buffer: Array) -> bool:
    """Whether a step has taken its memory."""
    return isinstance(buffer, jax.Array) and buffer.is_deleted()


def _laid_out(content: np.ndarray, form: Form) -> np.ndarray:
    content = content.transpose(form.perm)
    whole = aligned_empty([form.shape[axis] for axis in form.perm], form.dtype)
    whole[...] = 0
    with np.errstate(over="ignore"):
        whole[tuple(map(slice, content.shape))] = content
    return whole


class Step(Run):
    """A run in whose `values` each tensor of the state stands as its type."""

    def take(self, held: Held) -> None:
        self._written = held.written
        self._types, self._buffers, self._forms = map(list, held[:3])
        self._launched: tuple[Call, Sequence[Array]] | None = None
        self.reports: list[Report] = []  # for a caller that does not read the checks at once

    def advanced(self, outputs: dict[str, Data]) -> Held:
        """The state after the step."""
        types, buffers, forms = list(self._types), list(self._buffers), list(self._forms)
        if self._launched:
            call, results = self._launched
            for write, type in zip(call.plan.stage.holding.writes, call.written_types, strict=True):
                slot = write.slot
                types[slot], buffers[slot], forms[slot] = type, results[write.result], write.form
        else:  # the host has ended the run
            self._written = None
            for slot, pair in enumerate(self.compilation.stages.state):
                if pair.output and pair.is_fed_by(type_of(outputs[pair.output])):
                    types[slot], buffers[slot], forms[slot] = slot_of(outputs[pair.output])
        return Held(tuple(types), tuple(buffers), tuple(forms), self._written)

    def undone(self, before: Held) -> Held:
        """The state before a step that failed. A cache that it appended to has its old length."""
        if self._launched is None:
            return before
        (call, results), slots = self._launched, before.slots()
        holding = call.plan.stage.holding
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # then XLA has failed too
            for slot, result, form, _ in holding.writes:
                type, buffer, _ = slots[slot]
                if is_lost(buffer) and slot in holding.appended:
                    cache = results[result].block_until_ready()
                    slots[slot] = type, cache, form._replace(is_zeroed=False)
        return Held.of(slots)

    def rewound(self, after: Held) -> Held:
        """A state with which this step runs again as it did, without a copy. Its rows are junk."""
        pairs = zip(self._buffers, after.buffers, strict=True)
        buffers = tuple(new if is_lost(old) else old for old, new in pairs)
        return Held(tuple(self._types), buffers, tuple(self._forms), np.zeros(1, int))

    def through(
        self, frontier: Frontier, values: dict[str, Any], call: Call | None = None
    ) -> list[Data]:
        results: list[Any] = super().through(frontier, values, call)
        if TensorType not in map(type, results):
            return results
        returned = dict(zip(frontier.outputs, results, strict=True))
        self._fetch(frontier.outputs, returned)
        return [returned[name] for name in frontier.outputs]

    def _operands(self, call: Call, values: dict[str, Any]) -> list[Array]:
        stage, buffers, forms = call.plan.stage, self._buffers, self._forms
        if stage.is_empty:
            self._fetch([name for name, _ in stage.imported.inputs], values)
        arrays = super()._operands(call, values)
        offsets, stale = None, frozenset[int]()
        if at := stage.holding.offsets:
            offsets = at.function(arrays).astype(np.int64)
            stale = at.slots if self._overwrites(at, offsets) else stale
            self._written = offsets + at.rows
        elif stage.holding.writes:
            self._written = None
        if unread := [x for x in stage.holding.reads if type(buffers[x.slot]) is np.ndarray]:
            self._upload(unread)
        moves = collections.defaultdict(list)
        for slot, _, wanted in stage.holding.reads:
            form = forms[slot]
            if form[:3] != wanted[:3] or wanted.is_zeroed > form.is_zeroed or slot in stale:
                has_offsets = at is not None and slot in at.slots
                moves[form, wanted, has_offsets, self._types[slot].shape].append(slot)
        for (form, wanted, has_offsets, shape), slots in moves.items():
            mover = self.compilation.stages.mover(form, wanted, has_offsets)
            limits = [np.array(shape, np.int64), *[offsets] * has_offsets]
            zeroed = wanted._replace(is_zeroed=True)
            for slot, moved in zip(
                slots, mover.map([buffers[i] for i in slots], limits), strict=True
            ):
                buffers[slot], forms[slot] = moved, zeroed
        for slot, operand, _ in stage.holding.reads:
            arrays[operand] = buffers[slot]
        return arrays

    def _overwrites(self, at: Offsets, offsets: np.ndarray) -> bool:
        """Whether an example goes back. The step then gets a copy that is cleared from there."""
        shape = self._types[min(at.slots)].shape
        batch, length = shape[0], shape[CACHE_AXIS]
        written = length if self._written is None else np.minimum(self._written[:batch], length)
        # XLA would move a row that is out of range, which the step then refuses, onto the last.
        return bool((np.minimum(offsets[:batch], at.capacity - 1) < written).any())

    def _launch(self, call: Call, arrays: list[Array]) -> list[Array]:
        results = super()._launch(call, arrays)
        for index, checks in () if self.reads_checks else call.plan.stage.imported.checks.items():
            self.reports.append((checks, results[index]))
        if call.plan.stage.holding.ends_step:
            self._launched = call, results
        return results

    def _run_on_host(self, node: HostNode, values: dict[str, Any]) -> None:
        self._fetch(node.source.reads, values)
        super()._run_on_host(node, values)

    def _upload(self, reads: list[Read]) -> None:
        wholes = [_laid_out(self._buffers[slot], form) for slot, _, form in reads]
        with jax.enable_x64(True):
            uploaded = put_together(wholes, self.compilation.stages.options.target.device)
        for (slot, _, form), buffer in zip(reads, uploaded, strict=True):
            self._buffers[slot], self._forms[slot] = buffer, form._replace(is_zeroed=True)

    def _fetch(self, names: Iterable[str], values: dict[str, Any]) -> None:
        """Puts the tensors of the state among these in the place of their types."""
        wanted = {name for name in names if type(values.get(name)) is TensorType}
        for slot, pair in enumerate(self.compilation.stages.state if wanted else ()):
            if pair.input in wanted:
                # A copy, since XLA cannot take over a buffer that NumPy has a view of.
                whole = np.array(self._buffers[slot]).transpose(invert(self._forms[slot].perm))
                true = self._types[slot]
                values[pair.input] = np.array(whole[tuple(map(slice, true.shape))], true.dtype)
