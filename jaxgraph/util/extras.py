"""Optional dependencies, imported when they are needed."""

from __future__ import annotations

import importlib
from typing import Any

from jaxgraph.errors import Error


def import_extra(module: str, extra: str) -> Any:
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
        return importlib.import_module(module)
    except ImportError as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == package
        trouble = "is not installed" if is_absent else f"cannot be imported ({error})"
        raise Error(
            f"{package} {trouble}. In jaxgraph's checkout, run: pip install '.[{extra}]'"
        ) from error
