import ml_dtypes
import numpy as np
import pytest

import jaxgraph
from tests.ops.running import run
from tests.support import Fixed, assert_same, check_op, floats, ops

SPECIAL = np.array([0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan], np.float32)


@pytest.mark.parametrize("wrap", [np.asarray, Fixed])
@pytest.mark.parametrize(
    ("op_type", "a", "b", "attributes"),
    [
        ("Div", np.int32([7, -7, 7, -7]), np.int32([2, 2, -2, -2]), {}),
        ("Div", np.int64([2**62 + 1]), np.int64(-3), {}),
        ("Mod", np.int8([7, -7, 7, -7]), np.int8([3, 3, -3, -3]), {}),
        ("Mod", np.int32([7, -7, 7, -7]), np.int32([3, 3, -3, -3]), {"fmod": 1}),
        ("Mod", floats(5, dtype=np.float16), np.float16(-0.3), {"fmod": 1}),
        ("Pow", np.int64([2, -3, -1, 1, 5]), np.int64([40, 3, -3, -2, -1]), {}),
        ("Pow", np.int32([2, 9, 10]), np.float32([3, 0.5, 2]), {}),
        ("Pow", np.float32([-2, -2, 0]), np.int64([3, -2, 0]), {}),
        ("BitShift", np.uint8([1, 255, 3]), np.uint8([7, 1, 0]), {"direction": "LEFT"}),
        ("BitShift", np.uint64([2**63 + 2]), np.uint64([1, 63]), {"direction": "RIGHT"}),
        ("Max", SPECIAL, SPECIAL[::-1].copy(), {}),
        ("Add", floats(0, 3), floats(3), {}),
    ],
)
def test_binary(op_type, a, b, attributes, wrap):
    check_op(op_type, wrap(a), wrap(b), terms=0, **attributes)


@pytest.mark.parametrize("wrap", [np.asarray, Fixed])
def test_a_shift_beyond_the_width_leaves_the_sign(wrap):
    x, amount = wrap(np.int8([-5, -5, 5, 5])), wrap(np.int8([8, -1, 9, -1]))
    assert_same(run("BitShift", x, amount, direction="RIGHT", opset=28), np.int8([-1, -1, 0, 0]))
    assert_same(run("BitShift", x, amount, direction="LEFT", opset=28), np.int8([0, 0, 0, 0]))


@pytest.mark.parametrize("wrap", [np.asarray, Fixed])
def test_a_zero_remainder_has_the_sign_of_the_divisor(wrap):
    y = run("Mod", wrap(np.float32([0, -0.0, 4])), wrap(np.float32([-2, 2, -2])), opset=28)
    assert list(np.signbit(y)) == [True, False, True]


@pytest.mark.parametrize("op_type", ["Sum", "Mean", "Min"])
@pytest.mark.parametrize("shapes", [[(2,)], [(2, 1), (3,), ()]])
def test_variadic(op_type, shapes):
    check_op(op_type, *(floats(*shape) for shape in shapes), opset=8)


def test_half_floats_are_summed_in_float32():
    large = np.float16([60000])
    assert_same(run("Mean", large, large), large)
    assert_same(run("Sum", large, large, -large), large)


@pytest.mark.parametrize("bounds", [{}, {"min": -1.0}, {"min": -1.0, "max": 0.5}])
def test_clip_with_attributes(bounds):
    check_op("Clip", SPECIAL, opset=7, **bounds)


def test_clip_of_half_floats_with_the_default_bounds():
    check_op("Clip", floats(6, dtype=np.float16), opset=7, min=0.0)


def test_clip_bounds_stay_operands():
    program = check_op("Clip", floats(5), np.float32([0.5]), np.float32(-0.5), opset=11)
    assert "stage" not in ops(program)
    check_op("Clip", np.int64([2**60 + 1, 0]), None, Fixed(np.int64(2**60)), opset=12)


def test_is_inf():
    check_op("IsInf", SPECIAL, opset=10, detect_negative=0)
    check_op("IsInf", Fixed(SPECIAL), detect_positive=0)
    assert_same(run("IsInf", SPECIAL.astype(ml_dtypes.float8_e5m2), opset=20), np.isinf(SPECIAL))
    assert not run("IsInf", SPECIAL.astype(ml_dtypes.float8_e4m3fn), opset=20).any()


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "complaint"),
    [
        ("BitShift", [np.uint8(1)] * 2, {"direction": "UP"}, "direction"),
        ("Mod", [np.int32(1)] * 2, {"fmod": 2}, "fmod"),
        ("Clip", [floats(2), floats(2)], {}, "scalar"),
        ("Add", [floats(2), floats(3)], {}, "broadcast"),
        ("Add", [floats(2), np.int32(1)], {}, "same element type"),
        ("Mean", [floats(2), np.float16(1)], {}, "types differ"),
    ],
)
def test_refusals(op_type, inputs, attributes, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        run(op_type, *inputs, **attributes)
