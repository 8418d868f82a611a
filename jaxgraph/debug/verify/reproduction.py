"""Cuts a mismatch down to a small ONNX file with its inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper

from jaxgraph.compiler.options import Options
from jaxgraph.converters.reading.files import read_model
from jaxgraph.converters.reading.source import SourceGraph, SourceNode
from jaxgraph.converters.reading.tensors import as_constant
from jaxgraph.debug.interpreter.def_use import Iteration
from jaxgraph.debug.interpreter.stepping import Kernels
from jaxgraph.debug.interpreter.trials import Bench, Trial
from jaxgraph.debug.verify import excerpts
from jaxgraph.debug.verify.audit import draws, feed_for
from jaxgraph.debug.verify.references import Reference
from jaxgraph.errors import Error
from jaxgraph.runtime.weights import WeightStore
from jaxgraph.util import atomic

_MODEL, _DATA_SET = "model.onnx", "test_data_set_0"
_PRODUCER = "jaxgraph verify"


def reproducer(
    bench: Bench,
    options: Options,
    reference: Reference,
    agree: Callable[[Mapping[str, Any], Mapping[str, Any]], bool],
    node: SourceNode,
    iteration: Iteration,
    ids: Iterable[str] = (),
) -> Callable[[atomic.PathLike], Path]:
    """A function that saves a failing excerpt: `node` and `ids`, grown until the fault shows."""

    def write(folder: atomic.PathLike) -> Path:
        def_use, trial = bench.def_use, bench.step(options, stop_after=0)
        home = def_use.homes[next(filter(None, node.outputs))].nodes
        allowed = {each for each in home if not draws(each, trial.random_ids)}
        chosen, radius = {node} | {each for each in allowed if each.id in ids}, 1
        while True:
            bench.progress(f"Trying to reproduce it with {len(chosen)} nodes.")
            graph, feed = _cut(trial, reference, def_use.in_order(chosen), iteration)
            expected = reference.run(graph, feed)
            types = tuple(map(excerpts.declared, expected.values()))
            model = excerpts.to_model(dataclasses.replace(graph, output_types=types))
            model.producer_name = _PRODUCER
            content = model.SerializeToString()
            # From the bytes, and with weights of its own, as whoever gets the file will run it.
            limits = bench.dialect.limits
            fresh = dataclasses.replace(bench, kernels=Kernels(WeightStore(limits)))
            actual = fresh.for_graph(read_model(content, (), limits).graph, feed).compiled(options)
            if not agree(actual, expected):
                return _save(folder, content, feed, expected)
            size = len(chosen)
            for _ in range(radius):
                before = (def_use.producers.get(name) for each in chosen for name in each.reads)
                after = (
                    r for each in chosen for name in each.outputs for r in def_use.readers[name]
                )
                chosen |= allowed & {*before, *after}
            if len(chosen) == size:
                raise Error(f"the nodes around {node.id!r} do not fail by themselves")
            radius *= 2

    return write


def _cut(
    trial: Trial, reference: Reference, nodes: list[SourceNode], iteration: Iteration
) -> tuple[SourceGraph, dict[str, Any]]:
    """An excerpt and its inputs. Constants stay constant, since rules and shapes depend on that."""
    def_use = trial.def_use

    def is_seen(name: str) -> bool:
        return trial.observation(name, iteration) is not None

    constants, feed = dict(def_use.constants), {}
    for name in excerpts.free_names(nodes):
        observation = trial.observation(name, iteration)
        if observation is not None and not observation.is_constant and name in def_use.homes:
            feed[name] = trial.value(name, iteration)
        elif name in def_use.producers:  # a Constant node, or shape arithmetic
            behind = def_use.behind(def_use.producers[name], is_seen)
            given = feed_for(trial, behind, iteration) or {}
            data = reference.run(excerpts.excerpt(behind, [name], given, constants), given)[name]
            if isinstance(data, np.ndarray):
                constants[name] = as_constant(name, data, is_initializer=False)
            else:
                feed[name] = data
    read = {name for node in nodes for name in node.reads}
    outputs = [name for node in nodes for name in node.outputs if name and name not in read]
    return excerpts.excerpt(nodes, outputs, feed, constants), feed


def _save(
    folder: atomic.PathLike, content: bytes, feed: Mapping[str, Any], expected: Mapping[str, Any]
) -> Path:
    folder, files = atomic.as_path(folder), {_MODEL: content}
    for role, values in (("input", feed), ("output", expected)):
        for index, (name, data) in enumerate(values.items()):
            encode: Any = (
                numpy_helper.from_list if isinstance(data, list) else numpy_helper.from_array
            )
            files[f"{_DATA_SET}/{role}_{index}.pb"] = encode(data, name).SerializeToString()
    # Models are commonly laid out under these very names, and only our own may be replaced.
    ours = {folder / name for name in files} if _is_reproduction(folder / _MODEL) else set()
    present = {*folder.glob(_MODEL), *folder.glob(f"{_DATA_SET}/*put_*.pb")}
    if others := present - ours:
        raise Error(f"{min(others)} is from another model: choose an empty folder")
    atomic.write_folder(folder, files)
    return folder / _MODEL


def _is_reproduction(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _PRODUCER.encode() in file.read(64)  # only the IR version comes before it
    except OSError:
        return False
