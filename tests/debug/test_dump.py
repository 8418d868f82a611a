import time

import jax
import numpy as np
import pytest

import jaxgraph
from tests.support import assert_same, floats, oracle, parse

pytestmark = pytest.mark.filterwarnings("ignore::jaxgraph.PerformanceWarning")

X = {"x": np.float32([2.5, 4, 9])}
# Compiled together, the product is not rounded before the subtraction, which then misses 0.
CANCELS = """g (float[3] x, float[3] z) => (float[3] y) {
    [mul] p = Mul(x, x) [sub] d = Sub(p, z) y = Abs(d) }"""
SQUARES = {"x": floats(3) * 1000, "z": (floats(3) * 1000) ** 2}
LOOP = """g (float[3] x) => (float[3] y, float[?,3] rows) <int64 n = {5}, float one = {1}> {
    [loop] y, rows = Loop(n, , x) <body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t, float[3] r) {
        [less] t = Sub(s, one)
        [root] r = Sqrt(t)
        %s
    }>
}"""  # noqa: E501


def dump(model, feed, *pattern, **keywords):
    return jaxgraph.load(model).compile(feed).dump(feed, *pattern, **keywords)


def test_tensors_have_their_onnx_layout_or_the_rule_that_removed_them(tmp_path):
    text = """g (float[1,2,5,6] x) => (float[1,3,5,6] y %s) {
        [conv] c = Conv(x, w)
        [norm] n = BatchNormalization(c, v, v, v, v)
        [relu] r = Relu(n)
        [last] y = Conv(r, u)
    }"""
    weights = {"w": floats(3, 2, 1, 1), "u": floats(3, 3, 1, 1), "v": np.float32([1, 2, 3])}
    feed = {"x": floats(1, 2, 5, 6)}
    result = dump(parse(text % "", **weights), feed, save=tmp_path / "all.npz")
    expected = oracle(parse(text % ", float[1,3,5,6] r", **weights), feed)["r"]
    r, c = result.tensor("r"), result.tensor("c")
    assert (r.shape, r.dtype, r.device, r.nans, r.infs) == (expected.shape, "float32", "cpu", 0, 0)
    assert [r.min, r.max, r.mean] == pytest.approx([0, expected.max(), expected.mean()], 1e-5)
    assert_same(np.load(tmp_path / "all.npz")[r.saved_as], expected)
    assert (c.status, c.rule, c.max, c.saved_as) == ("removed", "batch_norm_into_conv", None, None)


@pytest.mark.parametrize(
    "condition",
    [
        "d = Identity(c)",
        "low = Constant<value_float = -9.0>() m = ReduceMin<keepdims = 0>(t) d = Greater(m, low)",
    ],
    ids=["in XLA", "driven by the host"],
)
def test_a_nan_born_in_the_third_iteration(condition):
    result = dump(parse(LOOP % condition), X)
    assert (result.first_nan, result.first_nan_iteration) == ("root", (2,))
    assert [result.tensor("r", i).nans for i in range(5)] == [0, 0, 1, 1, 2]


def test_only_the_branch_that_runs_is_shown():
    model = parse("""g (float[3] x, bool c) => (float[3] y) { [if] y = If(c) <
        then_branch = t () => (float[3] a) { [neg] n = Neg(x) [log] a = Log(n) },
        else_branch = e () => (float[3] b) { [abs] b = Abs(x) }> }""")
    taken, other = (dump(model, X | {"c": np.array(c)}) for c in (True, False))
    assert ([node.id for node in taken.nodes], taken.first_nan) == (["neg", "log", "if"], "log")
    assert ([node.id for node in other.nodes], other.first_nan) == (["abs", "if"], None)


def test_a_later_stage():
    model = parse("""g (float[3] x) => (float[1,?] y) {
        i = NonZero(x) f = Cast<to = 1>(i) [div] y = Div(f, f) }""")
    result = dump(model, X)
    assert (result.first_nan, result.tensor("i").max) == ("div", 2)


def test_a_nan_inside_a_fused_op_is_traced_to_its_node():
    model = parse("""g (float[3] x) => (float[3] y) <float e = {-100}> {
        m = ReduceMean(x) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q) a = Add(v, e)
        [root] s = Sqrt(a) y = Div(d, s) }""")
    result = dump(model, X)
    assert (result.tensor("s").rule, result.first_nan) == ("recognize_layer_norm", "root")


def test_an_overflow_inside_attention_is_traced_to_its_product():
    model = parse("""g (float[1,2,4,4] x) => (float[1,2,4,4] y) <float c = {2}> {
        [scores] s = MatMul(x, x) t = Div(s, c) [softmax] p = Softmax(t) y = MatMul(p, x) }""")
    result = dump(model, {"x": abs(floats(1, 2, 4, 4)) * 1e20})
    assert result.tensor("s").rule == "recognize_attention"
    assert (result.first_inf, result.first_nan) == ("scores", "softmax")


def test_a_nan_in_the_input_is_no_nodes_fault():
    model = parse("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    result = dump(model, {"x": np.float32([1, np.nan, 3])})
    assert result.first_nan is None and "input 'x' already holds NaN" in str(result)
    assert (result.tensor("y").mean, result.tensor("y").nans) == (-2, 1)


@pytest.mark.parametrize(
    ("node", "mask", "first"),
    [("Log(m)", [1, 0, 1], None), ("Add(m, m)", [0, -3e38, 0], None), ("Exp(m)", [0, 99, 0], "n")],
)
def test_a_mask_is_no_alarm_but_an_overflow_is(node, mask, first):
    model = parse(f"g (float[3] m, float[3] x) => (float[3] y) {{ [n] a = {node} y = Add(x, a) }}")
    result = dump(model, X | {"m": np.float32(mask)})
    assert (result.first_inf, result.tensor("y").infs) == (first, 1)


def test_a_slow_producer_is_awaited_and_its_copies_are_not_read(monkeypatch):
    from jaxgraph.debug.interpreter import statistics

    def slow(x):
        def later(x):
            time.sleep(0.2)
            return np.asarray(x) * 2

        return jax.pure_callback(later, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    read, measure = [], statistics.measure
    monkeypatch.setattr(statistics, "measure", lambda x: read.append(x) or measure(x))
    model = parse("""g (float[3] x) => (string[3] y) {
        a = Erf(x) [same] b = Identity(a) [text] y = Cast<to = 8>(b) }""")
    result = jaxgraph.load(model, custom_ops={("", "Erf"): slow}).compile(X).dump(X)
    made, passed, copied = result.tensor("a"), result.tensor("b"), result.nodes[-1].inputs[0]
    assert (made.status, made.min, made.max) == ("measured", 5, 18)
    assert (passed.status, passed.max) == ("same as input", 18)
    assert (copied.status, copied.device, copied.copied_from) == ("same as input", "host", "cpu")
    assert len(read) == 3  # x, a and y


def test_it_says_when_probing_changes_the_outputs():
    with pytest.warns(UserWarning, match="'y' differs from the real program's"):
        assert dump(parse(CANCELS), SQUARES).probing_changed_outputs
    assert not dump(parse(CANCELS), SQUARES | X).probing_changed_outputs


def test_random_draws_in_a_loop_are_those_of_the_real_program():
    text = (LOOP % "d = Identity(c)").replace("Sqrt", "RandomNormalLike")
    assert not dump(parse(text), X).probing_changed_outputs


def test_filters_and_safe_names(tmp_path):
    model = parse(f"""g (float[3] x) => (float[3] y) {{
        [a1] "../up" = Neg(x) [a2] {"n" * 300} = Sqrt("../up") [b] y = Neg({"n" * 300}) }}""")
    program = jaxgraph.load(model).compile(X)
    result = program.dump(X, "a*", op_type="Neg")
    assert ([node.id for node in result.nodes], result.first_nan) == (["a1"], "a2")
    program.dump(X, "a2", save=tmp_path / "some.npz")
    up, long = np.load(tmp_path / "some.npz")
    assert up == "%2E.%2Fup" and len(long) < 250
    with pytest.raises(jaxgraph.Error, match="no ONNX node or result matches 'c\\*'"):
        program.dump(X, "c*")
    with pytest.raises(jaxgraph.Error, match=r"no 'Sqr' node\. Did you mean 'Sqrt'"):
        program.dump(X, op_type="Sqr")
