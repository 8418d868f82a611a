"""Ops that order values take a NaN for the largest, or pass it on, whatever its sign and the size.

ONNX Runtime's answer depends on where the NaN stands, so NumPy is the oracle.
"""

import jax.numpy as jnp
import numpy as np
import pytest
from onnx import TensorProto, helper

import jaxgraph
from tests.support import every_way, floats, ints, parse


def first_three(keys):
    return np.argsort(keys, 1, kind="stable")[:, :3]


NODES = {
    "most, y = TopK(x, three)": lambda x: first_three(
        np.where(np.isnan(x), -1e9, -x.clip(max=1e8))
    ),
    "least, y = TopK<largest = 0>(x, three)": first_three,
    "y = ArgMax<axis = 1>(x)": lambda x: x.argmax(1, keepdims=True),
    "y = ArgMin<axis = 1>(x)": lambda x: x.argmin(1, keepdims=True),
    "y = Hardmax(x)": lambda x: np.eye(x.shape[1])[x.argmax(1)],
    "y = ReduceMax<axes = [1]>(x)": lambda x: x.max(1, keepdims=True),
    "y = ReduceMin<axes = [1]>(x)": lambda x: x.min(1, keepdims=True),
    "u = Unsqueeze(x, one) y = MaxPool<kernel_shape = [2], strides = [2]>(u)": lambda x: np.maximum(
        x[:, None, ::2], x[:, None, 1::2]
    ),
}


def with_nans(rows, dtype):
    x = floats(rows, 64)
    for row in range(rows - 1):
        x[row, np.array([3, 5, 7, 11, 13]) * row % 64] = [-np.nan, np.nan, np.inf, -0.0, 0]
    x[1, 2:] = -np.nan  # too few numbers for the three least
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("rows", "dtype"), [(4, np.float32), (64, np.float32), (64, jnp.bfloat16), (64, np.float64)]
)
def test_nans_of_both_signs(rows, dtype):
    x = with_nans(rows, dtype)
    type = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
    nodes = " ".join(node.replace("y =", f"y{i} =") for i, node in enumerate(NODES))
    outputs = ", ".join(f"y{i}" for i in range(len(NODES)))
    model = parse(
        f"g ({type}[{rows},64] x) => ({outputs}) {{ {nodes} }}", three=ints(3), one=ints(1)
    )
    for results in every_way(model, {"x": x}):
        for actual, (node, function) in zip(results.values(), NODES.items(), strict=True):
            np.testing.assert_array_equal(actual.astype("f8"), function(x.astype("f8")), node)


def test_unique_puts_all_nans_last_as_one():
    x = np.float32([-np.nan, 1, np.nan, -np.inf, -0.0, 0, np.inf])
    outputs = jaxgraph.load(parse("g (float[7] x) => (y) { y = Unique(x) }")).run({"x": x})
    np.testing.assert_array_equal(outputs["y"], np.unique(x))
