"""Compilations and memory level off under traffic of many sizes."""

import gc
import tracemalloc

import numpy as np

import jaxgraph
from tests.graphs import compilations
from tests.support import assert_same, floats, reference_session
from tests.test_cases import case


def test_three_open_dimensions_settle():
    model = jaxgraph.load(proto := case("three_dims_recompile"))
    expected, rng, has_compiled = reference_session(proto), np.random.default_rng(0), []
    for i in range(1300):
        batch, queries, keys = rng.integers([1, 2, 2], [17, 129, 129])
        inputs = {"q": floats(batch, queries, 8), "k": floats(batch, keys, 8, seed=1)}
        with compilations() as seen:
            outputs = model.run(inputs)
        has_compiled.append(bool(seen))
        if i % 10 == 0:
            assert_same(outputs, expected(inputs), terms=1)
    assert np.mean(has_compiled[700:]) < np.mean(has_compiled[300:700]) < 0.1


def test_tables_are_kept_by_their_bytes():
    model = jaxgraph.load(proto := case("resize_tables_kept"))
    model.run({"x": floats(1, 1, 132_000)}), model.run({"x": floats(1, 1, 132_001)})
    tracemalloc.start()  # NumPy reports to it
    try:
        for k in range(30):  # each has 7.6 MB of tables
            outputs = model.run(inputs := {"x": floats(1, 1, 132_007 + 7 * k)})
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 80e6
    finally:
        tracemalloc.stop()

    assert_same(outputs, reference_session(proto)(inputs), terms=1)
