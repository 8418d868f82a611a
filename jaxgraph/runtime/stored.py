"""XLA's executables as bytes, and what they are keyed by.

JAX's own ways are a global flag or a pickle, so this goes to the PJRT client. Weights are
arguments: neither a key nor an executable holds their values.
"""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jaxlib import xla_client

from jaxgraph.ir.graph import Graph


class Restored:
    """An executable from bytes, with as much of `jax.stages.Compiled` as jaxgraph uses."""

    def __init__(self, content: bytes, device: Any) -> None:
        self._device = device
        self._loaded = device.client.deserialize_executable(
            content, xla_client.DeviceList((device,))
        )

    def __call__(self, *arguments: Any) -> tuple[jax.Array, ...]:
        arrays = jax.tree.leaves(arguments)
        if absent := {i: x for i, x in enumerate(arrays) if not self._holds(x)}:
            for i, array in jax.device_put(absent, self._device).items():
                arrays[i] = array
        results = self._loaded.execute_sharded(arrays).disassemble_into_single_device_arrays()
        return tuple(shards[0] for shards in results)

    def _holds(self, array: Any) -> bool:
        return isinstance(array, jax.Array) and array.sharding.device_set == {self._device}

    def as_text(self) -> str:
        return self._loaded.hlo_modules()[0].to_string()

    def memory_analysis(self) -> Any:
        return self._loaded.get_compiled_memory_stats()


def serialized(compiled: jax.stages.Compiled, device: Any) -> bytes | None:
    """None if it cannot run without this process, or without constants that JAX passes to it."""
    executable: Any = compiled.runtime_executable()
    try:
        count = len(executable.get_parameter_layouts())
        is_closed = count == len(jax.tree.leaves(compiled.args_info))
        return device.client.serialize_executable(executable) if is_closed else None
    except jax.errors.JaxRuntimeError:
        return None


def key_of(graph: Graph, device: Any, *settings: Any) -> bytes:
    """Equal wherever XLA would be given the same program for the same kind of device."""
    platform = (
        device.client.platform_version,
        device.device_kind,
        device.id,
        xla_client.get_topology_for_devices([device]).fingerprint(),  # has the CPU's features
        os.environ.get("XLA_FLAGS"),
        jax.config.jax_threefry_partitionable,  # type: ignore[attr-defined]
    )
    described = ascii((jax.__version__, jaxlib.__version__, platform, settings, *_lines(graph)))
    return hashlib.sha256(_own_version() + described.encode()).digest()


def _lines(graph: Graph) -> Iterator[Any]:
    numbers = {value: i for i, value in enumerate(graph.inputs)}
    yield [value.type for value in graph.inputs]
    for node in graph:
        if node.is_constant:
            yield node.attrs["value"].digest  # a literal's content, or a weight's name and type
        else:
            # A function of the user's differs in each process. Its StableHLO is in the settings.
            attrs = {} if node.op == "custom" else node.attrs
            bodies = [list(_lines(body)) for body in node.bodies]
            yield node.op, sorted(attrs.items()), [numbers[x] for x in node.inputs], bodies
        numbers.update({value: len(numbers) + i for i, value in enumerate(node.outputs)})
    yield [numbers[value] for value in graph.outputs]


@functools.cache
def _own_version() -> bytes:
    """The code that lowers a graph, which can change while the version's number does not."""
    root = Path(__file__).parent.parent
    files = sorted(file for part in ("ops", "runtime") for file in (root / part).glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()
