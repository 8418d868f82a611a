"""`Model.quantize`, judged in ONNX Runtime on inputs that calibration did not see."""

import re
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest

import jaxgraph
from jaxgraph import cli
from jaxgraph.quantize import plan
from tests.export.checks import op_counts
from tests.gpu_hlo import moved_weights, without_triton
from tests.quantize.networks import conv_net, error_of, images, language_model, sentences
from tests.support import assert_same, floats, ints, ops, oracle, parse

UNSEEN = sentences(4, seed=1)


def quantized(*types, model=None, **options):
    return jaxgraph.load(model or language_model()).quantize(*types, **options)


def table_of(small):
    return {row.id: row for row in small.quantization}


@pytest.mark.parametrize(
    ("weights", "activations", "bound", "share"),
    [
        ("int8", None, 0.15, 0.33),
        ("int8", "int8", 0.03, 0.4),
        ("int4", None, 0.6, 0.3),
        ("float8", None, 0.06, 0.33),
        ("float8", "float8", 0.09, 0.36),
    ],
)
def test_types(weights, activations, bound, share):
    model = language_model()
    small = quantized(weights, activations, calibration=sentences(8))
    for runtime in "onnxruntime", None:
        exported = small.to_onnx(runtime=runtime)
        onnx.checker.check_model(exported, full_check=True)
        assert exported.graph.input == model.graph.input
        assert 0 < error_of(exported, model, UNSEEN) < bound
    assert exported.ByteSize() < share * model.ByteSize()
    assert [each.domain for each in exported.opset_import] == [""]
    assert error_of(exported, model, [{"ids": ints(5)}]) < 2 * bound
    assert oracle(exported, {"ids": ints()})["logits"].shape == (0, 96)
    # With its optimizations on, ONNX Runtime uses other kernels, as jaxgraph does.
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    for actual in session.run(None, UNSEEN[0])[0], small.run(UNSEEN[0])["logits"]:
        expected = oracle(model, UNSEEN[0])["logits"]
        assert np.linalg.norm(actual - expected) < 1.5 * bound * np.linalg.norm(expected)


@pytest.mark.parametrize("types", [("int8", "int8"), ("int4",)])
def test_calibration_halves_the_error(types):
    without, calibrated = (
        error_of(quantized(*types, calibration=data).to_onnx(), language_model(), UNSEEN)
        for data in (None, iter(sentences(8)))
    )
    assert calibrated < 0.6 * without


def test_a_few_layers_at_a_time_give_the_same(monkeypatch):
    whole = quantized("int4", calibration=sentences(4)).to_onnx()
    monkeypatch.setattr(plan, "BYTES_AT_A_TIME", 1)
    assert (
        error_of(quantized("int4", calibration=iter(sentences(4))).to_onnx(), whole, UNSEEN) < 1e-3
    )


def test_memory_does_not_grow_with_the_samples():
    model = jaxgraph.load(parse("g (float[n,256] x) => (y) { y = MatMul(x, w) }", w=floats(256, 8)))

    def peak(count):
        tracemalloc.start()
        model.quantize("int8", "int8", calibration=({"x": floats(256, 256)} for _ in range(count)))
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    peak(2)
    assert peak(60)[0] < peak(4)[0] + 10 * floats(256, 256).nbytes


def test_the_table_says_what_each_node_got():
    small = quantized("int4", calibration=sentences(4), keep_float=["up"])
    rows = table_of(small)
    assert {id: row.weights for id, row in rows.items()} == {
        **{"embed": "int8", "head": "int8", "gate": "int4", "up": "float32", "down": "int4"}
    }
    assert (rows["gate"].method, rows["up"].method) == ("GPTQ", "keep_float")
    assert "tied to embed" in rows["head"].method and rows["head"].bytes_after == 0
    assert rows["embed"].error < rows["gate"].error < 1
    assert small.quantization.bytes_after == pytest.approx(small.to_onnx().ByteSize(), rel=0.1)
    assert "GPTQ" in str(small.quantization) and "GPTQ" in small.quantization._repr_html_()
    assert list(small.quantization.to_pandas()["id"]) == list(rows)
    assert jaxgraph.load(language_model()).quantization is None


def test_the_names_survive_into_the_kernels():
    exported = quantized("int8", "int8").to_onnx()
    program = jaxgraph.load(exported).compile(UNSEEN[0])
    nodes = {node.id for node in program.source_map().nodes()}
    assert nodes == {node.name for node in language_model().graph.node}
    assert all(program.explain(id).kernels for id in ("embed", "gate", "down", "head"))
    assert "quantize" in program.explain("gate").rules and "integer_matmul" in ops(program)


def test_a_transposed_copy_of_a_table_is_tied_again():
    text = "g (int64[n] ids) => (y) { x = Gather(table, ids)  y = MatMul(x, head) }"
    model = parse(text, table=floats(256, 64), head=floats(256, 64).T.copy())
    for runtime in None, "onnxruntime":
        exported = quantized(model=model).to_onnx(runtime=runtime)
        assert exported.ByteSize() < 0.16 * model.ByteSize()
        assert error_of(exported, model, UNSEEN) < 0.02


@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize("depth", [128, 80])
def test_jaxgraph_reads_either_file_to_the_same_kernels(weights, depth):
    text = f"g (float[n,{depth}] x) => (y) {{ y = MatMul(x, w) }}"
    model, feed = parse(text, w=floats(depth, 256)), {"x": floats(1, depth)}
    files = [quantized(weights, model=model).to_onnx(runtime=x) for x in (None, "onnxruntime")]
    assert op_counts(files[1])["MatMulNBits"] == 1
    assert error_of(*files, [feed]) < 0.01  # the one kernel rounds the activations
    programs = [jaxgraph.load(each).compile(feed) for each in files]
    for program in programs:
        assert_same(program.run(feed), oracle(files[0], feed), 1e-4)
    assert depth % 32 or ops(programs[0]) == ops(programs[1]) == ["packed_slab_matmul"]


def test_a_convolutional_network_gets_integer_kernels(tmp_path):
    model = conv_net()
    exported = quantized("int8", "int8", model=model, calibration=images(8)).to_onnx()
    assert error_of(exported, model, [*images(4, seed=1), {"x": floats(2, 3, 8, 6)}]) < 0.02
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(exported.SerializeToString(), options)
    counts = op_counts(onnx.load(tmp_path / "optimized.onnx"))
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["Conv"]) == (3, 1, 0)


@pytest.mark.parametrize("types", [("int8",), ("int4",), ("float8", "float8")])
def test_convolutions_in_other_types(types):
    small = quantized(*types, model=conv_net(), calibration=images(4), keep_float=["point"])
    assert error_of(small.to_onnx(), conv_net(), images(2, seed=1)) < 0.12


def test_products_in_a_branch_and_in_float16():
    text = """g (float16[n,64] x, bool c) => (float16[n,64] y) {
      y = If(c) <then_branch = a () => (float16[n,64] p) { p = MatMul(x, w) },
                 else_branch = b () => (float16[n,64] q) { r = Relu(x)  q = MatMul(r, w) }> }"""
    model = parse(text, w=floats(64, 64, dtype=np.float16))
    feeds = [{"x": floats(3, 64, dtype=np.float16), "c": np.array(c)} for c in (True, False)]
    exported = quantized(model=model, calibration=feeds).to_onnx()
    assert error_of(exported, model, feeds) < 0.02 and exported.ByteSize() < 0.7 * model.ByteSize()


def test_neighbouring_codes_cannot_saturate_a_cpu_without_vnni():
    exported = quantized("int8", "int8").to_onnx()
    codes = next(x for x in exported.graph.initializer if x.name == "wd_codes")
    matrix = onnx.numpy_helper.to_array(codes).astype(int)
    assert 255 * np.abs(matrix[0::2] + matrix[1::2]).max() < 2**15


def branches():
    """Three products that round alike, of which the smallest matters most to the output."""
    text = """g (float[n,32] x) => (float[n,32] y) { [vital] a = MatMul(x, w1)
      [large] h = MatMul(x, w2)  t = Tanh(h)  [last] b = MatMul(t, w3)  y = Add(a, b) }"""
    return parse(text, w1=floats(32, 32), w2=floats(32, 256) / 6, w3=floats(256, 32) / 200)


@pytest.mark.parametrize(
    ("weights", "bound", "types"),
    [
        ("int8", 0.1, ["int8", "int8", "int8"]),
        ("int8", 0.001, ["float32", "int8", "int8"]),
        ("int4", 0.01, ["int8", "int4", "int4"]),
    ],
)
def test_max_error_keeps_the_fewest_bytes_wide(weights, bound, types):
    samples = [{"x": floats(64, 32, seed=i)} for i in range(9)]
    small = quantized(weights, model=branches(), calibration=samples[:8], max_error=bound)
    assert [table_of(small)[id].weights for id in ("vital", "large", "last")] == types
    assert error_of(small.to_onnx(), branches(), samples[8:]) <= bound >= small.quantization.error


def test_max_error_says_what_can_be_reached():
    samples = [{"x": floats(64, 32, seed=i)} for i in range(2)]
    with pytest.raises(jaxgraph.Error, match=r"least error is \d\.\de-05"):
        quantized(model=branches(), calibration=samples, max_error=1e-7)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"calibration": []}, "no sample"),
        ({"calibration": [*images(1), {"x": floats(1, 3, 4, 4) * np.nan}]}, "sample 1.*NaN"),
        ({"calibration": [{"x": floats(1, 3, 4, 4) * np.inf}], "activations": "int8"}, "0.*finite"),
        ({"calibration": [*images(2), {"x": floats(1, 4, 4, 4)}]}, "sample 2.*'x'"),
        ({"calibration": [{"x": floats(0, 3, 4, 4)}]}, "sample 0 is empty"),
        ({"calibration": [floats(1, 3, 4, 4)]}, "sample 0 is no mapping"),
        ({"calibration": 3}, "iterable"),
        ({"calibration": "absent"}, "cannot read"),
        ({"activations": "int8"}, "need calibration data"),
        ({"max_error": 0.1}, "needs calibration data"),
        ({"max_error": 0.1, "calibration": images(1)}, "two samples"),
        ({"max_error": -1, "calibration": images(2)}, "positive"),
        ({"weights": "int3"}, "weights must be"),
        ({"activations": "int4"}, "activations must be"),
        ({"keep_float": ["stm"]}, "keep_float: no node.*stem"),
        ({"keep_float": ["*"]}, "nothing to quantize"),
    ],
)
def test_bad_input(options, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        quantized(model=conv_net(), **options)


def test_a_model_that_cannot_be_quantized_is_told_so():
    with pytest.raises(jaxgraph.Error, match="already quantized"):
        quantized().quantize()
    with pytest.raises(jaxgraph.Error, match="nothing to quantize"):
        quantized(model=parse("g (float[n] x) => (y) { y = Relu(x) }"))


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(model := language_model(), "model.onnx")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "._0.npz").write_bytes(b"not data")
    for number, feed in enumerate(sentences(3)):
        np.savez(f"data/{number}.npz", **feed)

    def status(line):
        with pytest.raises(SystemExit) as exit:
            cli.main(f"quantize model.onnx --weights int4 --calibration data {line}".split())
        return exit.value.code or 0

    assert status("-o out.onnx --runtime onnxruntime --report out.html") == 0
    assert "GPTQ" in capsys.readouterr().out and "GPTQ" in (tmp_path / "out.html").read_text()
    assert op_counts(onnx.load("out.onnx"))["MatMulNBits"] == 4
    assert status("-o model.onnx") == status("-o data/0.npz") == 2
    np.savez("data/3.npz", words=ints(1))
    assert status("-o out.onnx") == 2 and "3.npz" in capsys.readouterr().err
    assert onnx.load("model.onnx") == model and error_of("out.onnx", model, UNSEEN) < 0.6


@pytest.mark.parametrize("weights", ["int8", "float8"])
def test_8_bit_weights_stay_codes_for_many_rows(weights):
    model = parse("g (float[n,128] x) => (y) { y = MatMul(x, w) }", w=floats(128, 256))
    small, feed = quantized(weights, model=model), {"x": floats(40, 128)}
    program = small.compile(feed)
    assert_same(program.run(feed), oracle(small.to_onnx(), feed), 1e-4)
    assert sum(x.output.type.nbytes for x in program.graph if x.op == "weight") < 1.1 * 128 * 256


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(("type", "in_hlo"), [("int8", "s8"), ("float8", "f8e4m3fn")])
def test_an_h100_multiplies_the_narrow_types_in_cublas(type, in_hlo):
    text = "g (float[n,256] x) => (y) { [product] y = MatMul(x, w) }"
    small = quantized(type, type, model=parse(text, w=floats(256, 512)))
    program = small.compile(dims={"n": 128}, target="h100")
    hlo = without_triton(program)
    (operands,) = re.findall(r'custom-call\((.*?)\), custom_call_target="__cublas', hlo)
    for name in re.findall(r"%[\w.-]+", operands)[:2]:
        assert re.search(rf"{re.escape(name)} = {in_hlo}\[", hlo)
    assert moved_weights(hlo) == {} and program.explain("product").kernels


def test_only_an_input_with_outliers_is_smoothed():
    rows = table_of(quantized("int8", "int8", calibration=sentences(8)))
    assert all("smoothed" in rows[id].method for id in ("gate", "up"))
    model = parse("g (float[n,64] x) => (y) { [dense] y = MatMul(x, w) }", w=floats(64, 32))
    small = quantized("int8", "int8", model=model, calibration=[{"x": floats(64, 64, seed=1)}])
    assert "smoothed" not in table_of(small)["dense"].method


@pytest.mark.parametrize(
    ("activation", "opset", "size", "passes"),
    [
        ("a = Relu(x)", 17, 1e-3, 0),
        ("a = Gelu(x)", 20, 1, 0),
        ("z = Div(x, root) e = Erf(z) f = Add(e, one) t = Mul(x, f) a = Mul(t, half)", 17, 1, 0),
        ("z = Div(x, root) e = Erf(z) f = Add(e, half) t = Mul(x, f) a = Mul(t, half)", 17, 1, 1),
        ("a = Gelu(x)", 20, 1e-3, 1),  # its bound would be far above these rows' peaks
        ("a = Tanh(x)", 17, 1, 1),
    ],
)
def test_a_row_that_is_bounded_below_needs_no_pass_for_its_sizes(activation, opset, size, passes):
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5}
    constants = {name: np.float32(x) for name, x in numbers.items() if name in activation}
    text = f"g (float[n,64] x) => (y) {{ {activation}  y = MatMul(a, w) }}"
    model = parse(text, opset, w=floats(64, 32), **constants)
    feeds = [{"x": floats(64, 64, seed=seed) * np.float32(size)} for seed in range(3)]
    exported = quantized("int8", "int8", model=model, calibration=feeds[:2]).to_onnx()
    assert op_counts(exported)["Abs"] == passes
    assert error_of(exported, model, feeds[2:]) < 0.02
    if "Relu" not in activation:  # all of this row is at the bound
        assert error_of(exported, model, [{"x": np.full((1, 64), -0.75, np.float32)}]) < 0.02
