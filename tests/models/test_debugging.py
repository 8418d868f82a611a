"""`dump` and `verify` on real models."""

import itertools
import math

import onnx
import pytest

import jaxgraph
from benchmarks import zoo
from jaxgraph.rewrites import Op, rule

pytestmark = pytest.mark.models

PLAIN = ["minilm", "bert", "bert-dynamo", "distilgpt2", "resnet50"]
OTHERS = ["minilm-quantized", "resnet50-qdq", "minilm-ort", "minilm-ort-fp16"]
# Piper in bfloat16 is a true mismatch: a duration rounds the other way, which shortens the audio.
CLEAN = [*itertools.product(PLAIN + OTHERS, [None, "bfloat16"]), ("piper", None)]


@pytest.mark.parametrize(("name", "precision"), CLEAN)
def test_no_false_alarm(name, precision):
    result = jaxgraph.load(zoo.path(name)).verify(zoo.inputs(name, 2, 16), precision=precision)
    assert result.ok and result.reference == "ONNX Runtime", str(result)


@pytest.mark.parametrize("name", ["distilgpt2"])
def test_a_dump_takes_masks_for_what_they_are(name):
    feed = zoo.inputs(name, 2, 16)
    dump = jaxgraph.load(zoo.path(name)).compile(feed).dump(feed)
    assert (dump.first_nan, dump.first_inf, dump.notes) == (None, None, ())


@pytest.mark.parametrize("name", ["bert"])
def test_a_wrong_rule_in_one_layer(name, tmp_path):
    nodes = onnx.load(zoo.path(name), load_external_data=False).graph.node
    victim = [node.name for node in nodes if node.op_type == "Softmax"][7]

    @rule(Op("softmax", "x"))
    def cooler_softmax(b, root, x, memo):
        if victim in root.symbols and not memo:
            memo["fired"] = True
            return b.softmax(b.mul(x, 1.002), **root.attrs)

    steps = []
    model, options = jaxgraph.load(zoo.path(name)), {"rules": [cooler_softmax]}
    result = model.verify(zoo.inputs(name, 1, 16), progress=steps.append, **options)
    assert (result.culprit, result.first_divergence) == ("cooler_softmax", victim), str(result)
    assert len(steps) <= math.log2(result.rewrite.total) + 5
    path = result.reproduce(tmp_path)
    assert [node.name for node in onnx.load(path).graph.node] == [victim]
    assert not jaxgraph.load(path).verify(reference=tmp_path / "test_data_set_0", **options).ok
