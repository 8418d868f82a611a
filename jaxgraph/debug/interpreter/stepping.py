"""Runs a program's graphs one IR node at a time, so that every value can be looked at.

Probes inside the compiled program would cost XLA one kernel each, and could not leave a loop.
Here a model's layers share their kernels, control flow is Python's, and a value is dropped after
its last use. The price is that nothing fuses, so whoever steps also checks the compiled program.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgraph.compiler.options import Options
from jaxgraph.compiler.stages import Stage
from jaxgraph.converters.fallback.host_loops import Body
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.debug.interpreter.def_use import DefUse, Iteration, Key
from jaxgraph.ir.builder import NodeBuilder
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import Permutation
from jaxgraph.ops.cast import bit_width
from jaxgraph.ops.registry import Array, is_random
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.weights import WeightStore
from jaxgraph.serving.run import Caller

HOST = "host"
# XLA rounds these differently with a constant operand: x / 3 becomes a product, and so does x ** 2.
_SPECIALIZED = ("div", "pow")
Keys = np.ndarray | None
Layouts = Mapping[Key, Permutation | None]


@dataclass(frozen=True, slots=True)
class Observation:
    """`content` is what was measured of a value. `perm` turns that value into the ONNX tensor."""

    content: Any
    perm: Permutation | None
    device: str
    is_constant: bool


class Kernels:
    """One executable for each distinct op, attributes, operand types and compiled-in literals.

    They hold no weights, so two models can share them: give the other's kernels as `shared`.
    """

    def __init__(self, store: WeightStore, shared: Kernels | None = None) -> None:
        self.store = store
        self._executables: dict[Hashable, Executable] = shared._executables if shared else {}

    def executable(self, graph: Graph, options: Options) -> Executable:
        precision = options.precision
        return Executable(graph, options.target, self.store, precision=precision, symbols=False)

    def run(self, node: Node, operands: list[Array], keys: Keys, options: Options) -> list[Array]:
        if node.is_constant:
            literal = node.output.literal
            device = options.target.device
            return [self.store.get(node.attrs["value"], device) if literal is None else literal]
        signature = tuple(v.type if _is_argument(v, node) else v.constant for v in node.inputs)
        key = node.op, repr(node.attrs), signature, node.bodies, options.precision, options.target
        if key not in self._executables:
            self._executables[key] = self.executable(_alone(node), options)
        executable = self._executables[key]
        arrays = [x for x, v in zip(operands, node.inputs, strict=True) if _is_argument(v, node)]
        results = executable(arrays, keys if executable.is_random else None)
        # JAX 0.10 refuses a committed array of under 8 bits an element as an argument.
        return [np.asarray(x) if bit_width(x.dtype) < 8 else x for x in results]


def _is_argument(operand: Value, node: Node) -> bool:
    """A scalar is passed in, or each scale of a quantized model would need its own kernel."""
    literal = operand.literal
    return literal is None or (literal.size == 1 and node.op not in _SPECIALIZED)


def _alone(node: Node) -> Graph:
    b = NodeBuilder(Graph(), node.symbols)
    inputs = [
        b.graph.add_input(v.type)
        if v.literal is None or _is_argument(v, node)
        else b.literal(v.literal)
        for v in node.inputs
    ]
    types = [value.type for value in node.outputs]
    b.graph.outputs = b.node(node.op, inputs, node.attrs, types, bodies=node.bodies).outputs
    return b.graph


class Replayer(Caller):
    """Replays random keys: runs that share one list of `draws` draw the same numbers."""

    takes_buckets = False

    def __init__(self, draws: list[np.ndarray]) -> None:
        self._draws, self._calls = draws, itertools.count()

    def in_xla(self, stage: Stage, arrays: list[Any], keys: Keys) -> tuple[Any, ...]:
        return super().in_xla(stage, arrays, self.replayed(keys))

    def replayed(self, keys: Keys) -> Keys:
        if keys is None:
            return None
        call = next(self._calls)
        if call == len(self._draws):
            self._draws.append(keys)
        return self._draws[call]


class Stepper(Replayer):
    """Measures each value that is an ONNX tensor, once, however many names it has.

    `after_stage` gets each stage with its operands, keys and results. `substitute` gives the value
    that the run goes on with, in place of one that has just been measured.
    """

    def __init__(
        self,
        def_use: DefUse,
        options: Options,
        kernels: Kernels,
        draws: list[np.ndarray],
        measure: Callable[[Any, Layouts], Any] = lambda data, _: data,
        after_stage: Callable[[Stage, list[Any], Keys, tuple[Any, ...]], None] | None = None,
        substitute: Callable[[Any, Layouts], Any] = lambda data, _: data,
    ) -> None:
        super().__init__(draws)
        self._def_use, self._options, self._kernels = def_use, options, kernels
        self._measure, self._after_stage, self._substitute = measure, after_stage, substitute
        self.iteration: Iteration = ()
        self.observations: dict[Key, Observation] = {}
        self.random_ids: set[str] = set()

    def in_xla(self, stage: Stage, arrays: list[Any], keys: Keys) -> tuple[Any, ...]:
        keys = self.replayed(keys)
        results = tuple(self.evaluate(stage.imported.graph, arrays, keys))
        if self._after_stage:
            self._after_stage(stage, arrays, keys, results)
        return results

    def on_host(self, node: SourceNode, inputs: Sequence[Any]) -> list[Any]:
        self.see_all(filter(None, node.inputs), inputs)
        results = super().on_host(node, inputs)
        self.see_all(filter(None, node.outputs), results)
        return results

    def drive(self, node: SourceNode, inputs: list[Any], body: Body) -> list[Any]:
        (graph,), outer, count = node.subgraphs, self.iteration, itertools.count()

        def counted(*arguments: Any) -> list[Any]:
            self.iteration = (*outer, next(count))
            self.see_all(graph.inputs, arguments)
            results = body(*arguments)
            self.see_all(graph.outputs, results)
            return results

        self.see_all(node.inputs, inputs)
        results = super().drive(node, inputs, counted)
        self.iteration = outer
        self.see_all(node.outputs, results)
        return results

    def see_all(self, names: Iterable[str], values: Iterable[Any]) -> None:
        """Observes values on the host's side of a stage, unless they were observed in XLA."""
        for name, data in zip(names, values, strict=False):
            device = self._options.target.name if isinstance(data, jax.Array) else HOST
            self._see({name: None}, data, device, False)

    def _see(
        self, tensors: Mapping[str, Permutation | None], data: Any, device: str, is_constant: bool
    ) -> Any:
        def_use = self._def_use
        layouts = {
            key: perm
            for name, perm in tensors.items()
            if (name in def_use.homes or name in def_use.constants)
            and (key := def_use.key(name, self.iteration)) not in self.observations
        }
        if layouts:
            content = self._measure(data, layouts)
            for key, perm in layouts.items():
                self.observations[key] = Observation(content, perm, device, is_constant)
        return self._substitute(data, layouts) if layouts else data

    def evaluate(self, graph: Graph, inputs: Sequence[Array], keys: Keys) -> list[Array]:
        arrays: dict[Value, Array] = {}
        uses_left: collections.Counter[Value] = collections.Counter()

        def define(values: Sequence[Value], results: Sequence[Array]) -> None:
            for value, result in zip(values, results, strict=True):
                array = self._see(
                    value.tensors, result, self._options.target.name, bool(value.constant)
                )
                if value.uses:
                    arrays[value], uses_left[value] = array, len(value.uses)

        def take(value: Value) -> Array:
            uses_left[value] -= 1
            return arrays[value] if uses_left[value] else arrays.pop(value)

        define(graph.inputs, inputs)
        for node in graph:
            define(node.outputs, self._run(node, list(map(take, node.inputs)), keys))
        return list(map(take, graph.outputs))

    def _run(self, node: Node, operands: list[Array], keys: Keys) -> list[Array]:
        match node.op:
            case "if":
                return self.evaluate(node.bodies[not operands[0]], operands[1:], keys)
            case "call":
                return self.evaluate(node.bodies[0], operands, keys)
            case "while":
                return self._while(node, operands, keys)
            case "scan" if node.attrs["length"]:
                return self._scan(node, operands, keys)
        if is_random(node):
            self.random_ids.update(node.symbols)
        return self._kernels.run(node, operands, keys, self._options)

    def _while(self, node: Node, operands: list[Array], keys: Keys) -> list[Array]:
        limit, condition, *rest = operands
        state, captured = rest[: len(node.outputs)], rest[len(node.outputs) :]
        for i in range(np.asarray(limit).item()):
            if not condition:
                break
            condition, *state = self._iterate(node, i, [*state, *captured], keys)
        return state

    def _scan(self, node: Node, operands: list[Array], keys: Keys) -> list[Array]:
        carried, end = node.attrs["carried"], len(operands) - node.attrs["captures"]
        state, scanned, rows = operands[:carried], list(map(np.asarray, operands[carried:end])), []
        for i in range(node.attrs["length"]):
            inputs = [*state, *(each[i, ...] for each in scanned), *operands[end:]]
            results = self._iterate(node, i, inputs, keys)
            state = results[:carried]
            rows.append(results[carried:])
        return [*state, *(np.stack(column) for column in zip(*rows, strict=True))]

    def _iterate(self, node: Node, i: int, inputs: list[Array], keys: Keys) -> list[Array]:
        outer, self.iteration = self.iteration, (*self.iteration, i)
        keys = None if keys is None else np.asarray(_keys_of_iteration(keys, np.uint32(i)))
        results = self.evaluate(node.bodies[0], [np.array(i, np.int64), *inputs], keys)
        self.iteration = outer
        return results


@jax.jit
def _keys_of_iteration(keys: Array, iteration: Array) -> Array:
    """The random keys of one loop iteration, as the lowering derives them."""
    wrapped = jax.random.wrap_key_data(keys, impl="threefry2x32")
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (0, None))(wrapped, iteration))


def on_host(data: Any, perm: Permutation | None = None) -> Any:
    """A value as NumPy data, in the ONNX tensor's layout. Waits until it is ready."""
    if isinstance(data, list):
        return [on_host(item) for item in data]
    if not hasattr(data, "dtype"):
        return data
    return np.asarray(data) if perm is None else np.asarray(data).transpose(perm)
