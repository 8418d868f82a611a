"""The commands that find out where the numbers went wrong."""

from __future__ import annotations

import os
from json import dumps
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import jaxgraph
from jaxgraph.cli import outputs
from jaxgraph.cli.console import notice, show
from jaxgraph.cli.running import ModelFile
from jaxgraph.cli.settings import Settings, with_settings

AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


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
    from jaxgraph.views import debugging

    outputs.check([save], model, settings)
    program, feed = settings.compile(model)
    result = program.dump(feed, pattern, op_type=op_type, save=save)
    if json:
        show(dumps(result.to_dict()))
    else:
        show(debugging.dump(result))
        show(f"\n{result}")


@with_settings
def verify(
    model: ModelFile,
    settings: Settings,
    reference: Annotated[
        str | None,
        Option(help="onnxruntime, unoptimized, an .npz file or a test_data_set folder."),
    ] = None,
    tolerance: Annotated[float | None, Option(help="Default: by the outputs' types.")] = None,
    reproduce: Annotated[
        Path | None, Option(help="On a mismatch, write the guilty nodes to this folder.")
    ] = None,
    json: AsJson = False,
) -> None:
    """Compare with a reference, and name the node and the cause of a mismatch. Then exit with 1."""
    from jaxgraph.views import debugging

    outputs.spare([reproduce and reproduce / "model.onnx"], [model])
    loaded = settings.load(model)
    loaded.require_support()
    has_inputs = reference is not None and os.path.isdir(reference) and not settings.input
    feed = None if has_inputs else settings.feed(loaded)
    result = jaxgraph.Model(loaded).verify(
        feed, reference=reference, tolerance=tolerance, progress=notice, **settings.options
    )
    if json:
        show(dumps(result.to_dict()))
    else:
        show(debugging.verification(result))
        show(f"\n{result.explanation}")
    if reproduce is not None and result.first_divergence is not None:
        notice(f"Wrote {result.reproduce(reproduce)}, which fails in the same way.")
    elif reproduce is not None:
        notice(f"Wrote nothing to {reproduce}: no node was found to diverge.")
    if not result.ok:
        raise typer.Exit(1)
