"""Dependencies that are imported only when they are needed, and may be absent or broken."""

from __future__ import annotations

import importlib
from importlib import metadata
from typing import Any

from jaxgraph.errors import Error


def import_extra(module: str, extra: str | None = None, *, built_on: str = "numpy") -> Any:
    """`extra` installs the module. A broken one usually does not fit `built_on`'s version."""
    package, project = module.partition(".")[0], f"'.[{extra}]'" if extra else "."
    try:
        importlib.import_module(package)
        return importlib.import_module(module)
    except MemoryError:
        raise
    except Exception as error:  # a mismatch of versions may raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise Error(
                f"{package} is not installed. In jaxgraph's checkout, run: pip install {project}"
            ) from error
        raise Error(
            f"{_release(package)} cannot be imported with {_release(built_on)} "
            f"({type(error).__name__}: {error}). Upgrade {package}, or if it is the newest, take "
            f"an older {built_on}. For versions that are tested together, run in jaxgraph's "
            f"checkout: pip install -c constraints.txt {project}"
        ) from error


def _release(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return package
