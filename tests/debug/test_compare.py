"""`compare`, against errors that NumPy and ONNX Runtime work out."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import jaxgraph
from jaxgraph.cli import main
from tests.explorer.driver import data
from tests.graphs import compilations
from tests.support import floats, oracle, parse

FEED = {"x": floats(4, 8)}
W = [floats(8, 8, seed=seed) for seed in (1, 2, 3)]
NOISE = floats(8, 8, seed=4) / 100


def layers(*weights):
    text = """g (float[n, 8] x) => (float[n, 8] y) {
        ["one/MatMul"] a = MatMul(x, w0)  ["one/Relu"] b = Relu(a)
        ["two/MatMul"] c = MatMul(b, w1)  ["two/Tanh"] d = Tanh(c)
        ["three/MatMul"] y = MatMul(d, w2) }"""
    return parse(text, **{f"w{i}": each for i, each in enumerate(weights or W)})


def spoiled():
    return layers(W[0], W[1] + NOISE, W[2] + NOISE / 10)


def relative(actual, expected):
    return pytest.approx(np.linalg.norm(actual - expected) / np.linalg.norm(expected), rel=1e-3)


def test_the_error_that_arises_is_told_from_the_one_that_accumulates():
    result = jaxgraph.compare(layers(), spoiled(), FEED)
    b = np.maximum(FEED["x"] @ W[0], 0)
    d = np.tanh(b @ W[1])
    assert result.by_node == {
        "two/MatMul": relative(b @ (W[1] + NOISE), b @ W[1]),
        "three/MatMul": relative(d @ (W[2] + NOISE / 10), d @ W[2]),
        **dict.fromkeys(["one/MatMul", "one/Relu", "two/Tanh"], 0),
    }
    assert result.first_divergence == "two/MatMul"
    assert list(result.by_module) == ["two", "three", "one"]
    (y,) = result.outputs
    assert y.error == relative(oracle(spoiled(), FEED)["y"], oracle(layers(), FEED)["y"])
    assert y.snr_db == pytest.approx(-20 * np.log10(y.error))


def test_a_model_does_not_part_from_itself():
    result = jaxgraph.compare(layers(), layers(), FEED)
    assert result.first_divergence is None and "No error arises" in str(result)
    assert (len(result.tensors), result.unpaired_a, result.unpaired_b) == (5, (), ())


def test_input_sets_of_any_size_count_as_one():
    rows = floats(7, 8)
    whole = jaxgraph.compare(layers(), spoiled(), {"x": rows})
    parts = jaxgraph.compare(layers(), spoiled(), ({"x": x} for x in (rows[:2], rows[2:])))
    assert parts.by_node == pytest.approx(whole.by_node, rel=1e-3)


def test_one_model_under_two_precisions():
    model = jaxgraph.load(layers())
    result = jaxgraph.compare(model, model, FEED, options_b={"precision": "bfloat16"})
    assert result.first_divergence == "one/MatMul"
    half = model.compile(FEED, precision="bfloat16").run(FEED)["y"]
    assert 2**-12 < result.by_node["one/MatMul"] < 2**-7
    assert 0.5 < result.outputs[0].error / relative(half, oracle(layers(), FEED)["y"]).expected < 2


@pytest.mark.parametrize("form", ["qdq", "dynamic"])
def test_quantization_hurts_the_layer_with_an_outlier(form, tmp_path):
    """The outlier meets only zeros, but it takes the range from the layer's other weights."""
    first, second = W[0].copy(), W[1].copy()
    first[:, 0], second[0, 0] = 0, 100
    plain, path = layers(first, second, W[2]), tmp_path / "quantized.onnx"
    onnx.save(plain, tmp_path / "plain.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(tmp_path / "plain.onnx", path)
    else:
        feeds = iter([FEED])
        reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
        quantization.quantize_static(tmp_path / "plain.onnx", path, reader)
    result = jaxgraph.compare(plain, path, FEED)
    assert result.first_divergence == "one/MatMul"
    assert next(iter(result.by_node)) == "two/MatMul"
    expected = relative(oracle(onnx.load(path), FEED)["y"], oracle(plain, FEED)["y"])
    assert result.outputs[0].error == expected


def test_an_export_is_paired_by_its_symbols():
    exported = jaxgraph.load(spoiled()).compile(FEED).to_onnx()
    for node in exported.graph.node:
        for names in (node.input, node.output):
            names[:] = [f"t_{each}" if each in tuple("abcd") else each for each in names]
    result = jaxgraph.compare(layers(), exported, FEED)
    assert result.first_divergence == "two/MatMul"
    assert {each.name: each.name_b for each in result.tensors}["c"] == "t_c"


def test_a_table_of_positions_is_blamed_and_not_its_reader():
    def embedding(table):
        text = """g (float[n,8] x) => (float[n,8] y) {
            s = Shape<end=1>(x)  [slice] p = Slice(table, zero, s)  [add] y = Add(x, p) }"""
        return parse(text, table=table, zero=np.array([0]))

    result = jaxgraph.compare(embedding(W[0]), embedding(W[0] + NOISE), FEED)
    assert result.by_node == {"slice": relative((W[0] + NOISE)[:4], W[0][:4]), "add": 0}


def test_unpaired_tensors_are_listed():
    a = parse("g (float[4,8] x) => (float[4,8] y) { half = Sin(x) [end] y = Add(half, half) }")
    b = parse("g (float[4,8] x) => (float[4,8] y) { s = Sin(x) t = Neg(s) y = Sub(s, t) }")
    result = jaxgraph.compare(a, b, FEED)
    assert (result.unpaired_a, result.unpaired_b) == (("half",), ("s", "t"))
    assert "1 of A and 2 of B are not" in str(result)


def test_a_loop_is_compared_in_each_iteration():
    def looping(factor):
        text = """g (float[4,8] x) => (float[4,8] y) { [loop] y = Loop(n, , x) <body =
            b (int64 i, bool c, float[4,8] h) => (bool d, float[4,8] k) {
                d = Identity(c)  [scale] m = Mul(h, f)  [bend] k = Sin(m) }> }"""
        return parse(text, n=np.array(3), f=np.array(factor, np.float32))

    result = jaxgraph.compare(looping(1), looping(1.01), FEED)
    assert {id: x for id, x in result.by_node.items() if x} == {"scale": pytest.approx(0.01, 1e-3)}


def test_a_nan_is_an_infinite_error_where_it_arises():
    a, b = (
        parse(f"g (float[4,8] x) => (float[4,8] y) {{ [first] t = {op}(x) y = Sin(t) }}")
        for op in ("Abs", "Sqrt")
    )
    result = jaxgraph.compare(a, b, FEED)
    assert [each.local_error for each in result.tensors] == [np.inf, 0]
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["first_divergence"] == "first"
    assert data(result.report())["overlay"]["measures"][0]["errors"][0] == [0, "Infinity"]


def test_nodes_of_one_form_share_a_compilation_whatever_their_scales():
    def scaled(first):
        nodes = " ".join(f"t{i + 1} = Mul(t{i}, s{i})" for i in range(20))
        scales = {f"s{i}": np.array(first + i / 100, np.float32) for i in range(20)}
        return parse(f"g (float[4,8] t0) => (float[4,8] t20) {{ {nodes} }}", **scales)

    with compilations() as seen:
        result = jaxgraph.compare(scaled(1.5), scaled(1.6), {"t0": FEED["x"]})
    assert len(seen) == 1
    expected = [0.1 / (1.5 + i / 100) for i in range(20)]
    assert [each.local_error for each in result.tensors] == pytest.approx(expected, rel=1e-4)


def test_the_page_names_the_options_that_differ():
    result = jaxgraph.compare(layers(), layers(), FEED, options_b={"precision": "bfloat16"})
    assert data(result.report())["title"] == (
        "g (5 nodes, precision='bfloat16') against g (5 nodes, precision=None)"
    )


def test_tensors_do_not_pile_up_in_memory():
    nodes = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(100))
    model = jaxgraph.load(parse(f"g (float[131072] t0) => (float[131072] t100) {{ {nodes} }}"))
    feed = {"t0": floats(2**17)}
    jaxgraph.compare(model, model, feed)  # for the imports
    tracemalloc.start()
    try:
        jaxgraph.compare(model, model, feed)
        assert tracemalloc.get_traced_memory()[1] < 25 * feed["t0"].nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("other", "inputs", "message"),
    [
        ("g (float[4,8] z) => (float[4,8] y) { y = Sin(z) }", FEED, "share no input"),
        ("g (float[4,8] x) => (float[4,8] z) { z = Sin(x) }", FEED, "share no tensor"),
        ("g (float[4,8] x) => (float[8,4] y) { y = Transpose(x) }", FEED, "differ in their shapes"),
        ("g (float[4,8] x) => (float[4,8] y) { y = Sin(x) }", [], "one set of inputs or more"),
        ("g (float[4,8] x) => (float[4,8] y) { y = Sin(x) }", 3, "must be mappings"),
        ("g (float[4,8] x) => (float[4,8] y) { y = Sin(x) }", FEED | {"xx": 1}, "input 'xx'"),
    ],
)
def test_what_cannot_be_compared(other, inputs, message):
    with pytest.raises(jaxgraph.Error, match=message):
        jaxgraph.compare(layers(), parse(other), inputs)


def test_the_table_the_plot_and_the_frame():
    from matplotlib.figure import Figure

    result = jaxgraph.compare(layers(), spoiled(), FEED)
    frame = result.to_pandas()
    assert list(frame["name"]) == list("abcdy")
    assert frame.set_index("node")["local_error"].to_dict() == result.by_node
    accumulated, local = result.plot(ax=Figure().subplots()).lines
    assert (list(accumulated.get_xdata()), list(local.get_xdata())) == ([2, 3, 4], [2, 4])
    assert "two/MatMul" in result._repr_html_()


def test_the_command(tmp_path, monkeypatch, capsys):
    def run(line):
        with pytest.raises(SystemExit):
            main(["compare", *line.split()])
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    onnx.save(layers(), "a.onnx")
    onnx.save(spoiled(), "b.onnx")
    np.savez("x.npz", **FEED)
    result = json.loads(run("a.onnx b.onnx --input x.npz --also x.npz --json").out)
    assert result["first_divergence"] == "two/MatMul"
    assert "arises at 'one/MatMul'" in run("a.onnx --precision-b bfloat16 --report r.html").out
    assert "<option>error</option>" in (tmp_path / "r.html").read_text("utf-8")
    assert "error" in run("a.onnx b.onnx --report b.onnx").err and onnx.load("b.onnx") == spoiled()
