"""`verify` compares with the model that was loaded, and names the true cause of a mismatch."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxgraph
from tests.debug.test_verify import reproduced
from tests.provenance.networks import int4_decoder
from tests.support import floats, oracle, parse

EXPLAINED = Path(__file__).parents[1] / "cases" / "explained"
PHRASES = {"subnormal", "fused multiply-add", "select", "ill-conditioned", "threshold", "digits"}
X = {"x": floats(64)}
# An Abs that is one unit in the last place too large, which is as right as any kernel is.
ROUNDED_UP = {("", "Abs"): lambda x: jnp.nextafter(abs(x), jnp.inf)}


def verdict(result):
    """The culprit, the node, and the one cause that the text names."""
    assert not result.ok and result.reference == "ONNX Runtime"
    (phrase,) = (each for each in PHRASES if each in result.explanation)
    return result.culprit, result.first_divergence, phrase


def vector_model(nodes, constants=""):
    return parse(f"g (float[64] x) => (float[64] y) <{constants}> {{ {nodes} }}")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fused_multiply_cancels", ("xla", "difference", "fused multiply-add")),
        ("mask_product_hides_nan", ("xla", "y_op", "select")),
    ],
)
def test_the_cases_that_the_manual_explains(name, expected, tmp_path):
    model = parse((EXPLAINED / f"{name}.onnxtxt").read_text().split("\n", 1)[1])
    sizes = {each.name: each.type.tensor_type.shape.dim[0].dim_value for each in model.graph.input}
    result = jaxgraph.load(model).verify({name: floats(size) for name, size in sizes.items()})
    assert verdict(result) == expected
    assert expected[1] in reproduced(result, tmp_path)


@pytest.mark.parametrize(
    ("nodes", "node"),
    [
        ("[log] y = Log(x)", "log"),
        ("a = Mul(x, large) b = Sqrt(a) y = Sin(b)", "Mul#0"),
        # Only the squares inside the node are subnormal.
        ("a = Add(x, small) [norm] n = ReduceL2(a) y = Div(a, n)", "norm"),
    ],
)
def test_subnormals_in_an_input_or_inside_a_node(nodes, node):
    model = jaxgraph.load(vector_model(nodes, "float large = {1e38}, float small = {1e-20}"))
    result = model.verify({"x": abs(X["x"]) * np.float32(1e-39)})
    assert verdict(result) == ("subnormals", node, "subnormal")
    assert np.float32(1e-39) * np.float32(2) > 0  # the experiment left this thread's mode alone


def test_subnormals_hide_no_fault_behind_them():
    model = vector_model(
        "a = Mul(x, large) b = Cos(x) [erf] c = Erf(b) y = Add(a, c)", "float large = {1e38}"
    )
    result = jaxgraph.load(model, custom_ops={("", "Erf"): jnp.tanh}).verify({"x": X["x"] * 1e-39})
    assert (result.culprit, result.first_divergence) == ("import", "erf")


def test_a_fused_multiply_add_in_a_branch():
    model = parse("""g (float[64] x, float[64] z, bool go) => (float[64] y) { [if] y = If(go) <
        then_branch = t () => (float[64] u) { p = Mul(x, x) n = Neg(p) u = Add(z, n) },
        else_branch = e () => (float[64] v) { v = Neg(x) }> }""")
    result = jaxgraph.load(model).verify(X | {"z": X["x"] ** 2, "go": np.array(True)})
    assert verdict(result) == ("xla", "if", "fused multiply-add")


def test_a_mask_beside_a_harmless_multiply_add():
    model = parse("""g (float[2,4] x, bool[2,4] on) => (float[2,4] y) {
        p = Mul(x, x) s = Add(p, x) mask = Cast<to = 1>(on) [masked] y = Mul(mask, s) }""")
    feed = {
        "x": np.float32([[np.inf] * 4, [1, 2, 3, 4]]),
        "on": np.array([[False] * 4, [True] * 4]),
    }
    assert verdict(jaxgraph.load(model).verify(feed)) == ("xla", "masked", "select")


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        # The angle of a point whose coordinates are both rounding errors.
        (
            "a = Abs(x) [real] r = Sub(a, x) i = Add(r, tiny) q = Div(i, r) y = Atan(q)",
            ("conditioning", "real", "ill-conditioned"),
        ),
        (
            "a = Abs(x) p = Mul(a, large) [sin] y = Sin(p)",
            ("conditioning", "sin", "ill-conditioned"),
        ),
        ("a = Abs(x) [ceil] c = Ceil(a) y = Exp(c)", ("threshold", "ceil", "threshold")),
        (
            "a = Abs(x) [above] g = Greater(a, x) n = Neg(x) y = Where(g, x, n)",
            ("threshold", "above", "threshold"),
        ),
        # The first comparison flips as well, but its two sides are alike.
        (
            "a = Abs(x) g = Greater(a, x) w = Where(g, a, x) [ceil] y = Ceil(w)",
            ("threshold", "ceil", "threshold"),
        ),
        (
            """[loop] y = Loop(count, , x) <body = b (int64 i, bool c, float[64] s)
                => (bool d, float[64] t) {
                d = Identity(c) a = Abs(s) p = Mul(a, thirty) t = Cos(p) }>""",
            ("conditioning", "loop", "ill-conditioned"),
        ),
    ],
)
def test_a_node_that_magnifies_rounding_is_no_narrow_type(nodes, expected):
    constants = "float large = {1e6}, float tiny = {1e-9}, float thirty = {30}, int64 count = {8}"
    model = jaxgraph.load(vector_model(nodes, constants), custom_ops=ROUNDED_UP)
    assert verdict(model.verify({"x": np.arange(1, 65, dtype=np.float32) / 16})) == expected


def test_a_tolerance_that_float32_cannot_meet_is_a_narrow_type():
    model = jaxgraph.load(vector_model("[abs] a = Abs(x) y = Neg(a)"), custom_ops=ROUNDED_UP)
    assert verdict(model.verify(X, tolerance=1e-9)) == ("precision", "abs", "digits")


def test_a_model_is_its_own_reference_whatever_it_was_loaded_from(tmp_path):
    model = parse(
        """g (float[2,64] x, float[64] bias) => (float[2,64] y, float[2,64] z) {
        half = Constant<value = float {0.5}>()  shape = Constant<value_ints = [2, 64]>()
        ones = ConstantOfShape<value = float[1] {1}>(shape)
        p = MatMul(x, w)  s = Add(p, bias)  y = Mul(s, half)  z = Add(x, ones) }""",
        w=floats(64, 64),
        bias=floats(64),
    )
    feed, path = {"x": floats(2, 64)}, tmp_path / "m.onnx"
    loaded = [jaxgraph.load(model), jaxgraph.load(model.SerializeToString())]
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    loaded.append(jaxgraph.load(path))
    onnx.save(parse("g (float[2,64] x) => (float[2,64] y, z) { y = Neg(x) z = Abs(x) }"), path)
    for each in loaded:
        assert each.verify(feed, reference="onnxruntime").ok
    assert loaded[0].verify(feed | {"bias": floats(64, seed=1)}, reference="onnxruntime").ok


def test_a_custom_op_is_held_against_the_function_that_it_replaces():
    model = parse("""<ir_version: 10, opset_import: ["" : 17, "local" : 1]>
        g (float[64] x) => (float[64] y) { [call] y = local.Twice(x) }
        <domain: "local", opset_import: ["" : 17]> Twice (a) => (b) { b = Add(a, a) }""")
    result = jaxgraph.load(model, custom_ops={("local", "Twice"): lambda x: 3 * x}).verify(X)
    assert (result.culprit, result.first_divergence) == ("import", "call")


@pytest.mark.filterwarnings("ignore::jaxgraph.PerformanceWarning")
def test_a_map_as_input():
    model = parse("""<ir_version: 10, opset_import: ["" : 17, "ai.onnx.ml" : 3]>
        g (map(int64, float) x) => (float[2] y) <int64[1] flat = {2}> {
            v = ai.onnx.ml.DictVectorizer<int64_vocabulary = [3, 5]>(x)
            r = Reshape(v, flat)  y = Cast<to = 1>(r) }""")
    assert jaxgraph.load(model).verify({"x": {5: 2.0}}, reference="onnxruntime").ok


def test_an_int4_decoder_that_lets_a_runtime_round():
    model, feed = int4_decoder(layers=1)
    result = jaxgraph.load(model).verify(feed, reference="onnxruntime")
    assert result.ok and "accuracy_level" in result.explanation
    assert max(each.tolerance for each in result.outputs) == 1e-4


def test_one_int4_product_with_many_scales():
    model = parse(
        """<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g (float[2,256] x) => (float[2,256] y) { y = com.microsoft.MatMulNBits
            <K = 256, N = 256, block_size = 32, accuracy_level = 4>(x, codes, scales) }""",
        codes=np.random.default_rng(0).integers(0, 256, (256, 8, 16), np.uint8),
        scales=floats(256, 8),
    )
    loaded, feed = jaxgraph.load(model), {"x": floats(2, 256)}
    (y,) = loaded.verify(feed, reference="onnxruntime").outputs
    assert y.error < 1e-5
    assert loaded.verify(feed, reference=oracle(model, feed)).ok  # which has rounded to 8 bits
    near = 1.01 * loaded.run(feed)["y"]
    wrong = {("com.microsoft", "MatMulNBits"): lambda *_, **__: jnp.asarray(near)}
    assert jaxgraph.load(model, custom_ops=wrong).verify(feed).culprit == "import"
