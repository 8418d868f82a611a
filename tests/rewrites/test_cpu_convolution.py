import jax
import numpy as np
import pytest

import jaxgraph
from tests.graphs import fired
from tests.provenance.audit import faults
from tests.support import Fixed, agree, assert_same, floats, one_node, ops, oracle


def conv(x, kernel, bias=True, constant=True, **attributes):
    weights = floats(*kernel)
    operands = [Fixed(weights) if constant else weights, Fixed(floats(kernel[0])) if bias else None]
    return one_node("Conv", floats(*x), *operands, **attributes)


@pytest.mark.parametrize(
    ("size", "pads"),
    [((24, 24), [1] * 4), ((25, 30), [0, 2, 1, 0]), ((13, 15), [1] * 4), ((14, 14), [0] * 4)],
)
def test_winograd(size, pads):
    case = conv((2, 64, *size), (72, 64, 3, 3), bias=size[0] > 20, pads=pads)
    program = agree(*case, target="cpu")
    assert "winograd_conv" in ops(program)
    assert faults(program) == []


@pytest.mark.parametrize("marker", [-9999, -1e9, np.finfo(np.float32).min, np.inf, np.nan])
def test_a_pixel_reaches_only_its_windows(marker):
    model, feed = one_node("Conv", floats(1, 64, 24, 24), Fixed(floats(64, 64, 3, 3) / 50))
    program = jaxgraph.load(model).compile(feed, target="cpu")
    assert "winograd_conv" in ops(program)
    x, is_near = feed["in0"].copy(), np.zeros((22, 22), bool)
    # Each place in a tile, and four neighbours.
    for row, column in (4, 4), (4, 11), (11, 4), (11, 11), (17, 17), (17, 18), (18, 17), (18, 18):
        x[0, 0, row, column] = marker
        is_near[row - 2 : row + 1, column - 2 : column + 1] = True
    y, expected = program.run({"in0": x})["out0"], oracle(model, {"in0": x})["out0"]
    np.testing.assert_array_equal(y[..., ~is_near], program.run(feed)["out0"][..., ~is_near])
    if np.isfinite(marker):
        assert_same(y[..., is_near], expected[..., is_near])


@pytest.mark.parametrize(
    ("x", "kernel", "options"),
    [
        ((1, 64, 20, 20), (64, 64, 3, 3), {"strides": [1, 2]}),
        ((1, 64, 20, 20), (64, 64, 3, 3), {"dilations": [2, 1]}),
        ((1, 128, 14, 14), (128, 64, 3, 3), {"group": 2}),
        ((1, 64, 20, 20), (64, 64, 3, 3), {"constant": False}),
        ((1, 64, 20, 20), (64, 64, 3, 5), {}),
        ((1, 32, 20, 20), (64, 32, 3, 3), {}),
        ((1, 64, 6, 6), (64, 64, 3, 3), {}),
        ((1, 512, 4, 4), (256, 256, 3, 3), {"group": 2}),
        ((1, 256, 4, 4), (256, 256, 3, 3), {"constant": False}),
    ],
)
def test_near_misses_stay_convolutions(x, kernel, options):
    assert "conv" in ops(agree(*conv(x, kernel, **options), target="cpu"))


@pytest.mark.parametrize(
    ("x", "kernel", "options"),
    [
        ((1, 256, 7, 7), (256, 256, 3, 3), {"pads": [1] * 4}),
        ((4, 256, 7, 7), (256, 256, 3, 3), {"pads": [1] * 4, "bias": False}),
        (
            (1, 256, 10, 9),
            (256, 256, 3, 3),
            {"strides": [2, 1], "dilations": [1, 2], "pads": [0, 1, 1, 0]},
        ),
        ((1, 1024, 6, 6), (512, 1024, 1, 1), {"strides": [2, 2]}),
        ((2, 512, 20), (512, 512, 2), {}),
    ],
)
def test_a_large_kernel_over_few_positions_is_streamed(x, kernel, options):
    program = agree(*conv(x, kernel, **options), target="cpu")
    assert "streamed_conv" in ops(program)
    assert faults(program) == []


def test_batch_sizes_share_the_transformed_kernel():
    model, _ = conv((1, 32, 14, 14), (32, 32, 3, 3), pads=[1] * 4)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    loaded = jaxgraph.load(model)
    one, many = (
        loaded.compile(dims={"batch": n}, target="cpu")._runner.first.executable for n in (1, 16)
    )
    assert one.weights == many.weights


@pytest.mark.parametrize(
    "shapes", [((1, 32, 14, 14), (32, 32, 3, 3)), ((1, 256, 4, 4), (256, 256, 3, 3))]
)
def test_gradients_are_those_of_the_convolution(shapes):
    model, feed = conv(*shapes)

    def gradient(**options):
        fn, params = jaxgraph.load(model).to_jax(target="cpu", **options)
        return jax.jit(jax.grad(lambda p: (fn(p, feed)["out0"] ** 2).sum()))(params)["in1"]

    assert_same(np.asarray(gradient()), np.asarray(gradient(optimize=False)))


TAPS, PATCHES, PLANES = "narrow_conv_by_taps", "patch_conv_as_dot", "volume_conv_by_planes"


@pytest.mark.parametrize(
    ("rule", "x", "kernel", "options"),
    [
        (TAPS, (2, 3, 70, 65), (32, 3, 3, 3), {"strides": [2, 2], "pads": [1, 0, 0, 2]}),
        (TAPS, (1, 1, 3000), (64, 1, 10), {"strides": [5], "bias": False}),
        (TAPS, (1, 24, 40, 40), (36, 4, 3, 2), {"group": 6, "dilations": [2, 3]}),
        (TAPS, (1, 12, 100, 100), (4, 3, 3, 3), {"group": 4, "pads": [1] * 4}),
        (TAPS, (1, 16, 50, 50), (96, 16, 1, 1), {"strides": [2, 1], "constant": False}),
        (TAPS, (1, 2, 12, 20, 20), (16, 2, 2, 3, 2), {}),
        (PATCHES, (2, 3, 131, 100), (256, 3, 8, 7), {"strides": [8, 7]}),
        (PATCHES, (1, 2, 4100), (256, 2, 32), {"strides": [32], "constant": False}),
        (PATCHES, (1, 3, 4, 64, 64), (256, 3, 2, 8, 8), {"strides": [2, 8, 8], "bias": False}),
        (PLANES, (2, 8, 6, 16, 16), (32, 8, 3, 3, 3), {"pads": [1, 1, 0, 2, 1, 1]}),
        (PLANES, (1, 8, 13, 20, 20), (32, 8, 2, 1, 3), {"strides": [2, 1, 1], "constant": False}),
        (PLANES, (1, 32, 9, 14, 14), (64, 32, 3, 3, 3), {"dilations": [2, 1, 1]}),
    ],
)
def test_convolutions_that_ynnpack_would_not_run_well(rule, x, kernel, options):
    program = agree(*conv(x, kernel, **options), target="cpu")
    assert rule in fired(program.graph) and faults(program) == []


def test_an_infinity_stays_in_its_group_and_its_windows():
    model, feed = conv((1, 32, 40, 40), (32, 4, 3, 3), group=8)
    feed["in0"][0, 5, 7, 9] = np.inf
    program = jaxgraph.load(model).compile(feed, target="cpu")
    is_reached = np.zeros((1, 32, 38, 38), bool)
    is_reached[0, 4:8, 5:8, 7:10] = True
    assert TAPS in fired(program.graph)
    np.testing.assert_array_equal(~np.isfinite(program.run(feed)["out0"]), is_reached)


def test_a_sum_of_slices_is_stored_before_it_is_turned_back():
    program = agree(*conv((1, 96, 14, 14), (96, 1, 7, 7), group=96, pads=[3] * 4), target="cpu")
    assert ops(program) == ["transpose", "conv_by_taps", "stored", "transpose"]
