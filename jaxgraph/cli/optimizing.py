"""The command that writes a model back as ONNX."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxgraph import atomic
from jaxgraph.cli import outputs
from jaxgraph.cli.console import show
from jaxgraph.cli.running import ModelFile
from jaxgraph.cli.settings import Settings, with_settings


@with_settings
def optimize(
    model: ModelFile,
    settings: Settings,
    output: Annotated[
        Path, Option("--output", "-o", help="The file to write. It may be the model itself.")
    ],
) -> None:
    """Write the optimized graph as ONNX, for fixed shapes and with the original names."""
    outputs.spare([output], outputs.input_files(settings))
    atomic.require_writable(output)
    program, _ = settings.compile(model)
    before, after = len(program._source.graph.nodes), len(program.to_onnx(output).graph.node)
    show(f"Wrote {output}: {before} nodes became {after}.\n")
