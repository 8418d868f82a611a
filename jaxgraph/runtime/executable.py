"""One graph, lowered and compiled for one target."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import secrets
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgraph.errors import Error
from jaxgraph.ir import scopes
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import exhaustion, exhaustion_as_error
from jaxgraph.ops.registry import OPS, Array, is_random, onnx_semantics
from jaxgraph.runtime import buffers, gpu_models, stored
from jaxgraph.runtime.lowering import Lowering, xla_options
from jaxgraph.runtime.processes import require_own_runtime
from jaxgraph.runtime.targets import Target
from jaxgraph.runtime.weights import (
    WeightStore,
    is_never_committed,
    named_weights,
    with_unique_names,
)
from jaxgraph.util import ahead, atomic
from jaxgraph.util.cache_folder import CacheFolder

_KEYS = TensorType(np.uint32, (2, 2))
_NOTHING = contextlib.nullcontext()


@dataclass(frozen=True)
class Dump:
    """Where XLA writes its modules."""

    folder: str
    passes: bool

    @contextlib.contextmanager
    def writing(self) -> Iterator[dict[str, Any]]:
        """The options for one compilation, whose files reach the folder only if they are whole."""
        with atomic.filling(atomic.make_folder(self.folder)) as staging:
            yield {
                "xla_dump_to": staging,
                "xla_dump_hlo_as_text": True,
                **({"xla_dump_hlo_pass_re": ".*"} if self.passes else {}),
                # A hit in JAX's persistent cache dumps nothing. This option is part of its key.
                "xla_dump_emitter_re": secrets.token_hex(8),
            }


@jax.tree_util.register_pytree_with_keys_class
class _Named:
    """Arguments that HLO knows by name. JAX would sort a dict in each call, and lose its order."""

    def __init__(self, names: tuple[str, ...], arrays: Iterable[Array]) -> None:
        self.names, self.arrays = names, tuple(arrays)

    def by_name(self) -> dict[str, Array]:
        return dict(zip(self.names, self.arrays, strict=True))

    def tree_flatten(self) -> tuple[tuple[Array, ...], tuple[str, ...]]:
        return self.arrays, self.names

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(k), x) for k, x in self.by_name().items()], self.names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: Iterable[Array]) -> _Named:
        return cls(names, arrays)


def _named(names: Collection[str], arrays: Iterable[Array]) -> _Named | None:
    """JAX flattens None without a call into Python."""
    return _Named(tuple(names), arrays) if names else None


class Executable:
    """The jitted function takes `(weights, inputs, keys, state)`, all but the keys by name.

    `state` has the `donated` inputs. JAX gives each one's memory to the first result of its type
    that has none yet.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        store: WeightStore,
        *,
        precision: str | None = None,
        symbols: bool = True,
        donated: Sequence[int] = (),
        xla_options: Mapping[str, Any] | None = None,
        cache: CacheFolder | None = None,
    ) -> None:
        self.graph, self.target, self._store = graph, target, store
        # Half precision is in the graph's types already.
        self._precision = precision if precision == "highest" else None
        self.scopes = scopes.assign(graph) if symbols else {}
        self.weights = named_weights(graph)
        self.inputs = with_unique_names([(next(iter(v.tensors), "input"), v) for v in graph.inputs])
        self._xla_options, self._cache = xla_options or {}, cache if target.can_run else None
        self._donated = tuple(map(list(self.inputs).__getitem__, donated))
        self.is_random = any(map(is_random, graph))
        self.input_shardings = [target.sharding] * len(self.inputs)
        self._replicated = target.sharding
        self._out_sharding: jax.sharding.Sharding | None = target.sharding
        self._lowered: jax.stages.Lowered | None = None
        self._compiled: jax.stages.Compiled | None = None
        self._dumps: dict[Dump, str] = {}
        self._has_run = False
        self._compiling = threading.Lock()

    @functools.cached_property
    def name(self) -> str:
        """The jitted function's name: a hash of all names, as JAX's cache key ignores metadata."""
        names = ascii((list(self.scopes.values()), list(self.weights), list(self.inputs)))
        return f"onnx_{hashlib.blake2b(names.encode(), digest_size=6).hexdigest()}"

    def lower(self) -> jax.stages.Lowered:
        if self._lowered is None:
            buffers.require_room_for_outputs(self.graph, self._store.limits)
            with self._refusals():
                self._lowered = self._trace()
        return self._lowered

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        require_own_runtime()
        try:
            yield
        except (RuntimeError, MemoryError, OverflowError) as error:
            reason = exhaustion(error) or error
            raise Error(f"XLA cannot compile the model for {self.target.name}: {reason}") from error

    def _trace(self) -> jax.stages.Lowered:
        platform = self.target.platform
        # A section could not write into a donated buffer.
        in_sections = platform == "cpu" and self._replicated.num_devices == 1 and not self._donated

        def function(weights: _Named | None, inputs: Any, keys: Array, state: Any) -> Any:
            arrays = dict(
                zip(self.weights.values(), weights.arrays if weights else (), strict=True)
            )
            lowering = Lowering(arrays, self.scopes, platform, in_sections=in_sections)
            if keys is not None:
                keys = jax.random.wrap_key_data(keys, impl="threefry2x32")
            return lowering.evaluate(self.graph, self._in_order(inputs, state), keys)

        function.__name__ = self.name
        jitted = jax.jit(
            function,
            out_shardings=self._out_sharding,
            donate_argnums=3,
            keep_unused=self._cache is not None,
        )
        with self.tracing():
            return jitted.lower(*self._abstract_arguments())

    def _abstract_arguments(self) -> tuple[Any, ...]:
        weights = _named(
            self.weights,
            [abstract(c.type, self.weight_sharding(c)) for c in self.weights.values()],
        )
        types = (value.type for value in self.inputs.values())
        keys = abstract(_KEYS, self._replicated) if self.is_random else None
        return weights, *self._arguments(list(map(abstract, types, self.input_shardings)), keys)

    def _arguments(self, inputs: Sequence[Array], keys: Array) -> tuple[Any, ...]:
        named = dict(zip(self.inputs, inputs, strict=True))
        state = _Named(self._donated, map(named.pop, self._donated)) if self._donated else None
        return named, keys, state

    def _in_order(self, inputs: Any, state: Any) -> list[Array]:
        """The graph's inputs, from what `_arguments` has made of them."""
        named = inputs | state.by_name() if state else inputs
        return [named[name] for name in self.inputs]

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        require_own_runtime()
        with onnx_semantics(), jax.default_matmul_precision(self._precision), self._on_devices():
            yield

    def _on_devices(self) -> contextlib.AbstractContextManager[Any]:
        """A context that overrides any mesh that the user has set."""
        return _NOTHING if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)

    def weight_sharding(self, weight: Constant) -> jax.sharding.Sharding:
        return self._replicated

    @functools.cached_property
    def key(self) -> bytes:
        """The same in every process that would compile the same program."""
        is_own = all(node.op != "custom" for node in self.graph.walk())
        traced = None if is_own else self.lower().as_text()
        settings = self.name, self._precision, self._donated, sorted(self._xla_options.items())
        return stored.key_of(self.graph, self.target.device, *settings, traced)

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def restore(self) -> bool:
        """Whether it is compiled, once it has looked in the cache's folder."""
        if self._compiled is None and self._cache and (content := self._cache.read(self.key)):
            require_own_runtime()
            buffers.require_room_for_outputs(self.graph, self._store.limits)
            results = [abstract(value.type, self._replicated) for value in self.graph.outputs]
            arguments = self._abstract_arguments()
            if restored := stored.restored(content, arguments, results, self.target.sharding):
                buffers.require_room_for_plan(restored, self.graph, self._store.limits)
                self._compiled = restored
        return self.is_compiled

    def compile(self) -> jax.stages.Compiled:
        with self._compiling:
            if not self.restore():
                ahead.stop_if_exiting()
                self._compiled = compiled = self._compile({})
                if self._cache and (content := stored.serialized(self.lower(), compiled)):
                    self._cache.write(self.key, content)
        assert self._compiled is not None
        return self._compiled

    def dump(self, dump: Dump) -> str:
        """One of its files there. XLA dumps only while it compiles, so it may compile once more."""
        if not os.path.exists(self._dumps.get(dump, "")):
            with dump.writing() as options:
                compiled = self._compile(options)
                files = Path(options["xla_dump_to"]).glob(f"*{self.name}.before_optimizations*")
                self._dumps[dump] = os.path.join(
                    dump.folder, min(files, default=Path(self.name)).name
                )
            self._compiled = self._compiled or compiled
        return self._dumps[dump]

    def _compile(self, options: dict[str, Any]) -> jax.stages.Compiled:
        options = xla_options(self.target.platform) | options
        if self.target.platform == "cpu":
            buffers.require_cpu_can_index(self.graph)
            for op in {node.op for node in self.graph.walk()} & OPS.keys():
                options |= OPS[op].cpu_options or {}
        elif self.target.platform == "gpu" and self._replicated.num_devices == 1:
            options |= gpu_models.one_graph()
        if any(node.op == "cudnn_attention" for node in self.graph.walk()):
            options |= self.target.fused_attention.options
        with self._refusals(), onnx_semantics():
            compiled = self.lower().compile(options | dict(self._xla_options))
        buffers.require_room_for_plan(compiled, self.graph, self._store.limits)
        return compiled

    @functools.cached_property
    def hlo(self) -> str:
        return self.compile().as_text() or ""

    @property
    def unoptimized_hlo(self) -> str:
        return self.lower().as_text(dialect="hlo", debug_info=True)

    @functools.cached_property
    def _device_weights(self) -> _Named | None:
        return _named(self.weights, self.on_device(self.weights.values()))

    def on_device(self, constants: Collection[Constant]) -> list[jax.Array]:
        return self._store.get_all(constants, self.target.device)

    def __call__(self, inputs: Sequence[Array], keys: np.ndarray | None) -> tuple[jax.Array, ...]:
        compiled, weights = self._compiled or self.compile(), self._device_weights
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            with jax.disable_jit(False):
                return Executable.__call__(self, inputs, keys)
        mode = jax.enable_x64.swap_local(True)  # as a context, it would be five calls more
        try:
            results = compiled(weights, *self._arguments(inputs, keys))
        except (ValueError, TypeError) as error:  # an input lies elsewhere: too rare to check for
            if exhaustion(error):
                raise
            results = compiled(weights, *self._arguments(self._placed(inputs), keys))
        finally:
            jax.enable_x64.set_local(mode)
        if not self._has_run:  # if its buffers do not fit the device, this is where it shows
            buffers.wait_for(results)
            self._has_run = True
        return results

    def map(self, firsts: Sequence[Array], others: Sequence[Array]) -> list[jax.Array]:
        """Its one result for each of several first inputs."""
        compiled, weights = self.compile(), self._device_weights
        named, *rest = self._arguments([None, *others], None)
        first = next(iter(named))
        with onnx_semantics():
            return [compiled(weights, named | {first: x}, *rest)[0] for x in firsts]

    def placed(self, index: int, array: Array) -> Array:
        """One input, on the program's devices."""
        return _place(list(self.inputs)[index], array, self.input_shardings[index])

    def _placed(self, inputs: Sequence[Array]) -> list[Array]:
        return [
            _place(*each) for each in zip(self.inputs, inputs, self.input_shardings, strict=True)
        ]


def _place(name: str, array: Array, sharding: jax.sharding.Sharding) -> Array:
    if is_never_committed(array.dtype):
        return np.asarray(array)
    try:
        with jax.enable_x64(True), exhaustion_as_error:
            return jax.device_put(array, sharding)
    except (ValueError, AssertionError) as error:  # the latter if the processes' data differ
        reason = str(error).partition("\n")[0][:200]
        raise Error(
            f"input {name!r} cannot be put on the program's devices. With several processes, give "
            f"a global jax.Array on its mesh, or the same NumPy array in each. JAX says: {reason}"
        ) from error


def abstract(type: TensorType, sharding: jax.sharding.Sharding | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(type.shape, type.dtype, sharding=sharding)


class KeySequence:
    """A fresh pair of keys for each call of an executable; with a seed, always the same series."""

    def __init__(self, seed: int | None) -> None:
        self._seed = secrets.randbits(32) if seed is None else hash(seed) % 2**32
        self._calls = itertools.count()

    def next_keys(self) -> np.ndarray:
        """The second key leaves the seed out: it serves the ops that have a seed of their own."""
        call = next(self._calls) % 2**32
        return np.array([[self._seed, call], [0, call]], np.uint32)
