"""`dump`, `verify` and `compare` on real models."""

import itertools
import math

import onnx
import pytest

import jaxgraph
from benchmarks import quantization_errors, zoo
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


@pytest.mark.parametrize("name", ["minilm"])
def test_a_model_from_memory_is_compared_with_onnx_runtime(name):
    model = jaxgraph.load(onnx.load(zoo.path(name)))
    assert model.verify(zoo.inputs(name, 1, 16), reference="onnxruntime").ok


def test_the_stock_int4_decoder_passes():
    feed = zoo.inputs("smollm2-int4", tokens=8)
    result = jaxgraph.load(zoo.path("smollm2-int4")).verify(feed, reference="onnxruntime")
    assert result.ok, str(result)


def test_an_atan2_of_noise_is_ill_conditioned():
    result = jaxgraph.load(zoo.path("kokoro")).verify(zoo.inputs("kokoro", tokens=12))
    node = "/decoder/decoder/generator/Div"
    assert (result.culprit, result.first_divergence) == ("conditioning", node), str(result)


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


@pytest.mark.parametrize("name", ["minilm"])
def test_compare_finds_one_spoiled_weight(name):
    spoiled, victim = onnx.load(zoo.path(name)), "/encoder/layer.3/output/dense/MatMul"
    (node,) = (each for each in spoiled.graph.node if each.name == victim)
    (weight,) = (each for each in spoiled.graph.initializer if each.name == node.input[1])
    array = onnx.numpy_helper.to_array(weight).copy()
    array[5, 7] += 1
    weight.CopyFrom(onnx.numpy_helper.from_array(array, weight.name))
    result = jaxgraph.compare(zoo.path(name), spoiled, zoo.inputs(name, 1, 16))
    assert result.first_divergence == victim
    assert [id for id, error in result.by_node.items() if error] == [victim]


@pytest.mark.parametrize("original", quantization_errors.QUANTIZED)
def test_compare_ranks_the_nodes_that_quantization_hurts(original):
    whole, worst, drawn = quantization_errors.errors(original, draws=3)
    assert worst < min(whole, *drawn)
