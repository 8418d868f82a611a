"""Greedy decoding and beam search give the ids of `transformers`: ragged, in two turns, forked."""

import itertools

import numpy as np
import pytest

import jaxgraph
from benchmarks import zoo
from tests.generation import cases
from tests.graphs import compilations

GREEDY, BEAMS = ["greedy", "greedy to an end"], ["beams", "beams to an end"]
TINY = [*itertools.product(["llama", "whisper"], GREEDY + BEAMS), *(("bloom", x) for x in GREEDY)]


def assert_as_recorded(decoder, record, inputs=None):
    (first, second), settings = record["turns"], record["settings"]
    assert decoder.generate(first, **settings, inputs=inputs) == record["replies"][0]
    fork = decoder.fork()
    assert decoder.generate(second, **settings) == record["replies"][1]
    steps = list(fork.stream(second, **settings))
    assert len(steps) == max(map(len, record["replies"][1]))
    rows = zip(zip(*steps, strict=True), record["replies"][1], strict=True)
    assert all(list(row) == reply + [None] * (len(row) - len(reply)) for row, reply in rows)


@pytest.mark.parametrize(("name", "case"), TINY)
def test_a_tiny_export(name, case):
    inputs = {"encoder_hidden_states": cases.encoder_states()} if name == "whisper" else None
    assert_as_recorded(cases.model(name).with_state(), cases.recorded(f"tiny-{name}", case), inputs)


def test_new_encoder_states_replace_the_held_keys():
    record, states = cases.recorded("tiny-whisper", "greedy"), cases.encoder_states()
    prompts, decoder = record["turns"][0], cases.model("whisper").with_state()
    longer = [[*row, reply[0]] for row, reply in zip(prompts, record["replies"][0], strict=True)]
    decoder.generate(longer, max_new_tokens=1, inputs={"encoder_hidden_states": states[::-1]})
    decoder.rewind(1)
    rest = [row[1:] for row in longer]
    replies = decoder.generate(rest, max_new_tokens=9, inputs={"encoder_hidden_states": states})
    assert replies == [reply[1:] for reply in record["replies"][0]]


def test_beams_over_group_query_attention_find_the_best_pair():
    """Each of the two first ids with the best continuation is tried."""

    def log_probabilities(row):
        logits = cases.reference("built")(row).astype(float)
        return logits - np.logaddexp.reduce(logits)

    def best(row):
        first = log_probabilities(row)
        totals = {
            int(id): first[id] + log_probabilities([*row, id]) for id in np.argsort(-first)[:2]
        }
        id = max(totals, key=lambda id: totals[id].max())
        return [id, int(totals[id].argmax())]

    prompts, decoder = [[5, 6, 7, 8, 11], [4], [20, 23]], cases.model("built").with_state()
    replies = decoder.generate(prompts, max_new_tokens=2, num_beams=2)
    assert replies == list(map(best, prompts)) != cases.greedy("built", prompts, 2)
    expected = cases.greedy("built", cases.joined(prompts, replies, prompts), 3)
    assert decoder.generate(prompts, max_new_tokens=3) == expected


@pytest.mark.models
@pytest.mark.parametrize("name", ["smollm2-optimum", "smollm2-fp32"])
def test_smollm2(name):
    model = jaxgraph.load(zoo.path(name))
    for case in ("greedy", "beams"):
        assert_as_recorded(model.with_state(), cases.recorded("smollm2", case))


@pytest.mark.models
def test_whisper():
    features = np.load(cases.FOLDER / "speech.npz")["features"]
    encoder = jaxgraph.load(zoo.path("whisper").with_name("encoder_model.onnx"))
    inputs = {
        "encoder_hidden_states": encoder.run({"input_features": features})["last_hidden_state"]
    }
    decoder = jaxgraph.load(zoo.path("whisper")).with_state()
    for record in (cases.recorded("whisper", case) for case in ("greedy", "beams")):
        decoder.reset()
        replies = decoder.generate(*record["turns"], **record["settings"], inputs=inputs)
        assert [replies] == record["replies"]
    with compilations() as seen, pytest.raises(jaxgraph.Error, match="limit of 448 positions"):
        decoder.generate([[1], [1]], max_new_tokens=448)
    assert not seen
