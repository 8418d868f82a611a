"""Checks the files that a command is to write, before it spends any time."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from jaxgraph.cli.settings import Settings
from jaxgraph.errors import Error
from jaxgraph.util import atomic


def check(outputs: Iterable[Path | None], model: Path, settings: Settings) -> None:
    paths = [path for path in outputs if path is not None]
    spare(paths, [model, *input_files(settings)])
    for index, path in enumerate(paths):
        atomic.require_writable(path)
        if os.path.realpath(path) in map(os.path.realpath, paths[:index]):
            raise Error(f"{path} is given for two outputs")


def spare(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """No output may be an input, under whatever name."""
    taken = {_identity(path) for path in inputs} - {None}
    for path in outputs:
        if _identity(path) in taken:
            raise Error(f"{path} is an input, which this command never overwrites")


def input_files(settings: Settings) -> list[Path]:
    """Both readings of each `[NAME=]FILE`."""
    items = settings.input or ()
    return [Path(file) for item in items for file in (item, item.partition("=")[2]) if file]


def _identity(path: Path | None) -> tuple[int, int] | None:
    if path is None or not os.path.exists(path):
        return None
    status = path.stat()
    return status.st_dev, status.st_ino
