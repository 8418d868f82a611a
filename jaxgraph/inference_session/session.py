"""The session itself: a runner for each subset of a model's outputs."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np

from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.inputs import detached
from jaxgraph.converters.reading.files import Source
from jaxgraph.converters.reading.source import Declared, ModelMetadata
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.inference_session.added import overrides_of
from jaxgraph.inference_session.inferred import output_types
from jaxgraph.inference_session.node_args import NodeArg, described
from jaxgraph.inference_session.options import compile_options_of, default_options
from jaxgraph.inference_session.providers import CPU, CUDA, Providers, target_of, with_settings
from jaxgraph.inference_session.run_log import RunLog
from jaxgraph.inspectable import Inspectable
from jaxgraph.model import Model
from jaxgraph.provenance.profile import Profile
from jaxgraph.runtime import targets
from jaxgraph.serving.runner import Runner
from jaxgraph.tuning.search import tuned
from jaxgraph.util.atomic import PathLike
from jaxgraph.util.cache import Cache
from jaxgraph.util.extras import import_extra

_SUBSETS_KEPT = 32


class InferenceSession(Inspectable):
    """Takes the place of `onnxruntime.InferenceSession`. Threads may share it.

    The first of the `providers` that can run here is the target, and by default JAX's own is.
    Further keywords are `cache_dir` of `load`, and the options of `Model.compile`. `dims` has the
    sizes that `warm_up` compiles for. Others compile when they come. It shows its last call.
    `enable_fallback` and `disabled_optimizers` are taken, and have nothing to switch off here.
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
        enable_fallback: bool | int = True,
        disabled_optimizers: Iterable[str] | None = None,
        **compile_options: Any,
    ) -> None:
        self._session_options = sess_options
        self._options = compile_options_of(sess_options) | compile_options
        overrides = functools.partial(overrides_of, sess_options)
        self._compiler = Compiler(path_or_bytes, cache_dir=cache_dir, overrides=overrides)
        self._compiler.require_support()
        is_profiled = getattr(sess_options, "enable_profiling", False)
        self._log = RunLog(sess_options.profile_file_prefix) if is_profiled else None
        self._pool = ThreadPoolExecutor(thread_name_prefix="jaxgraph")  # it begins with no thread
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
        began = time.perf_counter_ns()
        outputs = self._runner(names, input_feed).run(input_feed)
        if log := self._log:
            log.add(began)
        return [*map(outputs.__getitem__, names)]

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """As `run`, from and to ONNX Runtime's `OrtValue`s, which hold numeric tensors."""
        values = import_extra("onnxruntime", "onnxruntime").OrtValue
        names, feed = self._names(output_names), {}
        for name, value in input_dict_ort_values.items():
            if not (isinstance(value, values) and value.is_tensor()):
                raise Error(f"input {name!r} must be an OrtValue of a tensor, not {value!r:.100}")
            feed[name] = value.numpy()
        outputs = self.run(names, feed, run_options)
        for name, output in zip(names, outputs, strict=True):
            if getattr(output, "dtype", np.dtype(object)).kind not in "biuf":
                raise Error(f"no OrtValue can be made of the output {name!r}: call run")
        # `ortvalue_from_numpy` would leave each `numpy()` of a result dangling once that is gone.
        results = [values.ortvalue_from_shape_and_type(x.shape, x.dtype.type) for x in outputs]
        for result, output in zip(results, outputs, strict=True):
            result.update_inplace(output)
        return results

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """`run` in another thread, which then calls `callback(outputs, user_data, error)`.

        `error` is "" or a message, and with a message there are no outputs.
        """
        names = self._names(output_names)
        if not callable(callback):
            raise Error(f"callback must be a function, not {callback!r:.100}")
        feed = {
            name: detached(x) for name, x in self._compiler.interface.accept(input_feed).items()
        }

        def work() -> None:
            try:
                outputs, message = self.run(names, feed, run_options), ""
            except Exception as error:  # the caller may be waiting for the callback
                outputs, message = [], str(error) or repr(error)
            callback(outputs, user_data, message)

        self._pool.submit(work).add_done_callback(Future.result)  # which logs what it raises

    def end_profiling(self) -> str:
        """With `enable_profiling`, write each run's time as a trace, and name the file. Else ""."""
        log, self._log = self._log, None
        return log.save() if log else ""

    def enable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried again on another provider."""

    def disable_fallback(self) -> None:
        """Has no effect, like `enable_fallback`."""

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
        return [described(*each) for each in self._compiler.interface.required.items()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        interface = self._compiler.interface
        return [
            described(k, x) for k, x in interface.declared.items() if k not in interface.required
        ]

    def get_outputs(self) -> list[NodeArg]:
        """Like `get_inputs`, with what ONNX's shape inference adds to the model's declarations."""
        return list(map(described, self._compiler.source.graph.outputs, self._output_types))

    @functools.cached_property
    def _output_types(self) -> list[Declared]:
        return output_types(self._compiler.source.graph)

    def get_modelmeta(self) -> ModelMetadata:
        """The model's `producer_name`, `graph_name`, `custom_metadata_map` and so on."""
        return copy.deepcopy(self._compiler.source.about)

    def get_providers(self) -> list[str]:
        """The provider that is in use, and then the CPU's."""
        return list(dict.fromkeys([self._provider, CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """For each of `get_providers`."""
        device = {"device_id": str(self._target.device.local_hardware_id)}
        return {name: {} if name == CPU else device for name in self.get_providers()}

    def get_session_options(self) -> Any:
        """Those that it was given, or else the defaults."""
        if self._session_options is None:
            self._session_options = default_options()
        return self._session_options

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Choose the target again. A provider that cannot run here gets a warning."""
        for name, settings in with_settings(providers, provider_options):
            if target := target_of(name, dict(settings)):
                break
        else:
            target = targets.resolve("cpu" if providers else self._options.get("target"))
            name = CPU if target.platform == "cpu" else CUDA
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
