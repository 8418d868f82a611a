import numpy as np
import pytest

from tests.ops.checks import check_refused, check_spec, check_stages, fixed
from tests.support import check_op, floats, one_node, ops, oracle

X = floats(1, 2, 7, 10)
TRANSFORMATIONS = [
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
]
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}


def reals(*values):
    return fixed(*values, dtype=np.float32)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_before_opset_11(mode):
    check_op("Upsample", X, opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    check_op("Upsample", X, reals(1, 1, 1.3, 3), opset=9, mode=mode)
    check_op("Resize", X, reals(1, 1, 0.6, 1.7), opset=10, mode=mode)


def test_opset_11_leaves_inputs_empty():
    empty, node = floats(0), {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    check_stages(1, "Resize", X, empty, empty, fixed(1, 2, 4, 13), opset=11, **node)


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_coordinates(transformation):
    node = {"opset": 19, "coordinate_transformation_mode": transformation}
    check_op("Resize", X, None, reals(1, 1, 1.7, 0.7), mode="cubic", **node)
    check_op("Resize", X, None, None, fixed(1, 2, 1, 23), mode="linear", **node)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_ties(rounding):
    node = {"nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}
    # From 7 to 16 pixels, float32 misses an exact half by one bit.
    check_op("Resize", np.int32(X * 99), None, None, fixed(1, 4, 16, 4), **node)


@pytest.mark.parametrize(("mode", "exclude_outside"), [("linear", 1), ("cubic", 0)])
def test_antialias(mode, exclude_outside):
    node = {"mode": mode, "exclude_outside": exclude_outside, "cubic_coeff_a": -0.5}
    check_op("Resize", X, None, None, fixed(1, 2, 9, 3), opset=18, antialias=1, **node)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio(policy):
    node = {"axes": [3, 2], "keep_aspect_ratio_policy": policy, "mode": "linear"}
    check_op("Resize", X, None, None, fixed(5, 9), opset=18, **node)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_region_stays_an_operand(mode):
    roi = np.float32([0, 0, 0.3, -0.2, 1, 1, 1, 0.9])
    for region in (roi, reals(*roi)):
        check_stages(1, "Resize", X, region, None, fixed(1, 2, 4, 6), mode=mode, **CROP)


def test_three_spatial_axes():
    check_op("Resize", floats(1, 2, 3, 4, 2), None, reals(1, 1, 2, 0.5, 1.5), mode="linear")


def test_whole_factors_need_no_gather():
    assert ops(check_op("Resize", X, None, reals(1, 1, 2, 3))) == ["repeat", "repeat"]


def test_an_empty_batch():
    check_op("Resize", floats(0, 2, 3, 3), None, reals(1, 1, 2, 2), mode="linear")


def test_integers_round_and_saturate():
    step, scales = np.uint8([[0, 0, 255, 255]]), reals(1, 3)
    exact = oracle(*one_node("Resize", np.float32(step), None, scales, mode="cubic"))
    expected = exact["out0"].round().clip(0, 255)
    check_spec(np.uint8(expected), "Resize", step, None, scales, mode="cubic")


@pytest.mark.parametrize(
    ("complaint", "inputs", "node"),
    [
        ("either scales or sizes", [X], {}),
        ("either scales or sizes", [X, None, reals(1, 1, 2, 2), fixed(1, 2, 3, 4)], {}),
        ("does not fit 4 axes", [X, None, reals(2, 2)], {}),
        ("must be positive", [X, None, reals(1, 1, 0, 1)], {}),
        ("must not be negative", [X, None, None, fixed(1, 2, -3, 4)], {}),
        ("mode must be", [X, None, reals(1, 1, 2, 2)], {"mode": "area"}),
        ("nearest_mode must be", [X, None, reals(1, 1, 2, 2)], {"nearest_mode": "even"}),
        ("cannot interpolate", [X > 0, None, reals(1, 1, 2, 2)], {"mode": "linear"}),
        ("the empty", [floats(0), None, None, fixed(2)], {}),
        ("the roi", [X, reals(0, 1), None, fixed(1, 2, 3, 4)], CROP),
    ],
)
def test_refuses(complaint, inputs, node):
    check_refused(complaint, "Resize", *inputs, **node)
