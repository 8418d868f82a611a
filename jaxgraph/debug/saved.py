"""Saved outputs: an .npz file, or an ONNX `test_data_set` folder, which has the inputs too."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from jaxgraph.converters.source import Declared, SourceGraph
from jaxgraph.converters.tensors import TensorReader
from jaxgraph.debug.archive import safe_key
from jaxgraph.debug.tolerance import kind_of
from jaxgraph.errors import Error, did_you_mean


def read_outputs(source: Any, graph: SourceGraph) -> dict[str, Any]:
    if isinstance(source, Mapping):
        found = {k: v if isinstance(v, list) else np.asarray(v) for k, v in source.items()}
    elif not isinstance(source, str | os.PathLike):
        raise Error(f"the reference must be a name, a path or a mapping, not {source!r}")
    elif os.path.isdir(source):
        pairs = list(zip(graph.outputs, graph.output_types, strict=True))
        found = read_data_set(Path(source), "output", pairs)
    else:
        names = {safe_key((name, ())): name for name in graph.outputs}
        found = {names.get(key, key): array for key, array in _read_npz(Path(source)).items()}
    for name in found:
        if name not in graph.outputs:
            hint = did_you_mean(str(name), graph.outputs) or f" It has {list(graph.outputs)}."
            raise Error(f"the saved outputs do not fit the model: it has no output {name!r}.{hint}")
    if not found:
        raise Error("the saved outputs are empty")
    return found


def fitted(saved: Mapping[str, Any], actual: Mapping[str, Any]) -> dict[str, Any]:
    """An .npz file holds strings as text, and types such as bfloat16 as float32."""
    result = dict(saved)
    for name, data in saved.items():
        ours = actual[name]
        if isinstance(data, np.ndarray) and isinstance(ours, np.ndarray):
            is_widened = ours.dtype.isbuiltin == 2 and data.dtype == np.float32
            if is_widened or (ours.dtype.kind, data.dtype.kind) == ("O", "U"):
                result[name] = data.astype(ours.dtype)
        if kind_of(result[name]) != kind_of(ours):
            raise Error(
                f"the saved outputs do not fit the model: {name!r} is {kind_of(data)}, "
                f"but for these inputs the model gives {kind_of(ours)}"
            )
    return result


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
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as content:  # type: ignore[arg-type]
            return {key: np.asarray(array) for key, array in content.items()}
    except OSError as error:
        raise Error(f"cannot read the saved outputs {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise Error(f"{path} is not an .npz file of plain arrays, or is cut off") from None
