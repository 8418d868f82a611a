import logging
import os
import subprocess
import sys

import pytest

import jaxgraph
from tests.provenance.networks import demo, staged
from tests.support import floats, parse


def test_a_model_that_xla_runs_whole():
    model = parse(
        "g (float[N,8] x) => (float[N,4] y) { a = MatMul(x, w) b = Relu(a) y = Sin(b) }",
        w=floats(8, 4),
    )
    diagnosis = jaxgraph.load(model).diagnose()
    assert (diagnosis.xla_fraction, diagnosis.xla_flop_fraction, diagnosis.error) == (1, 1, None)
    assert (diagnosis.assumed, diagnosis.weight_bytes) == (("N",), 8 * 4 * 4)
    (stage,) = jaxgraph.load(model).diagnose(dims={"N": 10}).stages
    assert (stage.inputs, stage.outputs) == ({"x": "f32[10,8]"}, {"y": "f32[10,4]"})
    assert (stage.values, stage.operations) == (3, {"matmul": 1, "relu": 1, "sin": 1})
    assert 160 <= stage.buffer_bytes < stage.intermediate_bytes == 3 * 160
    assert list(stage.compile_seconds) == ["import", "rewrite", "lower", "compile"]
    assert stage.run_seconds > 0


def test_host_nodes_have_a_reason_and_a_share_of_the_flops():
    model = parse(
        """<ir_version: 10, opset_import: ["" : 17, "ai.onnx.ml" : 3]>
        g (int64[2,8] x) => (y) {
          a = MatMul(x, w)
          [name] y = ai.onnx.ml.CategoryMapper<cats_int64s = [0], cats_strings = ["a"]>(a) }""",
        w=floats(8, 4).astype("int64"),
    )
    diagnosis = jaxgraph.load(model).diagnose()
    assert [(node.id, node.place) for node in diagnosis.outside] == [("name", "host")]
    assert diagnosis.xla_fraction == 0.5
    assert diagnosis.xla_flop_fraction == pytest.approx(128 / (128 + 8))


def test_a_model_that_cannot_run():
    model = parse(
        """<ir_version: 10, opset_import: ["" : 17, "acme" : 2]>
        g (float[2] x) => (float[2] y) { a = Relu(x)  [odd] y = acme.Odd(a) }"""
    )
    diagnosis = jaxgraph.load(model).diagnose()
    assert (diagnosis.xla_fraction, diagnosis.xla_flop_fraction) == (0.5, None)
    assert "odd (Odd), unsupported" in str(diagnosis)
    assert "acme opset 2" in diagnosis.error
    with pytest.raises(jaxgraph.Error, match="no input 'z'"):
        jaxgraph.load(model).diagnose({"z": floats(2)})


def test_stages_say_why_they_end():
    model, feed = staged()
    stages = jaxgraph.load(model).diagnose(feed).stages
    assert [stage.waiting for stage in stages] == [("reshape",), ()]


def test_a_rule_that_declined_says_why():
    model = parse(
        "g (float[3] x) => (float[2,3] y) <float[2,1] one = {1, 1}> {"
        " k = Constant<value = float[2,1] {1, 1}>()  [tile] y = Mul(x, k) }"
    )
    (decline,) = jaxgraph.load(model).diagnose().declines
    assert (decline.rule, decline.ids) == ("neutral_operand", ("tile",))
    assert "broadcasts" in decline.reason


def test_the_same_events_are_logged(caplog):
    model, feed = demo()
    with caplog.at_level(logging.INFO, "jaxgraph.diagnose"):
        jaxgraph.load(model).run(feed)
    for event in ("inputs: image", "weights: ", "buffers: ", "compile time: ", "run time: "):
        assert event in caplog.text


def test_the_environment_turns_the_log_on():
    command, environment = [sys.executable, "-m", "jaxgraph", "demo"], dict(os.environ)
    result = subprocess.run(
        command, env={**environment, "JAXGRAPH_LOG": "diagnose"}, capture_output=True, text=True
    )
    assert "jaxgraph.diagnose: " in result.stderr
    assert "jaxgraph.diagnose" not in result.stdout
