"""Real models against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import jaxgraph
from benchmarks import zoo
from tests.support import assert_same, oracle

pytestmark = pytest.mark.models

SIZES = [(1, 32), (3, 19)]  # batch, tokens
SEARCHED = {"Conv", "MatMul", "Gemm", "Relu", "Softmax", "Erf"}


def runs(name):
    """For each size, from one loaded model: the program, its outputs and the oracle's."""
    model = jaxgraph.load(zoo.path(name))
    for batch, tokens in SIZES:
        feed = zoo.inputs(name, batch, tokens)
        program = model.compile(feed, precision="highest", strict=True)
        yield program, program.run(feed), oracle(zoo.path(name), feed)


def nodes(name):
    return onnx.load(zoo.path(name), load_external_data=False).graph.node


def lowest_cosine(actual, expected):
    """The least cosine similarity of the vectors along the last axis of the one output."""
    (a,), (b,) = actual.values(), expected.values()
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    return ((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)).min()


@pytest.mark.parametrize("name", ["minilm", *zoo.EXPORTED])
def test_agrees_and_keeps_its_names(name):
    names = [node.name for node in nodes(name) if node.op_type in SEARCHED]
    assert names and all(names)
    for program, actual, expected in runs(name):
        assert_same(actual, expected, 1e-4)
        for text in (str(program.graph), program.stablehlo()):
            assert [each for each in names if each not in text] == []


# The output is a layer norm's, so float16 has rounded terms of about one, however small it is.
@pytest.mark.parametrize(
    ("name", "tolerance", "terms"), [("minilm-ort", 1e-4, None), ("minilm-ort-fp16", 1e-2, 1)]
)
def test_fused(name, tolerance, terms):
    fused = {node.op_type for node in nodes(name) if node.domain == "com.microsoft"}
    assert fused >= {"Attention", "EmbedLayerNormalization", "SkipLayerNormalization"}
    for _, actual, expected in runs(name):
        assert_same(actual, expected, tolerance, terms)


@pytest.mark.parametrize("name", ["minilm-quantized", "resnet50-qdq"])
def test_quantized(name):
    # A value that rounds the other way moves by a whole step, so only the direction can agree.
    for _, actual, expected in runs(name):
        assert lowest_cosine(actual, expected) >= 0.99


def greedy_tokens(run, count):
    tokens = [464, 3139, 286, 4881, 318]  # "The capital of France is"
    cache = {name: np.zeros((1, 12, 0, 64), np.float32) for name in zoo.CACHE}
    seen, prompt = 0, len(tokens)
    for _ in range(count):
        feed = {
            "input_ids": np.array([tokens[seen:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens))[None],
        }
        outputs = run(feed | cache)
        cache = {past: outputs[present] for past, present in zoo.CACHE.items()}
        seen = len(tokens)
        tokens.append(int(outputs["logits"][0, -1].argmax()))
    return tokens[prompt:]


@pytest.mark.parametrize("name", ["distilgpt2-cache"])
def test_generates_the_same_tokens(name):
    model = jaxgraph.load(zoo.path(name))
    actual = greedy_tokens(lambda feed: model.run(feed, precision="highest", strict=True), 20)
    assert actual == greedy_tokens(lambda feed: oracle(zoo.path(name), feed), 20)


@pytest.mark.parametrize("name", ["piper"])
def test_speech(name):
    # The oracle's own waveform moves by 2e-4 when the embedding moves to the next float32.
    # A quiet sample is where waves cancel, so its terms are of the amplitude, which a tanh bounds.
    for _, actual, expected in runs(name):
        assert_same(actual, expected, 1e-3, terms=1)
