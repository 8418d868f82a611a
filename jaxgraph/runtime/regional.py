"""A stage as a series of calls of small executables, of which all its equal layers share one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxgraph.ir.constants import Constant
from jaxgraph.ir.graph import Graph
from jaxgraph.limits import exhaustion
from jaxgraph.ops.registry import Array
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.targets import Target
from jaxgraph.runtime.weights import WeightStore
from jaxgraph.util import ahead
from jaxgraph.util.memory import release_freed


class Region(Executable):
    """Its arguments are lists, which JAX flattens without Python. The last inputs are donated.

    It has no scopes, since any name in it would be wrong for all layers but one.
    """

    def __init__(
        self, graph: Graph, target: Target, store: WeightStore, donated_count: int, **settings: Any
    ) -> None:
        self._kept_count = len(graph.inputs) - donated_count
        donated = range(self._kept_count, len(graph.inputs))
        super().__init__(graph, target, store, symbols=False, donated=donated, **settings)
        self.name = "onnx_region"

    @functools.cached_property
    def dispatch(self) -> Callable[..., Any]:
        """JAX's C++ call, which a compiled function reaches through one in Python."""
        compiled: Any = self.compile()
        return compiled._executable.create_cpp_call(compiled._params) or compiled

    def _arguments(self, inputs: Sequence[Array], keys: Array) -> tuple[Any, ...]:
        return list(inputs[: self._kept_count]), keys, list(inputs[self._kept_count :])

    def _in_order(self, inputs: Any, state: Any) -> list[Array]:
        return [*inputs, *state]


class RegionCall(NamedTuple):
    """Its operands by their slots. Its results take the next slots."""

    region: Region
    kept: tuple[int, ...]
    donated: tuple[int, ...]
    freed: list[int]  # the earlier results that no later call reads


class Schedule(NamedTuple):
    """The slots of a run hold the stage's inputs, then the `constants`, then the calls' results."""

    constants: Sequence[Constant]
    calls: Sequence[RegionCall]
    outputs: Sequence[int]


class Regional:
    """Once compiled, it is called as `whole` is, and gives the same results."""

    def __init__(self, whole: Executable, schedule: Schedule) -> None:
        self._whole, self.schedule = whole, schedule
        self.regions = list(dict.fromkeys(call.region for call in schedule.calls))
        self._constants: list[jax.Array] = []
        self._steps: list[tuple[Any, ...]] = []  # the calls, with nothing left to look up

    def compile(self, meanwhile: ahead.Task) -> Self:
        """Python traces the next region, and then lays out the weights, while XLA compiles."""
        with ahead.queue(ahead.thread_count()) as add:
            for region in sorted(self.regions, key=lambda region: -len(region.graph)):
                if not region.restore():
                    region.lower()
                    add(region.compile)
            meanwhile()
            self._constants = self._whole.on_device(self.schedule.constants)
            for region in reversed(self.regions):
                region.compile()
        release_freed()  # by XLA's compiler, which takes tens of megabytes in each thread
        self._steps = [
            (call.region.dispatch, call.region._device_weights, call.region.is_random, *call[1:])
            for call in self.schedule.calls
        ]
        return self

    def __call__(self, inputs: Sequence[Array], keys: np.ndarray | None) -> tuple[jax.Array, ...]:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            with jax.disable_jit(False):
                return self(inputs, keys)
        slots = [*inputs, *self._constants]
        read = slots.__getitem__
        mode = jax.enable_x64.swap_local(True)
        try:
            for compiled, weights, is_random, kept, donated, freed in self._steps:
                rest = keys if is_random else None, [*map(read, donated)]
                try:
                    slots += compiled(weights, [*map(read, kept)], *rest)
                except (ValueError, TypeError) as error:  # an input lies elsewhere
                    if exhaustion(error):
                        raise
                    for slot in (slot for slot in kept if slot < len(inputs)):
                        slots[slot] = self._whole.placed(slot, slots[slot])
                    slots += compiled(weights, [*map(read, kept)], *rest)
                for slot in freed:
                    slots[slot] = None
        finally:
            jax.enable_x64.set_local(mode)
        return tuple(map(read, self.schedule.outputs))
