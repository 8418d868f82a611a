"""Turns, forks, rewinds and broken-off streams, against ONNX Runtime without a cache."""

import itertools
from unittest import mock

import numpy as np
import pytest

import jaxgraph
from jaxgraph.serving.run import Run
from tests.generation import cases
from tests.generation.cases import greedy, joined
from tests.state import decoders
from tests.support import assert_same, reference_session

FIRST, SECOND = [[4], list(range(20)), [5, 6, 7]], [[1, 2, 3, 4], [9], [3, 3]]


@pytest.fixture(params=list(cases.SEEDED))
def name(request):
    return request.param


@pytest.fixture
def decoder(name):
    return cases.model(name).with_state()


def assert_goes_on(decoder, name, rows):
    prompts = SECOND[: len(rows)]
    assert decoder.generate(prompts, max_new_tokens=3) == greedy(name, joined(rows, prompts), 3)


def begun(decoder, prompts=FIRST, **settings):
    return joined(prompts, decoder.generate(prompts, max_new_tokens=5, **settings))


def test_rows_that_end_at_different_times(decoder, name):
    replies = greedy(name, FIRST, 5)
    eos = replies[1][1]
    replies = [row[: row.index(eos) + 1] if eos in row else row for row in replies]
    assert len(set(map(len, replies))) > 1
    assert begun(decoder, eos_token_id=eos) == joined(FIRST, replies)
    assert_goes_on(decoder, name, joined(FIRST, replies))


def test_a_ragged_prompt_of_several_chunks(decoder, name):
    prompts = [[7, 8], [i * 7 % 50 for i in range(57)], list(range(25))]
    assert decoder.generate(prompts, max_new_tokens=2) == greedy(name, prompts, 2)


def test_a_fork_is_independent(decoder, name):
    rows, fork = begun(decoder), decoder.fork()
    begun(decoder)
    assert_goes_on(fork, name, rows)


@pytest.mark.parametrize("chosen", [[2, 0, 0], [-1]])
def test_select(decoder, name, chosen):
    rows = begun(decoder)
    decoder.select(chosen)
    assert_goes_on(decoder, name, [rows[i] for i in chosen])


@pytest.mark.parametrize("length", [0, 1, 7, 25])
def test_rewind(decoder, name, length):
    rows = begun(decoder)
    decoder.rewind(length)
    assert_goes_on(decoder, name, [row[:length] for row in rows])


@pytest.mark.parametrize("count", [0, 1, 3])
def test_an_abandoned_stream(decoder, name, count):
    rows, stream = begun(decoder), decoder.stream(FIRST, max_new_tokens=9)
    steps = list(itertools.islice(stream, count))
    rows = joined(rows, FIRST, list(zip(*steps, strict=True))) if steps else rows
    assert_goes_on(decoder, name, rows)
    with pytest.raises(jaxgraph.Error, match="left behind"):
        next(stream)


def test_a_stream_goes_on_after_a_fork_and_a_look_at_the_state(decoder, name):
    stream, replies = decoder.stream(FIRST, max_new_tokens=3), greedy(name, FIRST, 3)
    first = next(stream)
    assert decoder.state["past.0.k"].shape[2] == 20
    assert_goes_on(decoder.fork(), name, joined(FIRST, [[id] for id in first]))
    assert [first, *stream] == np.transpose(replies).tolist()


def interrupted(launches, has_run):
    """Ctrl-C in a launch, before or after XLA has taken the cache's buffers."""
    launch, count = Run._launch, itertools.count()

    def failing(*arguments):
        if next(count) < launches:
            return launch(*arguments)
        if has_run:
            launch(*arguments)
        raise KeyboardInterrupt

    return mock.patch.object(Run, "_launch", failing)


@pytest.mark.parametrize("has_run", [False, True])
def test_an_interrupted_stream_keeps_the_ids_that_it_gave(decoder, name, has_run):
    rows, steps = begun(decoder), []
    with interrupted(3, has_run), pytest.raises(KeyboardInterrupt):
        steps.extend(decoder.stream(SECOND, max_new_tokens=9))
    assert steps
    assert_goes_on(decoder, name, joined(rows, SECOND, list(zip(*steps, strict=True))))


@pytest.mark.parametrize(("launches", "has_run"), [(0, True), (3, False), (3, True)])
def test_an_interrupted_generate_changes_nothing(decoder, name, launches, has_run):
    rows = begun(decoder)
    with interrupted(launches, has_run), pytest.raises(KeyboardInterrupt):
        decoder.generate(SECOND, max_new_tokens=9)
    assert_goes_on(decoder, name, rows)


def test_the_state_is_the_cache_of_all_ids_but_the_last(decoder, name):
    assert decoder.state == {}
    (row,) = begun(decoder, FIRST[2:])
    proto = cases.SEEDED[name](layers=2)
    prompt, step = decoders.steps(proto, np.ones((1, len(row) - 1)), [1])
    empty = {key: x for key, x in decoders.empty_cache(1).items() if not key.startswith("past.2")}
    peer = decoders.FeedingBack(reference_session(proto), empty)
    peer(prompt | {"input_ids": np.array([row[:-1]])})
    assert_same({key: np.asarray(x) for key, x in decoder.state.items()}, peer.cache, 1e-4)
    assert_same(decoder.run(step), peer(step), 1e-4)
    assert_goes_on(decoder, name, [[*row[:-1], *step["input_ids"][0]]])


@pytest.mark.parametrize("side", ["left", "right"])
def test_generate_goes_on_from_run(side):
    """optimum's files take padding on either side, and GroupQueryAttention on the right."""
    mask = np.array([[1, 1, 1, 1], [1, 0, 0, 0], [1, 1, 1, 0]])[:, :: -1 if side == "left" else 1]
    for name in cases.SEEDED if side == "right" else ["spelled_out"]:
        decoder, rows = cases.model(name).with_state(), [[], [], []]
        for feed in decoders.steps(cases.SEEDED[name](layers=2), mask, [1]):
            decoder.run(feed)
            ids = feed["input_ids"]
            rows = joined(rows, map(np.extract, feed["attention_mask"][:, -ids.shape[1] :], ids))
        decoder.select([2, 1, 0])
        assert_goes_on(decoder, name, rows[::-1])


def test_run_goes_on_after_select_and_rewind(decoder, name):
    proto = cases.SEEDED[name](layers=2)
    prompt, step = decoders.steps(proto, np.ones((3, 6)), [1])
    decoder.run(prompt)
    decoder.select([2, 0])
    decoder.rewind(4)
    assert decoder.state["past.1.v"].shape == (2, decoders.GROUPS, 4, decoders.SIZE)
    _, step = decoders.steps(proto, np.ones((2, 4)), [1])
    rows = joined(prompt["input_ids"][[2, 0], :4], step["input_ids"])
    expected = np.stack(list(map(cases.reference(name), rows)))
    assert_same(decoder.run(step)["logits"][:, 0], expected, 1e-4)


def test_generate_goes_on_from_a_cache_that_run_was_given():
    source, decoder = (cases.model("built").with_state() for _ in range(2))
    rows = [row[:6] for row in begun(source, [[1, 2], [3, 4], [5, 6]])]
    step = {"input_ids": [[7]] * 3, "attention_mask": np.ones((3, 7), int)}
    decoder.run(step | source.state)
    with pytest.raises(jaxgraph.Error, match="given only the keys and values"):
        decoder.generate(SECOND, max_new_tokens=1)
    expected = greedy("built", joined(rows, [[7, 8]] * 3), 3)
    assert decoder.generate([[8]] * 3, max_new_tokens=3) == expected
