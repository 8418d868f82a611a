import jax
import numpy as np
import pytest

import jaxgraph
from tests.graphs import fired
from tests.provenance.audit import faults
from tests.rewrites.cases import run
from tests.support import Fixed, agree, floats, one_node, ops

INPUTS = {"x": floats(512, 64), "small": floats(4, 64)}
CONSTANTS = {"w": floats(64, 64) / 8}


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="its CPU fusion ignores barriers")
def test_no_block_computes_an_earlier_residual_again():
    blocks = [
        f"[dot{i}] d{i} = MatMul(t{i}, w)  [add{i}] a{i} = Add(d{i}, t{i})  "
        f"[relu{i}] t{i + 1} = Relu(a{i})"
        for i in range(4)
    ]
    program = run(f"t0 = Neg(x) {' '.join(blocks)}", INPUTS, CONSTANTS, "t4", target="cpu")
    assert [len(program.explain(f"add{i}").kernels) for i in range(4)] == [1] * 4
    assert faults(program) == []


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Relu(small)  d = MatMul(t, w)  y = Add(d, t)",
        "t = Relu(x)  d = Tanh(t)  y = Add(d, t)",
        "t = Relu(x)  d = MatMul(t, w)  y = Add(d, x)",
    ],
    ids=["small", "no product", "no residual"],
)
def test_other_results_are_left_to_xla(nodes):
    assert "stored" not in ops(run(nodes, INPUTS, CONSTANTS, target="cpu"))


@pytest.mark.parametrize(
    ("attributes", "op"),
    [
        ({"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}, "max_of_taps"),
        ({"kernel_shape": [2, 3], "strides": [3, 1], "pads": [1, 0, 0, 2]}, "max_of_taps"),
        ({"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}, "max_of_taps"),
        ({"kernel_shape": [2, 2], "dilations": [3, 2]}, "max_of_taps"),
        ({"kernel_shape": [5, 4], "strides": [1, 2], "pads": [2, 1, 0, 3]}, "max_of_taps"),
        ({"kernel_shape": [17, 1]}, "max_pool"),
    ],
)
def test_max_pool(attributes, op):
    x = -abs(floats(2, 32, 41, 37))  # so that a padding of zeros would win
    program = agree(*one_node("MaxPool", x, **attributes), 0, target="cpu")
    assert op in ops(program) and faults(program) == []


@pytest.mark.parametrize("window", [[3, 3], [5, 4]])
def test_average_pool(window):
    attributes = {"kernel_shape": window, "strides": [2, 1], "pads": [1, 2, 0, 1], "ceil_mode": 1}
    program = agree(*one_node("AveragePool", floats(2, 32, 41, 37), **attributes), target="cpu")
    assert "average_pool_by_taps" in fired(program.graph)


@pytest.mark.parametrize(
    ("x", "kernel", "attributes"),
    [
        ((2, 6, 9, 8), (6, 1, 3, 3), {"strides": [2, 1], "pads": [1, 0, 1, 2]}),
        ((2, 3, 20), (6, 1, 5), {"dilations": [3], "pads": [12, 0]}),
        ((1, 4, 5, 6, 7), (4, 1, 2, 3, 2), {"auto_pad": "SAME_LOWER", "strides": [2, 2, 3]}),
    ],
)
def test_depthwise_convolution(x, kernel, attributes):
    weights = Fixed(floats(*kernel)), Fixed(floats(kernel[0]))
    program = agree(*one_node("Conv", floats(*x), *weights, group=x[1], **attributes), target="cpu")
    assert "conv_by_taps" in ops(program) and faults(program) == []


def test_a_tie_sends_the_gradient_where_it_goes_without_the_rule():
    x = np.round(floats(2, 32, 40, 40))
    model, feed = one_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def gradient(**options):
        fn, params = jaxgraph.load(model).to_jax(target="cpu", **options)
        (result,) = jax.grad(lambda feed: sum(y.sum() for y in fn(params, feed).values()))(
            feed
        ).values()
        return result

    np.testing.assert_array_equal(gradient(), gradient(optimize=False))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="its CPU fusion ignores barriers")
def test_a_norm_with_two_readers_divides_and_scales_in_one_kernel():
    nodes = "[norm] n = LayerNormalization(x, gain, gain)  d = MatMul(n, w)  y = Add(d, n)"
    program = run(nodes, INPUTS, {**CONSTANTS, "gain": floats(64)}, target="cpu")
    assert "store_costly_result" in fired(program.graph) and faults(program) == []
    assert program.hlo().count(" divide(") == 1  # the means are products
    assert len(program.explain("norm").kernels) <= 5
