import numpy as np
import pytest

from tests.ops.checks import check_both_ways, check_refused, check_spec, check_stages, fixed
from tests.support import floats

X = floats(4, 5)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_pads_were_an_attribute(mode):
    check_both_ways("Pad", X, opset=7, pads=[1, 0, 2, 3], value=1.5, mode=mode)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_negative_pads_crop_first(mode):
    check_both_ways("Pad", X, fixed(-1, 2, 2, -2), opset=19, mode=mode)


@pytest.mark.parametrize(
    ("inputs", "node"),
    [
        ([X > 0, fixed(1, 0, 0, 1)], {}),
        ([X.astype(np.int64), fixed(1, 1, 0, 0), fixed(2**53 + 1)], {"opset": 11}),
        ([X, fixed(1, 2), None, fixed(-1)], {"opset": 18}),
        ([floats(0, 2), fixed(1, 0, 1, 1)], {}),
        ([X, fixed(-2, 0, -2, 0)], {}),
        ([X, fixed(0, 7, 0, 11)], {"opset": 19, "mode": "wrap"}),
    ],
)
def test_agrees(inputs, node):
    check_both_ways("Pad", *inputs, **node)


def test_cropping_may_reach_into_the_padding():
    check_spec(np.full((2, 5), 3, np.float32), "Pad", X, fixed(-5, 0, 3, 0), np.float32(3))


def test_the_fill_stays_an_operand():
    check_stages(1, "Pad", X, fixed(1, 1, 1, 1), np.float32(7))


def test_center_crop_pad_with_odd_differences():
    check_both_ways("CenterCropPad", X, fixed(2, 7), opset=18, axes=[-1, 0])


@pytest.mark.parametrize(
    ("complaint", "inputs", "node"),
    [
        ("mode must be", [X, fixed(0, 0, 1, 1)], {"mode": "symmetric"}),
        ("do not fit", [X, fixed(1, 1)], {}),
        ("cannot pad", [X, fixed(-3, 0, -2, 0)], {}),
        ("one element", [X, fixed(0, 0, 1, 1), floats(2)], {}),
        ("same element type", [X, fixed(0, 0, 1, 1), np.float64(1)], {}),
        ("Pad", [floats(0, 2), fixed(1, 0, 0, 0)], {"mode": "edge"}),
    ],
)
def test_refuses(complaint, inputs, node):
    check_refused(complaint, "Pad", *inputs, **node)
