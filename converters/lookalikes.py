"""Tells from its first bytes what a file is, when it is not what it was taken for."""

from __future__ import annotations

import re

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
