"""Other formats: the text forms that `onnx.save` writes, and files that are no model at all."""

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
    first = head.decode(json.detect_encoding(head), "replace").lstrip()[:1]
    return form_named_by(suffix) or _FIRST_CHARACTERS.get(first)


def form_named_by(suffix: str) -> str | None:
    form = onnx.serialization.registry.get_format_from_file_extension(suffix.lower())
    return form if form in _NAMES else None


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


HEAD = 512  # the bytes that are looked at

_EXPORT = "export the model to ONNX first"
_DOWNLOAD = "download the file itself, not the page about it"
_TEXT = rb"(\xef\xbb\xbf)?\s*+"

# No serialized model begins like any of these, and neither do weights by chance.
_SIGNATURES = {
    _TEXT + rb"version https://git-lfs": "a Git LFS pointer: fetch the file with `git lfs pull`",
    _TEXT + rb"(?i:<!doctype html|<html\b|<head>|<body\b)": f"an HTML page: {_DOWNLOAD}",
    _TEXT + rb"<\?xml ": "an XML document, such as a server's error message",
    _TEXT + rb'\{\s*+"format":\s*+"jaxgraph-source-map"': "a jaxgraph source map",
    _TEXT + rb"HloModule ": "HLO text, which is for `annotate`",
    rb"PK\x03\x04.*data\.pkl": f"a PyTorch checkpoint: {_EXPORT}",
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P": f"a PyTorch checkpoint: {_EXPORT}",
    rb"PK\x03\x04.\0": "a zip archive",
    rb'.{4}\0{4}\{\s*+"': f"a safetensors file: {_EXPORT}",
    rb"..\0\0ORTM": "a model in ONNX Runtime's .ort format: use the .onnx file it was made from",
    rb"..\0\0TFL3": f"a TensorFlow Lite model: {_EXPORT}",
    rb"GGUF.\0\0\0": f"a GGUF model: {_EXPORT}",
    rb"\x89HDF\r\n\x1a\n": f"an HDF5 file, as Keras writes: {_EXPORT}",
    rb"\x93NUMPY": "a NumPy array",
}
# Weights may well begin like these.
_HINTS = {
    rb"\x80[\x02-\x05]": f"a Python pickle, which is never opened: {_EXPORT}",
    rb"\x1f\x8b\x08": "a gzip file: unpack it first",
    rb"\0{16}": "a download that never finished: it begins with zeros",
}


def instead_of_model(head: bytes) -> str | None:
    return _first_match(_SIGNATURES | _HINTS, head)


def instead_of_weights(head: bytes) -> str | None:
    return _first_match(_SIGNATURES, head)


def _first_match(table: dict[bytes, str], head: bytes) -> str | None:
    return next((what for start, what in table.items() if re.match(start, head, re.DOTALL)), None)
