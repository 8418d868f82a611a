"""Checks a first step whose state was made up of zeros, in shapes that names of axes suggest."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgraph.compiler.compilation import Compilation
from jaxgraph.compiler.stages import Stage
from jaxgraph.compiler.state_pairs import Pair
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType
from jaxgraph.runtime.executable import KeySequence
from jaxgraph.serving.run import Caller, Run
from jaxgraph.serving.runner import Runner

Axes = tuple[tuple[Pair, int], ...]

# By a step's first stage, the axes that cannot begin empty. Other conversations need no trial.
_settled = weakref.WeakKeyDictionary[Stage, set[Axes]]()


def require_steady_axes(pair: Pair, before: TensorType, after: TensorType) -> None:
    """An axis that began empty must have grown, and one that was given a size must not have."""
    if (after is before and pair.placeholders) or (after.shape in pair.empties and not before.size):
        return
    for axis, (old, new) in enumerate(zip(before.shape, after.shape, strict=True)):
        if bool(old) != (old == new):
            raise _unsaid(pair, axis)


def require_one_start(runner: Runner, zeros: Sequence[Pair], inputs: Mapping[str, Any]) -> None:
    """Refuses zeros where the model would also begin empty, and then fill the axis.

    A sliding window `past[1, t]` beside `x[1, t]` does so. A batch axis cannot.
    `inputs` are those of the step that `runner` has just taken, with the state.
    """
    settled = _settled.setdefault(runner.first, set())
    for name, axes in _doubtful_axes(runner, zeros, inputs):
        if axes not in settled and (filled := _filled_from_empty(runner, name, axes, inputs)):
            raise _unsaid(*filled[0], ", and takes it empty too")
        settled.add(axes)


def _unsaid(pair: Pair, axis: int, more: str = "") -> Error:
    return Error(f"the model does not say how long axis {axis} of {pair.input!r} is at first{more}")


def _doubtful_axes(
    runner: Runner, zeros: Sequence[Pair], inputs: Mapping[str, Any]
) -> Iterator[tuple[str, Axes]]:
    """For each name all axes that have it, as keys and values go together, and then each kind."""
    # What an empty cache has a size for, as a decoder's has for its batch, is no window.
    batches = {dim for x in zeros if not inputs[x.input].size for dim in x.declared.shape or ()}
    named = collections.defaultdict[str, list[tuple[Pair, int]]](list)
    for pair in zeros:
        for axis, dim in enumerate(pair.declared.shape or ()):
            if isinstance(dim, str) and dim not in batches and _is_read(runner, pair.input):
                named[dim].append((pair, axis))
    nodes = runner.source.graph.nodes
    for name, axes in named.items():
        kinds = collections.defaultdict(list)
        for pair, axis in axes:
            readers = frozenset(node.op_type for node in nodes if pair.input in node.reads)
            kinds[pair.declared.shape, readers].append((pair, axis))
        yield from ((name, tuple(each)) for each in (axes, *kinds.values()))


def _is_read(runner: Runner, input: str) -> bool:
    for imported in (stage.imported for stage in runner.stages):
        operands = zip(imported.inputs, imported.graph.inputs, strict=False)
        if any(name == input and value.uses for (name, _), value in operands):
            return True
        if any(input in node.source.reads for node in imported.host_nodes):
            return True
    return False


def _filled_from_empty(runner: Runner, name: str, axes: Axes, inputs: Mapping[str, Any]) -> Axes:
    """Tries the step with these axes empty. A batch's fails as it is imported, before XLA."""
    trial = dict(inputs)
    for input, x in inputs.items():
        for axis, dim in enumerate(runner.interface.declared[input].shape or ()):
            if dim == name and x is not None and x.shape[axis] == 1:  # 1 would broadcast to 0
                trial[input] = np.repeat(np.asarray(trial[input]), 2, axis)
    for pair, axis in axes:
        trial[pair.input] = np.take(trial[pair.input], np.arange(0), axis)
    # Apart from the conversation's own, so that it opens no dimension and draws no random key.
    stages = runner.compiler.stages(runner.options, KeySequence(0), is_lazy=True)
    compilation = Compilation(stages, runner.interface)
    start = compilation.start(trial)
    try:
        results = Run(compilation, Caller()).through(start, trial)
    except Error:
        return ()
    outputs: dict[str | None, Any] = dict(zip(start.outputs, results, strict=True))
    return tuple((pair, axis) for pair, axis in axes if outputs[pair.output].size)
