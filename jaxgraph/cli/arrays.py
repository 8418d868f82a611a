"""Which input the arrays of a file on the command line are for."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from jaxgraph.errors import Error


def read(path: Path, name: str, inputs: list[str]) -> dict[str, Any]:
    """An .npy file without a name is the model's only input, or the one that it is named after."""
    from jaxgraph.debug import archive

    content = archive.read(path)
    if isinstance(content, dict):
        if not name:
            return content
        if name not in content and len(content) != 1:
            raise Error(f"{path} has no array {name!r}, only {list(content)}")
        return {name: content.get(name, next(iter(content.values())))}
    name = name or (inputs[0] if len(inputs) == 1 else path.stem if path.stem in inputs else "")
    if not name:
        raise Error(f"say which input {path} is, as NAME={path}: the model takes {inputs}")
    return {name: content}
