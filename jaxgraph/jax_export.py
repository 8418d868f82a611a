"""A program as a `jax.export` artifact, with the model's own inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from jaxgraph.converters.one_stage import refuse, require_one_stage
from jaxgraph.converters.staging import DataType, Frontier, import_stage, select
from jaxgraph.ir.types import TensorType
from jaxgraph.rewrites.driver import optimize
from jaxgraph.rewrites.gpu_attention import attention_to_cudnn
from jaxgraph.runtime.executable import abstract
from jaxgraph.runtime.exporting import exported
from jaxgraph.stages import Stage, Stages, gather


def export(
    stages: Stages, stage: Stage, start: Frontier, types: Mapping[str, DataType]
) -> jax.export.Exported:
    imported, executable, options = stage.imported, stage.executable, stages._options
    require_one_stage(imported, start.outputs, stages._dialect)
    if any(node.op == "cudnn_attention" for node in imported.graph.walk()):
        # JAX exports only the library calls whose interface it promises to keep.
        imported = import_stage(start, types, {}, stages._dialect)
        optimize(imported.graph, options.passes.without(attention_to_cudnn))
        executable = stages.executable(imported, is_first=True)

    def described(name: str, type: DataType) -> Any:
        if isinstance(type, tuple):
            return [described(name, each) for each in type]
        if isinstance(type, TensorType):
            partitioning = options.partitioning
            return abstract(type, partitioning.of_input(name, type.shape) if partitioning else None)
        if type is not None:
            refuse([f"input {name!r} holds strings or a map"])
        return None

    return exported(
        executable,
        {name: described(name, type) for name, type in types.items()},
        lambda inputs: [select(inputs.__getitem__, slot) for slot in imported.inputs],
        lambda results: {name: gather(imported.results[name], results) for name in start.outputs},
    )
