"""Files as exporters, editors and caches leave them give the result of the clean one."""

import os

import numpy as np
import onnx
import onnx.printer
import pytest
from google.protobuf import json_format, text_format
from onnx import TensorProto, helper, numpy_helper

import jaxgraph
from tests.files.capped import run_capped
from tests.files.samples import FEED, command, model, save_with_data
from tests.support import agree, assert_same, floats, one_node, oracle, parse

EXPECTED = oracle(model(), FEED)


def check(source):
    assert_same(jaxgraph.load(source).run(FEED, precision="highest"), EXPECTED)


def out_of_order(proto):
    proto.graph.node.reverse()


def no_names(proto):
    for node in proto.graph.node:
        node.ClearField("name")


def repeated_names(proto):
    for node in proto.graph.node:
        node.name = "x"


def spelled_out_domain(proto):
    for each in (*proto.opset_import, *proto.graph.node):
        each.domain = "ai.onnx"


def spelled_out_in_the_opset_alone(proto):
    proto.opset_import[0].domain = "ai.onnx"


def initializers_as_inputs(proto):
    proto.ir_version, proto.opset_import[0].version = 3, 8
    for each in proto.graph.initializer:
        proto.graph.input.insert(
            0, helper.make_tensor_value_info(each.name, each.data_type, each.dims)
        )


def sparse_initializer(proto):
    dense = numpy_helper.to_array(proto.graph.initializer.pop(1))
    values = numpy_helper.from_array(dense[dense != 0], "c")
    indices = numpy_helper.from_array(np.flatnonzero(dense))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dense.shape))


def data_as_numbers(proto):
    for each in proto.graph.initializer:
        each.float_data[:] = numpy_helper.to_array(each).reshape(-1)
        each.ClearField("raw_data")


def minus_one_dimensions(proto):
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = -1


def unnamed_dimensions(proto):
    first, second = proto.graph.input[0].type.tensor_type.shape.dim
    first.Clear()
    second.dim_param = ""


def missing_shapes(proto):
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    proto.graph.output[0].ClearField("type")


def stale_value_info(proto):
    for name in ("a", "w", "gone"):
        proto.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.INT8, [9]))
    proto.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1


def output_listed_twice(proto):
    proto.graph.output.append(proto.graph.output[0])


def unused_opsets(proto):
    proto.opset_import.extend(helper.make_opsetid(name, 1000) for name in ("ai.onnx.ml", "acme"))


def attribute_of_a_tool(proto):
    proto.graph.node[0].attribute.append(helper.make_attribute("__origin", "line 7"))


@pytest.mark.parametrize(
    "change",
    [
        out_of_order,
        no_names,
        repeated_names,
        spelled_out_domain,
        spelled_out_in_the_opset_alone,
        initializers_as_inputs,
        sparse_initializer,
        data_as_numbers,
        minus_one_dimensions,
        unnamed_dimensions,
        missing_shapes,
        stale_value_info,
        output_listed_twice,
        unused_opsets,
        attribute_of_a_tool,
    ],
)
def test_an_untidy_graph(change, tmp_path):
    change(proto := model())
    onnx.save(proto, path := tmp_path / "model.onnx")
    check(path)
    np.savez(tmp_path / "in.npz", **FEED)
    files = "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz"
    assert command("run", path, "--precision", "highest", *files) == 0
    assert_same(dict(np.load(tmp_path / "out.npz")), EXPECTED)


@pytest.mark.parametrize(
    "text",
    [
        "g (float[3] x) => (x) {}",
        "g (float[3] x) => (w) <float[2] w = {1, 2}> {}",
        "g (float[3] x) => (y) { y = Constant<value_ints = [1, 2]>() }",
        "g (float[3] x) => (y, x, y) { y = Neg(x) }",
        "g (float[3] x, float[0,3] none) => (y) { y = Neg(x) }",
        "g (float[3] x, float[0,3] none) => (y, z) { y = Add(none, x) z = ReduceSum(y) }",
        "g (float[3] x) => (y) <float[0] w = {}> { y = Concat<axis = 0>(w, x, w) }",
    ],
    ids=["input", "initializer", "constant", "twice", "unused", "empty", "empty initializer"],
)
def test_odd_inputs_and_outputs(text, tmp_path):
    proto = parse(text)
    given = {"x": floats(3), "none": floats(0, 3)}
    agree(proto, {each.name: given[each.name] for each in proto.graph.input})
    onnx.save(proto, path := tmp_path / "model.onnx")
    assert [command(name, path) for name in ("run", "explain")] == [0, 0]


@pytest.mark.parametrize(("values", "dense"), [([], [0.0, 0.0]), (["a"], ["", "a"])])
def test_a_sparse_initializer_without_values_or_of_strings(values, dense):
    proto = parse("g () => (w) {}")
    sparse = proto.graph.sparse_initializer.add(dims=[2])
    sparse.values.CopyFrom(numpy_helper.from_array(np.array(values), "w"))
    if values:
        sparse.indices.CopyFrom(numpy_helper.from_array(np.array([1])))
    assert jaxgraph.load(proto).run({})["w"].tolist() == dense


@pytest.mark.parametrize("name", ["MODEL.ONNX", "my model (1).onnx", "модель 模型.onnx", "model"])
def test_any_name(name, tmp_path):
    path = save_with_data(tmp_path / "Données du modèle")
    check(path.rename(path.with_name(name)))


TEXTS = {
    ".onnxtxt": onnx.printer.to_text,
    ".json": json_format.MessageToJson,
    ".ONNXJSON": lambda proto: json_format.MessageToJson(proto, preserving_proto_field_name=True),
    ".textproto": text_format.MessageToString,
}


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_from_windows(suffix, encoding, tmp_path):
    path = tmp_path / f"model{suffix}"
    path.write_text(TEXTS[suffix](model()), encoding, newline="\r\n")
    check(path)


@pytest.mark.parametrize("suffix", [".onnxtxt", ".json"])
def test_text_is_recognized_without_its_suffix(suffix):
    check(f"\n{TEXTS[suffix](model())}".encode("utf-8-sig"))


def move_and_link(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))
    return target


@pytest.mark.parametrize("shared", [[], ["weights.bin"], ["model.onnx", "weights.bin"]])
def test_the_hugging_face_cache(shared, tmp_path):
    """A repository's blob may in turn be a link into the blobs that all repositories share."""
    repository = tmp_path / "hub" / "models--owner--name"
    path = save_with_data(repository / "snapshots" / "0a1b" / "onnx")
    for digit, name in enumerate(["model.onnx", "weights.bin"]):
        blob = move_and_link(path.with_name(name), repository / "blobs" / (f"{digit}" * 64))
        if name in shared:
            move_and_link(blob, tmp_path / "hub" / "blobs" / blob.name[:2] / blob.name)
    check(path)
    (tmp_path / "latest.onnx").symlink_to(path)
    check(tmp_path / "latest.onnx")


def test_a_link_to_the_folder_or_to_the_model_alone(tmp_path):
    path = save_with_data(tmp_path / "runs" / "7")
    (tmp_path / "best").symlink_to(path.parent)
    (tmp_path / "best.onnx").symlink_to(path)
    check(tmp_path / "best" / "model.onnx")
    check(tmp_path / "best.onnx")


@pytest.mark.parametrize("type", ["DOUBLE", "FLOAT16", "INT4", "BOOL"])
def test_external_data_that_does_not_state_its_length(type, tmp_path):
    content = np.array([1, 0, 1]).astype(
        helper.tensor_dtype_to_np_dtype(getattr(TensorProto, type))
    )
    proto = parse("g () => (y) { y = Cast<to = 1>(w) }", opset=21, w=content)
    tensor = proto.graph.initializer[0]
    (tmp_path / "w.bin").write_bytes(tensor.raw_data + b"next tensor")
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="w.bin")
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    assert jaxgraph.load(tmp_path / "model.onnx").run({})["y"].tolist() == [1, 0, 1]


def test_external_data_inside_a_safetensors_file(tmp_path):
    proto = onnx.load(path := save_with_data(tmp_path), load_external_data=False)
    data, header = path.with_name("weights.bin"), (8).to_bytes(8, "little") + b'{"a":{}}'
    data.write_bytes(header + data.read_bytes())
    for entry in (entry for each in proto.graph.initializer for entry in each.external_data):
        entry.value = str(int(entry.value) + len(header)) if entry.key == "offset" else entry.value
    path.write_bytes(proto.SerializeToString())
    check(path)


def test_a_model_over_2_gb_loads_in_less_memory_than_that(tmp_path):
    """The data file is sparse, and its last tensor lies beyond 4 GiB."""
    proto = parse("g () => (y) <int64 last = {-1}> { row = Gather(table, last) y = Add(row, c) }")
    rows, end = 5 << 18, 5 << 30
    for name, dims, offset in (("table", [rows, 1024], 0), ("c", [1024], end)):
        tensor = proto.graph.initializer.add(name=name, dims=dims, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights.bin")
        tensor.external_data.add(key="offset", value=str(offset))
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    with open(tmp_path / "weights.bin", "wb") as file:
        file.seek(end - 4096)
        file.write(np.repeat(np.float32([2, 3]), 1024).tobytes())
    code = "import jaxgraph, sys; print(set(jaxgraph.load(sys.argv[1]).run({})['y'].tolist()))"
    assert run_capped(code, tmp_path / "model.onnx").strip() == "{5.0}"


def test_an_op_that_onnx_runtime_has_before_its_opset():
    agree(*one_node("LayerNormalization", floats(2, 4), floats(4), opset=12, axis=-1, epsilon=0.1))
    agree(*one_node("LayerNormalization", floats(2, 4), floats(4), opset=12))
    agree(*one_node("ThresholdedRelu", floats(2, 4), opset=9))


def test_a_type_that_only_a_later_opset_allows():
    x = np.array([3, -4], np.int8)
    old, feed = one_node("Add", x, x, opset=13)
    assert_same(jaxgraph.load(old).run(feed), oracle(*one_node("Add", x, x, opset=14)))
