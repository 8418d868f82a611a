import ml_dtypes
import numpy as np
import pytest

import jaxgraph
from tests.ops.running import assert_same_values, check_reference, run
from tests.support import Fixed, assert_same, check_op, floats


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 0), (0, 3))]
)
def test_matmul(a, b):
    check_op("MatMul", floats(*a), floats(*b), opset=7)


@pytest.mark.parametrize(("opset", "addend"), [(7, (4,)), (9, (2, 1)), (11, ()), (13, (2, 4))])
def test_gemm(opset, addend):
    inputs = floats(3, 2), Fixed(floats(4, 3)), floats(*addend)
    check_op("Gemm", *inputs, opset=opset, transA=1, transB=1, alpha=0.5, beta=-2.0)


def test_gemm_of_integers_is_exact():
    a, b = np.int64([[2**58 + 1]]), np.int64([[3]])
    assert_same(run("Gemm", a, b, b, alpha=2.0, beta=-1.0), 6 * a - 3)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd, bhkd -> bhqk", [(2, 1, 3, 4), (2, 1, 5, 4)]),
        ("ba", [(2, 3)]),
        ("...ii->...", [(2, 3, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        (",i->i", [(), (3,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes):
    check_op("Einsum", *(floats(*shape) for shape in shapes), equation=equation, opset=12)


def test_einsum_sorts_capitals_first():
    assert_same(run("Einsum", floats(2, 3), equation="aB"), floats(2, 3).T)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float16, ml_dtypes.bfloat16])
def test_einsum_keeps_its_type(dtype):
    x = np.arange(6).reshape(2, 3)
    y = run("Einsum", x.astype(dtype), x.astype(dtype), equation="ij,kj->i", opset=28)
    assert_same_values(y, (x @ x.T).sum(1).astype(dtype))


def test_einsum_sums_half_floats_in_float32():
    y = run("Einsum", np.ones(4096, np.float16), equation="i->")
    assert_same(y, np.array(4096, np.float16))


@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 3), (2, 5, 5), (0, 2, 2)])
def test_det(shape):
    check_op("Det", floats(*shape), opset=11)


def test_det_of_a_singular_matrix_and_of_an_empty_one():
    assert run("Det", np.ones((4, 4), np.float16)) == 0
    assert run("Det", floats(0, 0)) == 1


@pytest.mark.parametrize("rows", [1, 6])  # fewer choices than groups, and more
def test_grouped_matmul(rows):
    groups = np.random.default_rng(0).integers(0, 4, (rows, 2))
    inputs = floats(rows, 3), floats(4, 5, 3), groups, floats(4, 5)
    check_reference("GroupedMatMul", *inputs, transB=1, tolerance=1e-6)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("Gemm", [floats(1, 2, 3), floats(3, 2)], {"opset": 13}, "two matrices"),
        ("Gemm", [floats(1, 3), floats(3, 2), floats(4, 2)], {}, "cannot broadcast"),
        ("MatMul", [floats(2, 3), floats(2, 3)], {}, "contracting"),
        ("Einsum", [floats(2)], {"equation": "i->1"}, "malformed"),
        ("Einsum", [floats(2)], {"equation": "i->j"}, "einsum"),
        ("Einsum", [floats(2)], {"equation": "i->ii"}, "einsum"),
        ("Einsum", [floats(2)], {"equation": "ij"}, "einsum"),
        ("Einsum", [floats(2)], {"equation": "i,i"}, "einsum"),
        ("Einsum", [floats(2, 3)], {"equation": "i"}, "einsum"),
        ("Einsum", [floats(2, 3)], {"equation": "ii"}, "einsum"),
        ("Einsum", [floats(2), floats(3)], {"equation": "i,i"}, "einsum"),
        ("Det", [floats(2, 3)], {}, "det"),
    ],
)
def test_refusals(op_type, inputs, attributes, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(op_type, *inputs, **attributes)
