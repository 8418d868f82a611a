"""A node that breaks its op's schema is refused by name, as ONNX Runtime refuses it."""

import re

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import jaxgraph
from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.importing.schemas import element_types
from tests.support import assert_same, floats, oracle, parse

INPUTS = "float[3] x, int64[3] n, bool[3] b, double[3] d, string[3] s"
FEED = {"x": floats(3), "n": np.arange(3), "b": np.ones(3, bool), "d": np.ones(3)}
FEED["s"] = np.array(list("abc"), object)


def model(nodes):
    header = '<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]>'
    return parse(f"{header} g ({INPUTS}) => (y) {{ {nodes} }}")


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("[p] y = Sqrt(n)", "its input 'X' is int64, but must be one of bfloat16, float16, "),
        ("[p] y = Add(x, d)", "the same element type: 'A' is float32, 'B' is float64"),
        ("[p] y = Add(b, b)", "its input 'A' is bool"),
        ("[p] y = And(n, n)", "its input 'A' is int64, but must be bool"),
        ("[p] y = Add(s, s)", "its input 'A' is strings or a map"),
        ("[p] y = Where(x, x, x)", "its input 'condition' is float32"),
        ("[p] y = Gather(x, x)", "its input 'indices' is float32"),
        ("[p] y = Reshape(x, d)", "its input 'shape' is float64"),
        ("[p] y = Concat<axis = 0>(x, x, n)", "the types differ"),
        ("[p] y = SequenceLength(x)", "is float32, but must be a sequence"),
        ("[p] y = StringNormalizer(x)", "is float32, but must be strings"),
        ("[p] y = Concat(x, x)", "the attribute 'axis' is missing"),
        ("[p] y = Softmax(x, n)", "it has 2 inputs, but the op takes at most 1"),
        ("[p] y = ReduceMean(x, n)", "it has 2 inputs"),
        ("[p] y = ReduceSum<axes = [0]>(x)", "the attribute 'axes' is not supported in this opset"),
        ("[p] y = Elu<alpah = 2.0>(x)", "'alpah' is not supported. Did you mean 'alpha'?"),
        ("[p] y = Elu<alpha = 2>(x)", "'alpha' must be of type FLOAT, not INT"),
        ("[p] y = Elu<alpha = e () => (x) {}>(x)", "'alpha' must be of type FLOAT, not GRAPH"),
        ("[p] y = If<then_branch = 1, else_branch = 2>(b)", "must be of type GRAPH, not INT"),
        ('[p] y = com.microsoft.QuickGelu<alpha = "2">(x)', "must be of type FLOAT, not STRING"),
        ("[p] y = com.microsoft.Gelu(n)", "its input number 0 is int64, but must be one of"),
    ],
)
def test_a_node_against_its_schema(nodes, cause):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracle(model(nodes), FEED)
    with pytest.raises(jaxgraph.Error, match=f"'p'.*{re.escape(cause)}"):
        jaxgraph.load(model(nodes)).run(FEED)


def test_no_schema_binds_an_op_of_the_users_own():
    ops = {("", "Sqrt"): lambda n, *, times: n * times}
    result = jaxgraph.load(model("y = Sqrt<times = 2>(n)"), custom_ops=ops).run(FEED)
    assert_same(result["y"], FEED["n"] * 2)


def test_each_op_without_a_schema_takes_the_types_that_onnx_runtime_gives_it():
    theirs = {(each.domain, each.name): each for each in get_all_operator_schema()}
    for domain, op_type in Dialect({}).converted_ops():
        if onnx.defs.has(op_type, domain):
            continue
        for position, formal in enumerate(theirs[domain, op_type].inputs):
            names = [type.removeprefix("tensor(")[:-1].upper() for type in formal.types]
            numbers = map(onnx.TensorProto.DataType.Value, names)
            expected = {onnx.helper.tensor_dtype_to_np_dtype(each).name for each in numbers}
            places = range(position, position + (1 if formal.isHomogeneous else 3))
            assert expected <= {type for i in places for type in element_types(op_type, i)}, op_type
