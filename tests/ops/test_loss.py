import numpy as np
import pytest

import jaxgraph
from tests.support import check_op, floats, ints, one_node

LABELS = np.array([[0, 3], [-100, 1], [3, 2]], np.int64)


@pytest.mark.parametrize(
    ("reduction", "weights"), [("none", None), ("sum", None), ("mean", abs(floats(4)))]
)
@pytest.mark.parametrize(
    ("op_type", "opset"), [("NegativeLogLikelihoodLoss", 12), ("SoftmaxCrossEntropyLoss", 13)]
)
def test_losses(op_type, opset, weights, reduction):
    node = {"opset": opset, "reduction": reduction, "ignore_index": -100}
    check_op(op_type, floats(3, 4, 2), LABELS, weights, **node)


def test_a_label_out_of_range_gives_nan():
    model, feed = one_node("NegativeLogLikelihoodLoss", floats(2, 4), ints(1, 4))
    assert np.isnan(jaxgraph.load(model).compile()(feed)["out0"])


@pytest.mark.parametrize(
    ("labels", "reduction", "complaint"), [(ints(1), "sum", "labels"), (ints(1, 2), "max", "max")]
)
def test_refusals(labels, reduction, complaint):
    model, feed = one_node("SoftmaxCrossEntropyLoss", floats(2, 4), labels, reduction=reduction)
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(model).run(feed)
