"""Saved outputs: an .npz file, or an ONNX `test_data_set` folder, which has the inputs too."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from jaxgraph.converters.reading.source import Declared, SourceGraph
from jaxgraph.converters.reading.tensors import TensorReader
from jaxgraph.debug import archive
from jaxgraph.debug.tolerance import kind_of
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.types import is_float


def read_outputs(source: Any, graph: SourceGraph) -> dict[str, Any]:
    if isinstance(source, Mapping):
        found = {k: v if isinstance(v, list) else np.asarray(v) for k, v in source.items()}
    elif not isinstance(source, str | os.PathLike):
        raise Error(f"the reference must be a name, a path or a mapping, not {source!r}")
    elif os.path.isdir(source):
        pairs = list(zip(graph.outputs, graph.output_types, strict=True))
        found = read_data_set(Path(source), "output", pairs)
    else:
        found = archive.as_outputs(_read_npz(Path(source)), graph.outputs)
    for name in found:
        if name not in graph.outputs:
            hint = did_you_mean(name, graph.outputs) or f" It has {list(graph.outputs)}."
            raise Error(f"the saved outputs do not fit the model: it has no output {name!r}.{hint}")
    if not found:
        raise Error("the saved outputs are empty")
    return found


def fitted(saved: Mapping[str, Any], actual: Mapping[str, Any]) -> dict[str, Any]:
    """Saved outputs in our types: an .npz file holds strings as text, and bfloat16 as float32."""
    result = {name: _restored(data, actual[name]) for name, data in saved.items()}
    for name, data in result.items():
        if kind_of(data) != kind_of(actual[name]):
            raise Error(
                f"the saved outputs do not fit the model: {name!r} is {kind_of(data)}, "
                f"but for these inputs the model gives {kind_of(actual[name])}"
            )
    return result


def _restored(data: Any, ours: Any) -> Any:
    if isinstance(data, list) and isinstance(ours, list) and len(data) == len(ours):
        return list(map(_restored, data, ours))
    if data is None or not isinstance(ours, np.ndarray):
        return data
    if isinstance(data, list):  # a tensor written out, which has no type of its own
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return np.asarray(data, ours.dtype if is_float(ours.dtype) else None)
        return data
    is_widened = ours.dtype.isbuiltin == 2 and data.dtype == np.float32
    is_text = (ours.dtype.kind, data.dtype.kind) == ("O", "U")
    return data.astype(ours.dtype) if is_widened or is_text else data


def read_data_set(folder: Path, role: str, slots: Sequence[tuple[str, Declared]]) -> dict[str, Any]:
    """The files `{role}_0.pb`, `{role}_1.pb`, ..., each by its own name or else by position."""
    count, found = len(list(folder.glob(f"{role}_*.pb"))), {}
    if count > len(slots) or (slots and not count):
        raise Error(
            f"{folder} has {count} {role}_N.pb files, but the model has {len(slots)} {role}s"
        )
    for index, (name, declared) in enumerate(slots[:count]):
        path = folder / f"{role}_{index}.pb"
        try:
            if declared.kind == "sequence":
                found[name] = numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
            elif declared.kind == "optional":
                optional = onnx.OptionalProto.FromString(path.read_bytes())
                found[name] = numpy_helper.to_optional(optional)  # type: ignore[assignment]
            else:
                tensor = onnx.TensorProto.FromString(path.read_bytes())
                name = tensor.name if tensor.name in dict(slots) else name
                found[name] = TensorReader().read(tensor)  # type: ignore[assignment]
        except (OSError, DecodeError, TypeError, Error) as error:
            raise Error(f"cannot read {path}: {error}") from None
    return found


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    if not os.path.exists(path):
        names = "'onnxruntime', 'unoptimized', an .npz file or a test_data_set folder"
        raise Error(f"the reference {path} does not exist: give {names}")
    if not isinstance(content := archive.read(path), dict):
        raise Error(f"{path} is an .npy file, but saved outputs need names: give an .npz file")
    return content
