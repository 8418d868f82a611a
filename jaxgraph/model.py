"""A loaded ONNX model, which compiles to one program for each input signature."""

from __future__ import annotations

import marshal
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import onnx
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxgraph.compiler.driver import OPTION_NAMES, Compiler
from jaxgraph.compiler.state_pairs import pairs_of
from jaxgraph.converters.export.saving import checked_path
from jaxgraph.converters.reading.files import Source
from jaxgraph.converters.reading.source import Declared
from jaxgraph.errors import Error
from jaxgraph.generation.session import Session
from jaxgraph.interop.jax_function import PureFunction
from jaxgraph.interop.open_export import OpenExport
from jaxgraph.ir.printer import printable
from jaxgraph.limits import Limits, exhaustion_as_error
from jaxgraph.program import Program, compile_program
from jaxgraph.rewrites.engine.rules import Rule
from jaxgraph.serving.runner import Runner
from jaxgraph.serving.state import State
from jaxgraph.stateful import StatefulProgram
from jaxgraph.tuning.search import tuned
from jaxgraph.util import display
from jaxgraph.util.atomic import PathLike
from jaxgraph.util.cache import Cache
from jaxgraph.util.display import shortened

if TYPE_CHECKING:
    from jaxgraph.debug.diagnose import Diagnosis
    from jaxgraph.debug.verify.findings import Verification
    from jaxgraph.interop.flax_module import OnnxModule
    from jaxgraph.quantize.records import Quantization


_OPTION_SETS_KEPT = 32


def load(
    source: Source,
    *,
    custom_ops: Mapping[tuple[str, str], Callable[..., Any]] | None = None,
    limits: Limits | None = None,
    cache_dir: PathLike | None = None,
) -> Model:
    """Read a model from a path, from bytes or from an `onnx.ModelProto`. Compiles nothing.

    `custom_ops` maps (domain, op type) to a JAX function, which gets the node's inputs by position
    and its attributes by keyword. It takes the place of any other definition of that op.
    `limits` says how much the model may ask for. `cache_dir` is a folder in which compiled
    programs and tuning outlive the process. It holds machine code, so only you may write to it.
    """
    return Model(Compiler(source, custom_ops, limits, cache_dir))


@dataclass(frozen=True)
class TensorInfo:
    """A dimension is a size, a name or None. What the model does not declare is None too."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None

    @classmethod
    def _of(cls, name: str, declared: Declared) -> TensorInfo:
        while declared.element:  # a sequence, an optional or a map
            declared = declared.element
        return cls(name, declared.dtype, declared.shape)


class Model:
    """Made by `load`. Its programs share one copy of the weights, and threads may share it."""

    def __init__(self, compiler: Compiler, quantization: Quantization | None = None) -> None:
        self._compiler, self._quantization = compiler, quantization
        self._programs = weakref.WeakValueDictionary[Hashable, Program]()
        self._runners: Cache[Runner] = Cache(_OPTION_SETS_KEPT)

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        return Model(
            self._compiler, self._quantization
        )  # a model cannot change, so copies share all

    @property
    def inputs(self) -> list[TensorInfo]:
        """The inputs that have no default, each with its `name`, `dtype` and `shape`."""
        return [TensorInfo._of(*each) for each in self._compiler.interface.required.items()]

    @property
    def outputs(self) -> list[TensorInfo]:
        """Like `inputs`, as the model declares them."""
        graph = self._compiler.source.graph
        return list(map(TensorInfo._of, graph.outputs, graph.output_types))

    def run(self, inputs: Mapping[str, Any], **compile_options: Any) -> dict[str, Any]:
        """NumPy arrays by output name. It takes the options of `compile`.

        The first sizes are compiled exactly. A dimension whose size then changes is served from
        buckets, each of which is compiled once. `buckets=False` compiles for every new size.
        """

        def make() -> Runner:
            options = self._compiler.options(compile_options)
            return Runner(self._compiler, tuned(self._compiler, options, inputs).options)

        if compile_options.get("dump_to") is not None:  # its path may mean another folder by now
            return make().run(inputs)
        try:  # plain options are known again by their bytes, without a second check
            key: Hashable = marshal.dumps(compile_options, 2), jax.config.jax_default_device  # type: ignore[attr-defined]
        except ValueError:
            key = self._compiler.options(compile_options)
        return self._runners.get(key, make).run(inputs)

    def compile(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        dims: Mapping[str, int | range] | None = None,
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
        buckets: Mapping[str, Iterable[int]] | bool | None = None,
        tune: bool | float = False,
    ) -> Program:
        """The program for one input signature, or for ranges of sizes.

        Args:
            inputs: an example array or a shape, by name, for inputs that the model leaves open.
            dims: a size, or a range of sizes, for each of the model's named dimensions.
            target: "cpu" or "gpu", by default JAX's; or "h100" or "a100" to compile only.
            precision: "highest" is the model's own arithmetic: no TF32, and the model's NaNs and
                infinities. "bfloat16" and "float16" give dots, convolutions and attention
                operands of that type.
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
            buckets: the capacities to compile for, by dimension, in place of the default ones.
            tune: time the alternatives on this device, for a minute or so many seconds, and keep
                the fastest.
        """
        given = {name: value for name, value in locals().items() if name in OPTION_NAMES}
        options = self._compiler.options(given)
        runner, trials = compile_program(
            self._compiler, {} if inputs is None else inputs, dims or {}, options
        )
        key = options, *runner.signature().items()
        return self._programs.setdefault(key, Program(runner, trials))

    def with_state(
        self,
        state: Mapping[str, str | None] | None = None,
        *,
        names: Mapping[str, str] | None = None,
        dims: Mapping[str, int | range] | None = None,
        **compile_options: Any,
    ) -> StatefulProgram:
        """A program that holds some inputs on the device, and feeds them from its own outputs.

        Args:
            state: for an input's name, the output that feeds it. A `*` stands for the same text
                in both, as in `{"past.*": "present.*"}`. An input without such an output, or with
                None for it, keeps what it was last given. By default, a KV cache under its usual
                names.
            names: for `generate`, the model's own names for "input_ids", "attention_mask",
                "position_ids", "cache_position", "use_cache_branch" or "logits".
            dims: a size or a range of sizes for each of the model's named dimensions. One step is
                compiled now, and `warm_up` compiles the rest. Other sizes compile when they come.
        """
        options = self._compiler.options(compile_options)
        if options.tune and dims is None:
            raise Error("with a state, tune needs the dims of the step that it is to time")
        expected = None if dims is None else self._compiler.expected(dims, options)
        compiler, pairs = self._compiler, pairs_of(self._compiler.source.graph, state)
        options, trials = tuned(compiler, options, {}, expected, pairs)
        runner = Runner(compiler, options, compiler.compilation(options, state=pairs), expected)
        is_for_run = state is not None and dims is not None
        return StatefulProgram(Session(State(runner), names, is_for_run), trials)

    def diagnose(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        dims: Mapping[str, int | range] | None = None,
        **compile_options: Any,
    ) -> Diagnosis:
        """What runs where, and why. It makes up the inputs that are not given, and runs the model.

        A model that cannot run is no error here: the diagnosis says why.
        """
        from jaxgraph.debug.diagnose import diagnose

        return diagnose(self._compiler, inputs, dims or {}, compile_options)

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
        from jaxgraph.debug.verify.verification import verify

        options = self._compiler.options(compile_options)
        if options.tune:
            raise Error(
                "verify takes no tune: give it the rules that the tuner left out as disable"
            )
        if options.spans_processes:
            raise Error("verify runs in one process: give it a mesh of this process's devices")
        return verify(self._compiler, inputs, reference, tolerance, progress, compile_options)

    @exhaustion_as_error
    def to_jax(self, **compile_options: Any) -> tuple[PureFunction, dict[str, Any]]:
        """`fn, params`, where `fn(params, inputs, key=None)` gives `jax.Array`s by output name.

        `params` has the trainable weights, by their ONNX names and in their ONNX layout.
        """
        options = self._compiler.options(compile_options)
        if options.partitioning:
            raise Error("a JAX function takes no mesh: shard its params and inputs yourself")
        if options.buckets:
            raise Error("a JAX function takes no buckets: it is traced for exact sizes")
        if options.seed is not None:
            raise Error("a JAX function takes no seed: call it with key=")
        if options.tune:
            raise Error("a JAX function takes no tune: your own jit compiles it")
        if options.dump:
            raise Error("a JAX function takes no dump_to: give xla_dump_to to your own jit")
        self._compiler.require_support(options)
        function = PureFunction(self._compiler.source.graph, self._compiler.dialect, options)
        return function, function.params()

    @exhaustion_as_error
    def to_onnx(
        self,
        path: PathLike | None = None,
        *,
        dims: Mapping[str, int] | None = None,
        runtime: str | None = None,
        opset: int | None = None,
        **rule_and_precision_options: Any,
    ) -> onnx.ModelProto:
        """The optimized model, with its dynamic shapes. Given a `path`, it is also written there.

        It takes `optimize`, `disable`, `rules`, `precision` and `keep_float32` as `compile` does.

        Args:
            dims: a size for each of the named dimensions that are to be fixed.
            runtime: "onnxruntime" lets the file use that runtime's own fused ops.
            opset: the opset to write, by default the model's. From 23 on it has most fused ops.
        """
        files = self._compiler.source.files
        target = None if path is None else checked_path(path, files)
        export = OpenExport(self._compiler, dims or {}, runtime, opset, rule_and_precision_options)
        return export.write().finish(target, files)

    @exhaustion_as_error
    def quantize(
        self,
        weights: str = "int8",
        activations: str | None = None,
        *,
        calibration: Iterable[Mapping[str, Any]] | PathLike | None = None,
        max_error: float | None = None,
        keep_float: Iterable[str] = (),
    ) -> Model:
        """A quantized model, with the same dynamic shapes and node names. See its `quantization`.

        Args:
            weights: "int8", "int4" or "float8".
            activations: "int8" or "float8", or None to leave them in float.
            calibration: an iterable of inputs, of any sizes, or a folder of .npz files.
            max_error: a bound on the outputs' relative error, for which some weights stay wide.
                A quarter of the calibration data is set aside to measure it.
            keep_float: ids or globs of the nodes to leave alone.
        """
        from jaxgraph.quantize.quantizer import quantize

        return Model(
            *quantize(self._compiler, weights, activations, calibration, max_error, keep_float)
        )

    @property
    def quantization(self) -> Quantization | None:
        """For a model from `quantize`, a table of each node's types, method and error."""
        return self._quantization

    def to_flax(self, **compile_options: Any) -> OnnxModule:
        """A `flax.nnx.Module` that is called with the inputs mapping, and has `to_jax`'s params."""
        from jaxgraph.interop.flax_module import OnnxModule

        return OnnxModule(*self.to_jax(**compile_options))

    def _repr_html_(self) -> str:
        return display.viewer().to_html(self._compiler)

    def __repr__(self) -> str:
        inputs = ", ".join(
            f"{name}: {type}" for name, type in self._compiler.interface.required.items()
        )
        graph = self._compiler.source.graph
        inputs, outputs = (shortened(printable(t)) for t in (inputs, ", ".join(graph.outputs)))
        return f"<Model of {len(graph.nodes)} nodes ({inputs}) -> {outputs}>"
