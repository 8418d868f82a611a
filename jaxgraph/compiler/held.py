"""A compilation whose state tensors stay on the device, in buffers with room to grow."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxgraph.compiler.buckets import Served
from jaxgraph.compiler.open_compilation import OpenCompilation
from jaxgraph.compiler.padding import Padding, cropped, padded
from jaxgraph.compiler.run import Run
from jaxgraph.compiler.stages import Stage
from jaxgraph.converters.importing.frontier import Data, DataType, HostNode
from jaxgraph.ops.axes import Shape
from jaxgraph.ops.registry import Array
from jaxgraph.runtime.weights import put


class Held:
    """A tensor of `shape` at the start of each axis of `buffer`. `is_zeroed` is about the rest."""

    def __init__(self, buffer: Array, shape: Shape, is_zeroed: bool = False) -> None:
        self.buffer, self.shape, self.dtype = buffer, shape, buffer.dtype
        self.is_zeroed = is_zeroed or buffer.shape == shape

    @property
    def is_lost(self) -> bool:
        """Whether a step has taken its memory."""
        return isinstance(self.buffer, jax.Array) and self.buffer.is_deleted()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        # Always a copy, since XLA cannot take over a buffer that NumPy has a view of.
        return np.array(cropped(self.buffer, self.shape), dtype)

    def in_bucket(self, capacity: Shape, with_zeros: bool, device: Any) -> Array:
        """The host moves it to another bucket, which the device could only do by compiling."""
        if self.buffer.shape != capacity or (with_zeros and not self.is_zeroed):
            self.buffer, self.is_zeroed = padded(np.array(self), capacity, True), True
        if isinstance(self.buffer, np.ndarray):
            with jax.enable_x64(True):
                self.buffer = put(self.buffer, device)
        return self.buffer


class _Step(Run):
    def _arguments(self, served: Served, arrays: list[Array]) -> list[Array]:
        padding, device = served.padding, self.stages.options.target.device
        for i, each in enumerate(arrays):
            if isinstance(each, Held):
                capacity = padding.shapes[i] if padding else each.shape
                arrays[i] = each.in_bucket(
                    capacity, bool(padding and i in padding.zeroed_inputs), device
                )
        return super()._arguments(served, arrays)

    def _results(
        self, stage: Stage, padding: Padding, outputs: tuple[Array, ...]
    ) -> tuple[Array, ...]:
        results = stage.imported.results if stage.is_last else {}
        held = [results.get(output or "") for _, output in self.stages.options.state]
        return tuple(
            Held(x, shape, i in padding.zeroed_outputs) if i in held else cropped(x, shape)
            for i, (x, shape) in enumerate(zip(outputs, padding.true_shapes, strict=True))
        )

    def _run_on_host(self, node: HostNode, values: dict[str, Data]) -> None:
        held = (name for name in node.source.reads if isinstance(values.get(name), Held))
        values.update({name: np.array(values[name]) for name in held})
        super()._run_on_host(node, values)


class StepCompilation(OpenCompilation):
    """It takes `Accepted` inputs, with a `Held` for each of the state's."""

    _run_loop = _Step

    def serve_types(self, types: Mapping[str, DataType]) -> Served:
        served = super().serve_types(types)
        self.types = dict(types)  # it shows the step that ran last
        return served

    def _compile(self) -> None:
        # The state's outputs come first, so that no other takes the memory that is meant for them.
        held = {output for _, output in self.options.state}
        outputs = sorted(self.start.outputs, key=lambda name: name not in held)
        self.start = dataclasses.replace(self.start, outputs=tuple(outputs))
