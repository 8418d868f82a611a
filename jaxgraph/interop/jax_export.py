"""A program as a `jax.export` artifact, with the model's own inputs and outputs."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxgraph.compiler.build import build, executable_of
from jaxgraph.converters.importing.frontier import DataType, gather, select
from jaxgraph.errors import Error
from jaxgraph.interop.jax_function import refuse, require_one_stage
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.folding import evaluate
from jaxgraph.ops.registry import Array
from jaxgraph.runtime.executable import abstract
from jaxgraph.runtime.lowering import Lowering
from jaxgraph.serving.runner import Runner

_PLATFORMS = {"gpu": "cuda"}


def export(runner: Runner) -> jax.export.Exported:
    from jax._src import config

    types, options = runner.types, runner.options
    start = runner.compilation.start(types)
    dialect = runner.compiler.dialect
    partitioning, platform = options.partitioning, options.target.platform
    require_one_stage(runner.first.imported, start.outputs, dialect)
    stage = build(start, types, dialect, options, "export")
    executable = executable_of(stage, options, runner.compiler.weights)

    def described(name: str, type: DataType) -> Any:
        if isinstance(type, tuple):
            return [described(name, each) for each in type]
        if isinstance(type, TensorType):
            return abstract(type, partitioning.of_input(name, type.shape) if partitioning else None)
        if type is not None:
            refuse([f"input {name!r} holds strings or a map"])
        return None

    def constant(weight: Constant) -> Array:
        array = jnp.asarray(evaluate(weight))
        if partitioning:
            array = jax.lax.with_sharding_constraint(array, executable.weight_sharding(weight))
        return array

    def function(inputs: dict[str, Any], key: jax.Array | None = None) -> dict[str, Any]:
        weights = {weight: constant(weight) for weight in executable.weights.values()}
        keys = None if key is None else jax.random.split(key)
        operands = [select(inputs.__getitem__, slot) for slot in stage.inputs]
        lowering = Lowering(weights, executable.scopes, platform, is_embedded=True)
        results = lowering.evaluate(stage.graph, operands, keys)
        return {name: gather(stage.results[name], results) for name in start.outputs}

    inputs = {name: described(name, type) for name, type in types.items()}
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
