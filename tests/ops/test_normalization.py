import numpy as np
import pytest

import jaxgraph
from jaxgraph.ops.normalization import group_norm
from tests.support import Fixed, agree, assert_same, check_op, floats, one_node, ops, oracle

TYPES = [(np.float16, 2e-3), (np.float32, 1e-5), (np.float64, 1e-6)]


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
def test_layer_norms(dtype, tolerance):
    x = 100 * floats(2, 3, 4, dtype=dtype)  # its squares overflow float16
    scale, bias = (floats(*x.shape[1:], dtype=dtype, seed=seed) for seed in (1, 2))
    check_op("LayerNormalization", x, scale, bias, axis=-2, outputs=3, tolerance=tolerance)
    program = check_op("RMSNormalization", x, scale, axis=-2, opset=23, tolerance=tolerance)
    assert ops(program) == ["rms_norm"]


def test_simplified_layer_norm():
    check_op("SimplifiedLayerNormalization", floats(2, 3, 4), floats(4), outputs=2, epsilon=0.1)


@pytest.mark.parametrize("types", [(np.float16, np.float32), (np.float32, np.float16)])
def test_rms_norm_has_the_type_of_its_scale(types):
    x, scale = floats(2, 4, dtype=types[0]), floats(4, dtype=types[1])
    model, feed = one_node("RMSNormalization", x, scale, opset=23)
    expected = oracle(*one_node("RMSNormalization", x.astype("f"), scale.astype("f"), opset=23))
    assert_same(jaxgraph.load(model).run(feed)["out0"], expected["out0"].astype(scale.dtype), 1e-3)


def statistics(*shape, dtype=np.float32):
    return [Fixed(abs(floats(*shape, dtype=dtype, seed=seed))) for seed in range(4)]


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize(("opset", "shape"), [(7, (2, 3)), (9, (2, 3, 4)), (15, (2, 3, 2, 2, 4))])
def test_batch_norm(dtype, tolerance, opset, shape):
    operands = floats(*shape, dtype=dtype), *statistics(3, dtype=dtype)
    agree(*one_node("BatchNormalization", *operands, opset=opset), tolerance, optimize=opset > 7)


def test_batch_norm_for_each_position():
    check_op("BatchNormalization", floats(2, 3, 4), *statistics(3, 4), opset=7, spatial=0)


def test_batch_norm_in_training():
    operands = floats(2, 3, 4), *(each.array for each in statistics(3))
    check_op("BatchNormalization", *operands, opset=15, training_mode=1, momentum=0.7, outputs=3)


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES[:2])
@pytest.mark.parametrize("shape", [(2, 6, 5), (2, 6, 2, 3, 4)])
def test_group_norms(dtype, tolerance, shape):
    x, scale, bias = floats(*shape, dtype=dtype), floats(6, dtype=dtype), np.arange(6, dtype=dtype)
    check_op("InstanceNormalization", x, scale, bias, opset=7, tolerance=tolerance)
    node = {"num_groups": 2, "epsilon": 0.1, "tolerance": tolerance}
    assert ops(check_op("GroupNormalization", x, scale, bias, opset=21, **node)) == ["group_norm"]


def test_group_norm_18_has_a_scale_for_each_group():
    x, scale, bias = floats(2, 6, 5), floats(2), floats(2, seed=1)
    model, feed = one_node("GroupNormalization", x, Fixed(scale), bias, opset=18, num_groups=2)
    newer = one_node(
        "GroupNormalization", x, scale.repeat(3), bias.repeat(3), opset=21, num_groups=2
    )
    assert_same(jaxgraph.load(model).run(feed), oracle(*newer))


def test_group_norm_with_channels_last():
    x, scale, bias = floats(2, 6, 5), floats(6), floats(6, seed=1)
    expected = oracle(*one_node("GroupNormalization", x, scale, bias, opset=21, num_groups=3))
    actual = group_norm(x.mT, scale, bias, groups=3, epsilon=1e-5, channels_last=True)
    assert_same(np.asarray(actual).mT, expected["out0"])


@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization(p):
    x = floats(3, 4, 2)
    x[1] = 0
    check_op("LpNormalization", x, p=p, axis=1, opset=7)


@pytest.mark.parametrize(("opset", "axes"), [(9, None), (13, [1, -1])])
def test_mean_variance_normalization(opset, axes):
    check_op("MeanVarianceNormalization", floats(2, 3, 4, 5), opset=opset, axes=axes)


def test_lrn():
    check_op("LRN", floats(2, 7, 3, 2), size=5, alpha=0.5, beta=0.6, bias=2.0, opset=7)


def test_lrn_of_even_size_looks_further_ahead():
    x = floats(2, 3)
    model, feed = one_node("LRN", x, size=2, alpha=2.0, beta=1.0)
    squares = np.pad(x * x, [(0, 0), (0, 1)])
    assert_same(jaxgraph.load(model).run(feed)["out0"], x / (1 + squares[:, :3] + squares[:, 1:]))


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "complaint"),
    [
        ("LayerNormalization", [(4,), (2, 4)], {}, "must broadcast"),
        ("RMSNormalization", [(4,), (2, 4)], {}, "must broadcast"),
        ("GroupNormalization", [(1, 4), (4,), (4,)], {"num_groups": 3}, "3 groups"),
        ("GroupNormalization", [(1, 4), (2,), (2,)], {"num_groups": 2}, "needs 4 values"),
        ("InstanceNormalization", [(1, 4, 2), (1,), (4,)], {}, "each channel"),
        ("LpNormalization", [(4,)], {"p": 3}, "1 or 2"),
        ("LRN", [(1, 4)], {"size": 0}, "positive"),
    ],
)
def test_refusals(op_type, shapes, attributes, complaint):
    model, feed = one_node(op_type, *(floats(*shape) for shape in shapes), opset=23, **attributes)
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)
