"""The command that writes the explorer."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxgraph.cli.console import show
from jaxgraph.cli.running import ModelFile
from jaxgraph.cli.settings import Settings, with_settings
from jaxgraph.errors import Error

_RUNS = 5


@with_settings
def report(
    model: ModelFile,
    settings: Settings,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")] = Path(
        "report.html"
    ),
    profile: Annotated[
        bool, Option("--profile", help="Run the model, and show each kernel's time.")
    ] = False,
    runs: Annotated[int, Option(min=1, help="How many runs the profile averages.")] = _RUNS,
) -> None:
    """Write one HTML file that links the ONNX nodes, the IR, StableHLO and XLA's HLO."""
    if runs != _RUNS and not profile:
        raise Error("--runs needs --profile")
    settings.check_outputs([output], model)
    if profile:
        program, feed = settings.compile(model, output)
        program.report(output, profile=program.profile(feed, runs=runs))
    else:
        settings.compile_whole(model, output).report(output)
    show(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB). Open it in a browser.")
