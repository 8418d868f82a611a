import numpy as np
import pytest

import jaxgraph
from tests.support import (
    Fixed,
    agree,
    assert_same,
    check_op,
    every_way,
    floats,
    one_node,
    ops,
    oracle,
)


@pytest.mark.parametrize(
    ("spatial", "window", "attributes"),
    [
        ((7,), (16,), {"strides": [8], "pads": [4, 4]}),
        ((7,), (3,), {"dilations": [3], "pads": [1, 8]}),
        ((7,), (2,), {"strides": [5], "pads": [7, 0], "output_padding": [3]}),
        ((7,), (1,), {"strides": [2], "auto_pad": "SAME_UPPER"}),
        ((5, 4), (3, 3), {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}),
        ((5, 4), (3, 2), {"strides": [2, 3], "dilations": [3, 2], "group": 2}),
        ((5, 4), (2, 2), {"strides": [2, 2], "group": 4}),
        ((5, 4), (3, 4), {"strides": [2, 1], "auto_pad": "SAME_UPPER"}),
        ((5, 4), (3, 4), {"strides": [2, 1], "auto_pad": "SAME_LOWER"}),
        ((5, 4), (3, 4), {"strides": [2, 1], "auto_pad": "VALID"}),
        ((5, 4), (3, 3), {"strides": [2, 2], "output_shape": [10, 10]}),
        ((5, 4), (3, 3), {"strides": [2, 2], "output_shape": [10, 8], "auto_pad": "SAME_UPPER"}),
        ((2, 3, 4), (2, 3, 1), {"strides": [2, 1, 3], "pads": [0, 1, 0, 1, 0, 2], "group": 2}),
    ],
)
def test_agrees(spatial, window, attributes):
    x, kernel = floats(2, 4, *spatial), floats(4, 3, *window)
    bias = floats(3 * attributes.get("group", 1))
    check_op("ConvTranspose", x, Fixed(kernel), bias, **attributes)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("window", "attributes"),
    [
        ((3, 3), {"strides": [2, 2]}),
        ((1, 2), {"strides": [2, 4], "output_padding": [1, 0]}),
        ((5, 3), {"strides": [3, 2], "dilations": [2, 3], "group": 2}),
        ((3, 4), {"strides": [2, 6], "dilations": [2, 4], "pads": [1, 3, 0, 2]}),
    ],
)
def test_a_value_that_is_not_finite_stays_in_its_window(window, attributes, poison):
    x = floats(1, 2, 5, 5)
    x[0, 0, 2, 2] = poison
    model, feed = one_node("ConvTranspose", x, Fixed(floats(2, 3, *window)), **attributes)
    expected = oracle(model, feed)["out0"]
    assert 0 < np.count_nonzero(~np.isfinite(expected)) < expected.size / 4
    for outputs in every_way(model, feed):
        assert_same(outputs["out0"], expected)


def test_opset_7_without_rewrites():
    steps = {"strides": [2, 3], "dilations": [3, 1], "pads": [1, 0, 0, 2], "group": 2}
    model, feed = one_node(
        "ConvTranspose", floats(2, 4, 3, 3), floats(4, 3, 2, 2), opset=7, **steps
    )
    agree(model, feed, optimize=False)


@pytest.mark.parametrize(("extent", "convolutions"), [(3, 4), (4, 1)])
def test_a_large_weight_is_laid_out_before_the_run(extent, convolutions):
    kernel = Fixed(floats(32, 32, extent, extent))
    program = check_op("ConvTranspose", floats(1, 32, 4, 4), kernel, strides=[2, 2])
    assert set(ops(program)) <= {"conv", "reshape", "transpose", "concat", "slice"}
    kernels = [node.inputs[1].constant for node in program.graph if node.op == "conv"]
    assert len(kernels) == convolutions
    assert None not in kernels


def test_float16():
    x, kernel = floats(1, 4, 9, dtype=np.float16), floats(4, 2, 3, dtype=np.float16)
    check_op("ConvTranspose", x, kernel, strides=[2], tolerance=2e-3)


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"group": 3}, "does not fit"),
        ({"pads": [4, 4]}, "nothing is left"),
        ({"output_shape": [3, 3]}, "output_shape"),
        ({"output_padding": [-1]}, "output_padding"),
    ],
)
def test_refusals(attributes, complaint):
    model, feed = one_node("ConvTranspose", floats(1, 4, 5), floats(4, 2, 3), **attributes)
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)
