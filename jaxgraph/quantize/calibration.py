"""Runs the float model on the samples, and gathers statistics of some of its tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxgraph.compiler.driver import Compiler
from jaxgraph.converters.export.saving import WrittenModel
from jaxgraph.converters.reading.files import Overrides, read_model
from jaxgraph.converters.reading.source import Declared, pruned
from jaxgraph.errors import Error
from jaxgraph.model import Model
from jaxgraph.quantize.samples import Feed, Samples
from jaxgraph.quantize.statistics import Channels, Distribution

Observers = Mapping[tuple[str, type], Channels | Distribution]  # by a tensor's name


def loaded(written: WrittenModel, like: Compiler) -> Compiler:
    """It shares the written model's arrays, and has the other's custom ops, limits and cache."""
    source = read_model(
        written.without_data(),
        like.dialect.custom_ops,
        like.dialect.limits,
        lambda _: Overrides(initializers=written.weights),
    )
    return like.for_model(dataclasses.replace(source, files=like.source.files))


def run_on(model: Model, label: str, feed: Feed) -> dict[str, Any]:
    try:
        return model.run(feed)
    except Error as error:
        raise Error(f"{label}: {error}") from None


def observe(
    compiler: Compiler, observers: Observers, samples: Samples, show: Callable[[int], None]
) -> None:
    graph, names = compiler.source.graph, tuple(dict.fromkeys(name for name, _ in observers))
    probed = dataclasses.replace(graph, outputs=names, output_types=(Declared(),) * len(names))
    model = Model(
        compiler.for_model(dataclasses.replace(compiler.source, graph=pruned(probed, names)))
    )
    for number, (label, feed) in enumerate(samples):
        show(number)
        tensors = run_on(model, label, feed)
        for (name, _), observer in observers.items():
            if not np.isfinite(tensors[name]).all():
                raise Error(f"{label}: the float model's tensor {name!r} is not finite")
            if tensors[name].size:
                observer.add(tensors[name])
