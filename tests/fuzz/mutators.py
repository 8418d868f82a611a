"""Small random changes to bytes, to text, to JSON and to models. `rng` is a `random.Random`."""

import copy
import re

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

SMALL = [0, 1, -1, 2, -2, 3, 4, 5, 7, -9, 64]
EXTREME = [2**31, -(2**31) - 1, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 3.0, 1e30, float("nan"), float("inf")]
WORDS = ["", "x", "NONE", "SAME_UPPER", "linear", "a,b->c", "é", "\0", "%s{}"]
SCRAPS = [*'(){}[]<>"\\,=%#:;|\n\r\0²', " = ", "ROOT ", "ENTRY ", "onnx[", "%+", "%ff", "1e999"]
JSON_SCALARS = [None, True, 0, -1, 1.5, 10**400, float("nan"), "", "x", "\ud800", "onnx["]
JSON_VALUES = [*JSON_SCALARS, [], {}, [[]], ["x"], [-1]]


def some(mutate, subject, rng):
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        subject = mutate(subject, rng)
    return subject


def of_bytes(data, rng):
    at, other = (rng.randrange(len(data) + 1) for _ in range(2))
    length = rng.choice([1, 1, 2, 8, 64])
    return rng.choice(
        [
            data[:at],
            data[:at] + data[at + length :],
            data[:at] + data[other : other + length] + data[at:],
            data[:at] + rng.randbytes(length) + data[at + length :],
            *(data[:at] + bytes([byte]) + data[at + 1 :] for byte in rng.sample(range(256), 3)),
            *(data[:at] + bytes([byte]) + data[at + 1 :] for byte in (0, 1, 2, 0xFF)),
        ]
    )


def of_text(text, rng):
    """Changes a line, a word or a sign."""
    pieces = text.splitlines(True) if rng.random() < 0.3 else re.findall(r"[\w.-]+|\W", text)
    if not pieces:
        return rng.choice(SCRAPS)
    at = rng.randrange(len(pieces))
    piece = pieces[at]
    alike = [each for each in pieces if each[0].isalpha() == piece[0].isalpha()]
    long = 50_000 // len(piece)  # where a pattern that backtracks shows
    pieces[at] = rng.choice(
        [
            "",
            piece * 2,
            piece * long,
            piece + rng.choice(SCRAPS) * 20_000,
            rng.choice(SCRAPS),
            piece + rng.choice(SCRAPS),
            str(rng.choice(SMALL + EXTREME)),
            *rng.choices(alike, k=4),
        ]
    )
    return "".join(pieces[: at + 1] if rng.random() < 0.03 else pieces)


def of_json(document, rng):
    """Changes the document in place."""
    places, stack = [], [document]
    while stack:
        item = stack.pop()
        for key in item if isinstance(item, dict) else range(len(item)):
            places.append((item, key))
            stack += [item[key]] if isinstance(item[key], dict | list) else []
    holder, key = rng.choice(places)
    alike = [each[k] for each, k in places if type(each[k]) is type(holder[key])]
    choice = rng.random()
    if choice < 0.15:
        del holder[key]
    elif choice < 0.25 and isinstance(holder, dict):
        holder[rng.choice(WORDS)] = holder.pop(key)
    else:
        holder[key] = copy.deepcopy(rng.choice(alike if choice < 0.6 else JSON_VALUES))
    return document


def of_model(model, rng):
    """Changes the model in place: an attribute, a tensor, a type, an edge, an op or an opset."""
    graph = rng.choice(list(_graphs(model.graph)))
    if graph.node:
        rng.choice(_CHANGES)(model, graph, rng.choice(graph.node), rng)
    return model


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            yield from _graphs(attribute.g) if attribute.HasField("g") else ()


def _integer(rng):
    return rng.choice(EXTREME if rng.random() < 0.05 else SMALL)


def _element_type(rng):
    common = [TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING]
    return rng.choice(common if rng.random() < 0.3 else TensorProto.DataType.values())


def _set_attribute(model, graph, node, rng):
    """Sets an attribute that the node has or may have, mostly to a value of the right type."""
    types = {each.name: each.type for each in node.attribute}
    if onnx.defs.has(node.op_type, node.domain):
        schema = onnx.defs.get_schema(node.op_type, domain=node.domain)
        types |= {name: each.type.value for name, each in sorted(schema.attributes.items())}
    name, type = rng.choice(list(types.items()) or [("axis", AttributeProto.INT)])
    old = next((each for each in node.attribute if each.name == name), AttributeProto())
    count = rng.choice([0, 1, 2, 2, 4])
    values = {
        AttributeProto.INT: _integer(rng),
        AttributeProto.FLOAT: rng.choice(FLOATS),
        AttributeProto.STRING: rng.choice(WORDS),
        AttributeProto.INTS: _changed(list(old.ints), rng),
        AttributeProto.FLOATS: rng.choices(FLOATS, k=count),
        AttributeProto.STRINGS: rng.choices(WORDS, k=count),
        AttributeProto.TENSOR: numpy_helper.from_array(np.ones([count] * count, np.float32)),
        AttributeProto.GRAPH: copy.deepcopy(rng.choice(list(_graphs(model.graph)))),
    }
    if type not in values or rng.random() < 0.15:
        type = rng.choice(list(values))
    new = helper.make_attribute(name, values[type], attr_type=type)
    old.CopyFrom(new) if old.name else node.attribute.append(new)


def _changed(numbers, rng):
    at = rng.randrange(len(numbers) + 1)
    added, dropped = rng.choice([0, 1, 1, 1]), rng.choice([0, 1, 1])
    return numbers[:at] + [_integer(rng)] * added + numbers[at + dropped :]


def _spoil_attribute(model, graph, node, rng):
    if node.attribute:
        attribute = rng.choice(node.attribute)
        choice = rng.random()
        if choice < 0.6:
            node.attribute.remove(attribute)
        elif choice < 0.8:
            attribute.type = rng.choice(AttributeProto.AttributeType.values())
        else:
            node.attribute.append(attribute)


def _change_edge(model, graph, node, rng):
    names = [each.name for each in (*graph.input, *graph.initializer)]
    names += [name for each in graph.node for name in each.output] + ["", "", "new"]
    edges = rng.choice([node.input, node.input, node.output])
    at = rng.randrange(len(edges) + 1)
    edges[:] = [*edges[:at], *rng.choices(names, k=rng.choice([0, 1, 1])), *edges[at + 1 :]]


def _change_declared(model, graph, node, rng):
    values = rng.choice([graph.input, graph.input, graph.input, graph.output])
    if not values:
        return
    value, choice = rng.choice(values), rng.random()
    tensor = value.type.tensor_type
    if choice < 0.35:
        tensor.elem_type = _element_type(rng)
    elif choice < 0.85:
        dims = [abs(dim) % 70 for dim in _changed([d.dim_value for d in tensor.shape.dim], rng)]
        value.type.CopyFrom(helper.make_tensor_type_proto(tensor.elem_type, dims))
    elif choice < 0.9:
        wrap = rng.choice([helper.make_sequence_type_proto, helper.make_optional_type_proto])
        value.type.CopyFrom(wrap(value.type))
    elif choice < 0.95:
        value.name = rng.choice(["", *node.input, *node.output])
    else:
        values.remove(value)


def _change_all_types(model, graph, node, rng):
    new = _element_type(rng)
    for value in graph.input:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = new


def _change_tensor(model, graph, node, rng):
    tensors = [*graph.initializer, *(each.t for each in node.attribute if each.HasField("t"))]
    if not tensors:
        return
    tensor, choice = rng.choice(tensors), rng.random()
    dims = _changed(list(tensor.dims), rng)
    if choice < 0.1:
        tensor.dims[:] = dims
    elif choice < 0.2:
        tensor.data_type = _element_type(rng)
    elif tensor.data_type:
        type = tensor.data_type if choice < 0.8 else _element_type(rng) or tensor.data_type
        shape = [abs(dim) % 9 for dim in (dims if choice < 0.5 else tensor.dims)[:5]]
        content = np.resize(rng.choices(SMALL, k=4), shape)
        content = content.astype(str) if type == TensorProto.STRING else content
        array = content.astype(helper.tensor_dtype_to_np_dtype(type))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


_OP_TYPES = sorted({each.name for each in onnx.defs.get_all_schemas()})


def _change_op(model, graph, node, rng):
    node.op_type = rng.choice(_OP_TYPES)
    if rng.random() < 0.7:
        del node.attribute[:]


def _change_opset(model, graph, node, rng):
    newest = onnx.defs.onnx_opset_version()
    version = rng.randint(1, newest) if rng.random() < 0.9 else _integer(rng)
    rng.choice(model.opset_import).version = version


_CHANGES = [
    *[_set_attribute, _change_declared, _change_tensor] * 3,
    *[_change_edge] * 2,
    *[_spoil_attribute, _change_all_types, _change_op, _change_opset],
]
