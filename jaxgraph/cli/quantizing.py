"""The command that writes a quantized model."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxgraph.cli.console import show
from jaxgraph.cli.running import ModelFile
from jaxgraph.cli.settings import Settings, spare
from jaxgraph.errors import Error


def quantize(
    model: ModelFile,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")],
    weights: Annotated[str, Option(help="int8, int4 or float8.")] = "int8",
    activations: Annotated[str | None, Option(help="int8 or float8. Default: float.")] = None,
    calibration: Annotated[
        Path | None, Option(help="A folder of .npz files, each with one set of inputs.")
    ] = None,
    max_error: Annotated[
        float | None, Option(help="A bound on the outputs' relative error.")
    ] = None,
    keep_float: Annotated[
        list[str] | None, Option(metavar="NODE", help="An id or a glob to leave alone.")
    ] = None,
    runtime: Annotated[
        str | None, Option(help="onnxruntime lets the file use that runtime's own ops.")
    ] = None,
    report: Annotated[Path | None, Option(help="Also write the explorer, as HTML.")] = None,
) -> None:
    """Quantize a model, and show each node's types, method and error."""
    from jaxgraph.converters.export import saving
    from jaxgraph.converters.export.ort_layers import ONNX_RUNTIME
    from jaxgraph.interop.open_export import OpenExport
    from jaxgraph.quantize import quantizer
    from jaxgraph.views import tables

    if runtime not in (None, ONNX_RUNTIME):
        raise Error(f"--runtime takes only {ONNX_RUNTIME}, not {runtime!r}")
    Settings().check_outputs([output, report], model)  # a float model cannot be had back
    is_folder = calibration is not None and calibration.is_dir()
    spare([output, report], calibration.iterdir() if calibration and is_folder else [calibration])
    compiler = Settings().load(model, output, report)
    target = saving.checked_path(output, compiler.source.files)
    small, table = quantizer.quantize(
        compiler, weights, activations, calibration, max_error, keep_float or ()
    )
    OpenExport(small, {}, runtime, None, {}).write().save(target, compiler.source.files)
    show(tables.quantization(table))
    show(f"Wrote {output}: {saving.size_on_disk(target):,} bytes.")
    if report:
        table.report(report)
