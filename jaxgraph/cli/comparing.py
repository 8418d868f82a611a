"""The command that compares two models' tensors."""

from __future__ import annotations

import dataclasses
import itertools
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import jaxgraph
from jaxgraph.cli.console import notice, show
from jaxgraph.cli.running import AsJson, ModelFile
from jaxgraph.cli.settings import Settings, spare, with_settings
from jaxgraph.errors import Error


@with_settings
def compare(
    a: ModelFile,
    settings: Settings,
    b: Annotated[Path | None, Argument(help="The same. Default: the first again.")] = None,
    precision_b: Annotated[str | None, Option(help="The second one's precision.")] = None,
    target_b: Annotated[str | None, Option(help="The second one's target.")] = None,
    disable_b: Annotated[
        list[str] | None, Option(metavar="RULE", help="Skip a rule in the second one.")
    ] = None,
    also: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An .npz file with one more set of inputs.")
    ] = None,
    tolerance: Annotated[float, Option(min=0, help="Of the error that arises at a node.")] = 1e-5,
    top: Annotated[int, Option(min=1, help="How many nodes to show.")] = 15,
    report: Annotated[Path | None, Option(help="Write the explorer, with the errors.")] = None,
    json: AsJson = False,
) -> None:
    """Compare two models, or two sets of options, tensor by tensor: where does the error arise?"""
    from jaxgraph.views import tables

    other = dataclasses.replace(
        settings,
        precision=precision_b or settings.precision,
        target=target_b or settings.target,
        disable=[*(settings.disable or ()), *(disable_b or ())] or None,
    )
    if other == settings and b is None:
        raise Error("give a second file, or one of --precision-b, --target-b and --disable-b")
    settings.check_outputs([report], a)
    spare([report], also or ())
    first = settings.load(a, report)
    second = first if b is None else settings.load(b, report)
    sets = (dataclasses.replace(settings, input=[str(file)]) for file in also or ())
    result = jaxgraph.compare(
        jaxgraph.Model(first),
        jaxgraph.Model(second),
        (each.feed(first) for each in itertools.chain([settings], sets)),
        options_a=settings.options,
        options_b=other.options,
        tolerance=tolerance,
    )
    if json:
        show(dumps(result.to_dict()))
    else:
        show(f"{result}\n\n")
        show(tables.errors(result, top))
    if report is not None:
        result.report(report)
        notice(f"Wrote {report}. Open it in a browser.")
