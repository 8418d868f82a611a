"""What ONNX Runtime's options change, and the rest of its session's methods, beside its own."""

import json
import queue
import sys
import threading

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import OrtValue, SessionOptions

import jaxgraph
from tests.support import assert_same, floats, ints, parse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FOLDER = "session.model_external_initializers_file_folder_path"
TEXT = "g (float[n, 300] x) => (y) { h = Mul(x, w)  y = Add(h, b) }"
FEED = {"x": floats(3, 300)}
OTHER = floats(300, seed=7)
VALUE = OrtValue.ortvalue_from_numpy(OTHER)  # the options do not keep it alive


def layer():
    return parse(TEXT, w=floats(300), b=floats(300, seed=1))


def saved(folder, scale=1):
    """Each weight in a file of its own."""
    model = parse(TEXT, w=scale * floats(300), b=floats(300, seed=1))
    folder.mkdir(exist_ok=True)
    path = folder / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=False)
    return path


def both(source, options=None):
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return [each.InferenceSession(source, options) for each in (jaxgraph, onnxruntime)]


def assert_honoured(source, options, plain, feed=FEED):
    ours, theirs = (each.run(None, feed) for each in both(source, options))
    assert_same(ours, theirs)
    assert not np.allclose(theirs[0], both(plain)[1].run(None, feed)[0])


def described(args):
    return [(each.name, each.type, each.shape) for each in args]


@pytest.mark.parametrize("is_external", [False, True])
def test_add_initializer(tmp_path, is_external):
    (options := SessionOptions()).add_initializer("w", VALUE)
    options.add_initializer("of another model", VALUE)
    source = saved(tmp_path) if is_external else layer()
    assert_honoured(source, options, source)


def test_an_added_initializer_in_a_branch_and_in_bfloat16():
    model = parse(
        """g (bool c) => (y) { y = If(c) <
            then_branch = t () => (float[2] p) <bfloat16[2] w = {0, 0}> { p = Cast<to=1>(w) },
            else_branch = e () => (float[2] q) { q = Constant<value=float[2] {0, 0}>() }> }"""
    )
    bits = np.array([1.5, -3], ml_dtypes.bfloat16).view(np.uint16)
    value = OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    (options := SessionOptions()).add_initializer("w", value)
    (y,) = jaxgraph.InferenceSession(model, options).run(None, {"c": True})
    assert y.tolist() == [1.5, -3]


@pytest.mark.parametrize(
    ("name", "array", "complaint"),
    [
        ("w", floats(2), r"f32\[2\] for the initializer 'w', a f32\[300\]"),
        ("w", np.arange(300), r"i64\[300\] for the initializer 'w'"),
        ("k", floats(1), "'k', which is no dense numeric initializer"),
    ],
)
def test_an_added_initializer_that_does_not_fit(name, array, complaint):
    text = "g () => (y) { k = Constant<value=float[1] {2}>()  y = Mul(k, w) }"
    (options := SessionOptions()).add_initializer(name, _ := OrtValue.ortvalue_from_numpy(array))
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.InferenceSession(parse(text, w=floats(300)), options)


def test_add_external_initializers(tmp_path):
    path = saved(tmp_path)
    (options := SessionOptions()).add_external_initializers(["w"], [VALUE])
    with pytest.raises(jaxgraph.Error, match="must have all external tensors"):
        jaxgraph.InferenceSession(path, options)
    options.add_external_initializers(["b"], [VALUE])
    for source in (path, path.read_bytes()):
        assert_honoured(source, options, path)
    with pytest.raises(jaxgraph.Error, match="non-external"):
        jaxgraph.InferenceSession(layer(), options)


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_data_file_in_memory(tmp_path, has_folder):
    options, content, path = SessionOptions(), OTHER.tobytes(), saved(tmp_path)
    options.add_external_initializers_from_files_in_memory(["w"], [content], [len(content)])
    if has_folder:
        options.add_session_config_entry(FOLDER, str(tmp_path))
    expected = FEED["x"] * OTHER + floats(300, seed=1)
    assert_same(jaxgraph.InferenceSession(path, options).run(None, FEED), [expected])


def test_the_folder_of_the_external_data(tmp_path):
    path, other = saved(tmp_path / "a"), saved(tmp_path / "b", scale=2)
    (options := SessionOptions()).add_session_config_entry(FOLDER, str(other.parent))
    for source in (path, path.read_bytes()):
        assert_honoured(source, options, path)
    (other.parent / "w").unlink()
    with pytest.raises(jaxgraph.Error, match="'w', is missing from"):
        jaxgraph.InferenceSession(path, options)


def test_options_open_no_way_out_of_the_models_folder(tmp_path):
    model = onnx.load(saved(tmp_path / "a"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = str(tmp_path / "a" / "w")
    (options := SessionOptions()).add_session_config_entry(FOLDER, str(tmp_path / "a"))
    with pytest.raises(jaxgraph.Error, match="outside the model's folder"):
        jaxgraph.InferenceSession(model, options)


@pytest.mark.parametrize("way", ["name", "denotation"])
def test_a_free_dimension_override(way):
    model, options = layer(), SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    override = getattr(options, f"add_free_dimension_override_by_{way}")
    override("n" if way == "name" else "DATA_BATCH", 3)
    ours, theirs = both(model, options)
    assert described(ours.get_inputs()) == described(theirs.get_inputs())
    assert described(ours.get_outputs()) == [("y", "tensor(float)", [3, 300])]
    assert_same(ours.run(None, FEED), theirs.run(None, FEED))
    with pytest.raises(jaxgraph.Error, match="'x'"):
        ours.run(None, {"x": floats(2, 300)})


def test_entries_that_change_a_result():
    options = SessionOptions()
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    with pytest.warns(UserWarning, match="gelu_approximation has no effect"):
        jaxgraph.InferenceSession(layer(), options)
    (options := SessionOptions()).add_session_config_entry("session.gqa_value_layout", "BNHS")
    with pytest.raises(jaxgraph.Error, match="gqa_value_layout"):
        jaxgraph.InferenceSession(layer(), options)


def test_reading_the_options_writes_nothing_and_leaves_them_as_they_were(tmp_path, capfd):
    options, path = SessionOptions(), saved(tmp_path / "model")
    options.optimized_model_filepath = target = str(tmp_path / "optimized.onnx")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.add_session_config_entry(FOLDER, str(path.parent))
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.warns(UserWarning, match="optimized_model_filepath"):
        jaxgraph.InferenceSession(path, options)
    assert list(tmp_path.iterdir()) == [path.parent] and capfd.readouterr() == ("", "")
    assert (options.optimized_model_filepath, options.enable_profiling) == (target, True)
    assert options.get_session_config_entry(FOLDER) == str(path.parent)


@pytest.mark.parametrize(
    "text",
    [
        "(float[n, 2] x) => (y, z) { y = NonZero(x)  z = MatMul(x, w) }",
        "(float[n, 2] x, int64[k] s) => (float[] y, z) { y = Reshape(x, s)  z = Reshape(w, to) }",
        """(float[n, 2] x) => (float[?, ?] y, float[a, b] z, float[] q, float[7, 7] r, float[n] v) {
            y = Relu(x)  z = Neg(x)  q = Concat<axis=0>(x, x)  r = Abs(x)  v = Exp(x) }""",
        "(float[n] x) => (y, x, w) { s = Constant<value_ints=[2, 3]>()  y = Reshape(x, s) }",
        "(float[?, 2] x) => (s, e) { s = SplitToSequence(x)  h = Shape(x)  e = Expand(x, h) }",
        """(float[n, 2] x, bool c) => (y, k) { k = Constant<value=int64[1] {1}>()  y = If(c) <
            then_branch = t () => (p) { p = MatMul(x, w) },
            else_branch = e () => (q) { a = Neg(x)  q = MatMul(a, w) }> }""",
    ],
)
def test_outputs_without_a_declared_shape(text):
    sessions = both(parse(f"g {text}", w=floats(2, 600), to=ints(-1, 4)))
    assert described(sessions[0].get_outputs()) == described(sessions[1].get_outputs())


def test_fallback_and_disabled_optimizers():
    session = jaxgraph.InferenceSession(
        layer(), enable_fallback=0, disabled_optimizers=["ConstantFolding"]
    )
    session.enable_fallback()
    session.disable_fallback()
    assert_same(session.run(None, FEED), both(layer())[1].run(None, FEED))


def test_the_default_options(monkeypatch):
    session, theirs = both(layer())
    assert type(session.get_session_options()) is SessionOptions
    assert session.get_session_options() is session.get_session_options()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    options = jaxgraph.InferenceSession(layer()).get_session_options()
    for name, value in vars(options).items():
        expected = getattr(theirs.get_session_options(), name)
        assert value == getattr(expected, "value", expected)
    jaxgraph.InferenceSession(layer(), options)


def test_run_with_ort_values():
    feed, sessions = {"x": OrtValue.ortvalue_from_numpy(FEED["x"])}, both(layer())
    ours, theirs = ([x.numpy() for x in s.run_with_ort_values(["y"], feed)] for s in sessions)
    assert_same(ours, theirs)
    assert_same(sessions[0].run(None, feed), theirs)
    with pytest.raises(jaxgraph.Error, match="'x' must be an OrtValue"):
        sessions[0].run_with_ort_values(None, FEED)
    parts = jaxgraph.InferenceSession(parse("g (float[n, 300] x) => (y) {y = SplitToSequence(x)}"))
    with pytest.raises(jaxgraph.Error, match="output 'y'"):
        parts.run_with_ort_values(None, feed)


def test_run_async():
    model = parse("g (int64[n] i) => (y) { y = Gather(w, i) }", w=floats(5))
    session, calls = jaxgraph.InferenceSession(model), queue.Queue()

    def callback(*arguments):
        calls.put((*arguments, threading.current_thread()))

    session.run_async(None, {"i": (i := ints(4, 0))}, callback, "mine")
    i[:] = 1
    outputs, data, error, thread = calls.get(timeout=600)
    assert_same(outputs, [floats(5)[[4, 0]]])
    assert (data, error) == ("mine", "") and thread is not threading.current_thread()
    session.run_async(["y"], {"i": ints(9, 0)}, callback, None)
    outputs, _, error, _ = calls.get(timeout=600)
    assert outputs == [] and "index 9" in error
    with pytest.raises(jaxgraph.Error, match="missing input"):
        session.run_async(None, {}, callback, None)


def test_end_profiling(tmp_path):
    assert [each.end_profiling() for each in both(layer())] == ["", ""]
    options, runs = SessionOptions(), []
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    for session in both(layer(), options):
        session.run(None, FEED), session.run(None, FEED)
        with open(session.end_profiling()) as file:
            runs.append([set(x) for x in json.load(file) if x["name"] == "model_run"])
    assert runs[0] == runs[1] and len(runs[0]) == 2
