"""What generation compiles, what a prefill computes, and what the host does between steps."""

import itertools
from unittest import mock

import jax
import numpy as np
import pytest
from jaxlib.xla_client import ArrayImpl

import jaxgraph
from jaxgraph.serving.run import Run
from tests.generation import cases
from tests.generation.bigrams import COUNTING, bigram
from tests.graphs import compilations
from tests.state import decoders


@pytest.mark.parametrize("name", cases.SEEDED)
def test_a_later_turn_compiles_nothing(name):
    decoder, rows = jaxgraph.load(cases.SEEDED[name](layers=2)).with_state(), [[1, 2, 3]]
    rows = cases.joined(rows, decoder.generate(rows, max_new_tokens=2))
    for prompt, count in [([4], 1), (list(range(30)), 4), ([5, 6], 3)]:
        rows = cases.joined(rows, [prompt])
        expected = cases.greedy(name, rows, count + 2)[0]
        with compilations() as seen:
            reply = decoder.generate(
                [prompt], max_new_tokens=count + 2, eos_token_id=expected[count]
            )
        assert not seen
        assert reply == [expected[: expected.index(expected[count]) + 1]]
        rows = cases.joined(rows, reply)


def test_nothing_compiles_after_warm_up():
    model = jaxgraph.load(decoders.spelled_out(layers=1))
    model.with_state().warm_up(batch_size=2, max_length=30)
    with compilations() as seen:
        for length in (1, 2, 17, 24):
            decoder = model.with_state()
            decoder.generate([[1] * length, [3]], max_new_tokens=2, temperature=0.5, top_p=0.9)
            decoder.rewind(length)
            decoder.generate([[2], [2] * 4], max_new_tokens=2, repetition_penalty=1.1)
    assert not seen


@pytest.mark.parametrize("name", cases.SEEDED)
def test_a_prefill_computes_the_last_logits_alone(name):
    decoder = cases.model(name).with_state()
    decoder.generate([[1] * 10], max_new_tokens=1)
    graph = decoder._shown().first.imported.graph
    results = [x for node in graph if not node.is_constant for x in node.outputs]
    logits = [x.shape for x in results if x.shape[-1:] == (decoders.WORDS,)]
    assert logits and all(shape[-2] == 1 or len(shape) == 2 for shape in logits)


@pytest.mark.parametrize("settings", [{}, {"temperature": 1}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("name", cases.SEEDED)
def test_each_step_is_launched_before_the_host_reads_its_ids(name, settings):
    """Also in a batch that is padded to its bucket."""
    model, prompts, events = cases.model(name), [[1, 2], [3, 4], [5, 6]], []
    model.with_state().generate(prompts, max_new_tokens=4, **settings)

    def noting(owner, name, event):
        original = getattr(owner, name)

        def noted(first, *others, **keywords):
            if event == "launch" or isinstance(first, jax.Array):
                assert decoders.WORDS not in getattr(first, "shape", ())  # no logits
                events.append(event)
            return original(first, *others, **keywords)

        return mock.patch.object(owner, name, noted)

    with (
        noting(Run, "_launch", "launch"),
        noting(np, "asarray", "wait"),
        noting(np, "array", "wait"),
        noting(ArrayImpl, "block_until_ready", "wait"),
    ):
        model.with_state().generate(prompts, max_new_tokens=4, **settings)
    assert events[:2] == ["launch", "launch"]
    assert [event for event, _ in itertools.groupby(events)] == ["launch", "wait"] * 3


def test_the_users_jax_settings_do_not_matter():
    decoder = jaxgraph.load(bigram(COUNTING * 50)).with_state()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.disable_jit():
        sampled = decoder.generate(np.array([[0], [3]]), max_new_tokens=2, temperature=1, top_p=0.5)
        searched = decoder.generate([[0], [3]], max_new_tokens=2, num_beams=2)
    assert sampled == searched == [[1, 2], [4, 0]]
