"""The commands that write a file: the optimized model, and the explorer."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxgraph.cli.console import show
from jaxgraph.cli.running import ModelFile
from jaxgraph.cli.settings import Settings, spare, with_settings
from jaxgraph.errors import Error
from jaxgraph.util import atomic

_RUNS = 5


@with_settings
def optimize(
    model: ModelFile,
    settings: Settings,
    output: Annotated[
        Path, Option("--output", "-o", help="The file to write. It may be the model itself.")
    ],
) -> None:
    """Write the optimized graph as ONNX, for fixed shapes and with the original names."""
    from jaxgraph.interop.onnx_export import export

    unused = "target", "keep_float32", "seed", "tune", "cache_dir", "dump_to", "dump_passes"
    settings.refuse("optimize, which writes a model for any target and compiles nothing", *unused)
    spare([output], settings.input_files)
    atomic.require_writable(output)
    compiler = settings.load(model)
    if any(isinstance(size, range) for size in settings.dims.values()):
        raise Error("optimize writes a model for fixed sizes: give --dim no range")
    types = compiler.signature(settings.feed(compiler))
    compiler.require_support(options := compiler.options(settings.options))
    written = export(compiler.source, compiler.dialect, types, options, output)
    before, after = len(compiler.source.graph.nodes), len(written.graph.node)
    show(f"Wrote {output}: {before} nodes became {after}.\n")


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
