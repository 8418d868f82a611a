"""Made-up inputs fit together, also where dimensions depend on each other."""

import pytest

import jaxgraph
from jaxgraph.compiler import examples
from tests.support import parse


def with_mask_of(length):
    model = parse(
        """g (float[past] cache, float[new] x, float[n] mask) => (y)
        { all = Concat<axis = 0>(cache, x) y = Mul(all, mask) }"""
    )
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = length
    return jaxgraph.load(model)


@pytest.mark.parametrize(
    ("length", "given", "expected"),
    [
        ("past + new", {}, (1, 1, 2)),
        ("past + new", {"cache": (5,), "x": (3,)}, (5, 3, 8)),
        ("past + new", {"mask": (8,)}, (7, 1, 8)),
        ("past + new", {"x": (8,), "mask": (8,)}, (0, 8, 8)),
        ("past + 1", {"cache": (4,)}, (4, 1, 5)),
        ("floor(past/2) + 3*new", {"cache": (5,)}, (5, 1, 5)),
        ("batch-size", {}, (1, 1, 1)),
        ("past ** new", {"cache": (3,)}, (3, 1, 1)),
        ("past + (", {}, (1, 1, 1)),
        ("past // (new - 1)", {}, (1, 1, 1)),
    ],
)
def test_a_dimension_named_by_a_formula(length, given, expected):
    inputs, _ = examples.complete(with_mask_of(length)._compiler.interface, given)
    assert tuple(inputs[name].size for name in ("cache", "x", "mask")) == expected


def test_diagnose_follows_the_formula():
    diagnosis = with_mask_of("past + new").diagnose()
    assert (diagnosis.error, diagnosis.assumed) == (None, ("past", "new"))
    assert {each.name: each.size for each in diagnosis.dimensions} == {"past": 8, "new": 8}


def test_a_decoder_from_onnx_runtimes_model_builder():
    model = parse(
        """<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]>
        g (float[batch,length,48] qkv, int64[batch,total_length] attention_mask,
           float[batch,1,past_length,head] k, float[batch,1,past_length,head] v) => (y, k2, v2)
        <int64[1] axes = {1}, int64 one = {1}> {
          sum = ReduceSum<keepdims = 0>(attention_mask, axes) less = Sub(sum, one)
          last = Cast<to = 6>(less)
          shape = Shape(attention_mask) width = Gather(shape, one) total = Cast<to = 6>(width)
          y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            qkv, "", "", k, v, last, total) }"""
    )
    diagnosis = jaxgraph.load(model).diagnose(dims={"batch": 8})
    assert (diagnosis.error, diagnosis.assumed) == (None, ("length", "past_length"))
