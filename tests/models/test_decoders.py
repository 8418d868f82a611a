"""SmolLM2 and Whisper generate as in ONNX Runtime."""

import numpy as np
import pytest

import jaxgraph
from benchmarks import generation, zoo
from tests.graphs import programs
from tests.support import assert_same, floats, reference_session

pytestmark = pytest.mark.models
STEP = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": 40}
STEP |= {"total_sequence_length": 41, "kv_cache_dim": 64}


@pytest.mark.parametrize("name", ["smollm2-optimum", "smollm2-fp32", "whisper"])
def test_200_tokens(name):
    model = jaxgraph.load(path := zoo.path(name))
    context = {"encoder_hidden_states": floats(1, 1500, 384)} if name == "whisper" else {}
    ours = generation.Conversation(model.with_state(generation.STATE).run, model.inputs, context)
    theirs = generation.FeedingBack(reference_session(path), model.inputs, context)
    tokens = np.arange(1000, 1010)[None]
    with programs() as seen:
        for _ in range(200):
            expected = theirs.step(tokens)
            # A logit is a sum of terms as large as the largest.
            assert_same(ours.step(tokens), expected, 1e-4, terms=np.abs(expected).max())
            tokens = expected[:, -1:].argmax(-1)
    assert len(seen) == 4


@pytest.mark.gpu_compiler
def test_int4_weights_stay_small():
    path = zoo.path("smollm2-int4")
    size = sum(file.stat().st_size for file in path.parent.glob("model.onnx*"))
    decoder = jaxgraph.load(path).with_state(generation.STATE, dims=STEP, target="h100")
    assert sum(kernel.bytes for kernel in decoder.kernels()) < 130e6
    assert decoder._shown().first.report().weight_bytes < 2 * size


@pytest.mark.parametrize("name", ["smollm2-optimum", "smollm2-int4"])
def test_a_decoder_runs_on_made_up_inputs(name):
    diagnosis = jaxgraph.load(zoo.path(name)).diagnose()
    assert diagnosis.error is None
    assert diagnosis.assumed == ("batch_size", "sequence_length", "past_sequence_length")
