"""The commands that run a model: for its results, its times, or its faults."""

from __future__ import annotations

import dataclasses
import enum
import os
from json import dumps
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import jaxgraph
from jaxgraph.cli.console import notice, show
from jaxgraph.cli.settings import Settings, spare, with_settings
from jaxgraph.errors import Error

ModelFile = Annotated[Path, Argument(help="An ONNX file.", show_default=False)]

AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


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
    from jaxgraph.converters.export.saving import checked_path
    from jaxgraph.util import atomic
    from jaxgraph.views import tables

    network = build().SerializeToString()
    if save is not None:
        with atomic.replacing(checked_path(save, atomic.ModelFiles())) as file:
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

    settings.check_outputs([output], model)
    program, feed = settings.compile(model, output)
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

    settings.check_outputs([json, csv, perfetto], model)
    program, feed = settings.compile(model, json, csv, perfetto)
    measured = program.profile(feed, runs=runs)
    show(tables.profile(measured, by.value, top))
    exports = (measured.to_json, json), (measured.to_csv, csv), (measured.to_perfetto, perfetto)
    for export, path in exports:
        if path is not None:
            export(path)


@with_settings
def tune(
    model: ModelFile,
    settings: Settings,
    seconds: Annotated[float, Option(min=0.001, help="The time to spend.")] = 60,
) -> None:
    """Time the alternatives on this device. With --cache-dir, --tune then reuses the choices."""
    program, _ = dataclasses.replace(settings, tune=seconds).compile(model)  # type: ignore[arg-type]
    show("\n".join(map(str, program.tuning)))
    if settings.cache_dir is None:
        notice("note: give --cache-dir to keep these choices.")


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


@with_settings
def dump(
    model: ModelFile,
    settings: Settings,
    pattern: Annotated[str | None, Argument(help="A glob for a node's or a result's name.")] = None,
    op_type: Annotated[str | None, Option(help="Only nodes of this op type.")] = None,
    save: Annotated[Path | None, Option(help="Write these nodes' tensors as .npz.")] = None,
    json: AsJson = False,
) -> None:
    """Show the statistics of each node's tensors, and the node that first makes a NaN."""
    from jaxgraph.views import tables

    settings.check_outputs([save], model)
    program, feed = settings.compile(model, save)
    result = program.dump(feed, pattern, op_type=op_type, save=save)
    if json:
        show(dumps(result.to_dict()))
    else:
        show(tables.dump(result))
        show(f"\n{result}")


@with_settings
def verify(
    model: ModelFile,
    settings: Settings,
    reference: Annotated[
        str | None, Option(help="onnxruntime, unoptimized, an .npz file or a test_data_set folder.")
    ] = None,
    tolerance: Annotated[float | None, Option(help="Default: by the outputs' types.")] = None,
    reproduce: Annotated[
        Path | None, Option(help="On a mismatch, write the guilty nodes to this folder.")
    ] = None,
    json: AsJson = False,
) -> None:
    """Compare with a reference, and name the node and the cause of a mismatch. Then exit with 1."""
    from jaxgraph.views import tables

    spare([reproduce and reproduce / "model.onnx"], [model])
    loaded = settings.load(model)
    loaded.require_support()
    has_inputs = reference is not None and os.path.isdir(reference) and not settings.input
    if has_inputs and (settings.shape or any(isinstance(n, int) for n in settings.dims.values())):
        raise Error(f"the inputs are those in {reference}: --shape and --dim cannot resize them")
    feed = None if has_inputs else settings.feed(loaded)
    ladders = loaded.ladders(settings.dims, loaded.options({}))
    buckets = {name: ladder.rungs() for name, ladder in ladders.items() if ladder.rungs()}
    result = jaxgraph.Model(loaded).verify(
        feed,
        reference=reference,
        tolerance=tolerance,
        progress=notice,
        buckets=buckets,
        **settings.options,
    )
    if json:
        show(dumps(result.to_dict()))
    else:
        show(tables.verification(result))
        show(f"\n{result.explanation}")
    if reproduce is not None and result.first_divergence is not None:
        notice(f"Wrote {result.reproduce(reproduce)}, which fails in the same way.")
    elif reproduce is not None:
        notice(f"Wrote nothing to {reproduce}: no node was found to diverge.")
    if not result.ok:
        raise typer.Exit(1)
