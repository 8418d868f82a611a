"""The commands that run a model."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import jaxgraph
from jaxgraph.cli import outputs
from jaxgraph.cli.console import notice, show
from jaxgraph.cli.settings import Settings, with_settings

ModelFile = Annotated[Path, Argument(help="An ONNX file.", show_default=False)]


class Grouping(enum.StrEnum):
    KERNEL = "kernel"
    NODE = "node"
    OP_TYPE = "op-type"
    MODULE = "module"


def demo(
    target: Annotated[
        str | None, Option(help="Show the kernels for cpu, gpu, h100 or a100.")
    ] = None,
    save: Annotated[Path | None, Option(help="Also write the network as an ONNX file.")] = None,
) -> None:
    """Build a small network, run it, and show what became of each ONNX node."""
    from jaxgraph.cli.demo_network import build
    from jaxgraph.compiler import examples
    from jaxgraph.compiler.driver import Compiler
    from jaxgraph.util import atomic
    from jaxgraph.views import tables

    network = build().SerializeToString()
    if save is not None:
        with atomic.replacing(save) as file:
            file.write(network)
    model = jaxgraph.Model(compiler := Compiler(network))
    inputs, _ = examples.complete(compiler.interface, {})
    program = model.compile(inputs, target=target)
    show(f"{model}\n\n")
    show(tables.outputs(model.run(inputs)))
    show(f"\nWhat became of each ONNX node in {program}:\n\n")
    show(tables.nodes(program.source_map().nodes()))


@with_settings
def run(
    model: ModelFile,
    settings: Settings,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the outputs as .npz.")
    ] = None,
) -> None:
    """Run a model and summarize its outputs."""
    from jaxgraph.debug import archive
    from jaxgraph.views import tables

    outputs.check([output], model, settings)
    program, feed = settings.compile(model)
    results = program.run(feed)
    show(tables.outputs(results))
    if output is not None:
        archive.write_outputs(output, results)


@with_settings
def profile(
    model: ModelFile,
    settings: Settings,
    by: Annotated[Grouping, Option(help="What a row is.")] = Grouping.KERNEL,
    top: Annotated[int, Option(min=1, help="How many rows to show.")] = 20,
    runs: Annotated[int, Option(min=1, help="How many runs to average.")] = 5,
    json: Annotated[Path | None, Option(help="Write the whole profile as JSON.")] = None,
    csv: Annotated[Path | None, Option(help="Write the kernels as CSV.")] = None,
    perfetto: Annotated[Path | None, Option(help="Write a trace for Perfetto.")] = None,
) -> None:
    """Measure each kernel's time, by ONNX name."""
    from jaxgraph.views import tables

    outputs.check([json, csv, perfetto], model, settings)
    program, feed = settings.compile(model)
    measured = program.profile(feed, runs=runs)
    show(tables.profile(measured, by.value, top))
    exports = (measured.to_json, json), (measured.to_csv, csv), (measured.to_perfetto, perfetto)
    for export, path in exports:
        if path is not None:
            export(path)


@with_settings
def diagnose(
    model: ModelFile,
    settings: Settings,
    min_xla_fraction: Annotated[
        float | None,
        Option(min=0, max=1, help="Exit with 1 if XLA runs less of the nodes, or it cannot run."),
    ] = None,
) -> None:
    """Report what runs where, and why. Works on a model that cannot run."""
    loaded = settings.load(model)
    diagnosis = jaxgraph.Model(loaded).diagnose(
        settings.given(loaded), dims=settings.dims, **settings.options
    )
    show(str(diagnosis))
    if min_xla_fraction is None:
        return
    if diagnosis.error or diagnosis.xla_fraction < min_xla_fraction:
        reason = "it cannot run" if diagnosis.error else diagnosis.summary
        notice(f"failed --min-xla-fraction {min_xla_fraction}: {reason}")
        raise typer.Exit(1)
