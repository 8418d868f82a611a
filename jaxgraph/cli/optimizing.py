"""The command that writes an optimized model, checks it, and says what it did."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from jaxgraph.cli.console import show
from jaxgraph.cli.running import ModelFile
from jaxgraph.cli.settings import Settings, spare, with_settings
from jaxgraph.errors import Error
from jaxgraph.util import atomic

if TYPE_CHECKING:
    from jaxgraph.compiler.driver import Compiler
    from jaxgraph.converters.export.saving import WrittenModel
    from jaxgraph.interop.open_export import OpenExport
    from jaxgraph.views.tabular import Table

Counts = collections.Counter[str]


@with_settings
def optimize(
    model: ModelFile,
    settings: Settings,
    output: Annotated[
        Path, Option("--output", "-o", help="The file to write. It may be the model itself.")
    ],
    opset: Annotated[
        int | None, Option(help="The opset to write. Default: the model's. 23 has most fused ops.")
    ] = None,
    runtime: Annotated[
        str | None, Option(help="onnxruntime lets the file use that runtime's own fused ops.")
    ] = None,
    check: Annotated[bool, Option(help="Run both models at several sizes first.")] = True,
) -> None:
    """Write an optimized model. Its dynamic shapes stay, unless --dim or --shape fixes them."""
    from jaxgraph.converters.export import saving
    from jaxgraph.converters.reading.source import walk
    from jaxgraph.interop.open_export import OpenExport

    unused = "target", "tune", "cache_dir", "dump_to", "dump_passes"
    settings.refuse("optimize, which writes a model for any target and compiles nothing", *unused)
    if settings.precision in (None, "highest"):
        settings.refuse("optimize without a half --precision", "keep_float32")
    if not check:
        settings.refuse("optimize with --no-check", "input", "seed")
    spare([output], settings.input_files)
    atomic.require_writable(output)
    compiler = settings.load(model)
    files = compiler.source.files
    target, given = saving.checked_path(output, files), settings.given(compiler)
    shapes = {name: x for name, x in given.items() if isinstance(x, tuple)}
    options = {k: settings.options[k] for k in ("optimize", "disable", "precision", "keep_float32")}
    request = functools.partial(
        OpenExport, compiler, settings.dims, runtime, options=options, shapes=shapes
    )
    export = request(opset)
    written = export.write()
    before = Counts(node.op_type for node in walk(compiler.source.graph.nodes))
    after = _counts(written)
    remarks = _checked(compiler, settings, export, written, target) if check else ["Not checked."]
    if export.lacks_fused_ops and not runtime:
        remarks += _advice(export, after, request)
    size = sum(each.stat().st_size for each in (model, *files.data))
    written.save(target, files)
    show(_table(before, after))
    old, new = (each.total() - each["Constant"] for each in (before, after))
    summary = (
        f"Wrote {output} in opset {export.opset}: {old} nodes became {new}, without Constants.",
        f"Its {size:,} bytes became {saving.size_on_disk(target):,}.",
    )
    show("\n".join(["", *summary, *remarks]))


def _checked(
    compiler: Compiler, settings: Settings, export: OpenExport, written: WrittenModel, target: Path
) -> list[str]:
    from jaxgraph.compiler.examples import at_several_sizes
    from jaxgraph.debug.exported.check import check

    given = {k: x for k, x in settings.given(compiler).items() if not isinstance(x, tuple)}
    interface, model = compiler.interface, (compiler.source.graph, compiler.dialect)
    feeds = [interface.accept(given)] if given and not export.shapes else []
    try:
        made_up = at_several_sizes(interface, model, export.sizes | export.shapes, settings.seed)
        feeds += [feed | given if export.shapes else feed for feed in made_up]
    except Error as error:
        if not feeds:
            return [f"Not checked: {error}. Give the inputs with -i."]
    return check(compiler, export, written, feeds, target)


def _counts(written: WrittenModel) -> Counts:
    from jaxgraph.interop.open_export import node_protos

    return Counts(node.op_type for node in node_protos(written.model.graph))


def _advice(export: OpenExport, counts: Counts, request: Callable[[int], OpenExport]) -> list[str]:
    from jaxgraph.converters.export.registry import FUSED_OPSET

    if export.opset >= FUSED_OPSET:
        return []
    try:
        saved = counts.total() - _counts(request(FUSED_OPSET).write()).total()
    except Error:  # that opset cannot hold the model
        return []
    advice = (
        f"With --opset {FUSED_OPSET}, which has more fused ops, it would have {saved} nodes fewer."
    )
    return [advice] if saved > 0 else []


def _table(before: Counts, after: Counts) -> Table:
    from jaxgraph.views.tabular import Column, Table

    columns = [
        Column("op", "Op", str),
        Column("before", "Before", before.__getitem__, ","),
        Column("after", "After", after.__getitem__, ","),
    ]
    return Table(columns, sorted(before | after, key=lambda op: (after[op] - before[op], op)))
