"""Models in the text forms that `onnx.save` writes: ONNX's own syntax, JSON, and protobuf's."""

from __future__ import annotations

import io
import json
import re

import onnx
import onnx.parser
import onnx.serialization
from google.protobuf import json_format, text_format

from jaxgraph.errors import Error

_NAMES = {"onnxtxt": "ONNX's text syntax", "json": "ONNX JSON", "textproto": "protobuf's text form"}
_FIRST_CHARACTERS = {"<": "onnxtxt", "#": "onnxtxt", "{": "json"}  # none begins a binary model

# ONNX's parser recurses in C++ without a limit. Protobuf would read nothing this deep anyway.
_DEEPEST_BRACKET = 256
_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*+"?|#[^\n]*+|([({])|([)}])', re.DOTALL)


def form_of(head: bytes, suffix: str) -> str | None:
    """By the suffix, else by the first character. None stands for the binary form."""
    form = onnx.serialization.registry.get_format_from_file_extension(suffix.lower())
    if form in _NAMES:
        return form
    return _FIRST_CHARACTERS.get(head.decode(json.detect_encoding(head), "replace").lstrip()[:1])


def parse(data: bytes, form: str, subject: str) -> onnx.ModelProto:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        if form == "json":
            return json_format.Parse(text, onnx.ModelProto())
        if form == "textproto":
            return text_format.Parse(text, onnx.ModelProto())
        _require_shallow(text)
        return onnx.parser.parse_model(text)
    except Exception as error:  # the three parsers' errors have no common base
        raise Error(f"{subject} is not in {_NAMES[form]}: {_reason(error)}") from None


def _require_shallow(text: str) -> None:
    depth = 0
    for found in _BRACKETS.finditer(text):
        depth += bool(found[1]) - bool(found[2])
        if depth > _DEEPEST_BRACKET:
            raise ValueError(f"its brackets nest more than {_DEEPEST_BRACKET} deep")


def _reason(error: Exception) -> str:
    """A parser quotes the line, which may hold a whole tensor."""
    quoted = error.args[0] if error.args else None
    message = quoted.decode(errors="replace") if isinstance(quoted, bytes) else str(error)
    lines = (line.strip() for line in message.splitlines())
    return " ".join(line if len(line) < 300 else f"{line[:150]} … {line[-150:]}" for line in lines)
