"""`precision="highest"` keeps the model's results on the values at which a rule would not."""

import numpy as np
import pytest

from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine.rules import RuleContext
from tests.graphs import declined, imported
from tests.rewrites.spelled import only, run
from tests.rewrites.test_attention_rules import ATTENTION, CONSTANTS, FEED, FORMS, GUARD
from tests.support import floats, one_node, ops


def highest(nodes, feed, constants):
    return run(nodes, feed, constants, precision="highest")


@pytest.mark.parametrize("form", ["divided", "where", "causal and padded", "padded and causal"])
def test_plain_attention_is_still_recognized(form):
    assert "attention" in ops(highest(ATTENTION | FORMS[form], FEED, CONSTANTS))


@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
@pytest.mark.parametrize("operand", ["q", "k", "v", "mask"])
def test_a_guard_stays(operand, spoilt):
    feed = FEED | {operand: FEED[operand].copy()}
    feed[operand][0, 0, 0, 0] = spoilt
    program = highest(ATTENTION | GUARD, feed, CONSTANTS)
    assert "keeps the guard" in declined(program.graph)["recognize_attention"]


def test_masks_that_cancel_still_absorb_the_scores():
    nodes = ATTENTION | {"up": "Add(scaled, mask)", "scores": "Add(up, down)"}
    huge = np.full_like(FEED["mask"], 1e9)
    program = highest(nodes, FEED | {"mask": huge, "down": -huge}, CONSTANTS)
    assert "one by one" in declined(program.graph)["recognize_attention"]


def test_scales_stay_before_a_product_that_would_overflow_without_them():
    feed = FEED | {name: FEED[name] * np.float32(1e20) for name in "qk"}
    program = highest(ATTENTION | FORMS["scaled operands"], feed, {"c": 1e-3})
    assert only(program, "attention").attrs["scale"] == 1


def test_a_variance_from_the_mean_square_overflows_as_in_the_model():
    nodes = {
        "mean": "ReduceMean<axes = [1]>(x)",
        "squares": "Mul(x, x)",
        "power": "ReduceMean<axes = [1]>(squares)",
        "offset": "Mul(mean, mean)",
        "variance": "Sub(power, offset)",
        "padded": "Add(variance, epsilon)",
        "deviation": "Sqrt(padded)",
        "centred": "Sub(x, mean)",
        "y": "Div(centred, deviation)",
    }
    x = floats(2, 4)
    assert ops(run(nodes, {"x": x}, {"epsilon": 1e-5})) == ["layer_norm"]
    x[0] = 2.0**70
    assert np.isnan(highest(nodes, {"x": x}, {"epsilon": 1e-5}).run({"x": x})["y"][0]).all()


@pytest.mark.parametrize(("precision", "is_tried"), [(None, True), ("highest", False)])
def test_a_half_models_attention_is_not_cudnns(precision, is_tried):
    """Where the rule is tried, it declines for want of a GPU."""
    q = floats(1, 2, 4, 8, dtype=np.float16)
    graph = imported(*one_node("Attention", q, q, q, floats(4, 4) > 0, opset=23))
    pipeline.optimize(graph, RuleContext("gpu", precision))
    assert ("attention_to_cudnn" in declined(graph)) == is_tried
