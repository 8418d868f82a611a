"""The forms in which a GPU's dots get their weights, run on the CPU."""

import numpy as np
import pytest

from jaxgraph import ir
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine import driver
from jaxgraph.rewrites.engine.rules import RuleContext
from jaxgraph.rewrites.targets import layout
from tests.graphs import execute, fired

ALIGNED, TURNED = "align_weight", "integer_weight_outputs_first"


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "rules"),
    [
        ("matmul", np.float16, (70, 67), [ALIGNED]),
        ("matmul", np.float16, (70, 3), [ALIGNED]),
        ("einsum", np.float16, (67, 70), [ALIGNED]),
        ("integer_matmul", np.int8, (70, 67), [ALIGNED, TURNED]),
        ("integer_matmul", np.int8, (2, 70, 67), []),
        ("matmul", np.float32, (70, 67), []),
    ],
)
def test_products_are_unchanged(op, dtype, shape, rules):
    rng, graph = np.random.default_rng(0), Graph()
    x, w = (rng.integers(-3, 4, each).astype(dtype) for each in ((2, 5, 70), shape))
    attrs = {"equation": "...mk,...nk->...mn"} if op == "einsum" else {}
    graph.outputs = [Builder(graph).emit(op, graph.add_input(TensorType.of(x), "x"), w, **attrs)]
    passes = [[layout.align_weight, layout.integer_weight_outputs_first]]
    driver.apply(graph, passes, RuleContext("gpu"))
    ir.verify(graph)
    assert fired(graph) == rules
    expected = x.astype(int) @ (w.T if attrs else w).astype(int)
    np.testing.assert_array_equal(execute(graph, {"x": x})[0], expected)
