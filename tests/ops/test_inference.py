"""Result types at a new size need no new trace, and wrong sizes are still refused."""

from unittest import mock

import jax
import numpy as np
import pytest

from jaxgraph.ir.types import TensorType
from jaxgraph.ops.inference import result_types


def shape_of(op, *shapes, **attrs):
    (result,) = result_types(op, attrs, [TensorType(np.float32, shape) for shape in shapes])
    return result.shape


def test_a_new_size_is_not_traced():
    def shapes(n):
        return [
            shape_of("matmul", (3, n, 8), (8, 5)),
            shape_of("layer_norm", (n, 8), (8,), axes=(1,), epsilon=1e-5),
            shape_of("reduce_sum", (n, 8), axes=(1,), keepdims=True),
            shape_of("add", (n, 1), (7,)),
            shape_of("reshape", (n, 8), shape=(2, n, 4)),
            shape_of("transpose", (n, 2**40), perm=(1, 0)),
        ]

    shapes(11)
    with mock.patch.object(jax, "eval_shape", side_effect=AssertionError):
        assert shapes(13) == [(3, 13, 5), (13, 8), (13, 1), (13, 7), (2, 13, 4), (2**40, 13)]


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("matmul", [(4, 8), (9, 5)], {}),
        ("matmul", [(3, 4, 8), (5, 8, 5)], {}),
        ("add", [(5,), (7,)], {}),
        ("reshape", [(5, 8)], {"shape": (6, 7)}),
    ],
)
def test_sizes_that_disagree(op, shapes, attrs):
    with pytest.raises((TypeError, ValueError)):
        shape_of(op, *shapes, **attrs)
