"""Where a model and its tensors come from."""

import mmap

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import jaxgraph
from jaxgraph.converters.reading.files import read_model
from tests.support import agree, assert_same, floats, oracle, parse

FEED = {"x": floats(2, 40)}


def model():
    text = (
        "g (float[2,40] x) => (float[2,40] y) { a = MatMul(x, w) b = Add(a, c) y = MatMul(b, v) }"
    )
    return parse(text, w=floats(40, 40), c=floats(40), v=floats(40, 40, seed=1))


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(model(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def edit_external_data(path, **changes):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = changes.get(entry.key, entry.value)
    path.write_bytes(proto.SerializeToString())


def test_every_kind_of_source(tmp_path):
    data, binary, text = model().SerializeToString(), tmp_path / "m.onnx", tmp_path / "m.onnxtxt"
    binary.write_bytes(data)
    text.write_text(onnx.printer.to_text(model()))
    for source in (binary, str(binary), text, data, bytearray(data), model()):
        assert_same(jaxgraph.load(source).run(FEED, precision="highest"), oracle(model(), FEED))


def test_the_message_is_neither_changed_nor_needed_after_loading():
    proto = model()
    loaded = jaxgraph.load(proto)
    assert proto == model()
    proto.Clear()
    assert_same(loaded.run(FEED, precision="highest"), oracle(model(), FEED))


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (b"\x08\x0a", "has no graph"),
        (b"version https://git-lfs", "not an ONNX model"),
        (model().SerializeToString()[:5000], "cut off"),
        ("no such file.onnx", "cannot read no such file.onnx"),
        (".", "cannot read"),
        (42, "expected a path, bytes or an onnx.ModelProto"),
    ],
    ids=range(6),
)
def test_what_is_no_model_is_refused(source, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(source)


def test_data_that_does_not_fit_its_shape_is_refused():
    proto = model()
    proto.graph.initializer[0].dims[0] = 41
    for source in (proto, proto.SerializeToString()):
        with pytest.raises(jaxgraph.Error, match=r"tensor 'w' is not \[41, 40\]"):
            jaxgraph.load(source)


def test_external_data_is_memory_mapped(external):
    owner = read_model(external).graph.constants["v"].array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner, mmap.mmap)
    agree(str(external), FEED)


def test_a_model_and_its_data_may_both_be_links_as_in_a_hub_cache(external, tmp_path):
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / name).symlink_to(external.with_name(name))
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / name).rename(snapshot / name)
    assert "w" in read_model(snapshot / "model.onnx").graph.constants


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"location": "absent.bin"}, "'absent.bin', is missing"),
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "{tmp}/outside.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"offset": "1000000"}, "too short"),
        ({"offset": "-4"}, "too short"),
        ({"offset": "many"}, "tensor 'w'"),
        ({"length": "8"}, r"tensor 'w' is not \[40, 40\]"),
    ],
)
def test_bad_external_data_is_refused(external, tmp_path, changes, complaint):
    (tmp_path / "outside.bin").write_bytes(bytes(10_000))
    external.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    edit_external_data(external, **{k: v.format(tmp=tmp_path) for k, v in changes.items()})
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(external)


def test_external_data_needs_a_path(external):
    with pytest.raises(jaxgraph.Error, match="load the model by its path"):
        jaxgraph.load(external.read_bytes())


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer(indices):
    proto = parse("g (float[2,3] x) => (y) { y = Add(x, w) }")
    values, places = numpy_helper.from_array(floats(2), "w"), np.array(indices, np.int64)
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(places), [2, 3])
    proto.graph.sparse_initializer.append(sparse)
    agree(proto, {"x": floats(2, 3)})
