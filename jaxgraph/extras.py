"""Optional dependencies, imported when they are needed."""

from __future__ import annotations

import importlib
from typing import Any

from jaxgraph.errors import Error


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"this needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f"In jaxgraph's checkout, run: pip install '.[{extra}]'"
        ) from error
