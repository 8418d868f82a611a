"""XLA's executables as bytes, and what they are keyed by.

JAX's own ways are a global flag or a pickle, so this goes to the PJRT client. Weights are
arguments: neither a key nor an executable holds their values.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jaxlib import xla_client

from jaxgraph.ir.graph import Graph

# The calls that XLA resolves itself. JAX registers others, such as LAPACK's, only as it lowers.
_FOREIGN_CALL = re.compile(
    r'custom_call @"?(?!Sharding|LayoutConstraint|mhlo\.|xla\.sdy\.|__cudnn)'
)
# XLA refuses the bytes, or a later JAX has changed the private parts that are used here.
_FAILURES = (jax.errors.JaxRuntimeError, TypeError, ImportError, AttributeError)


def serialized(lowered: jax.stages.Lowered, compiled: jax.stages.Compiled) -> bytes | None:
    """None if it cannot run without this process, or without constants that JAX passes to it."""
    executable: Any = compiled.runtime_executable()
    try:
        is_closed = len(executable.get_parameter_layouts()) == len(
            jax.tree.leaves(compiled.args_info)
        )
        if is_closed and not _FOREIGN_CALL.search(lowered.as_text()):
            return executable.client.serialize_executable(executable)
    except _FAILURES:
        pass
    return None


def restored(
    content: bytes, arguments: tuple[Any, ...], results: Sequence[Any], sharding: Any
) -> jax.stages.Compiled | None:
    """The object that a compilation gives, so that calls take JAX's own fast path.

    `arguments` and `results` are `ShapeDtypeStruct`s. With None, it must be compiled again.
    """
    try:
        return _compiled(content, arguments, results, sharding)
    except _FAILURES:
        return None


def _compiled(
    content: bytes, arguments: tuple[Any, ...], results: Sequence[Any], sharding: Any
) -> jax.stages.Compiled:
    from jax._src.interpreters.pxla import UnloadedMeshExecutable
    from jax._src.stages import ArgInfo

    def typed(each: Any) -> Any:
        return jax.core.ShapedArray(each.shape, each.dtype)

    (device,) = sharding.device_set
    devices = xla_client.DeviceList((device,))
    inputs, outputs = [*map(typed, jax.tree.leaves(arguments))], [*map(typed, results)]
    executable = UnloadedMeshExecutable(
        xla_executable=device.client.deserialize_executable(content, devices),
        device_list=devices,
        backend=device.client,
        input_avals=inputs,
        input_shardings=[sharding] * len(inputs),
        output_avals=outputs,
        output_shardings=[sharding] * len(outputs),
        committed=True,
        name="restored",
        unordered_effects=[],
        ordered_effects=[],
        keepalive=[],
        host_callbacks=[],
        kept_var_idx=set(range(len(inputs))),
        mut=None,
        xla_in_layouts=[None] * len(inputs),
        dispatch_in_layouts=[None] * len(inputs),
        xla_out_layouts=[None] * len(outputs),
        all_args_info=None,
        pgle_profiler=None,
    )
    infos = jax.tree.map(lambda each: ArgInfo(typed(each), False), (arguments, {}))
    return jax.stages.Compiled(executable.load(), [], infos, jax.tree.structure(tuple(results)))


def key_of(graph: Graph, device: Any, *settings: Any) -> bytes:
    """Equal wherever XLA would be given the same program for the same kind of device."""
    from jax.extend.backend import get_compile_options

    platform = (
        device.client.platform_version,
        device.device_kind,
        device.id,
        xla_client.get_topology_for_devices([device]).fingerprint(),  # has the CPU's features
        # XLA reads XLA_FLAGS once, so only it knows which are in force. JAX adds its own to them.
        hashlib.sha256(get_compile_options(1, 1).SerializeAsString()).digest(),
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
    files = sorted(root.rglob("*.py"))  # all of it, so that no list of folders can fall behind
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()
