import numpy as np
import pytest

import jaxgraph
from tests.buckets.support import agree_in_buckets
from tests.ops.checks import run_op
from tests.support import Fixed, agree, check_op, floats, ints, one_node, oracle

WINDOWS = [
    ((9,), {"kernel_shape": [3], "strides": [2], "pads": [2, 1]}),
    ((2,), {"kernel_shape": [3], "strides": [2], "ceil_mode": 1}),
    ((6, 7), {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}),
    ((6, 7), {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 0, 1, 2]}),
    ((6, 7), {"kernel_shape": [3, 2], "strides": [2, 1], "auto_pad": "SAME_UPPER"}),
    ((6, 7), {"kernel_shape": [3, 2], "strides": [2, 1], "auto_pad": "SAME_LOWER"}),
    ((4, 5, 3), {"kernel_shape": [2, 2, 3], "strides": [1, 2, 1], "auto_pad": "VALID"}),
]


@pytest.mark.parametrize(("spatial", "window"), WINDOWS)
def test_max_pool(spatial, window):
    x = floats(2, 3, *spatial).round()  # with ties
    check_op("MaxPool", x, opset=22, outputs=2, **window)


def test_column_major_indices():
    x = floats(2, 3, 4, 5, 3)
    check_op("MaxPool", x, opset=8, outputs=2, kernel_shape=[2, 3, 2], storage_order=1)


@pytest.mark.parametrize(("spatial", "window"), WINDOWS)
@pytest.mark.parametrize("include", [0, 1])
def test_average_pool(spatial, window, include):
    check_op("AveragePool", floats(2, 3, *spatial), opset=19, count_include_pad=include, **window)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("opset", "dtype"), [(7, np.float32), (11, np.float16)])
def test_older_pools_without_rewrites(op_type, opset, dtype):
    x = floats(1, 2, 5, 6, dtype=dtype)
    node = one_node(op_type, x, opset=opset, kernel_shape=[3, 2], pads=[1, 0, 1, 1])
    agree(*node, max(1e-5, np.finfo(dtype).eps), optimize=False)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float64])
def test_max_pool_types(dtype):
    x = (floats(1, 2, 5, 6) * 20).astype(np.int8).astype(dtype)
    check_op("MaxPool", x, outputs=2, kernel_shape=[2, 2], pads=[1] * 4)


def test_empty_batch():
    check_op("MaxPool", floats(0, 2, 5), outputs=2, kernel_shape=[2])
    check_op("AveragePool", floats(0, 2, 5), kernel_shape=[2])


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"kernel_shape": [2, 2]}, "must fit 1 spatial"),
        ({"kernel_shape": [9]}, "does not fit"),
        ({"kernel_shape": [2], "strides": [0]}, "positive"),
        ({"kernel_shape": [2], "pads": [-1, 0]}, "negative"),
        ({"kernel_shape": [2], "auto_pad": "SAME"}, "auto_pad"),
    ],
)
def test_refusals(attributes, complaint):
    model, feed = one_node("AveragePool", floats(1, 2, 5), **attributes)
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)


@pytest.mark.parametrize(("spatial", "window"), WINDOWS[2:5])
def test_lp_pool(spatial, window):
    check_op("LpPool", floats(2, 3, *spatial), opset=18, p=3, **window)


@pytest.mark.parametrize("p", [1, 2])
def test_older_lp_pools(p):
    check_op("LpPool", floats(2, 3, 5, 4), opset=7, p=p, kernel_shape=[2, 3])
    check_op("GlobalLpPool", floats(2, 3, 5, 4), opset=7, p=p)


@pytest.mark.parametrize("shape", [[], [Fixed(ints(2, 3, 5, 7))]])
def test_max_unpool(shape):
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    image = floats(2, 3, 5, 7 if shape else 6)
    pooled = oracle(*one_node("MaxPool", image, outputs=2, **window))
    check_op("MaxUnpool", *pooled.values(), *shape, opset=9, **window)


@pytest.mark.parametrize(
    ("op_type", "node"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"ceil_mode": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("AveragePool", {"count_include_pad": 1, "ceil_mode": 1}),
        ("AveragePool", {"count_include_pad": 1, "opset": 19}),
        ("LpPool", {}),
    ],
)
def test_a_window_larger_than_the_input(op_type, node):
    """The heights give no window, one that overhangs, and some that fit."""
    steps = {"kernel_shape": [9, 2], "strides": [4, 1], "pads": [1, 0, 0, 0]}
    model, _ = one_node(op_type, floats(1, 2, 1, 3), **steps, **node)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    feeds = [{"in0": floats(1, 2, height, 3) - 3} for height in (2, 4, 5, 7, 8, 12)]
    for feed in feeds[:3]:
        agree(model, feed, strict=True, precision=None)
    agree_in_buckets(model, feeds, {"height": [16]}, programs=None)


def test_a_quantized_window_larger_than_the_input():
    x, parameters = np.uint8([[[40, 90]]]), [Fixed(np.float32(0.5)), Fixed(np.uint8(3))] * 2
    for counts in (0, 1):
        steps = {"kernel_shape": [3], "strides": [2], "count_include_pad": counts}
        check_op("QLinearAveragePool", x, *parameters, domain="com.microsoft", **steps)


def test_a_window_two_strides_larger_than_the_input_is_refused():
    with pytest.raises(jaxgraph.Error, match="a window of 6 does not fit in 2"):
        run_op("MaxPool", floats(1, 1, 2), kernel_shape=[6], strides=[2])
