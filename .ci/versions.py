"""Print constraints for pip: `versions.py floors`, or `versions.py tested PYTHON...`."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
HEADER = """\
# The versions that are tested together. `make` installs these; so does `pip install -c` this file.
# Written by `make constraints`: see docs/contributing.md."""


def floors() -> list[str]:
    """The oldest release that pyproject.toml allows, and where it has no floor, the tested one."""
    project, pins = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"], {}
    for group in project["dependencies"], *project["optional-dependencies"].values():
        for requirement in group:
            if found := re.match(r"([\w.-]+)[^;]*?>=\s*([\w.]+)", requirement):
                pins[_normalized(found[1])] = found[2]
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    others = [line for line in lines if line.partition("==")[0] not in pins]
    return [f"{name}=={version}" for name, version in pins.items()] + others


def tested(*pythons: str) -> list[str]:
    """What these environments have, the oldest Python first. The last stands for later ones."""
    pins: dict[str, dict[str, str]] = {}  # package -> marker -> version
    for python in pythons:
        command = [python, "-m", "pip", "inspect", "--local"]
        report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        relation = ">=" if python == pythons[-1] else "=="
        marker = f'python_version {relation} "{report["environment"]["python_version"]}"'
        for each in report["installed"]:
            name = _normalized(each["metadata"]["name"])
            if name not in ("jaxgraph", "pip", "setuptools"):
                # A local label, as in 2.13.0+cpu, is not on every index.
                pins.setdefault(name, {})[marker] = each["metadata"]["version"].partition("+")[0]
    lines = [HEADER]
    for name, versions in sorted(pins.items()):
        if len(distinct := set(versions.values())) == 1:
            lines.append(f"{name}=={distinct.pop()}")
        else:
            lines += [f"{name}=={version}; {marker}" for marker, version in versions.items()]
    return lines


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


if __name__ == "__main__":
    print(*{"floors": floors, "tested": tested}[sys.argv[1]](*sys.argv[2:]), sep="\n")
