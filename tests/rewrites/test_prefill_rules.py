"""The rules that spare a prefill work: logits for one position, and attention in one kernel."""

import numpy as np
import pytest

import jaxgraph
from tests.graphs import fired
from tests.support import agree, assert_same, floats, ints, oracle, parse

WEIGHTS = {"w": floats(8, 12), "bias": floats(12), "end": ints(2**40), "stacked": floats(2, 8, 12)}


def sliced(nodes, axis=1, start=-1, outputs="y"):
    text = f"g (float[2, n, 8] x) => ({outputs}) {{ {nodes}  y = Slice(z, start, end, axis) }}"
    return parse(text, start=ints(start), axis=ints(axis), **WEIGHTS)


@pytest.mark.parametrize(
    "nodes",
    [
        "z = MatMul(x, w)",
        "p = MatMul(x, w)  q = Add(bias, p)  z = Tanh(q)",
        "p = MatMul(x, w)  m = ReduceMax<axes = [2]>(x)  z = Mul(p, m)",
    ],
)
def test_a_product_is_computed_for_the_sliced_row_alone(nodes):
    model = jaxgraph.load(proto := sliced(nodes))
    for program in (model.compile(dims={"n": 5}), model.compile(dims={"n": range(2, 9)})):
        assert_same(program.run(feed := {"x": floats(2, 5, 8)}), oracle(proto, feed))
        assert [x.output.shape for x in program.graph if x.op == "matmul"] == [(2, 1, 12)]


@pytest.mark.parametrize(
    "model",
    [
        sliced("z = MatMul(x, w)", axis=2),
        sliced("z = MatMul(x, w)", start=-2),
        sliced("z = MatMul(x, w)", outputs="y, z"),
        sliced("z = MatMul(x, stacked)", axis=0),
        sliced("p = MatMul(x, w)  z = Softmax<axis = 1>(p)"),
    ],
)
def test_other_slices_stay(model):
    assert "slice_before_product" not in fired(agree(model, {"x": floats(2, 5, 8)}).graph)


@pytest.mark.parametrize(
    ("mask_shape", "is_stacked"),
    [((64, 128), True), ((2, 1, 64, 128), True), ((2, 4, 64, 128), False)],
)
def test_grouped_queries_are_stacked_under_a_shared_mask(mask_shape, is_stacked):
    feed = {"q": floats(2, 4, 64, 8), "k": floats(2, 2, 128, 8), "v": floats(2, 2, 128, 4)}
    feed["mask"] = np.where(floats(*mask_shape) > 0, -np.inf, floats(*mask_shape, seed=1))
    inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in feed.items())
    model = parse(f"g ({inputs}) => (y) {{ y = Attention(q, k, v, mask) }}", opset=23)
    assert ("stack_grouped_queries" in fired(agree(model, feed, target="cpu").graph)) == is_stacked
