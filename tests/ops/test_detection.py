import numpy as np
import pytest

import jaxgraph
from tests.ops.checks import check_refused, check_stages, fixed
from tests.support import Fixed, check_op, floats, ints, one_node

X = floats(2, 3, 24, 12)
# Inside, 21 pixels high for 7 bins, partly outside, wholly outside, a point, and upside down.
ROIS = np.float32(
    [
        [1.3, 2.2, 9.7, 8.1],
        [0, 1, 6, 22],
        [-5.2, -3.1, 30.3, 7.4],
        [40, 40, 50, 50],
        [3, 3, 3, 3],
        [8.5, 9.5, 2.5, 1.5],
    ]
)
IMAGES = ints(0, 1, 1, 0, 1, 0)
SIZE = {"output_height": 7, "output_width": 2}
BOXES, SCORES = floats(2, 40, 4), floats(2, 3, 40).round(1)  # with ties


@pytest.mark.parametrize(
    "node",
    [
        {"opset": 10},
        {"opset": 10, "sampling_ratio": 2, "spatial_scale": 0.5, "mode": "max"},
        {"opset": 16, "mode": "max"},
        {"opset": 16, "sampling_ratio": 3},
    ],
)
def test_roi_align(node):
    check_op("RoiAlign", X, ROIS, IMAGES, **SIZE, **node)


def test_no_regions():
    check_op("RoiAlign", X, ROIS[:0], IMAGES[:0], **SIZE)


def test_max_roi_pool():
    rois = np.column_stack([np.float32(IMAGES), ROIS])
    check_op("MaxRoiPool", X, rois, opset=7, pooled_shape=[7, 3], spatial_scale=0.75)


@pytest.mark.parametrize(
    ("inputs", "node"),
    [
        ([BOXES, SCORES], {}),
        ([BOXES, SCORES, fixed(0)], {}),
        ([BOXES, SCORES, fixed(3)], {"opset": 10}),
        ([BOXES, SCORES, fixed(2**63 - 1), np.float32([0.2]), np.float32([0.5])], {}),
        ([np.abs(BOXES), SCORES, fixed(99), np.float32(0.3)], {"center_point_box": 1}),
        ([BOXES.round(), SCORES, fixed(99), np.float32(0.5)], {}),
        ([BOXES[:, :0], SCORES[..., :0], fixed(3)], {}),
    ],
)
def test_non_max_suppression(inputs, node):
    check_op("NonMaxSuppression", *inputs, **node)


def test_the_limit_and_the_thresholds_stay_operands():
    check_stages(2, "NonMaxSuppression", BOXES, SCORES, ints(5), np.float32(0.4), np.float32(0))


def test_refusals():
    check_refused("mode must be", "RoiAlign", X, ROIS, IMAGES, mode="min")
    check_refused("one batch index", "RoiAlign", X, ROIS, IMAGES[:2])
    check_refused("outside 2", "RoiAlign", X, ROIS[:1], fixed(2))
    check_refused("rows of 5", "MaxRoiPool", X, ROIS, pooled_shape=[2, 2])
    check_refused("do not fit", "NonMaxSuppression", BOXES[:1], SCORES, fixed(1))


@pytest.mark.parametrize("limit", [40, 129, 2**40])
def test_suppression_among_few_candidates(limit):
    """Each class has another number of them, around the size of a block."""
    rng = np.random.default_rng(0)
    corners = rng.random((1, 1100, 2), np.float32) * 100
    counts = np.array([0, 1, 128, 129, 512, 1100])[:, None]
    scores = np.float32([rng.permutation(1100) for _ in counts] - (1100 - counts) + 1)[None]
    limits = Fixed(np.array([limit])), Fixed(np.float32([0.3])), Fixed(np.float32([0.5]))
    check_op("NonMaxSuppression", np.concatenate([corners, corners + 20], 2), scores, *limits)


def test_a_chain_in_which_each_box_hides_only_the_next():
    starts = np.arange(300, dtype=np.float32)[:, None] * np.float32([0, 1])
    boxes, scores = np.concatenate([starts, starts + 2], 1)[None], -starts[None, None, :, 1]
    scores[..., -2:] = -np.inf
    check_op("NonMaxSuppression", boxes, scores, fixed(300), np.float32([0.2]))


def test_the_stage_after_the_count_does_not_suppress_again():
    model, feed = one_node("NonMaxSuppression", BOXES, SCORES, fixed(5))
    program = jaxgraph.load(model).compile(feed)
    program.run(feed)
    assert [" while(" in each for each in program.hlo().split("HloModule")[1:]] == [True, False]
