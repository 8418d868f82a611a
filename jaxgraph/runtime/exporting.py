"""An executable as a `jax.export` artifact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config

from jaxgraph.errors import Error
from jaxgraph.ops.folding import evaluate
from jaxgraph.ops.registry import Array
from jaxgraph.runtime.embedding import EmbeddedLowering
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.sharded import ShardedExecutable

_PLATFORMS = {"gpu": "cuda"}


def exported(
    executable: Executable,
    inputs: dict[str, Any],
    operands_of: Callable[[dict[str, Any]], Sequence[Array]],
    outputs_of: Callable[[tuple[Array, ...]], dict[str, Any]],
) -> jax.export.Exported:
    """`inputs` are abstract. The functions lead from them to the graph, and from it to names."""
    platform = executable.target.platform

    def constant(weight: Any) -> Array:
        array = jnp.asarray(evaluate(weight))
        if isinstance(executable, ShardedExecutable):
            array = jax.lax.with_sharding_constraint(array, executable.weight_sharding(weight))
        return array

    def function(inputs: dict[str, Any], key: jax.Array | None = None) -> dict[str, Any]:
        weights = {weight: constant(weight) for weight in executable.weights.values()}
        keys = None if key is None else jax.random.split(key)
        lowering = EmbeddedLowering(weights, executable.scopes, platform)
        return outputs_of(lowering.evaluate(executable.graph, operands_of(inputs), keys))

    function.__name__ = executable.name
    key = {}
    if executable.is_random:
        key["key"] = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    export = jax.export.export(jax.jit(function), platforms=[_PLATFORMS.get(platform, platform)])
    try:
        # Tracebacks would put this machine's paths into the artifact.
        with executable.tracing(), config.traceback_in_locations_limit(0):
            return export(inputs, **key)
    except (ValueError, NotImplementedError) as error:  # a callback in a custom op, say
        raise Error(f"JAX cannot export the model: {error}") from error
