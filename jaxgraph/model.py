"""A loaded ONNX model, which compiles to one program for each input signature."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxgraph.atomic import PathLike
from jaxgraph.cache import Cache
from jaxgraph.converters.files import Source, read_model
from jaxgraph.converters.importer import NodeError
from jaxgraph.converters.source import SourceModel, walk
from jaxgraph.converters.staging import DataType, types_of
from jaxgraph.converters.support import Dialect
from jaxgraph.display import Displayed, shortened
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.functional import PureFunction
from jaxgraph.inputs import Interface
from jaxgraph.ir.printer import printable
from jaxgraph.limits import DEFAULT_LIMITS, Limits, exhaustion_as_error
from jaxgraph.options import Options
from jaxgraph.program import Program
from jaxgraph.rewrites.precision import require_matches
from jaxgraph.rewrites.rules import Rule
from jaxgraph.runtime.entropy import Entropy
from jaxgraph.runtime.partitioning import Partitioning, Patterns
from jaxgraph.runtime.weights import WeightStore
from jaxgraph.shardable import shardable
from jaxgraph.stages import Stages

if TYPE_CHECKING:
    from jaxgraph.debug.diagnosis import Diagnosis
    from jaxgraph.debug.findings import Verification
    from jaxgraph.flax_module import OnnxModule

_PROGRAMS_KEPT = 32


def load(
    source: Source,
    *,
    custom_ops: Mapping[tuple[str, str], Callable[..., Any]] | None = None,
    limits: Limits | None = None,
) -> Model:
    """Read a model from a path, from bytes or from an `onnx.ModelProto`. Compiles nothing.

    `custom_ops` maps (domain, op type) to a JAX function, which gets the node's inputs by position
    and its attributes by keyword. It takes the place of any other definition of that op.
    `limits` says how much the model may ask for.
    """
    limits = DEFAULT_LIMITS if limits is None else limits
    if not isinstance(limits, Limits):
        raise Error(f"limits must be a jaxgraph.Limits, not {limits!r}")
    ops = {}
    for key, function in (custom_ops or {}).items():
        if not (isinstance(key, tuple) and len(key) == 2 and callable(function)):
            raise Error(f"custom_ops maps (domain, op type) to a function, which {key!r} does not")
        ops["" if key[0] == "ai.onnx" else key[0], key[1]] = function
    return Model(read_model(source, ops, limits), Dialect(ops, limits))


class Model(Displayed):
    """Made by `load`. Its programs share one copy of the weights, and threads may share it."""

    def __init__(self, source: SourceModel, dialect: Dialect) -> None:
        self._source, self._dialect = source, dialect
        self._interface = Interface(source.graph, dialect.limits)
        self._weights = WeightStore(dialect.limits)
        self._programs: Cache[Program] = Cache(_PROGRAMS_KEPT)
        self._partitionings: Cache[Partitioning] = Cache(_PROGRAMS_KEPT)
        self._entropies: dict[int | None, Entropy] = {}  # a seed's series outlives its programs
        self._is_supported = False

    def run(self, inputs: Mapping[str, Any], **compile_options: Any) -> dict[str, Any]:
        """NumPy arrays by output name. Compiles when the inputs' shapes or the options are new."""
        options = self._checked(compile_options)
        self._require_support()
        values = self._interface.accept(inputs)
        return self._program(types_of(values), options).run(values)

    def compile(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        dims: Mapping[str, int] | None = None,
        target: str | None = None,
        precision: str | None = None,
        keep_float32: Iterable[str] = (),
        optimize: bool = True,
        disable: Iterable[str] = (),
        rules: Iterable[Rule] = (),
        symbols: bool = True,
        strict: bool = False,
        seed: int | None = None,
        dump_to: PathLike | None = None,
        dump_passes: bool = False,
        mesh: Mesh | AbstractMesh | None = None,
        shardings: Mapping[str, PartitionSpec] | None = None,
    ) -> Program:
        """The program for one input signature.

        Args:
            inputs: an example array or a shape, by name, for inputs that the model leaves open.
            dims: sizes for the model's named dimensions.
            target: "cpu" or "gpu", by default JAX's; or "h100" or "a100" to compile only.
            precision: "highest" keeps a GPU from using TF32 for float32. "bfloat16" and "float16"
                give dots, convolutions and attention operands of that type.
            keep_float32: ids or globs of the nodes that a half precision leaves alone.
            optimize: whether to run the built-in rules.
            disable: names of rules to skip.
            rules: rules of your own.
            symbols: whether to lower under scopes that name the ONNX nodes.
            strict: refuse nodes that would fall back to `onnx.reference`.
            seed: makes the series of runs repeatable, for a model with random ops.
            dump_to: a folder for XLA's dump and the source map, to give to `annotate`.
            dump_passes: also dump the module after each XLA pass that changes it.
            mesh: the devices to run on. An `AbstractMesh` suits a target that only compiles.
            shardings: a spec, in the ONNX layout, for the inputs and weights that a glob matches.
                The first match counts, and the other tensors are replicated.
        """
        options = Options.of(
            self._partition,
            target=target,
            precision=precision,
            keep_float32=keep_float32,
            optimize=optimize,
            disable=disable,
            rules=rules,
            symbols=symbols,
            strict=strict,
            seed=seed,
            dump_to=dump_to,
            dump_passes=dump_passes,
            mesh=mesh,
            shardings=shardings,
        )
        self._require_support()
        types = self._interface.signature({} if inputs is None else inputs, dims or {})
        return self._program(types, options)

    def diagnose(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        dims: Mapping[str, int] | None = None,
        **compile_options: Any,
    ) -> Diagnosis:
        """What runs where, and why. It makes up the inputs that are not given, and runs the model.

        A model that cannot run is no error here: the diagnosis says why.
        """
        from jaxgraph.debug.diagnosis import diagnose

        return diagnose(self, inputs, dims or {}, compile_options)

    @exhaustion_as_error
    def verify(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        reference: PathLike | Mapping[str, Any] | None = None,
        tolerance: float | None = None,
        progress: Callable[[str], None] | None = None,
        **compile_options: Any,
    ) -> Verification:
        """Compare the outputs with a reference's. On a mismatch, find the node and the cause.

        Args:
            inputs: by default those in the reference's folder.
            reference: "onnxruntime"; "unoptimized", our own graph without rules; or saved outputs,
                as a mapping, an .npz file or a `test_data_set` folder. By default ONNX Runtime,
                if it is installed and can run the model.
            tolerance: for the outputs' relative error, in place of their types' own.
            progress: gets a line for each step of a search. By default they are logged.
        """
        from jaxgraph.debug.verification import verify

        if self._checked(compile_options).spans_processes:
            raise Error("verify runs in one process: give it a mesh of this process's devices")
        return verify(self, inputs, reference, tolerance, progress, compile_options)

    @exhaustion_as_error
    def to_jax(self, **compile_options: Any) -> tuple[PureFunction, dict[str, Any]]:
        """`fn, params`, where `fn(params, inputs, key=None)` gives `jax.Array`s by output name.

        `params` has the trainable weights, by their ONNX names and in their ONNX layout.
        """
        options = self._checked(compile_options)
        if options.partitioning:
            raise Error("a JAX function takes no mesh: shard its params and inputs yourself")
        if options.seed is not None:
            raise Error("a JAX function takes no seed: call it with key=")
        if options.dump:
            raise Error("a JAX function takes no dump_to: give xla_dump_to to your own jit")
        self._require_support()
        self._require_nodes(options.keep_float32)
        function = PureFunction(self._source.graph, self._dialect, options)
        return function, function.params()

    def to_flax(self, **compile_options: Any) -> OnnxModule:
        """A `flax.nnx.Module` that is called with the inputs mapping, and has `to_jax`'s params."""
        from jaxgraph.flax_module import OnnxModule  # Flax takes a while to import

        return OnnxModule(*self.to_jax(**compile_options))

    def _checked(self, options: Mapping[str, Any]) -> Options:
        for name in options.keys() - _DEFAULT_OPTIONS.keys():
            raise Error(f"there is no option {name!r}.{did_you_mean(name, _DEFAULT_OPTIONS)}")
        return Options.of(self._partition, **{**_DEFAULT_OPTIONS, **options})

    def _partition(self, mesh: Mesh, patterns: Patterns) -> Partitioning:
        return self._partitionings.get(
            (mesh, patterns), lambda: Partitioning(mesh, patterns, shardable(self._source.graph))
        )

    def _require_support(self) -> None:
        if not self._is_supported:
            self._dialect.require_support(self._source.graph.nodes)
            self._is_supported = True

    def _require_nodes(self, patterns: tuple[str, ...]) -> None:
        if patterns:
            nodes = [*walk(self._source.graph.nodes), *self._source.calls.values()]
            require_matches(patterns, (node.id for node in nodes))

    def _program(self, types: dict[str, DataType], options: Options) -> Program:
        def make() -> Program:
            self._require_nodes(options.keep_float32)
            entropy = self._entropies.setdefault(options.seed, Entropy(options.seed))
            stages = Stages(self._dialect, options, self._weights, entropy)
            conflicts = self._interface.conflicts(types)
            try:
                program = Program(self._source, self._interface, types, options, stages)
            except NodeError as error:
                raise Error(f"{conflicts} {error}".strip()) from error.__cause__
            if conflicts:
                warnings.warn(conflicts, stacklevel=5)
            return program

        return self._programs.get((tuple(types.items()), options), make)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {type}" for name, type in self._interface.required.items())
        graph = self._source.graph
        inputs, outputs = (shortened(printable(t)) for t in (inputs, ", ".join(graph.outputs)))
        return f"<Model of {len(graph.nodes)} nodes ({inputs}) -> {outputs}>"


_DEFAULT_OPTIONS = {
    name: parameter.default
    for name, parameter in inspect.signature(Model.compile).parameters.items()
    if name not in ("self", "inputs", "dims")
}
