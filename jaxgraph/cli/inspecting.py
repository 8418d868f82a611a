"""The commands that look into a compiled program, a saved source map or a dump."""

from __future__ import annotations

import dataclasses
import enum
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import jaxgraph
from jaxgraph.cli import console
from jaxgraph.cli.running import ModelFile
from jaxgraph.cli.settings import Settings, spare, with_settings
from jaxgraph.errors import Error
from jaxgraph.util import atomic

if TYPE_CHECKING:
    from jaxgraph import SourceMap

Subject = Annotated[Path, Argument(help="An ONNX file, or a saved source map.", show_default=False)]
_PATTERN_HELP = "A node's id, a kernel's name, or a glob over either."
_JSON_HEAD = 1 << 16
_MODEL_KEY = re.compile(r'"(graph|ir_version|irVersion)"\s*:')


class Form(enum.StrEnum):
    ONNX = "onnx"
    IMPORTED = "imported"
    IR = "ir"
    STABLEHLO = "stablehlo"
    HLO = "hlo"


@with_settings
def show(
    model: ModelFile,
    settings: Settings,
    form: Annotated[
        Form, Argument(help="`imported` is the IR before the rewrites, and `ir` after.")
    ] = Form.IR,
) -> None:
    """Print a model as ONNX, IR, StableHLO or XLA's optimized HLO."""
    from jaxgraph.views.onnx_listing import listing

    if form is Form.ONNX:
        unused = (name for name in vars(settings) if not name.startswith("max_"))
        settings.refuse("the form onnx, which is the model as it was read", *unused)
        return console.show(listing(settings.load(model).source.graph))
    if form is Form.IMPORTED:
        settings.refuse("the form imported, which comes before the rules", "tune")
        settings = dataclasses.replace(settings, optimize=False)
    program = settings.compile_whole(model, is_lazy=form is not Form.HLO)
    texts = {Form.STABLEHLO: program.stablehlo, Form.HLO: program.hlo}
    console.show(texts[form]() if form in texts else str(program.graph))


@with_settings
def kernels(
    subject: Subject,
    settings: Settings,
    pattern: Annotated[str | None, Argument(help=_PATTERN_HELP)] = None,
    save: Annotated[Path | None, Option(help="Also write the source map to this file.")] = None,
) -> None:
    """List XLA's kernels, each with its ONNX nodes."""
    from jaxgraph.views import tables

    settings.check_outputs([save], subject)
    source_map = _source_map(subject, settings, save)
    console.show(tables.kernels(source_map.kernels(pattern)))
    if save is not None:
        source_map.save(save)


@with_settings
def explain(
    subject: Subject,
    settings: Settings,
    pattern: Annotated[str | None, Argument(help=_PATTERN_HELP)] = None,
) -> None:
    """Say what became of ONNX nodes."""
    if settings.tune and not _is_source_map(subject):
        program = settings.compile_whole(subject)
        lines = [*program.source_map().nodes(pattern), *(f"Tuning: {x}" for x in program.tuning)]
    else:
        lines = [*_source_map(subject, settings).nodes(pattern)]
    console.show("\n".join(map(str, lines)))


def annotate(
    hlo: Annotated[Path, Argument(help="An HLO or StableHLO file, a dump folder, or - for stdin.")],
    source_map: Annotated[
        Path | None, Option("--source-map", "--map", help="The program's source map.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A file, or a folder for a folder.")
    ] = None,
) -> None:
    """Put the ONNX names on each instruction of a dump."""
    spare([output], [hlo, source_map])
    result = jaxgraph.annotate(_stdin() if str(hlo) == "-" else hlo, source_map)
    if isinstance(result, str):
        return console.show(result) if output is None else atomic.write_text(output, result)
    if output is None:
        return console.show("\n".join(f"// {name}\n{each}" for name, each in result.items()))
    files = {name.removesuffix(".gz"): atomic.encoded(each) for name, each in result.items()}
    spare((output / name for name in files), hlo.iterdir())
    atomic.write_folder(output, files)
    console.notice(f"wrote {len(files)} files to {output}")


def _stdin() -> str:
    from jaxgraph.provenance.hlo import pasted

    if sys.stdin is None:
        raise Error("cannot read stdin: it is closed")
    return pasted.decode(sys.stdin.buffer.read(), "stdin") + "\n"  # so it is never taken for a path


@with_settings
def diff(
    a: Subject,
    settings: Settings,
    b: Annotated[Path | None, Argument(help="The same. Default: the first again.")] = None,
    target_b: Annotated[str | None, Option(help="The second one's target.")] = None,
    disable_b: Annotated[
        list[str] | None, Option(metavar="RULE", help="Skip a rule in the second one.")
    ] = None,
    unoptimized_b: Annotated[
        bool, Option("--no-optimize-b", help="Skip all rewrites in the second one.")
    ] = False,
) -> None:
    """Compare two programs by ONNX node: what fuses differently."""
    from jaxgraph.views import tables

    other = dataclasses.replace(
        settings,
        target=target_b or settings.target,
        disable=[*(settings.disable or ()), *(disable_b or ())] or None,
        optimize=settings.optimize and not unoptimized_b,
    )
    if other == settings and b is None:
        raise Error("give a second file, or one of --target-b, --disable-b and --no-optimize-b")
    b = b or a
    # Beside a model, a saved map need not mind the options that are for both.
    for_a = Settings() if _is_source_map(a) and not _is_source_map(b) else settings
    for_b = Settings() if _is_source_map(b) and other == settings else other
    console.show(tables.diff(jaxgraph.diff(_source_map(a, for_a), _source_map(b, for_b))))


def rules() -> None:
    """List the built-in rules, and whether each is exact or changes rounding."""
    from jaxgraph.rewrites.pipeline import catalogue
    from jaxgraph.views import tables

    console.show(tables.rules(catalogue()))


def _source_map(subject: Path, settings: Settings, output: Path | None = None) -> SourceMap:
    if not _is_source_map(subject):
        return settings.compile_whole(subject, output).source_map()
    source_map = jaxgraph.SourceMap.load(subject)
    if settings != Settings():
        raise Error(
            f"{subject} is a saved source map: options for inputs or compiling need a model"
        )
    return source_map


def _is_source_map(path: Path) -> bool:
    """JSON, unless it is a model's. That has a key which no source map has."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(_JSON_HEAD)
    except OSError:
        return False  # loading it as a model says what is wrong
    text = head.decode(json.detect_encoding(head), errors="replace").lstrip()
    is_json = path.suffix.lower() == ".json" or text.startswith("{")
    return is_json and not _MODEL_KEY.search(text)
