"""Reads back what the `add_` methods have put into ONNX Runtime's `SessionOptions`.

Initializers and overridden dimensions have no getter. So ONNX Runtime opens a *probe* with those
options: a model without nodes, which has the real one's names and returns its own initializers.
"""

from __future__ import annotations

import contextlib
import ctypes
import re
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from jaxgraph.converters.reading.files import Overrides
from jaxgraph.converters.reading.tensors import TensorReader, numpy_dtype
from jaxgraph.errors import Error
from jaxgraph.inference_session.options import config_entry
from jaxgraph.ir.types import TensorType

_FOLDER = "session.model_external_initializers_file_folder_path"
# A probe must write no file and no log.
_QUIET = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": 4}
_OWN = "jaxgraph probe"
_BLANK = [0, 1, 0]
_lock = threading.Lock()


class _RefusedError(Exception):
    """ONNX Runtime does not open the probe."""


def overrides_of(options: Any, model: onnx.ModelProto) -> Overrides:
    runtime = sys.modules.get("onnxruntime")
    if runtime is None or not isinstance(options, runtime.SessionOptions):
        return Overrides()
    with _lock, tempfile.TemporaryDirectory() as empty:
        folder = config_entry(options, _FOLDER)
        try:
            with _probing(options, folder and empty):
                return _Probe(runtime, options, Path(empty)).overrides(model.graph, folder)
        except _RefusedError as error:
            raise Error(
                "the session's options cannot be read back. With add_external_initializers, they "
                f"must have all external tensors of the model. ONNX Runtime says: {error}"
            ) from None


@contextlib.contextmanager
def _probing(options: Any, folder: str) -> Iterator[None]:
    """The options cannot be copied, so they are changed for this long."""
    settings = {name: getattr(options, name) for name in _QUIET}
    own_folder = config_entry(options, _FOLDER)

    def apply(settings: dict[str, Any], folder: str) -> None:
        for name, value in settings.items():
            setattr(options, name, value)
        if folder:
            options.add_session_config_entry(_FOLDER, folder)

    try:
        apply(_QUIET, folder)
        yield
    finally:
        apply(settings, own_folder)


class _Probe:
    """Its file lies in an empty `folder`, so external data can only come from the options."""

    def __init__(self, runtime: Any, options: Any, folder: Path) -> None:
        self._runtime, self._options, self._path = runtime, options, folder / folder.name

    def overrides(self, graph: onnx.GraphProto, folder: str) -> Overrides:
        graphs = list(_with_subgraphs(graph))
        tensors = {x.name: x for each in graphs for x in each.initializer}
        # ONNX Runtime makes initializers of these too.
        others = [x.values.name for each in graphs for x in each.sparse_initializer]
        others += [y for g in graphs for x in g.node if x.op_type == "Constant" for y in x.output]
        # What is added takes the place of a blank, and so comes back with another shape.
        names = (name for name in (*tensors, *others) if name and isinstance(name, str))
        blanks = {name: helper.make_tensor(name, TensorProto.FLOAT, _BLANK, []) for name in names}
        external = {name: at for name in blanks if (at := _location(tensors.get(name)))}
        in_memory = set(external.values())
        if self._opens(blanks.values()):  # else there are external initializers, which refuse these
            in_memory = {each for each in in_memory if self._opens([_first_byte(each)])}
        probed = blanks | {name: tensors[name] for name, at in external.items() if at in in_memory}
        values = self._open(probed.values()).run_with_ort_values(None, {})[1:]
        added = {k: x for k, x in zip(probed, values, strict=True) if x.shape() != _BLANK}
        arrays = {name: _array(x, name, tensors.get(name)) for name, x in added.items()}
        sizes = self._sizes(graph, probed.values())
        return Overrides(Path(folder).absolute() if folder else None, arrays, sizes)

    def _sizes(
        self, graph: onnx.GraphProto, tensors: Iterable[TensorProto]
    ) -> dict[tuple[str, int], int]:
        axes = {
            (each.name, axis): dim
            for each in graph.input
            for axis, dim in enumerate(each.type.tensor_type.shape.dim)
            if isinstance(each.name, str) and not dim.HasField("dim_value")
        }
        if not axes:
            return {}
        input = helper.make_tensor_value_info(f"{_OWN}'s input", TensorProto.FLOAT, [])
        input.type.tensor_type.shape.dim.extend(axes.values())
        shape = self._open(tensors, [input]).get_inputs()[0].shape
        return {at: size for at, size in zip(axes, shape, strict=True) if isinstance(size, int)}

    def _opens(self, tensors: Iterable[TensorProto]) -> bool:
        with contextlib.suppress(_RefusedError):
            return bool(self._open(tensors))
        return False

    def _open(
        self, tensors: Iterable[TensorProto], inputs: Sequence[onnx.ValueInfoProto] = ()
    ) -> Any:
        tensors = [helper.make_tensor(_OWN, TensorProto.FLOAT, [], [0]), *tensors]
        outputs = [helper.make_tensor_value_info(x.name, x.data_type, None) for x in tensors]
        graph = helper.make_graph([], _OWN, inputs, outputs, tensors)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
        self._path.write_bytes(model.SerializeToString())
        try:
            return self._runtime.InferenceSession(self._path, self._options, enable_fallback=0)
        except Exception as error:  # its errors have no common base
            raise _RefusedError(error) from None


def _with_subgraphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield from _with_subgraphs(attribute.g)


def _location(tensor: TensorProto | None) -> str | None:
    entries = tensor.external_data if tensor and tensor.data_location else ()
    location = {each.key: each.value for each in entries}.get("location")
    # Our own reader refuses the others. ONNX Runtime takes one with a * for an address in memory.
    is_plain = isinstance(location, str) and not re.search(r"^[/\\*]|\.\.[/\\]", location)
    return location if is_plain else None


def _first_byte(location: str) -> TensorProto:
    tensor = TensorProto(name=f"{_OWN}'s byte", data_type=TensorProto.UINT8, dims=[1])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return tensor


def _array(value: Any, name: str, own: TensorProto | None) -> np.ndarray:
    """From its bytes, since `numpy()` knows neither bfloat16 nor 4-bit types."""
    if own is None or own.data_type == TensorProto.STRING:
        raise Error(
            f"the session's options replace {name!r}, which is no dense numeric initializer"
        )
    tensor = TensorProto(name=name, data_type=value.element_type(), dims=value.shape())
    if (tensor.data_type, tensor.dims) != (own.data_type, own.dims):
        added, wanted = (TensorType(numpy_dtype(x.data_type), x.dims) for x in (tensor, own))
        raise Error(f"the session's options give {added} for the initializer {name!r}, a {wanted}")
    memory = (ctypes.c_uint8 * value.tensor_size_in_bytes()).from_address(value.data_ptr() or 0)
    return TensorReader().read(tensor, np.array(memory, np.uint8))
