"""Patterns around the nodes that an open export keeps whole: each leaves the fewest nodes."""

import re
import zlib

import numpy as np
import pytest

import jaxgraph
from tests.export.checks import exported_alike, op_counts
from tests.support import floats, ints, parse

IMAGES = "float[b,4,h,w] x", [(2, 4, 5, 6), (1, 4, 1, 1), (0, 4, 3, 2)]
ROWS = "float[b,4] x", [(3, 4), (1, 4), (0, 4)]
NORM = "BatchNormalization(t, p_{0}, w_{0}, v_{0}, q_{0})".format
LAST = 2**63 - 1


def constant(name):
    """w_4_3 and v_4_3 are weights of that shape, p_ and q_ positive ones. i_1_m2 is [1, -2]."""
    kind, *numbers = name.replace("m", "-").replace("END", str(LAST)).split("_")
    if kind == "i":
        return ints(*map(int, numbers))
    array = floats(*map(int, numbers), seed=zlib.crc32(name.encode()))
    return np.abs(array) + np.float32(0.5) if kind in "pq" else array


def model_of(inputs, body, rank, opset=17, **more):
    constants = {name: constant(name) for name in re.findall(r"\b[ipqvw]_\w+", body)}
    text = f"g ({inputs}) => (float[{','.join('?' * rank)}] y) {{ {body} }}"
    return parse(text, opset, **constants, **more)


def ops_left(source, body, rank=None, opset=17, **options):
    inputs, shapes = source
    model = model_of(inputs, body, rank or len(shapes[0]), opset)
    exported = exported_alike(model, [{"x": floats(*each)} for each in shapes], 1e-4, **options)
    return " ".join(node.op_type for node in exported.graph.node)


@pytest.mark.parametrize(
    "layer",
    [
        "ConvTranspose<strides=[2,2]>(x, w_4_6_2_2)",
        "ConvTranspose<group=2>(x, w_4_3_2_2, p_6)",
        'Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w_6_4_3_3)',
    ],
)
def test_affine_steps_go_into_a_convolution(layer):
    steps = f"n = {NORM(6)}  a = Mul(p_6_1_1, n)  c = Sub(a, w_1_6_1_1)  y = Div(c, q_1)"
    assert ops_left(IMAGES, f"t = {layer}  {steps}") == re.match(r"\w+", layer)[0]


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(
    "layer", ["<transB=1>(x, w_3_4, p_3)", "<alpha=2.0, beta=0.5>(x, w_4_3, p_1)"]
)
def test_affine_steps_go_into_a_gemm(layer, opset):
    steps = f"n = {NORM(3)}  r = Reshape(n, i_m1_1_3)  a = Mul(r, q_3)  y = Add(a, v_3)"
    assert ops_left(ROWS, f"t = Gemm{layer}  {steps}", 3, opset) == "Gemm Reshape"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("y = Mul(t, p_4_1_1_1_1)", "Mul"),
        ("y = Sub(w_4_1_1, t)", "Sub"),
        ("u = Mul(t, p_4_1_1)  y = Add(u, t)", "Mul Add"),
    ],
)
def test_other_steps_stay(body, left):
    rank = 5 if "1_1_1_1" in body else 4
    assert (
        ops_left(IMAGES, f"t = ConvTranspose(x, w_4_4_1_1)  {body}", rank)
        == f"ConvTranspose {left}"
    )


def test_a_shared_weight_is_not_copied_for_a_factor():
    body = (
        "t = Gemm(x, w_4_400)  u = Mul(t, p_400)  n = Neg(x)  z = Gemm(n, w_4_400)  y = Add(u, z)"
    )
    assert "Mul" in ops_left(ROWS, body)


def test_a_peephole_is_a_rule_like_any_other():
    body = f"[up] t = ConvTranspose(x, w_4_3_2_2)  [norm] y = {NORM(3)}"
    left = ops_left(IMAGES, body, disable=["affine_into_weights"])
    assert left == "ConvTranspose BatchNormalization"
    exported = jaxgraph.load(model_of(IMAGES[0], body, 4)).to_onnx()
    program = jaxgraph.load(exported).compile({"x": (1, 4, 2, 2)})
    assert "affine_into_weights" in str(program.explain("norm"))


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (
            """a = Slice(x, i_1, i_3, i_1)  c = Slice(a, i_1, i_END, i_m1, i_2)
            y = Slice(c, i_m1, i_mEND, i_2, i_m1)""",
            "Slice",
        ),
        ("a = Slice(x, i_1, i_END, i_3)  y = Slice(a, i_1, i_END, i_m1)", "Slice Slice"),
        ("a = Concat<axis=3>(x, x)  y = Concat<axis=-1>(a, x)", "Concat"),
        ("a = Concat<axis=2>(x, x)  y = Concat<axis=3>(a, a)", "Concat Concat"),
        ("a = ReduceSum<keepdims=0>(x, i_m1_1)  y = Unsqueeze(a, i_1_3)", "ReduceSum"),
        ("a = ReduceSum<keepdims=0>(x, i_3)  y = Unsqueeze(a, i_1)", "ReduceSum Unsqueeze"),
        ('a = Pad<mode="edge">(x, i_0_0_0_0_0_0_0_0)  y = Relu(a)', "Relu"),
        ("off = Constant<value=bool{0}>()  a, mask = Dropout(x, , off)  y = Relu(a)", "Relu"),
    ],
)
def test_moves(body, left):
    assert ops_left(IMAGES, body) == left


def test_slices_with_attributes():
    body = "a = Slice<starts=[1], ends=[4], axes=[2]>(x)  y = Slice<starts=[0,1], ends=[1,3]>(a)"
    assert ops_left(IMAGES, body, opset=9) == "Slice"


@pytest.mark.parametrize(
    ("body", "rank", "left"),
    [
        (
            "a = Transpose<perm=[2,0,3,1]>(x)  c = Reshape(a, i_1_2_2_2_3_1)"
            "y = Transpose<perm=[4,1,0,3,5,2]>(c)",
            6,
            "Reshape Transpose",
        ),
        ("a = Transpose<perm=[1,0,2,3]>(x)  y = Reshape(a, i_m1_2)", 2, "Reshape"),
    ],
)
def test_transposes_beside_a_reshape(body, rank, left):
    assert ops_left(("float[2,1,4,3] x", [(2, 1, 4, 3)]), body, rank) == left


def test_one_unknown_size_of_a_reshape_is_inferred():
    body = "target = Concat<axis=0>(n, i_2)  y = Reshape(x, target)"
    model = model_of("float[b,s] x, int64[1] n", body, 2)
    cases = [((3, 4), 6), ((3, 4), -1), ((3, 2), 0), ((0, 4), 0)]
    exported = exported_alike(model, [{"x": floats(*shape), "n": ints(n)} for shape, n in cases])
    assert op_counts(exported) == {"Reshape": 1}


@pytest.mark.parametrize(
    ("weight", "left"),
    [
        ("t = MatMul(w_4_400, v_400_3)", ""),
        ("a = Transpose(w_400_4)  c = Selu(a)  t = Softmax(c)", ""),
        ("t = Gemm<transA=1>(w_400_4, v_400_3, p_3)", ""),
        ('t = Pad<mode="edge">(w_4_400, i_0_1_0_1)', ""),
        ("t = MatMul(w_4_1, v_1_2000)", "MatMul "),  # larger than its factors
    ],
)
def test_ops_on_weights_are_folded_unless_the_file_grows(weight, left):
    assert ops_left(ROWS, f"{weight}  y = MatMul(x, t)") == f"{left}MatMul"


def test_an_op_on_a_tied_weight_stays():
    body = "t = Selu(w_4_400)  a = MatMul(x, t)  c = MatMul(x, w_4_400)  y = Add(a, c)"
    assert "Selu" in ops_left(ROWS, body)
