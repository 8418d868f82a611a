"""What is no model, or has no data, gets an error that says what it is instead."""

import errno
import gzip
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx.printer
import onnxruntime
import pytest
from google.protobuf import json_format
from onnx import TensorProto, helper, numpy_helper

from tests.files.capped import run_capped
from tests.files.samples import command, model, refusal, save_with_data
from tests.support import floats, parse


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, pickle.dumps(Trap()))
    return data.getvalue()


_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"

OTHER_FORMATS = [
    ("Git LFS pointer", POINTER),
    ("HTML page", b"\n<!DOCTYPE html>\n<html><title>404</title></html>"),
    ("XML document", b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>'),
    ("PyTorch checkpoint", zipped("archive/data.pkl")),
    ("PyTorch checkpoint", pickle.dumps(_TORCH_MAGIC, 2) + pickle.dumps(Trap(), 2)),
    ("zip archive", zipped("config.json")),
    ("safetensors", len(_HEADER).to_bytes(8, "little") + _HEADER + bytes(4)),
    ("GGUF", b"GGUF\3\0\0\0" + bytes(16)),
    ("TensorFlow Lite", b"\x1c\0\0\0TFL3" + bytes(16)),
    ("HDF5", b"\x89HDF\r\n\x1a\n" + bytes(16)),
    ("NumPy array", b"\x93NUMPY\1\0"),
]
NO_MODELS = [
    *OTHER_FORMATS,
    ("empty", b""),
    ("pickle", pickle.dumps(Trap())),
    ("gzip", gzip.compress(model().SerializeToString())),
    ("begins with zeros", bytes(100)),
    ("source map", (Path(__file__).parents[1] / "provenance/stored/version_1.json").read_bytes()),
    ("HLO text", b"HloModule jit_f\n"),
    ("not in protobuf's format", b"Entry not found"),
    ("not in ONNX JSON", b'{"error": "Repository not found"}'),
]


def each_of(cases):
    return pytest.mark.parametrize(("cause", "data"), cases, ids=[cause for cause, _ in cases])


@each_of(NO_MODELS)
def test_another_kind_of_file_is_named(cause, data, tmp_path_factory, capsys):
    (path := tmp_path_factory.mktemp("download") / "model.onnx").write_bytes(data)
    assert cause in refusal(data)
    assert command("run", path) == 2
    assert capsys.readouterr().err == f"error: {refusal(path)}\n"
    assert cause in refusal(path) and str(path) in refusal(path)


def test_a_file_that_onnx_runtime_wrote_in_its_own_format(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(model().SerializeToString(), options)
    assert "ONNX Runtime's .ort format" in refusal(tmp_path / "model.ort")


@pytest.mark.pytorch
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_that_pytorch_wrote(is_zip, tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.ones(2)}, tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    assert "a PyTorch checkpoint" in refusal(tmp_path / "m.pt")


@each_of(OTHER_FORMATS)
@pytest.mark.parametrize("padding", [0, 20_000], ids=["short", "long enough"])
def test_another_kind_of_file_is_not_taken_for_weights(cause, data, padding, tmp_path):
    path = save_with_data(tmp_path)
    path.with_name("weights.bin").write_bytes(data + bytes(padding))
    assert "'weights.bin'" in refusal(path) and cause in refusal(path)


def test_a_model_that_is_cut_off_anywhere():
    data = parse("g (float[2] x) => (y) { y = Add(x, w) }", w=floats(2)).SerializeToString()
    for length in range(1, len(data)):
        assert "cut off" in refusal(data[:length])


@pytest.mark.parametrize(
    ("form", "write"),
    [("ONNX's text syntax", onnx.printer.to_text), ("ONNX JSON", json_format.MessageToJson)],
)
def test_text_that_is_cut_off_gets_a_short_message_with_the_line(form, write):
    text = write(model())
    message = refusal(text[: len(text) // 2].encode())
    assert f"is not in {form}" in message and "line" in message and len(message) < 1000


def test_what_is_no_regular_file(tmp_path):
    path = save_with_data(tmp_path / "onnx")
    assert f"it is a folder. Did you mean {path}?" in refusal(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    assert os.strerror(errno.ELOOP) in refusal(tmp_path / "loop")
    assert os.strerror(errno.ENAMETOOLONG) in refusal("x" * 5000)
    assert "null" in refusal("a\0b.onnx")


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin"])
def test_a_file_that_may_not_be_read(name, tmp_path, monkeypatch):
    """Permissions do not bind root, so the refusal comes from a stand-in for `open`."""
    path, real_open = save_with_data(tmp_path), open

    def guarded(file, *arguments, **keywords):
        if Path(file).name == name:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(file, *arguments, **keywords)

    monkeypatch.setattr("builtins.open", guarded)
    monkeypatch.setattr("io.open", guarded)
    assert name in refusal(path) and "Permission denied" in refusal(path)


@pytest.mark.parametrize(
    "target", ["secret", "hub/token", "hub/models--a--b/refs/main", "hub/models--c--d/blobs/1"]
)
@pytest.mark.parametrize("by_way_of", [None, "hub/models--a--b/blobs/2"])
def test_a_link_out_of_the_hugging_face_cache(target, by_way_of, tmp_path):
    path = save_with_data(tmp_path / "hub/models--a--b/snapshots/0a1b")
    data = path.with_name("weights.bin")
    for file, place in ((path, "hub/models--a--b/blobs/1"), (data, by_way_of), (data, target)):
        if place:
            (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
            real = file.resolve()
            real.symlink_to(real.rename(tmp_path / place))
    assert f"leads outside the model's folder, to {tmp_path / target}" in refusal(path)


def test_external_data_of_an_attribute_is_confined_too(tmp_path):
    tensor = TensorProto(data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="../secret")
    proto = parse("g () => (y) { [k] y = Constant() }")
    proto.graph.node[0].attribute.append(helper.make_attribute("value", tensor))
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    message = refusal(tmp_path / "model.onnx")
    assert "node 'k' (Constant), attribute 'value'" in message and "outside" in message


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, "is not [3]: it has 8 bytes, where float32 takes 12"),
        ({"dims": [1], "raw_data": bytes(8)}, "is not [1]: it has 8 bytes"),
        ({"dims": [3], "float_data": [1, 2]}, "is not [3]"),
        ({"dims": [2], "int64_data": [1, 2]}, "is not [2]"),
        ({"dims": [-1], "float_data": [1, 2]}, "a dimension is negative"),
        ({"dims": [2], "data_type": TensorProto.INT4, "raw_data": bytes(9)}, "it has 9 bytes"),
        ({"dims": [2], "data_type": TensorProto.STRING, "string_data": [b"a"]}, "is not [2]"),
        ({"data_type": 99}, "99 is not an ONNX element type"),
    ],
)
def test_data_that_does_not_match_its_dims(tensor, cause):
    proto = parse("g () => (w) {}")
    proto.graph.initializer.add(**{"name": "w", "data_type": TensorProto.FLOAT, **tensor})
    assert "tensor 'w'" in refusal(proto) and cause in refusal(proto)


@pytest.mark.parametrize(
    "indices", [[-1], [6], [0, 1], [0.0], [True], [[1]], [[0, 3]], [[0, 0, 0]], [[[0]]]], ids=str
)
def test_a_sparse_tensor_with_wrong_indices(indices):
    proto = parse("g () => (w) {}")
    parts = numpy_helper.from_array(floats(1), "w"), numpy_helper.from_array(np.array(indices))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert "the sparse tensor 'w' is invalid" in refusal(proto)


REFUSE_ALL = """
import sys, jaxgraph
for path in sys.argv[1:]:
    try:
        print(jaxgraph.load(path))
    except jaxgraph.Error as error:
        print(error)
"""


def test_what_could_hang_crash_or_fill_the_memory(tmp_path):
    def write(name, data, size=None):
        (tmp_path / name).write_bytes(data)
        os.truncate(tmp_path / name, size or len(data))
        return tmp_path / name

    os.mkfifo(tmp_path / "pipe")
    piped = save_with_data(tmp_path / "piped")
    piped.with_name("weights.bin").unlink()
    os.mkfifo(piped.with_name("weights.bin"))
    vast = model()
    vast.graph.initializer[0].dims[:] = [2**22, 2**22]
    header, deep, large = b'<ir_version: 10, opset_import: ["" : 17]> ', 200_000, 8 << 30
    causes = {
        tmp_path / "pipe": "a pipe or a device",
        piped: "is not a regular file",
        write("vast.onnx", vast.SerializeToString()): "is not [4194304, 4194304]",
        write("long.onnx", b"\x3a" + b"\xff" * 8 + b"\x7f"): "cut off",
        write("unfinished.onnx", model().SerializeToString(), large): "damaged",
        write("large.gguf", b"GGUF\3\0\0\0", large): "GGUF",
        write("large.onnx", b'{"text": "a corpus"}\n', large): "too large",
        write("types.onnxtxt", header + b"g (" + b"seq(" * deep): "nest",
        write("graphs.onnxtxt", header + b"g () => () { y = If <b = " * deep): "nest",
        write(
            "attributes.onnxtxt", header + b"g () => () { y = A <b = " + b"g () => () <" * deep
        ): "text syntax",
        write("deep.json", b'{"graph":' + b'{"node":[{"attribute":[{"g":' * deep): "ONNX JSON",
        write("deep.textproto", b"graph {" + b"node { attribute { g {" * deep): "protobuf's text",
    }
    lines = run_capped(REFUSE_ALL, *causes, gigabytes=1).splitlines()
    for line, cause in zip(lines, causes.values(), strict=True):
        assert cause in line
