"""Opens a model's dimensions, and fills the padding with what would show if it leaked."""

from unittest import mock

import numpy as np
import onnx

import jaxgraph
from jaxgraph import ir
from jaxgraph.ir.types import is_float
from jaxgraph.runtime import host_arrays
from tests.graphs import compilations
from tests.support import assert_same, oracle


def poison(shape, dtype):
    if is_float(dtype) or dtype.kind == "c":
        return np.full(shape, np.nan, np.float32).astype(dtype)
    return np.full(shape, -123456789).astype(dtype)


def poisoned():
    return mock.patch.object(host_arrays, "blank", poison)


def with_open_dimensions(model):
    """A copy with a name for each axis of each input, and for each a bucket that is too large."""
    model, buckets = onnx.ModelProto.FromString(model.SerializeToString()), {}
    defaults = {each.name for each in model.graph.initializer}
    for position, each in enumerate(model.graph.input):
        for axis, dim in enumerate(each.type.tensor_type.shape.dim):
            if dim.HasField("dim_value") and each.name not in defaults:
                buckets[f"{position}.{axis}"] = [dim.dim_value + 1 + (position + axis) % 3]
                dim.dim_param = f"{position}.{axis}"
    return model, buckets


def assert_same_bits(a, b):
    assert {k: (x.shape, x.tobytes()) for k, x in a.items()} == {
        k: (x.shape, x.tobytes()) for k, x in b.items()
    }


def agree_in_buckets(model, feeds, buckets, programs=1, tolerance=1e-5, terms=None, **options):
    """Each feed agrees with the oracle whatever the padding holds, with so many compilations."""
    loaded, options = jaxgraph.load(model), {"buckets": buckets, "strict": True, **options}
    with compilations() as seen:
        for feed in feeds:
            with poisoned():
                outputs = loaded.run(feed, **options)
            assert_same(outputs, oracle(model, feed), tolerance, terms)
            assert_same_bits(outputs, loaded.run(feed, **options))
    dimensions = dimensions_of(loaded)
    assert programs is None or len(seen) == programs, "\n".join(map(str, dimensions))
    for stage in runner_of(loaded).stages:
        ir.verify(stage.imported.graph)
    return dimensions


def runner_of(model):
    (runner,) = (x for x in model._runners.values() if x.options.buckets is not None)
    return runner


def dimensions_of(model):
    runner = runner_of(model)
    return runner.compilation.buckets.dimensions(runner.calls)
