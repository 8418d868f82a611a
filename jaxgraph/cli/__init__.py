"""The `jaxgraph` command. JAX is imported only once a command runs, so help is instant."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated

import typer

from jaxgraph.cli import comparing, inspecting, optimizing, quantizing, running, writing
from jaxgraph.cli.console import notice, show
from jaxgraph.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for _command in (
    running.demo,
    running.run,
    inspecting.show,
    inspecting.kernels,
    inspecting.explain,
    writing.report,
    inspecting.annotate,
    running.profile,
    running.tune,
    inspecting.diff,
    running.diagnose,
    running.dump,
    running.verify,
    comparing.compare,
    inspecting.rules,
    optimizing.optimize,
    quantizing.quantize,
):
    app.command()(_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        show(f"jaxgraph {version('jaxgraph')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run ONNX models on JAX and XLA, and see what became of every node."""


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: notice(f"warning: {message}")
        try:
            app(arguments, prog_name="jaxgraph")
        except (Error, OSError) as error:
            notice(f"error: {error}")
            sys.exit(2)
        except MemoryError as error:
            notice(f"error: out of memory. {error}")
            sys.exit(2)
