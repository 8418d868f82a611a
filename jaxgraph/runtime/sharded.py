"""An executable for a mesh of devices."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxgraph.ir.constants import Constant
from jaxgraph.ops.folding import evaluate
from jaxgraph.ops.registry import Array
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.partitioning import Partitioning
from jaxgraph.runtime.weights import is_never_committed


class ShardedExecutable(Executable):
    """`input_names` are the ONNX tensors that the graph's inputs are.

    XLA chooses the results' shardings, unless the host is to read them: then every device, and so
    every process, gets the whole of each.
    """

    def __init__(
        self,
        *arguments: Any,
        partitioning: Partitioning,
        input_names: Sequence[str],
        is_read_by_host: bool,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._partitioning = partitioning
        self.input_shardings = [
            partitioning.of_input(name, value.shape)
            for name, value in zip(input_names, self.graph.inputs, strict=True)
        ]
        self._replicated = partitioning.replicated
        self._out_sharding = self._replicated if is_read_by_host else None

    def weight_sharding(self, weight: Constant) -> NamedSharding:
        return self._partitioning.of_weight(weight)

    def on_device(self, constants: Collection[Constant]) -> list[Array]:
        return list(map(self._device_weight, constants))

    def _device_weight(self, weight: Constant) -> Array:
        if is_never_committed(weight.type.dtype):
            return evaluate(weight)
        return self._store.get(weight, self.weight_sharding(weight))

    def _on_devices(self) -> contextlib.AbstractContextManager[Any]:
        return jax.set_mesh(self._partitioning.mesh)

    def __call__(self, inputs: Sequence[Array], keys: np.ndarray | None) -> tuple[jax.Array, ...]:
        with self._on_devices():
            results = super().__call__(self._placed(inputs), keys)
        return tuple(_on_given_mesh(result, self._partitioning) for result in results)


def _on_given_mesh(array: jax.Array, partitioning: Partitioning) -> jax.Array:
    """The same buffers, typed as the user's mesh types them. JAX refuses to mix two meshes."""
    if partitioning.given_mesh == partitioning.mesh:
        return array
    sharding = NamedSharding(partitioning.given_mesh, array.sharding.spec)  # type: ignore[attr-defined]
    buffers = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, buffers)


def readable(array: Any) -> Any:
    """The array, gathered so that this process holds all of it. All processes must call this."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return array
    mesh = array.sharding.mesh  # type: ignore[attr-defined]
    with jax.enable_x64(True):
        return jax.device_put(array, NamedSharding(mesh, jax.sharding.PartitionSpec()))
