"""No rule and no lowering changes a gradient. All of this runs with 64-bit mode off."""

import jax
import numpy as np
import pytest

import jaxgraph
from tests.jax_api.differences import check_gradients, mixed
from tests.provenance.networks import demo
from tests.support import Fixed, assert_same, floats, ints, one_node, oracle, parse

pytestmark = pytest.mark.filterwarnings("error")  # JAX only warns where it drops 64 bits

X = {"x": floats(3, 4)}
W, V, B = floats(4, 4) / 2, floats(4, 4, seed=1) / 2, floats(4)
ZEROS, ONES = np.zeros(4, "f4"), np.ones(4, "f4")
STEP = "(int64 i, bool c, float[3,4] s) => (bool d, float[3,4] t)"

GRAPHS = {
    "equal weights": (
        "a = MatMul(x, w) b = MatMul(x, v) c = Sin(b) y = Add(a, c)",
        {"w": W, "v": W},
    ),
    "neutral values": (
        "a = Mul(x, g) b = Add(a, z) y = Div(b, h)",
        {"g": ONES, "z": ZEROS, "h": ONES},
    ),
    "a bias of one zero": ("a = MatMul(x, w) y = Add(a, b)", {"w": W[:, :1], "b": ZEROS[:1]}),
    "tied": ("a = MatMul(x, w) t = Transpose(w) y = MatMul(a, t)", {"w": W}),
    "an alias": ("a = MatMul(x, w) t = Identity(w) y = MatMul(a, t)", {"w": W}),
    "a scale": ("a = MatMul(x, w) b = Add(a, c) y = Mul(b, g)", {"w": W, "c": B, "g": ZEROS + 2}),
    "a weight as output": ("y = Identity(w)", {"w": W}),
    "through float64": (
        "a = Cast<to=11>(x) v = Cast<to=11>(w) b = MatMul(a, v) c = Softmax(b) y = Cast<to=1>(c)",
        {"w": W},
    ),
    "If": (
        """m = ReduceMax<keepdims=0>(x) z = Constant<value_float=0.0>() c = Greater(m, z)
        y = If(c) <then_branch = a () => (p) <float[4] own = {1, 2, 3, 4}>
                       { q = MatMul(x, w) p = Mul(q, own) },
                   else_branch = b () => (r) { r = Neg(x) }>""",
        {"w": W},
        "own",
    ),
    "a counted Loop": (
        f"""n = Constant<value_int=3>() y = Loop(n, "", x) <body = b {STEP}
        <float[4] own = {{0.5, 0.1, 0.2, 0.3}}>
        {{ d = Identity(c) u = Sin(w) p = MatMul(s, u) q = Add(p, own) t = Tanh(q) }}>""",
        {"w": W},
        "own",
    ),
    "a Loop that stops early": (
        f"""n = Constant<value_int=6>() k = Constant<value_int=2>() on = Less(k, n)
        y = Loop(n, on, x) <body = b {STEP} {{ d = Less(i, k) p = MatMul(s, w) t = Tanh(p) }}>""",
        {"w": W},
    ),
    "Scan": (
        """last, y = Scan<num_scan_inputs=1, body = b (float[4] s, float[4] r) => (t, o)
        { p = MatMul(s, w) q = Add(p, r) t = Tanh(q) o = Identity(t) }>(start, x)""",
        {"w": W, "start": B},
    ),
}


@pytest.mark.parametrize("case", GRAPHS)
def test_graphs(case):
    nodes, weights, *inner = GRAPHS[case]
    model = parse(f"g (float[3,4] x) => (y) {{ {nodes} }}", **weights)
    check_gradients(model, X, " ".join([*weights, *inner]))


def test_folded_batch_norm_and_merged_projections():
    model, feed = demo()
    check_gradients(model, feed, "filters gamma beta wq wk wv w1 w2", step=1e-2)


def test_a_function_called_with_two_weights():
    model = parse(
        """<ir_version: 10, opset_import: ["" : 17, "my" : 1]>
        g (float[3,4] x) => (float[3,4] y) { a = my.Layer(x, w) y = my.Layer(a, v) }
        <domain: "my", opset_import: ["" : 17]>
        Layer (x, w) => (y) { p = MatMul(x, w) y = Tanh(p) }""",
        w=W,
        v=V,
    )
    check_gradients(model, X, "w v")


def test_float64_weights_in_a_loop():
    model = parse(
        f"""g (double[3,4] x) => (y) {{
          n = Constant<value_int=2>() zero = Constant<value_int=0>()
          k = Constant<value = double[4] {{1, 2, 3, 4}}>() start = Expand(k, shape)
          a = Loop(n, "", start) <body = b {STEP.replace("float", "double")}
            {{ d = Identity(c) p = MatMul(s, w) t = Add(p, x) }}>
          y = CumSum<exclusive=1>(a, zero) }}""",
        w=W.astype("f8"),
        shape=ints(3, 4),
    )
    feed = {"x": X["x"].astype("f8")}
    check_gradients(model, feed, "w")
    with jax.enable_x64(True):
        fn, params = jaxgraph.load(model).to_jax()
        assert params["w"].dtype == np.float64
        assert_same(jax.device_get(jax.jit(fn)(params, feed)), oracle(model, feed), 1e-14)


def test_float16_weights_can_be_trained_as_float32():
    text = "g (float16[3,4] x) => (y) { y = MatMul(x, w) }"
    fn, params = jaxgraph.load(parse(text, w=W.astype("f2"))).to_jax()
    x = X["x"].astype("f2")
    expected = x.astype("f4").T @ np.cos(np.arange(12, dtype="f4")).reshape(3, 4)
    for w in (params["w"], params["w"].astype("f4")):
        gradient = jax.grad(lambda w: mixed(fn({"w": w}, {"x": x})))(w)
        assert_same(np.asarray(gradient), expected.astype(w.dtype), 2e-3)


IMAGE = Fixed(floats(1, 2, 6, 6))
FACTORS = Fixed(np.array([[2, 0, 3, 0.5, 4, 0, 0]], "f4"))
OPS = {
    "MaxPool": one_node("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "dilated MaxPool": one_node(
        "MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 3], strides=[2, 1], pads=[1, 0, 0, 1]
    ),
    "AveragePool": one_node("AveragePool", IMAGE, kernel_shape=[2, 2], dilations=[2, 2], opset=19),
    "ScatterElements": one_node(
        "ScatterElements",
        Fixed(floats(1, 5)),
        ints(0, 0, 1, 1, -2, 4, 4)[None],
        FACTORS,
        axis=1,
        reduction="mul",
    ),
    "LSTM": one_node(
        "LSTM",
        floats(5, 2, 3),
        *map(Fixed, (floats(2, 8, 3), floats(2, 8, 2), floats(2, 16))),
        np.array([5, 3], np.int32),
        hidden_size=2,
        direction="bidirectional",
    ),
    "GRU": one_node(
        "GRU", floats(5, 2, 3), Fixed(floats(1, 6, 3)), Fixed(floats(1, 6, 2)), hidden_size=2
    ),
}


@pytest.mark.parametrize("case", OPS)
def test_ops(case):
    model, feed = OPS[case]
    check_gradients(model, feed, " ".join(each.name for each in model.graph.initializer))


@pytest.mark.parametrize("op_type", ["Relu", "ReduceL2"])
def test_the_slope_at_zero_is_zero(op_type):
    model, feed = one_node(op_type, np.zeros((2, 3), "f4"))
    fn, params = jaxgraph.load(model).to_jax()
    gradient = jax.jit(jax.grad(lambda feed: fn(params, feed)["out0"].sum()))
    assert not np.any(gradient(feed)["in0"])


def test_normalizing_zeros_has_a_finite_gradient():
    model, feed = one_node("LpNormalization", np.zeros((2, 3), "f4"))
    fn, params = jaxgraph.load(model).to_jax()
    gradient = jax.jit(jax.grad(lambda feed: 9 * fn(params, feed)["out0"].sum()))
    assert np.isfinite(gradient(feed)["in0"]).all()


def test_sampling_on_a_pixels_centre_has_the_images_slope():
    """A spatial transformer's training starts from this grid."""
    ramp = 10 + np.arange(5, dtype="f4") * 3 + np.arange(5, dtype="f4")[:, None] * 7
    model, feed = one_node(
        "GridSample", ramp[None, None], np.zeros((1, 1, 1, 2), "f4"), align_corners=1
    )
    fn, params = jaxgraph.load(model).to_jax()
    gradient = jax.jit(jax.grad(lambda feed: fn(params, feed)["out0"].sum()))(feed)["in1"]
    assert gradient.ravel().tolist() == [6, 14]  # two pixels to a unit


@pytest.mark.parametrize("low", [-np.inf, np.finfo("f4").min])
@pytest.mark.parametrize("masking", ["Where(keep, s, low)", "Add(s, bias)"])
def test_a_mask_leaves_no_nan(masking, low):
    model = parse(
        f"""g (float[1,2,3,4] x, bool[3,3] keep) => (y) {{
          q = MatMul(x, w) k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(q, k)
          bias = Where(keep, zero, low) m = {masking} p = Softmax(m) y = MatMul(p, x) }}""",
        w=W,
        low=np.float32(low),
        zero=np.float32(0),
    )
    check_gradients(model, {"x": floats(1, 2, 3, 4), "keep": np.tri(3, dtype=bool)}, "w")


def test_a_float_weight_after_an_integer_kernel():
    model = parse(
        """g (float[3,4] x) => (y) {
          q = QuantizeLinear(x, step, zero) a = DequantizeLinear(q, step, zero)
          w = DequantizeLinear(codes, steps) p = MatMul(a, w) y = Mul(p, gain) }""",
        step=np.float32(0.05),
        zero=np.int8(0),
        codes=(W * 40).astype("i1"),
        steps=abs(B),
        gain=B,
    )
    check_gradients(model, X, "gain")


def test_an_integer_power_passes_no_gradient_and_drops_no_bits():
    model = parse(
        "g (int32[4] n) => (y) { p = Pow(n, w) f = Cast<to=1>(p) y = Mul(f, w) }",
        w=np.float32([1, 2, 3, 2.5]),
    )
    fn, params = jaxgraph.load(model).to_jax()
    gradient = jax.grad(lambda p: jax.jit(fn)(p, {"n": np.int32([1, 2, 3, 4])})["y"].sum())
    assert gradient(params)["w"].tolist() == [1, 4, 27, 32]


def test_a_branch_follows_the_weights_that_it_is_given():
    def model(w):
        return parse(
            """g (float[3,4] x) => (y) {
              total = ReduceSum<keepdims=0>(w) zero = Constant<value_float=0.0>()
              c = Greater(total, zero)
              y = If(c) <then_branch = a () => (p) { p = Mul(x, w) },
                         else_branch = b () => (q) { q = Add(x, w) }> }""",
            w=w,
        )

    fn, _ = jaxgraph.load(model(B)).to_jax()
    for w in (B, -B):
        assert_same(jax.device_get(fn({"w": w}, X)), oracle(model(w), X))


def test_a_weight_that_is_an_input_too():
    model = parse("g (float[3,4] x, float[4,4] w) => (y) { y = MatMul(x, w) }", w=W)
    check_gradients(model, X, "w")
    fn, params = jaxgraph.load(model).to_jax()
    assert_same(jax.device_get(fn(params, {**X, "w": V})), oracle(model, {**X, "w": V}))
