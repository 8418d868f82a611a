import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import jaxgraph
from tests.support import assert_same, floats, one_node

DOMAIN = "ai.onnx.preview.training"


@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize(
    ("op_type", "states", "attributes"),
    [
        ("Adagrad", 1, {"decay_factor": 0.2, "epsilon": 0.01}),
        ("Adam", 2, {"alpha": 0.8, "beta": 0.9, "norm_coefficient_post": 0.1}),
        ("Momentum", 1, {"alpha": 0.8, "beta": 0.5, "mode": "standard"}),
        ("Momentum", 1, {"alpha": 0.8, "beta": 0.5, "mode": "nesterov"}),
    ],
)
def test_agrees_with_the_reference(op_type, states, attributes, step):
    """ONNX Runtime has these ops only in its training build."""
    tensors = [abs(floats(3, seed=seed)) for seed in range(2 + states)]
    node = {"domain": DOMAIN, "outputs": 1 + states, "norm_coefficient": 0.1, **attributes}
    model, feed = one_node(op_type, np.float32(0.1), np.int64(step), *tensors, **node)
    expected = [each.astype(np.float32) for each in ReferenceEvaluator(model).run(None, feed)]
    assert_same(list(jaxgraph.load(model).run(feed, strict=True).values()), expected)


def test_a_missing_state_is_refused():
    model, feed = one_node("Adam", np.float32(0.1), np.int64(0), *[floats(3)] * 3, domain=DOMAIN)
    with pytest.raises(jaxgraph.Error, match="4 inputs for each"):
        jaxgraph.load(model).run(feed)
