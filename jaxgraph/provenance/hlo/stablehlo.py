"""Reads StableHLO with locations. JAX wrote every name there, so nothing needs inferring."""

from __future__ import annotations

import re

from jaxgraph.errors import Error

_MODULE = re.compile(r"^[ \t]*+(?:module\b(?: @([\w.$-]++))?|func\.func )", re.MULTILINE)
_ALIAS = re.compile(r'(#loc\d*+) = loc\((?:"((?:[^"\\]|\\.)*+)")?')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')
_LOCATION = re.compile(r' loc\((?:(#loc\d*+)\)|"((?:[^"\\]|\\.)*+)")')
_OPERATION = re.compile(r'\s*+(?:%[\w:#, %]++= )?"?(?:\w++\.\w|call\b|return\b)')


def module_names(text: str) -> list[str] | None:
    """None unless the text is StableHLO."""
    if "stablehlo." not in text and "func.func" not in text:
        return None
    headers = _MODULE.findall(text)
    return list(filter(None, headers)) if headers else None


def op_names(text: str) -> dict[int, str]:
    """The name of each operation, by the number of the line on which it begins."""
    lines = text.split("\n")
    names: dict[int, str] = {}
    aliases: dict[str, str] = {}
    pending: list[tuple[int, str]] = []  # an alias may be defined after its uses
    open_operations: list[tuple[int, int]] = []  # (indentation, line), as they have regions
    depth = 0

    def resolve() -> None:
        for number, alias in pending:
            if alias not in aliases:
                raise Error(f"the StableHLO is cut off: the location {alias} is never defined")
            names[number] = aliases[alias]
        pending.clear()

    for number, line in enumerate(lines):
        if alias := _ALIAS.match(line):
            aliases[alias[1]] = alias[2] or ""
            continue
        if line.startswith("module"):  # each module numbers its aliases anew
            resolve()
        bare = _STRING.sub("", line)
        depth += bare.count("{") - bare.count("}")
        indentation = len(line) - len(line.lstrip())
        if _OPERATION.match(line):
            open_operations.append((indentation, number))
        locations = _LOCATION.findall(line) if line.rstrip().endswith(")") else []
        if locations and open_operations and open_operations[-1][0] == indentation:
            _, start = open_operations.pop()
            reference, names[start] = locations[-1]
            if reference:
                pending.append((start, reference))
    if depth > 0:
        raise Error("the StableHLO is cut off: a region is never closed")
    resolve()
    return names
