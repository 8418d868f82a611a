"""A language model as generation calls it: ids and a KV cache in, the last logits out."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.forms import Form
from jaxgraph.compiler.inputs import Interface
from jaxgraph.compiler.ladders import Ladder
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.plan_table import key_of
from jaxgraph.compiler.signature import Signature
from jaxgraph.compiler.state_pairs import Pair
from jaxgraph.converters.importing.frontier import Frontier, import_stage, types_of
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.generation.bounds import bounds_of
from jaxgraph.generation.roles import HOW_TO_NAME, Padding, Roles
from jaxgraph.generation.step_graph import CHUNK, IDS, LENGTHS, step_graph, step_pairs
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.axes import Shape
from jaxgraph.ops.registry import Array
from jaxgraph.serving.held import Held, Report, Step
from jaxgraph.serving.runner import Runner, Types
from jaxgraph.util.cache import Cache

# A prompt goes through in chunks, each padded to one of these lengths. The longer ones stay just
# below a power of two, so that they and the cache's margin do not spill into the next capacity.
CHUNK_LENGTHS = (16, 60, 252)
_DECODERS_KEPT = 8  # for each model

_decoders = weakref.WeakKeyDictionary[Compiler, Cache["Decoder"]]()


class Logits(NamedTuple):
    """They may still be under way, and so may the bounds checks of the steps that led to them."""

    values: jax.Array  # float32 [rows, vocabulary], with any padding of the batch after the rows
    reports: list[Report]


class Decoder:
    """All conversations with one model share it. Each runs it with a `Runner` of its own."""

    def __init__(self, compiler: Compiler, pairs: tuple[Pair, ...], roles: Roles) -> None:
        _require_caches(pairs)
        self.pairs, self.roles, graph = pairs, roles, compiler.source.graph
        self._caches = [(i, x.cache_axis) for i, x in enumerate(pairs) if x.cache_axis is not None]
        self.first_cache = self._caches[0]  # its slot and its axis
        self._declared, self.bounds = graph.inputs, bounds_of(graph, roles)
        self.ids_shape = graph.inputs[roles.input_ids].shape or (None, None)
        # A merged decoder's cached branch is traced for one id, at times without a causal mask.
        self.appends_one_id = bool(roles.use_cache_branch) or self.ids_shape[1] == 1
        self.takes_margin = roles.padding is not Padding.NONE and not roles.use_cache_branch
        others = {name: graph.inputs[name] for name in roles.others}
        self._others = Interface(dataclasses.replace(graph, inputs=others))
        self._names = [pair.input for pair in pairs]
        self._graph = step_graph(graph, roles, pairs)
        self._compiler = compiler.for_graph(self._graph)
        self._inferred: Cache[Mapping[str, TensorType]] = Cache(1)

    @classmethod
    def of(cls, compiler: Compiler, pairs: tuple[Pair, ...], roles: Roles) -> Decoder:
        known = _decoders.setdefault(compiler, Cache(_DECODERS_KEPT))
        return known.get((pairs, roles), lambda: cls(compiler, pairs, roles))

    def runner(self, options: Options, in_regions: bool = True) -> Runner:
        dims = {dim for each in self._graph.inputs.values() for dim in each.shape or ()}
        ladders = {name: Ladder(sizes) for name, sizes in options.buckets or () if name in dims}
        options = dataclasses.replace(options, buckets=())
        state = step_pairs(self._graph, self.pairs)
        compilation = self._compiler.compilation(
            options, {CHUNK: Ladder(CHUNK_LENGTHS)} | ladders, state
        )
        return Runner(self._compiler, options, compilation, is_strict=not in_regions)

    def accept(self, given: Any, earlier: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Copies of the inputs that only the user can give."""
        others = self.roles.others
        if not isinstance(given, Mapping):
            raise Error(f"inputs must map names to arrays, not {type(given).__name__}")
        for name in given.keys() - others:
            raise Error(
                f"inputs cannot give {name!r}.{did_you_mean(str(name), others)} Besides what "
                f"generation makes itself, the model takes {', '.join(map(repr, others)) or 'none'}"
            )
        inputs = {**(earlier or {}), **given}
        for name, declared in self._others.required.items():
            if name not in inputs:
                raise Error(
                    f"the model needs the input {name!r} ({declared}). Give it as inputs="
                    f"{{{name!r}: ...}}. If it is a mask or positions under a name that generation "
                    f"does not look for, {HOW_TO_NAME}"
                )
        return {name: np.array(x) for name, x in self._others.accept(inputs).items()}

    def sizes_in(self, expected: Signature) -> tuple[Sequence[int], int]:
        """The batch sizes and the longest conversation that `dims` gives."""
        slot, cache_axis = self.first_cache

        def sizes(input: str, axis: int) -> Sequence[int]:
            ladder = expected.ladders.get(str((self._declared[input].shape or ())[axis]))
            return (ladder and ladder.sizes) or [expected.types[input].shape[axis]]  # type: ignore[union-attr]

        longest = sizes(self._names[slot], cache_axis)[-1] + sizes(self.roles.input_ids, 1)[-1]
        return sizes(self.roles.input_ids, 0), longest

    def step(
        self, runner: Runner, held: Held, ids: Array, lengths: np.ndarray, inputs: Mapping[str, Any]
    ) -> tuple[Held, Logits]:
        """Launches one forward pass, and waits for nothing. The cache's buffers are donated."""
        type = TensorType(np.int32, ids.shape)
        slots = (type, ids, Form.plain(type)), (type, None, Form.plain(type))
        step = runner.start_run(Step, reads_checks=False)
        step.take(Held.of([*held.slots(), *slots])._replace(written=held.written))
        values = self._values(held.types, ids.shape, inputs) | {LENGTHS: lengths}
        after = step.advanced(runner.finish(step, *runner.begin(values), values))
        for slot, axis in self._caches:
            if after.types[slot].shape[axis] != held.types[slot].shape[axis] + ids.shape[1]:
                raise Error(
                    f"generation needs a KV cache that each step extends, but {ids.shape[1]} ids "
                    f"took {self._names[slot]!r} from {held.types[slot]} to {after.types[slot]}"
                )
        held = Held(after.types[:-2], after.buffers[:-2], after.forms[:-2], after.written)
        return held, Logits(after.buffers[-1], step.reports)

    def is_compiled(
        self, runner: Runner, held: Held, shape: Shape, inputs: Mapping[str, Any]
    ) -> bool:
        """Whether `step` has a program for ids of this shape."""
        values, compilation = self._values(held.types, shape, inputs), runner.compilation
        key = key_of(compilation.start(values), values, {})
        return compilation.plans.find(key, is_exact=False) is not None

    def types(self, shape: Shape, past: int, inputs: Mapping[str, Any]) -> Types:
        """Those of a step's inputs, for ids of this shape."""
        caches = self.cache_types(shape[0], past, inputs)
        return types_of(self._values(caches, shape, inputs))

    def cache_types(self, batch: int, length: int, inputs: Mapping[str, Any]) -> list[TensorType]:
        """What is set once, as an encoder's keys are, begins empty unless it is among `inputs`."""

        def type_of(pair: Pair) -> TensorType:
            if pair.output is None:
                return TensorType.of(inputs[pair.input])
            sizes = {pair.batch_axis: batch, pair.cache_axis: length}
            dims = [sizes.get(axis, dim) for axis, dim in enumerate(pair.declared.shape or ())]
            if length and pair.cache_axis is not None and not all(type(x) is int for x in dims):
                inferred = self._inferred.get((), functools.partial(self._infer, batch, inputs))
                dims = [sizes.get(axis, n) for axis, n in enumerate(inferred[pair.output].shape)]
            shape = (x if type(x) is int else 0 for x in dims)
            return TensorType(pair.declared.dtype or np.float32, shape)

        return list(map(type_of, self.pairs))

    def _infer(self, batch: int, inputs: Mapping[str, Any]) -> Mapping[str, TensorType]:
        """The types in a first step. The model builder's files only name the size of a head."""
        types = self.types((batch, 1), 0, inputs)
        stage = import_stage(Frontier.of(self._graph, types), types, {}, self._compiler.dialect)
        for pair in self.pairs:
            if pair.cache_axis is not None and pair.output not in stage.types:
                raise Error(f"the model does not say what shape {pair.input!r} has")
        return stage.types

    def _values(
        self, caches: Iterable[TensorType], shape: Shape, inputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        own = {IDS: TensorType(np.int32, shape), LENGTHS: TensorType(np.int64, shape[:1])}
        return {**own, **inputs, **dict(zip(self._names, caches, strict=True))}


def _require_caches(pairs: tuple[Pair, ...]) -> None:
    for pair in pairs:
        is_cache = pair.cache_axis is not None and pair.declared.dtype is not None
        if not (is_cache or pair.is_set_once):
            raise Error(
                f"generation needs a KV cache that each step extends, and by its declared shapes "
                f"{pair.input!r} is none: it is {pair.declared}, and its output is {pair.result}"
            )
    if all(pair.is_set_once for pair in pairs):
        raise Error("generation needs a KV cache, and no output feeds the state")
