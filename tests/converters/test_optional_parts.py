"""Each converter takes what its schemas allow: optional inputs left out, defaults written out."""

import inspect

import onnx
import pytest
from onnx import AttributeProto
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.importing.registry import CONVERTERS, find_schema
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.converters.reading.tensors import attribute_value

DIALECT = Dialect({})
OLDEST_OPSET = 7  # as in ONNX Runtime


def schemas():
    """ONNX's in each version that an opset can choose, and ONNX Runtime's where ONNX has none."""
    for each in onnx.defs.get_all_schemas_with_history():
        opset = each.since_version if each.domain else max(each.since_version, OLDEST_OPSET)
        if find_schema(each.domain, each.name, opset).since_version == each.since_version:
            yield each, opset
    for each in get_all_operator_schema():
        if not find_schema(each.domain, each.name, each.since_version):
            yield each, each.since_version


SCHEMAS = [(each, opset) for each, opset in schemas() if (each.domain, each.name) in CONVERTERS]
BY_OP = {key: [x for x in SCHEMAS if (x[0].domain, x[0].name) == key] for key in CONVERTERS}
each_op = pytest.mark.parametrize("key", BY_OP, ids=lambda key: ".".join(filter(None, key)))


def is_optional(formal):
    return formal.option.name == "Optional"


def defaults(schema):
    protos = {k: AttributeProto.FromString(x._default_value) for k, x in schema.attributes.items()}
    return {name: proto for name, proto in protos.items() if proto.type}


def node(schema, opset, inputs, written):
    """With stand-ins for the attributes that have no default, and that the converter needs."""
    parameters = parameters_of(schema)
    attrs = {
        name: AttributeProto(name=name, type=int(each.type))
        for name, each in schema.attributes.items()
        if each.required
        or (name in parameters and parameters[name].default is inspect.Parameter.empty)
        if name not in defaults(schema)
    }
    values = dict.fromkeys(attrs) | {name: attribute_value(x) for name, x in written.items()}
    raw = tuple((attrs | written).values())
    opsets = {schema.domain: opset}
    return SourceNode("n", schema.name, tuple(inputs), ("y",), opsets, schema.domain, values, raw)


def parameters_of(schema):
    return inspect.signature(CONVERTERS[schema.domain, schema.name].function).parameters


def required_inputs(schema):
    return ["" if is_optional(each) else "x" for each in schema.inputs]


@each_op
def test_optional_inputs_may_be_left_out(key):
    assert BY_OP[key]
    for schema, opset in BY_OP[key]:
        assert DIALECT.complaint(node(schema, opset, required_inputs(schema), {})) is None
        # Before a given input it arrives as None, and mypy sees to it that this is handled.
        parameters = list(parameters_of(schema).values())[1:]
        positional = [
            x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.VAR_POSITIONAL)
        ]
        for position, formal in enumerate(schema.inputs[:-1]):
            if is_optional(formal):
                annotation = positional[min(position, len(positional) - 1)].annotation
                assert annotation.endswith("| None") or annotation in ("Input", "Item"), formal.name


@each_op
def test_an_attribute_at_its_default_is_one_left_out(key):
    for schema, opset in BY_OP[key]:
        parameters, inputs = parameters_of(schema), required_inputs(schema)
        written, bare = (node(schema, opset, inputs, x) for x in (defaults(schema), {}))
        assert DIALECT.complaint(written) is None
        implied = {k: x.default for k, x in parameters.items()} | CONVERTERS[key].arguments(bare)
        for name, value in CONVERTERS[key].arguments(written).items():
            # A float attribute has 32 bits.
            assert implied[name] == (
                pytest.approx(value, 1e-7, 0) if type(value) is float else value
            )
