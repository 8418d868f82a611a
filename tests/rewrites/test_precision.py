"""Half precision, and the nodes that are kept from it."""

import re

import jax
import numpy as np
import pytest

import jaxgraph
from jaxgraph import ir
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine.rules import RuleContext
from tests.graphs import declined, execute, imported
from tests.provenance.networks import looping, residual, transformer
from tests.support import (
    Fixed,
    agree,
    assert_same,
    every_way,
    floats,
    ints,
    one_node,
    oracle,
    parse,
)

# Four times the rounding error of one operand.
TOLERANCE = {"bfloat16": 2**-6, "float16": 2**-9}
HEAVY = ("matmul", "conv", "attention", "einsum", "grouped_matmul")


def operand_types(graph, ops=HEAVY):
    return [node.inputs[node.op == "where"].dtype.name for node in graph.walk() if node.op in ops]


def as_for_a_gpu(model, feed, name="float16", keep=(), optimize=True):
    """The graph that a GPU gets, checked on the CPU."""
    graph = imported(model, feed)
    pipeline.optimize(graph, RuleContext("gpu", name, keep), pipeline.Selection(optimize))
    ir.verify(graph)
    assert_same(execute(graph, feed), list(oracle(model, feed).values()), TOLERANCE[name])
    return graph


def two_layers(between="b = Relu(a)"):
    text = f"""g (float[4,8] x) => (float[?,?] y) {{
      ["fc[0]"] a = MatMul(x, w)  {between}  ["head/MatMul"] y = MatMul(b, w)
    }}"""
    constants = {"six": np.float32(6), "tenth": np.float32(0.1), "bias": floats(8)}
    mask = np.where(np.eye(4, 8), np.float32(-1e9), 0)
    return parse(text, w=floats(8, 8), mask=mask, **constants), {"x": floats(4, 8)}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", TOLERANCE)
def test_operands_are_half_and_the_interface_is_not(name, optimize):
    program = agree(*residual(), TOLERANCE[name], precision=name, optimize=optimize, target="cpu")
    assert set(operand_types(program.graph)) == {name}
    for node in program.graph:
        assert not (node.op == "to_half" and node.inputs[0].constant)
        assert all(value.dtype == np.float32 for value in node.outputs if value.tensors)


@pytest.mark.parametrize("name", TOLERANCE)
@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes"),
    [
        ("MatMul", [(1, 4100), (4100, 1)], {}),
        ("Einsum", [(2, 4100), (3, 4100)], {"equation": "ik,jk->ij"}),
        ("Conv", [(1, 4100, 2), (1, 4100, 2)], {}),
    ],
)
def test_operands_are_rounded_and_sums_are_not(op_type, shapes, attributes, name):
    x, w = (np.ones(shape, np.float32) for shape in shapes)
    x.flat[:] += 2**-13
    w.flat[0] = 0
    model, feed = one_node(op_type, x, Fixed(w), **attributes)
    actual = jaxgraph.load(model).run(feed, precision=name, target="cpu")
    assert_same(actual, oracle(model, {"in0": np.ones_like(x)}), 0)


@pytest.mark.parametrize("name", TOLERANCE)
def test_attention_keeps_its_mask_in_float32(name):
    q, k, v = (floats(1, 2, 4, 8, seed=seed) for seed in range(3))
    mask = np.triu(np.full((4, 4), -1e30, np.float32))
    case = one_node("Attention", q, k, v, mask, opset=23)
    assert operand_types(agree(*case, TOLERANCE[name], precision=name).graph) == [name]


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.float16])
def test_other_types_are_left_alone(dtype):
    x = np.arange(16).reshape(4, 4).astype(dtype)
    program = agree(*one_node("MatMul", x, Fixed(x)), precision="bfloat16")
    assert operand_types(program.graph) == [x.dtype.name]


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        ("fc[0]", ["float32", "float16"]),
        (["head/*"], ["float16", "float32"]),
        (["*"], ["float32", "float32"]),
    ],
)
def test_keep_float32(keep, expected):
    program = agree(*two_layers(), TOLERANCE["float16"], precision="float16", keep_float32=keep)
    assert operand_types(program.graph) == expected
    assert "keep_float32" in declined(program.graph)["half_precision"]


def test_a_body_is_rewritten_unless_its_owner_is_kept():
    model = jaxgraph.load(looping()[0])
    for keep, expected in (((), "bfloat16"), ("loop", "float32")):
        program = model.compile(precision="bfloat16", keep_float32=keep)
        assert operand_types(program.graph) == [expected]


def test_the_same_options_give_the_same_program():
    model = jaxgraph.load(two_layers()[0])
    options = {"precision": "float16", "keep_float32": ["head/*"]}
    assert model.compile(**options) is model.compile(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bf16"}, "not one of .* Did you mean 'bfloat16'"),
        ({"precision": np.dtype("float16")}, "not one of"),
        ({"keep_float32": ["head/Matmul"]}, "no node matches .* Did you mean 'head/MatMul'"),
        ({"keep_float32": ["tail/*"]}, "no node matches"),
        ({"keep_float32": 3}, "ids or globs"),
    ],
)
def test_bad_options(options, message):
    model = jaxgraph.load(two_layers()[0])
    for method in (model.compile, model.to_jax):
        with pytest.raises(jaxgraph.Error, match=message):
            method(**{"precision": "float16", **options})


def test_gradients_reach_the_float32_weights():
    network, feed = residual()

    def gradients(name):
        fn, params = jaxgraph.load(network).to_jax(precision=name)
        return jax.device_get(jax.jit(jax.grad(lambda p: fn(p, feed)["y"].sum()))(params))

    half, full = gradients("float16"), gradients("highest")
    for name, expected in full.items():
        assert half[name].dtype == np.float32
        # A rounded value may fall on the other side of a relu, so only the norm can be bounded.
        assert np.linalg.norm(half[name] - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", TOLERANCE)
def test_on_a_gpu_a_residual_network_is_half_between_its_convolutions(name):
    graph = as_for_a_gpu(*residual(), name)
    assert set(operand_types(graph, (*HEAVY, "relu", "max_pool", "add"))) == {name}
    assert operand_types(graph, ("reduce_mean",)) == ["float32"]
    for node in graph:
        assert all(value.dtype == np.float32 for value in node.outputs if value.tensors)


def test_on_a_gpu_norms_and_softmax_stay_float32():
    graph = as_for_a_gpu(*transformer(1, 8), optimize=False)
    assert operand_types(graph, ("softmax", "layer_norm")) == ["float32", "float32"]


@pytest.mark.parametrize(
    ("between", "op", "expected"),
    [
        ("b = Add(bias, a)", "add", "float16"),
        ("c = Less(x, six) b = Where(c, six, a)", "where", "float16"),
        ("b = Min(a, six)", "min", "float16"),
        ("b = Min(a, tenth)", "min", "float32"),
        ("m = Add(a, mask) b = Softmax(m)", "add", "float32"),
        ("b = Add(a, x)", "add", "float16"),
        ("n = Abs(x) b = Add(a, n)", "add", "float32"),
        ("r = Relu(a) b = Add(r, bias)", "add", "float32"),
        ("b = Concat<axis = 0>(a, x)", "concat", "float32"),
        ("[kept] b = Relu(a)", "relu", "float32"),
        ("[kept] b = Add(a, bias)", "add", "float32"),
    ],
)
def test_on_a_gpu_what_follows_a_dot(between, op, expected):
    graph = as_for_a_gpu(*two_layers(between), keep=("kept",))
    assert operand_types(graph, (op,)) == [expected]


def test_on_a_gpu_what_follows_the_models_own_cast_is_float32():
    between = "h = Cast<to = 10>(a) f = Cast<to = 1>(h) b = Add(f, bias)"
    assert operand_types(as_for_a_gpu(*two_layers(between)), ("add",)) == ["float32"]


def angles(nodes):
    """Positions up to 8,000, of which a half type holds at most every fourth."""
    text = f"""g (int64[1,64] ids, float[64,32] x) => (cosines, y) {{
      positions = Cast<to = 1>(ids)  {nodes}  cosines = Cos(angles)  y = MatMul(x, w)
    }}"""
    speeds = 10_000 ** -np.linspace(0, 1, 16, dtype=np.float32)
    constants = {"column": speeds.reshape(1, 16, 1), "speeds": speeds, "w": floats(32, 32)}
    constants |= {"one": ints(1), "plane": np.eye(2, 16, dtype=np.float32), "phase": floats(16)}
    model = parse(text, **{k: x for k, x in constants.items() if k in nodes or k == "w"})
    return model, {"ids": np.arange(7937, 8001).reshape(1, 64), "x": floats(64, 32)}


ANGLES = {
    "as Hugging Face exports them": """row = Unsqueeze(positions, one)  a = MatMul(column, row)
        b = Transpose<perm = [0, 2, 1]>(a)  angles = Concat<axis = -1>(b, b)""",
    "by Einsum": 'angles = Einsum<equation = "...i,j">(positions, speeds)',
    "of points in a plane": """a = Concat<axis = 0>(positions, positions)  points = Transpose(a)
        b = MatMul(points, plane)  angles = Add(b, phase)""",
}


@pytest.mark.parametrize("name", TOLERANCE)
@pytest.mark.parametrize("form", ANGLES)
def test_positions_and_angles_stay_float32(form, name):
    model, feed = angles(ANGLES[form])
    expected = oracle(model, feed)["cosines"]
    graph = as_for_a_gpu(model, feed, name)
    assert sorted(operand_types(graph)) == sorted([name, "float32"])
    for outputs in every_way(model, feed, precision=name, target="cpu"):
        assert_same(outputs["cosines"], expected)
    assert_same(execute(graph, feed)[0], expected)


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "type"),
    [
        ("MatMul", [(2, 8, 1), (1, 8)], {}, "float32"),
        ("Gemm", [(1, 8), (1, 8)], {"transA": 1}, "float32"),
        ("Conv", [(1, 1, 8), (8, 1, 1)], {}, "float32"),
        ("Einsum", [(2, 8, 1), (2, 8, 1)], {"equation": "...ik,...jk->...ij"}, "float32"),
        ("Einsum", [(2, 8, 2), (2, 8, 2)], {"equation": "...ik,...jk"}, "float16"),
    ],
)
def test_an_outer_product_stays_float32_wherever_it_goes(op_type, shapes, attributes, type):
    model, feed = one_node(op_type, *(floats(*shape) for shape in shapes), **attributes)
    assert operand_types(as_for_a_gpu(model, feed)) == [type]


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("name", [None, "float16"])
def test_an_h100_makes_angles_without_a_tensor_core(name):
    """TF32 has no more digits than float16."""
    model, feed = angles(ANGLES["as Hugging Face exports them"])
    hlo = jaxgraph.load(model).compile(feed, target="h100", precision=name).hlo()
    narrow = re.findall(r"= (?:f16\[(\S*)\]\S* \w+|\w+\[(\S*)\]\S* (?:dot|custom-call))\(", hlo)
    assert narrow and not any("16" in "".join(shape).split(",") for shape in narrow)
    assert re.search(r"= f32\[[\d,]*16[\d,]*\]\S* multiply\(", hlo)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"precision": "bfloat16"}])
@pytest.mark.parametrize(
    "product", ["MatMul(points, plane)", 'Einsum<equation = "ij,jk">(points, plane)']
)
def test_an_h100_sums_angles_without_tf32(product, options):
    text = f"""g (float[256,64] points, float[64,32] x) => (cosines, y) {{
      angles = {product}  cosines = Cos(angles)  y = MatMul(x, w) }}"""
    model = parse(text, plane=floats(64, 48), w=floats(32, 32))
    hlo = jaxgraph.load(model).compile(target="h100", **options).hlo()
    dots = [line for line in hlo.splitlines() if re.search(r" dot\(|cublas", line)]
    assert sorted("highest" in line.lower() for line in dots) == [False, True]
