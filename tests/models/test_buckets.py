"""Real models whose inputs change size, through plain `model.run`."""

import numpy as np
import pytest

import jaxgraph
from benchmarks import zoo
from benchmarks.buckets import STREAMS
from tests.buckets.support import assert_same_bits, dimensions_of, poisoned
from tests.graphs import programs
from tests.support import assert_same, reference_session

pytestmark = pytest.mark.models

SMALL = "convnext deberta dinov2 llama mobilenetv2 roberta segformer swin t5 wav2vec2"


def served(name, sizes):
    """Each call's feed, outputs and expected outputs; and the model, and its compilations."""
    model, expected = jaxgraph.load(zoo.path(name)), reference_session(zoo.path(name))
    feeds = [zoo.inputs(name, *each) for each in dict.fromkeys(sizes)]
    with programs() as seen:
        outputs = list(map(model.run, feeds))
    with poisoned():
        for feed, each in zip(feeds, outputs, strict=True):
            assert_same_bits(model.run(feed), each)
    assert [each for each in dimensions_of(model) if each.reason] == []
    return model, len(seen), [(x, y, expected(x)) for x, y in zip(feeds, outputs, strict=True)]


@pytest.mark.parametrize(
    ("stream", "most"),
    [
        pytest.param("minilm", 12, marks=pytest.mark.minilm),
        *((name, 4) for name in ("bert", "distilgpt2", "mobilenetv2")),
        # Three buckets of the batch times two of the length, and the first call.
        *((name, 7) for name in ("bert-both", "distilgpt2-both")),
    ],
)
def test_a_stream(stream, most):
    _, count, calls = served(*STREAMS[stream])
    assert count <= most
    for _, actual, expected in calls:
        assert_same(actual, expected, 1e-4)


def test_the_quantized_stream_is_as_close_as_exact_programs():
    """In either, a sum in another order moves a value across a step, which the model amplifies."""

    def error(actual, expected):
        ((y, wanted),) = zip(actual.values(), expected.values(), strict=True)
        return np.linalg.norm(y - wanted) / np.linalg.norm(wanted)

    model, count, calls = served(*STREAMS["minilm-quantized"])
    assert count <= 12
    padded = [error(actual, expected) for _, actual, expected in calls[:24]]
    exact = [error(model.run(feed, buckets=False), expected) for feed, _, expected in calls[:24]]
    assert np.mean(padded) <= 1.5 * np.mean(exact) and max(padded) <= 1.5 * max(exact)


def test_piper():
    _, count, calls = served(*STREAMS["piper"])
    assert count <= 20
    for _, actual, expected in calls:
        (y,) = expected.values()
        assert_same(actual, expected, 1e-3, terms=np.abs(y).max())


@pytest.mark.parametrize("name", [*(f"small-{each}" for each in SMALL.split()), *zoo.SMALL_DYNAMO])
def test_an_architecture(name):
    _, count, calls = served(name, [(2, 70), (3, 73), (3, 74), (4, 75), (3, 80), (4, 83)])
    assert count <= 3
    for _, actual, expected in calls:
        assert_same(actual, expected, 1e-4)


def test_a_decoder_with_a_cache():
    _, count, calls = served("distilgpt2-cache", [(1, 1, past) for past in range(17, 24)])
    assert count == 2
    for _, actual, expected in calls:
        assert_same(actual, expected, 1e-4)
