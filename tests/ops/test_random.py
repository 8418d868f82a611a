import numpy as np
import pytest
from onnx import TensorProto

import jaxgraph
from tests.ops.running import run
from tests.support import Fixed, assert_same, check_op, floats, one_node, ops, parse

COUNT = 20_000
# Five standard errors of the mean of COUNT draws whose standard deviation is 1.
ERROR = 5 / COUNT**0.5
HALVES = np.full((2, 64), 0.5, np.float32)
MODELS = {
    "RandomNormal": ((), {"shape": [64]}),
    "RandomUniformLike": ([Fixed(HALVES)], {}),
    "Bernoulli": ([Fixed(HALVES)], {}),
    "Multinomial": ([HALVES], {"sample_size": 32}),
    "Dropout": ([HALVES, None, Fixed(True)], {}),
}


def draws(model, feed, seed, runs=2):
    program = jaxgraph.load(model).compile(feed, seed=seed, strict=True)
    return [program.run(feed)["out0"] for _ in range(runs)]


def draw(op_type, *inputs, **node):
    return draws(*one_node(op_type, *inputs, opset=22, **node), seed=0, runs=1)[0]


@pytest.mark.parametrize("op_type", MODELS)
def test_fresh_on_every_run_and_repeatable_with_a_seed(op_type):
    inputs, attributes = MODELS[op_type]
    model, feed = one_node(op_type, *inputs, **attributes)
    first = draws(model, feed, seed=1)
    assert not np.array_equal(*first)
    assert_same(draws(model, feed, seed=1), first, tolerance=0)


def test_other_seeds_draw_otherwise():
    model, feed = one_node("RandomUniform", shape=[8])
    assert len({draws(model, feed, seed)[0].tobytes() for seed in (1, 2, None)}) == 3


def test_a_seed_attribute_alone_decides_the_series():
    model, feed = one_node("RandomUniform", shape=[8], seed=3.0)
    first = draws(model, feed, seed=None)
    assert not np.array_equal(*first)
    assert_same(draws(model, feed, seed=5), first, tolerance=0)


def test_nodes_are_independent():
    node = f"RandomNormal<shape=[{COUNT}]>()"
    model = parse(f"g () => (float[N] a, float[N] b) {{ a = {node} b = {node} }}")
    a, b = jaxgraph.load(model).run({}, seed=0).values()
    assert abs((a * b).mean()) < ERROR


def test_loop_iterations_are_independent():
    text = f"""g () => (float[3, N] y) {{
        y = Loop(trips, "") <body = body (int64 i, bool go) => (bool again, float[N] row) {{
            again = Identity(go)
            row = RandomNormal<shape=[{COUNT}]>()
        }}>
    }}"""
    rows = jaxgraph.load(parse(text, trips=np.int64(3))).run({}, seed=0, strict=True)["y"]
    np.testing.assert_allclose(np.corrcoef(rows), np.eye(3), atol=ERROR)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_uniform(dtype):
    y = draw("RandomUniformLike", np.zeros(COUNT, dtype), low=-1.0, high=3.0)
    assert y.dtype == dtype
    assert y.min() >= -1
    assert y.max() < 3
    np.testing.assert_allclose(np.histogram(y, [-1, 0, 1, 2, 3])[0] / COUNT, 0.25, atol=ERROR / 2)


def test_normal():
    like = np.zeros(COUNT, np.int32)
    y = draw("RandomNormalLike", like, mean=5.0, scale=2.0, dtype=TensorProto.FLOAT16)
    assert y.dtype == np.float16
    standard = (y.astype(np.float64) - 5) / 2
    observed = standard.mean(), standard.std(), (abs(standard) < 1).mean()
    np.testing.assert_allclose(observed, (0, 1, 0.6827), atol=ERROR)


def test_bernoulli():
    y = draw("Bernoulli", np.tile(np.float32([0, 0.2, 1]), (COUNT, 1)), dtype=TensorProto.BOOL)
    assert y.dtype == np.bool_
    assert list(y.mean(0)) == [0, pytest.approx(0.2, abs=ERROR / 2), 1]


def test_multinomial():
    shares = np.float32([[0, 0.1, 0.9, 0], [0.5, 0, 0.2, 0.3]])
    with np.errstate(divide="ignore"):
        y = draw("Multinomial", np.log(shares) + 100, sample_size=COUNT)
    assert (y.dtype, y.shape) == (np.int32, (2, COUNT))
    observed = np.array([np.bincount(row, minlength=4) for row in y]) / COUNT
    np.testing.assert_allclose(observed, shares, atol=ERROR / 2)
    assert not observed[shares == 0].any()


@pytest.mark.parametrize("opset", [7, 10, 12])
def test_dropout_in_inference_is_no_op(opset):
    inputs = [Fixed(np.float32(0.5)), Fixed(False)] if opset >= 12 else []
    assert ops(check_op("Dropout", floats(3), *inputs, opset=opset)) == []


def test_dropout_with_a_mode_that_is_an_input():
    x = floats(COUNT)
    model, feed = one_node("Dropout", x, np.float32(0.25), True, outputs=2)
    program = jaxgraph.load(model).compile(feed, seed=0)
    y, mask = program.run(feed).values()
    assert mask.mean() == pytest.approx(0.75, abs=ERROR / 2)
    assert_same(y, x * mask / np.float32(0.75))
    y, mask = program.run({**feed, "in2": False}).values()
    assert_same([y, mask], [x, np.ones(COUNT, bool)], tolerance=0)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("RandomUniform", [], {}, "shape"),
        ("RandomNormal", [], {"shape": [-1]}, "shape"),
        ("RandomNormalLike", [np.int32([1])], {}, "cannot draw"),
        ("Multinomial", [floats(3)], {}, "classes"),
        ("Multinomial", [HALVES], {"dtype": TensorProto.FLOAT}, "cannot number"),
    ],
)
def test_refusals(op_type, inputs, attributes, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(op_type, *inputs, **attributes)
