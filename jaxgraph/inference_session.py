"""ONNX Runtime's `InferenceSession`, for programs that are written against it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import onnx

from jaxgraph.compiler.driver import Compiler
from jaxgraph.converters.reading.files import Source
from jaxgraph.converters.reading.source import Declared, ModelMetadata
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.inspectable import Inspectable
from jaxgraph.model import Model
from jaxgraph.provenance.profile import Profile
from jaxgraph.runtime import targets
from jaxgraph.serving.runner import Runner
from jaxgraph.tuning.search import tuned
from jaxgraph.util.atomic import PathLike
from jaxgraph.util.cache import Cache

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_GPUS = (_CUDA, "TensorrtExecutionProvider", "ROCMExecutionProvider", "MIGraphXExecutionProvider")
_SUBSETS_KEPT = 32
# The session's options that jaxgraph cannot honour, with their defaults.
_FIXED = {
    "intra_op_num_threads": 0,
    "inter_op_num_threads": 0,
    "enable_profiling": False,
    "optimized_model_filepath": "",
    "use_deterministic_compute": False,
    "enable_cpu_mem_arena": True,
    "enable_mem_pattern": True,
    "enable_mem_reuse": True,
    "execution_mode": 0,
    "execution_order": 0,
}
Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str  # as in "tensor(float)"
    shape: list[int | str | None]


class InferenceSession(Inspectable):
    """Takes the place of `onnxruntime.InferenceSession`. Threads may share it.

    The first of the `providers` that can run here is the target, and by default JAX's own is.
    Further keywords are `cache_dir` of `load`, and the options of `Model.compile`. `dims` has the
    sizes that `warm_up` compiles for. Others compile when they come. It shows its last call.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        cache_dir: PathLike | None = None,
        dims: Mapping[str, int | range] | None = None,
        **compile_options: Any,
    ) -> None:
        self._compiler = Compiler(path_or_bytes, cache_dir=cache_dir)
        self._compiler.require_support()
        self._session_options = sess_options
        self._options = _compile_options(sess_options) | compile_options
        self._dims, self._subsets = dims, Cache[Compiler](_SUBSETS_KEPT)
        # Private in ONNX Runtime too, but optimum reads it.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self.set_providers(providers, provider_options)

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The outputs of these names, or else all. Only what they need is computed."""
        names = self._names(output_names)
        if getattr(run_options, "terminate", False):
            raise Error("the run's options have terminate set")
        return [*map(self._runner(names, input_feed).run(input_feed).__getitem__, names)]

    def warm_up(self, output_names: Iterable[str] | None = None) -> None:
        """Compile these outputs, or else all, for every size in `dims` now."""
        self._runner(self._names(output_names), {}).warm_up()

    def profile(
        self,
        input_feed: Mapping[str, Any],
        output_names: Iterable[str] | None = None,
        *,
        runs: int = 5,
    ) -> Profile:
        """As `Program.profile`."""
        runner = self._runner(self._names(output_names), input_feed)
        return self._profile(functools.partial(runner.execute, input_feed), runs)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no default, each with its `name`, `type` and `shape`."""
        return [_described(*each) for each in self._compiler.interface.required.items()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        interface = self._compiler.interface
        return [
            _described(k, x) for k, x in interface.declared.items() if k not in interface.required
        ]

    def get_outputs(self) -> list[NodeArg]:
        """Like `get_inputs`, as the model declares them."""
        graph = self._compiler.source.graph
        return list(map(_described, graph.outputs, graph.output_types))

    def get_modelmeta(self) -> ModelMetadata:
        """The model's `producer_name`, `graph_name`, `custom_metadata_map` and so on."""
        return copy.deepcopy(self._compiler.source.about)

    def get_providers(self) -> list[str]:
        """The provider that is in use, and then the CPU's."""
        return list(dict.fromkeys([self._provider, _CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """For each of `get_providers`."""
        device = {"device_id": str(self._target.device.local_hardware_id)}
        return {name: {} if name == _CPU else device for name in self.get_providers()}

    def get_session_options(self) -> Any:
        """Those that it was given."""
        return self._session_options

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Choose the target again. A provider that cannot run here gets a warning."""
        for name, settings in _with_settings(providers, provider_options):
            if target := _target_of(name, dict(settings)):
                break
        else:
            target = targets.resolve("cpu" if providers else self._options.get("target"))
            name = _CPU if target.platform == "cpu" else _CUDA
        options = self._compiler.options(self._options | {"target": target.name})
        self._checked = (
            options if options.partitioning else dataclasses.replace(options, target=target)
        )
        self._expected = (
            None if self._dims is None else self._compiler.expected(self._dims, options)
        )
        self._provider, self._target = name, target
        self._runners: Cache[Runner] = Cache(_SUBSETS_KEPT)
        self._last: Runner | None = None

    def io_binding(self) -> NoReturn:
        """Refused: `Model.with_state` keeps tensors on the device."""
        raise Error("jaxgraph has no I/O binding: call run, or keep a state with model.with_state")

    def _names(self, output_names: Iterable[str] | None) -> tuple[str, ...]:
        if isinstance(output_names, str):
            raise Error(f"output_names must be a list of names, not {output_names!r}")
        given = () if output_names is None else tuple(output_names)
        return given or self._compiler.source.graph.outputs

    def _runner(self, names: tuple[str, ...], inputs: Mapping[str, Any]) -> Runner:
        """Each subset of the outputs is a program of its own."""
        wanted = frozenset(names)

        def make() -> Runner:
            known = self._compiler.source.graph.outputs
            for name in wanted.difference(known):
                raise Error(f"the model has no output {name!r}.{did_you_mean(name, known)}")
            compiler = self._subsets.get(wanted, lambda: self._compiler.for_outputs(wanted))
            example = inputs if self._expected is None else {}
            options, self._trials = tuned(compiler, self._checked, example, self._expected)
            return Runner(compiler, options, expected=self._expected)

        self._last = runner = self._runners.get(wanted, make)
        return runner

    def _shown(self) -> Runner:
        runner = self._last or self._runner(self._names(None), {})
        if not runner.has_begun:
            runner.prepare()
        return runner

    def __repr__(self) -> str:
        return f"<InferenceSession on {self._target.name}: {Model(self._compiler)!r}>"


def _compile_options(session: Any) -> dict[str, Any]:
    if session is None:
        return {}
    if not hasattr(session, "graph_optimization_level"):
        raise Error(f"sess_options must be ONNX Runtime's SessionOptions, not {session!r:.100}")
    for name, default in _FIXED.items():
        value = getattr(session, name, default)
        if getattr(value, "value", value) != default:
            _warn(f"the session's option {name}={value} has no effect in jaxgraph")
    return {} if int(session.graph_optimization_level) else {"optimize": False}


def _with_settings(
    providers: Providers | None, settings: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, Mapping[str, Any]]]:
    if not isinstance(providers, list | tuple | None):
        raise Error(f"providers must be a list of names, not {providers!r}")
    given = list(providers or ())
    if settings and (len(settings) != len(given) or not all(isinstance(x, str) for x in given)):
        raise Error("provider_options needs a list of providers' names, and a mapping for each")
    pairs = list(zip(given, settings, strict=True)) if settings else given
    checked: list[Any] = [(each, {}) if isinstance(each, str) else each for each in pairs]
    for each in checked:
        if not (isinstance(each, tuple) and len(each) == 2 and isinstance(each[1], Mapping)):
            raise Error(f"a provider is a name, or a name and a mapping of options, not {each!r}")
    return checked


def _target_of(provider: str, settings: dict[str, Any]) -> targets.Target | None:
    if provider != _CPU and provider not in _GPUS:
        _warn(f"the provider {provider!r} is skipped: jaxgraph runs on a CPU or a GPU")
        return None
    try:
        target = targets.resolve("cpu" if provider == _CPU else "gpu")
    except Error as error:
        _warn(f"the provider {provider!r} is skipped: {error}")
        return None
    if provider != _CPU and "device_id" in settings:
        devices = {str(x.local_hardware_id): x for x in target.device.client.local_devices()}
        if (id := str(settings.pop("device_id"))) not in devices:
            raise Error(f"there is no GPU with the device_id {id}, only {', '.join(devices)}")
        target = targets.Target(target.name, devices[id])
    for name in settings:
        _warn(f"the option {name!r} of {provider} has no effect in jaxgraph")
    return target


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _described(name: str, declared: Declared) -> NodeArg:
    tensor = declared.element if declared.kind == "optional" and declared.element else declared
    return NodeArg(name, _type_name(declared), list(tensor.shape or ()))


def _type_name(declared: Declared) -> str:
    if declared.element is None:
        code = onnx.helper.np_dtype_to_tensor_dtype(declared.dtype) if declared.dtype else 0
        return f"tensor({_element_name(code)})"
    key = f"{_element_name(declared.key)}," if declared.kind == "map" else ""
    kind = "seq" if declared.kind == "sequence" else declared.kind
    return f"{kind}({key}{_type_name(declared.element)})"


def _element_name(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower()
