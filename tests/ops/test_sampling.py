import numpy as np
import pytest

from tests.ops.checks import check_refused, check_spec, fixed
from tests.support import check_op, floats

X = floats(2, 3, 4, 5)
GRID = 1.5 * floats(2, 6, 7, 2)  # about half of it lies outside


@pytest.mark.parametrize(
    ("mode", "padding", "align_corners"),
    [
        ("nearest", "zeros", 1),
        ("nearest", "reflection", 0),
        ("bilinear", "border", 0),
        ("bilinear", "reflection", 1),
        ("bicubic", "border", 1),
        ("bicubic", "reflection", 0),
    ],
)
def test_grid_sample(mode, padding, align_corners):
    node = {"mode": mode, "padding_mode": padding, "align_corners": align_corners}
    check_op("GridSample", X, GRID, opset=16, **node)


def test_a_volume_with_one_plane():
    volume, grid = floats(1, 2, 3, 1, 4), floats(1, 2, 3, 2, 3)
    check_op("GridSample", volume, grid, opset=20, padding_mode="reflection")


def test_an_empty_grid():
    check_op("GridSample", X, floats(2, 0, 3, 2))


def test_nothing_leaks_into_the_zeros():
    image, grid = np.full((1, 1, 2, 2), np.inf, np.float32), np.float32([[[[-3, 0], [np.inf, 0]]]])
    check_spec(np.zeros((1, 1, 1, 2), np.float32), "GridSample", image, grid)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(3, 4), (1, 2), (2, 3, 4)])
def test_affine_grid(size, align_corners):
    theta = floats(2, len(size), len(size) + 1)
    check_op("AffineGrid", theta, fixed(2, 1, *size), opset=20, align_corners=align_corners)


def test_refusals():
    check_refused("mode must be", "GridSample", X, GRID, mode="area")
    check_refused("padding_mode must be", "GridSample", X, GRID, padding_mode="wrap")
    check_refused("cannot sample", "GridSample", X, GRID[:1])
    check_refused("do not fit", "AffineGrid", floats(2, 2, 3), fixed(2, 1, 3, 3, 3), opset=20)
