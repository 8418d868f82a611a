"""Takes weights and local paths out of the listings, so that a report can be passed on.

Any constant may have been learnt, even a literal. Only single numbers and short int64 arrays,
which is what ONNX's shapes and axes are, keep their values.
"""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from jaxgraph.ir.constants import Constant, Literal
from jaxgraph.ir.types import TensorType
from jaxgraph.provenance.hlo.parser import Instruction

_MOST_INTEGERS = 16
# A longer string is a payload, such as a compiled kernel with its source locations.
_LONGEST_STRING = 160
_ELIDED = "..."

_STRING = r'"(?:[^"\\]|\\.)*+"'
_HLO_TABLE = re.compile(r"\d++ |(?:FileNames|FunctionNames|FileLocations|StackFrames)$")
_HLO_METADATA = re.compile(rf'({_STRING})|, metadata=\{{(?:[^"{{}}]|{_STRING}|\{{[^}}]*+\}})*+\}}')
_DENSE = re.compile(r'dense<(?:\[|"0x)[^>]*+> : tensor<((?:\d++x)*+)(\w++)')
_LOCATION_PART = re.compile(rf"{_STRING}| loc\(|[()]")
_ARGUMENT_NAME = re.compile(rf' loc\((?="(?:weights|inputs)\[){_STRING}\)')


def onnx_attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        is_shown = _is_harmless(value.size, value.dtype == np.int64)
        return onnx_attribute(_nested(value.tolist())) if is_shown else str(TensorType.of(value))
    if isinstance(value, tuple):
        if _is_harmless(len(value), all(isinstance(each, int | str | tuple) for each in value)):
            return f"({','.join(map(onnx_attribute, value))})"
        return f"{len(value)} values"
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, int) or (isinstance(value, str) and len(value) <= _LONGEST_STRING):
        return str(value)
    return _ELIDED  # or a message, such as a graph with its initializers


def ir_constant(constant: Constant) -> str:
    is_shown = _is_harmless(constant.type.size, constant.type.dtype == np.int64)
    return repr(constant) if is_shown or not isinstance(constant, Literal) else _ELIDED


def stablehlo_line(line: str) -> str | None:
    """A line without weights and paths, or None if it only defines a location."""
    if line.startswith("#loc"):
        return None

    def elide(dense: re.Match[str]) -> str:
        size = math.prod(map(int, dense[1].split("x")[:-1]))
        is_shown = _is_harmless(size, dense[2] == "i64")
        return dense[0] if is_shown else f"dense<{_ELIDED}> : tensor<{dense[1]}{dense[2]}"

    return _without_payloads(_DENSE.sub(elide, _without_locations(line)))


def hlo_line(line: str, instruction: Instruction | None) -> str | None:
    """A line without weights and paths, or None in the tables of files and stack frames."""
    if instruction is None and _HLO_TABLE.match(line):
        return None
    if instruction and instruction.opcode == "constant":
        size = sum(array.size for array in instruction.arrays)
        if not _is_harmless(size, instruction.shape.startswith("s64")):
            line = line.replace(f"constant({instruction.argument})", f"constant({{{_ELIDED}}})")
    return _without_payloads(_HLO_METADATA.sub(lambda found: found[1] or "", line))


def _is_harmless(size: int, is_int64: bool) -> bool:
    return size <= (_MOST_INTEGERS if is_int64 else 1)


def _nested(content: Any) -> Any:
    return tuple(map(_nested, content)) if isinstance(content, list) else content


def _without_locations(line: str) -> str:
    """The line without its `loc(...)`, except those that name an argument."""
    kept, start, depth = [], 0, 0
    for part in _LOCATION_PART.finditer(line):
        if depth:
            depth += part[0].endswith("(") - (part[0] == ")")
            start = part.end()
        elif part[0] == " loc(" and not _ARGUMENT_NAME.match(line, part.start()):
            kept.append(line[start : part.start()])
            depth = 1
    return "".join(kept) + line[start:]


def _without_payloads(line: str) -> str:
    return re.sub(_STRING, lambda s: s[0] if len(s[0]) <= _LONGEST_STRING else f'"{_ELIDED}"', line)
