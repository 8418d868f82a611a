"""Steps through two models, and measures how far each pair of tensors is apart.

The first model's tensors wait on disk. The second runs twice: by itself, for the error that has
accumulated, and with each paired tensor replaced by the first model's, for what each node adds.
"""

from __future__ import annotations

import collections
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.signature import Signature
from jaxgraph.debug.compare.pairing import Pair, behind_carriers, computed, pairs_of
from jaxgraph.debug.compare.records import ModelComparison, TensorError
from jaxgraph.debug.interpreter.def_use import DefUse, Key
from jaxgraph.debug.interpreter.stepping import Kernels, Layouts, on_host
from jaxgraph.debug.interpreter.trials import Bench, without_rules
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.types import TensorType, invert, is_float
from jaxgraph.provenance.fates import module_of
from jaxgraph.serving.runner import Runner
from jaxgraph.util.display import counted

Inputs = Mapping[str, Any]


class _Side:
    def __init__(self, compiler: Compiler, options: Options, shared: Kernels | None = None) -> None:
        if not options.target.can_run or options.partitioning or options.tune:
            raise Error("compare needs a target that can run, and takes no mesh and no tune")
        compiler.require_support(options)
        self.compiler, self.options = compiler, options
        self.def_use = DefUse(compiler.source.graph)
        self.kernels = Kernels(compiler.weights, shared)

    def accept(self, inputs: Inputs) -> dict[str, Any]:
        interface = self.compiler.interface
        return interface.accept({k: x for k, x in inputs.items() if k in interface.declared})

    def bench(self, inputs: Inputs, draws: list[np.ndarray]) -> Bench:
        return Bench(
            self.def_use, self.compiler.dialect, self.accept(inputs), self.kernels, draws=draws
        )


class _Spill:
    """Tensors in one file, which has no name and goes when it is closed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[Key, tuple[int, TensorType]] = {}

    def write(self, key: Key, array: np.ndarray) -> None:
        self._places[key] = self._file.seek(0, 2), TensorType.of(array)
        self._file.write(array.tobytes())

    def read(self, key: Key) -> np.ndarray | None:
        if key not in self._places:
            return None
        offset, type = self._places[key]
        self._file.seek(offset)
        return np.frombuffer(self._file.read(type.nbytes), type.dtype).reshape(type.shape)


class _Sums:
    """Of squares, over all input sets and iterations."""

    def __init__(self) -> None:
        self.noise = self.signal = 0.0

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        a, b = (
            np.asarray(x, np.complex128 if x.dtype.kind == "c" else np.float64)
            for x in (actual, expected)
        )
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))  # equal infinities are no error
        with np.errstate(over="ignore", invalid="ignore"):
            self.noise += float(np.square(np.abs(a[differs] - b[differs])).sum())
            self.signal += float(np.square(np.abs(b[np.abs(b) < _MASKED])).sum())

    @property
    def error(self) -> float:
        if not self.noise:
            return 0.0
        is_measurable = self.signal and math.isfinite(self.noise)
        return math.sqrt(self.noise / self.signal) if is_measurable else math.inf


_MASKED = 1e30  # an element as large is a mask's, and would drown the others


def compare(
    a: tuple[Compiler, Options],
    b: tuple[Compiler, Options],
    input_sets: Iterable[Inputs],
    tolerance: float,
) -> ModelComparison:
    first = _Side(*a)
    second = _Side(*b, first.kernels)
    names = [side.compiler.interface.declared for side in (first, second)]
    if any(names) and names[0].keys().isdisjoint(names[1]):
        raise Error(
            f"the models share no input: one takes {list(names[0])}, the other {list(names[1])}"
        )
    if not (pairs := pairs_of(first.def_use, second.def_use)):
        raise Error(
            "the models share no tensor: none has the same name, or the same symbols, in both"
        )
    if (a[1].rules, a[1].target) == (b[1].rules, b[1].target):  # rules would only hide tensors
        first.options, second.options = without_rules(a[1]), without_rules(b[1])

    accumulated, local = (collections.defaultdict[str, _Sums](_Sums) for _ in range(2))
    example = None
    for inputs in input_sets:
        _check(inputs, [*names[0], *names[1]])
        example = example or first.compiler.signature(first.accept(inputs))
        try:
            with tempfile.TemporaryFile() as file:
                _measure(first, second, pairs, inputs, _Spill(file), accumulated, local)
        except OSError as error:
            raise Error(
                f"cannot keep tensors in {tempfile.gettempdir()}: {error.strerror}"
            ) from None
    if example is None:
        raise Error("compare needs one set of inputs or more")
    if not (pairs := [each for each in pairs if each.name in accumulated and each.name in local]):
        raise Error("the models share no tensor: those with one name differ in their shapes")

    def record(pair: Pair) -> TensorError:
        node, errors = pair.node, (accumulated[pair.name].error, local[pair.name].error)
        return TensorError(
            node.id, node.op_type, module_of(node.id, node.origin), pair.name, pair.b[0], *errors
        )

    tensors, types = tuple(map(record, pairs)), example
    return ModelComparison(
        tensors,
        tuple(each for each in tensors if each.name in first.def_use.graph.outputs),
        _unpaired(first.def_use, (each.a for each in pairs)),
        _unpaired(second.def_use, (each.b for each in pairs)),
        tolerance,
        (_name(*a, b[1]), _name(*b, a[1])),
        (first.compiler.source.files, second.compiler.source.files),
        lambda: Runner.of_program(
            first.compiler, a[1], Signature(first.compiler.interface, types, {})
        ),
    )


def _name(compiler: Compiler, options: Options, other: Options) -> str:
    """The model's file name and size, and the options that set it apart from the other side."""

    def settings(each: Options) -> dict[str, object]:
        return {
            "target": each.target.name,
            "precision": each.precision,
            "keep_float32": list(each.keep_float32),
            "optimize": each.rules.built_in,
            "disable": list(each.rules.disable),
            "rules": [rule.name for rule in each.rules.own],
        }

    source = compiler.source
    name = source.path.name if source.path else source.about.graph_name or "ONNX model"
    own = [f"{k}={x!r}" for k, x in settings(options).items() if x != settings(other)[k]]
    return f"{name} ({', '.join([counted(len(source.graph.nodes), 'node'), *own])})"


def _check(inputs: Inputs, known: list[str]) -> None:
    if not isinstance(inputs, Mapping):
        raise Error(f"the inputs must be mappings from names to arrays, not {inputs!r:.80}")
    for name in inputs.keys() - known:
        raise Error(f"neither model has an input {name!r}.{did_you_mean(name, known)}")


def _measure(
    first: _Side,
    second: _Side,
    pairs: list[Pair],
    inputs: Inputs,
    spill: _Spill,
    accumulated: Mapping[str, _Sums],
    local: Mapping[str, _Sums],
) -> None:
    ours = {pair.a[0]: pair for pair in pairs}
    theirs = {name: pair for pair in pairs for name in pair.b}
    draws: list[np.ndarray] = []

    def keep(data: Any, layouts: Layouts) -> None:
        for (name, iteration), perm in layouts.items():
            if name in ours and _is_numeric(data):
                spill.write((ours[name].name, iteration), on_host(data, perm))

    def partners(data: Any, layouts: Layouts) -> Iterator[tuple[Key, np.ndarray, np.ndarray]]:
        """For each name of the value that is paired: it in that tensor's layout, and the other."""
        for (name, iteration), perm in layouts.items():
            if name in theirs and _is_numeric(data):
                actual, expected = on_host(data, perm), spill.read((theirs[name].name, iteration))
                if expected is not None and _are_alike(actual, expected):
                    yield (name, iteration), actual, expected

    def add_up(data: Any, layouts: Layouts) -> None:
        for (name, _), actual, expected in partners(data, layouts):
            accumulated[theirs[name].name].add(actual, expected)

    def add_locally(data: Any, layouts: Layouts) -> None:
        for position, ((name, _), actual, expected) in enumerate(partners(data, layouts)):
            # A value's later names are those of no-ops, which add nothing.
            local[theirs[name].name].add(expected if position else actual, expected)

    def substitute(data: Any, layouts: Layouts) -> Any:
        for key, _, expected in partners(data, layouts):
            perm = layouts[key]
            return np.array(
                expected.transpose(invert(perm)) if perm else expected, data.dtype, order="C"
            )
        return data

    first.bench(inputs, draws).step(first.options, measure=keep)
    bench = second.bench(inputs, draws)
    bench.step(second.options, measure=add_up)
    bench.step(second.options, measure=add_locally, substitute=substitute)


def _is_numeric(data: Any) -> bool:
    return getattr(data, "dtype", np.object_) != np.object_


def _are_alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Codes are not the floats that they stand for."""
    return a.shape == b.shape and is_float(a.dtype) == is_float(b.dtype)


def _unpaired(model: DefUse, carriers: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    paired = {name for each in carriers for name in behind_carriers(model, each)}
    return tuple(name for name in computed(model) if name not in paired)
