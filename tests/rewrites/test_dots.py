"""Merged dots, transposed operands, and scales that move into a dot's weight."""

import numpy as np
import pytest

from tests.graphs import declined, fired, work
from tests.rewrites import cases
from tests.support import floats, ops

INPUTS = {
    "x": floats(2, 4, 4),
    "z": floats(2, 4, 4, seed=1),
    "one": floats(1, 3, 4),
    "vector": floats(4),
    "ids": np.array([3, 0]),
    "half": floats(4, 4, dtype=np.float16),
}
CONSTANTS = {
    **{f"w{i}": floats(4, 4, seed=i) for i in range(7)},
    **{f"c{i}": floats(4, seed=i + 1) for i in range(3)},
    "narrow": floats(4, 3),
    "stack": floats(2, 4, 4, seed=2),
    "column": floats(4, 1),
    "k": np.float32(0.3),
    "infinite": np.float32(np.inf),
    "half_w": floats(4, 4, dtype=np.float16, seed=1),
    "half_k": np.float16(2),
}
QKV = " ".join(f"[d{i}] d{i} = MatMul(x, w{i}) [a{i}] a{i} = Add(c{i}, d{i})" for i in range(3))
SWAP = "Transpose<perm = [0, 2, 1]>"


def run(nodes, outputs="y", **options):
    return cases.run(nodes, INPUTS, CONSTANTS, outputs, **options)


def test_three_dots_merge_with_their_biases():
    assert work(run(f"{QKV} [y] y = Exp(a0)", "y, a1, a2").graph) == [
        ("matmul", ["d0", "d1", "d2"]),
        ("add", ["a0", "a1", "a2", "d0", "d1", "d2"]),
        ("slice", ["a0"]),
        ("exp", ["y"]),
        ("slice", ["a1"]),
        ("slice", ["a2"]),
    ]


def test_biases_stay_apart_when_a_dot_is_also_an_output():
    found = work(run(QKV, "a0, a1, a2, d1").graph)
    assert found[0] == ("matmul", ["d0", "d1", "d2"])
    assert [symbols for op, symbols in found if op == "add"] == [["a0"], ["a1"], ["a2"]]


def test_a_term_for_each_row_is_no_bias():
    nodes = "a = MatMul(x, w0) y = Add(a, column) b = MatMul(x, w1) v = Add(b, c0)"
    assert sorted(ops(run(nodes, "y, v"))) == ["add", "add", "matmul", "slice", "slice"]


def test_dots_of_a_vector_and_of_different_widths_merge():
    program = run("y = MatMul(vector, w0) v = MatMul(vector, narrow)", "y, v")
    assert ops(program) == ["matmul", "slice", "slice"]


def test_at_most_three_dots_are_one():
    nodes = " ".join(f"[d{i}] d{i} = MatMul(x, w{i})" for i in range(7))
    found = work(run(nodes, ", ".join(f"d{i}" for i in range(7))).graph)
    assert sorted(len(symbols) for op, symbols in found if op == "matmul") == [1, 3, 3]


@pytest.mark.parametrize("other", ["z, w1", "x, z", "x, stack", "w1, x", "x, c0", "x, w0"])
def test_dots_that_do_not_merge(other):
    assert "merge_dots" not in fired(run(f"y = MatMul(x, w0) v = MatMul({other})", "y, v").graph)


@pytest.mark.parametrize(
    ("nodes", "equation"),
    [
        (f"t = {SWAP}(x) y = MatMul(t, z)", "...km,...kn->...mn"),
        (f"t = {SWAP}(z) y = MatMul(w0, t)", "...mk,...nk->...mn"),
        (f"t = {SWAP}(x) y = MatMul(t, t)", "...km,...nk->...mn"),
        (f"t = {SWAP}(one) y = MatMul(x, t)", "...mk,...nk->...mn"),
    ],
)
def test_a_dot_reads_a_transpose_in_place(nodes, equation):
    (node,) = (node for node in run(nodes).graph if not node.is_constant)
    assert node.attrs == {"equation": equation}


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose<perm = [1, 0, 2]>(x) y = MatMul(t, w0)",
        f"t = {SWAP}(x) y = MatMul(t, vector)",
        "t = Transpose(w0) y = MatMul(x, t)",  # the only copy may as well be the transposed one
    ],
)
def test_transposes_that_stay(nodes):
    assert "transpose_into_dot" not in fired(run(nodes).graph)


def test_a_tied_weight_is_neither_transposed_nor_scaled():
    graph = run("e = Gather(w0, ids) t = Transpose(w0) d = MatMul(e, t) y = Mul(d, k)").graph
    assert {repr(node.attrs["value"]) for node in graph if node.op == "weight"} == {"'w0'"}


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("d = MatMul(x, w0) y = Mul(k, d)", "matmul"),
        ("d = MatMul(x, w0) y = Div(d, k)", "matmul"),
        ("d = MatMul(x, stack) y = Mul(d, c0)", "matmul"),
        ("d = MatMul(x, w0) a = Add(d, column) y = Mul(a, c1)", "matmul add"),
        ("s = Div(x, k) y = MatMul(s, w0)", "matmul"),
    ],
)
def test_a_scale_moves_into_the_weight(nodes, left):
    assert ops(run(nodes)) == left.split()


@pytest.mark.parametrize(
    ("nodes", "outputs", "reason"),
    [
        ("d = MatMul(x, w0) y = Mul(d, k)", "y, d", "another user"),
        ("d = MatMul(x, w0) a = Add(d, c0) y = Mul(a, k)", "y, a", "another user"),
        ("d = MatMul(x, w0) y = Mul(d, column)", "y", "each channel"),
        ("d = MatMul(x, column) y = Mul(d, c0)", "y", "each channel"),
        ("d = MatMul(x, c1) y = Mul(d, c0)", "y", "a vector"),
        ("d = MatMul(x, w0) y = Mul(d, infinite)", "y", "out of range"),
        ("d = MatMul(x, w0) y = Div(d, c0)", "y", "a zero"),
        ("d = MatMul(x, w0) y = Div(k, d)", "y", ""),
        ("d = MatMul(x, w0) y = Mul(d, k) v = MatMul(z, w0)", "y, v", "shared"),
        ("s = Mul(x, k) y = MatMul(s, w0)", "y, s", "another user"),
        ("s = Mul(x, c0) y = MatMul(s, w0)", "y", ""),
    ],
)
def test_scales_that_stay(nodes, outputs, reason):
    graph = run(nodes, outputs).graph
    assert not [name for name in fired(graph) if name.startswith("scale_")]
    assert reason in " ".join(declined(graph).values())


def test_a_half_precision_weight_is_not_scaled():
    graph = run("d = MatMul(half, half_w) y = Mul(d, half_k)", tolerance=2e-3).graph
    assert "float16" in declined(graph)["scale_after_product"]
