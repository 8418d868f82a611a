"""Decoders, with the state held and with the cache fed back by the caller."""

import functools
import re

import numpy as np
import pytest

import jaxgraph
from tests.buckets.support import poisoned
from tests.graphs import compilations
from tests.provenance.audit import kernel_texts
from tests.state import decoders
from tests.state.decoders import STATE, FeedingBack, empty_cache, steps
from tests.support import assert_same, floats, reference_session

KINDS = ["spelled_out", "built"]
both_kinds = pytest.mark.parametrize("kind", KINDS)


@functools.cache
def loaded(kind):
    proto = getattr(decoders, kind)()
    return proto, jaxgraph.load(proto), reference_session(proto)


def follow(kind, run, mask, counts):
    proto, _, reference = loaded(kind)
    expected = FeedingBack(reference, empty_cache(len(mask)))
    for i, feed in enumerate(steps(proto, mask, counts)):
        with poisoned():
            logits = run(feed)["logits"]
        rows = np.array(mask, bool) if i == 0 else slice(None)  # a pad's logits are anything
        assert_same(logits[rows], expected(feed)["logits"][rows])


@both_kinds
@pytest.mark.parametrize("is_held", [True, False])
def test_200_tokens_take_four_compilations(kind, is_held):
    model = jaxgraph.load(loaded(kind)[0])
    run = model.with_state(STATE).run if is_held else FeedingBack(model.run, empty_cache(1))
    with compilations() as seen:
        follow(kind, run, np.ones((1, 5)), [1] * 200)
    moves = seen.count("jit(move_state)")  # a few lines of HLO each, from 64 rows to 128 and 256
    assert (len(seen) - moves, moves) == (4, 2 * is_held)


@pytest.mark.parametrize(
    ("kind", "mask"),
    [
        ("spelled_out", [[0, 0, 1, 1], [1, 1, 1, 1], [0, 1, 1, 1]]),
        ("built", [[1, 1, 0, 0], [1] * 4]),
    ],
)
def test_a_padded_batch(kind, mask):
    follow(kind, loaded(kind)[1].with_state(STATE).run, mask, [1] * 3)


@both_kinds
def test_more_prompts_up_to_the_end_of_a_bucket(kind):
    follow(kind, loaded(kind)[1].with_state(STATE).run, np.ones((1, 51)), [7, 3, 3])


@both_kinds
def test_conversations_share_programs_and_nothing_else(kind):
    proto, model, _ = loaded(kind)
    first, second = model.with_state(STATE), model.with_state(STATE)
    feeds = list(steps(proto, np.ones((1, 5)), [1, 1]))
    expected = [first.run(feed) for feed in feeds]
    first.reset()
    with compilations() as seen:
        for feed, outputs in zip(feeds, expected, strict=True):
            assert_same(second.run(feed), outputs, 0)
            assert_same(first.run(feed), outputs, 0)
    assert not seen


def cache_sized_kernels(hlo):
    """The kernels whose result is as large as a cache, and that are no update in place."""
    sized = rf"= \(?f32\[(\d,)?{decoders.GROUPS},(64,{decoders.SIZE}|{decoders.SIZE},64)\]"
    texts = [text for text in kernel_texts(hlo).values() if re.search(sized, text.split("\n")[0])]
    return [text for text in texts if not re.search("dynamic-update-slice|scatter", text)], texts


@both_kinds
@pytest.mark.parametrize("target", ["cpu", pytest.param("h100", marks=pytest.mark.gpu_compiler)])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_step_copies_no_cache(kind, target, batch):
    dims = {"batch": batch, "new": 1, "past": 40, "total": 41}
    dims |= {"head_size": decoders.SIZE} if kind == "built" else {}
    hlo = jaxgraph.load(loaded(kind)[0]).with_state(STATE, dims=dims, target=target).hlo()
    copies, writes = cache_sized_kernels(hlo)
    assert hlo.count("ENTRY") == 1
    assert hlo.split("\n")[0].count("-alias") == len(decoders.PASTS)
    assert not copies
    assert len(writes) <= len(decoders.PASTS)


@both_kinds
def test_the_tools_see_a_step_and_leave_the_state(kind, tmp_path):
    proto, model, reference = loaded(kind)
    decoder, expected = model.with_state(STATE), FeedingBack(reference, empty_cache(1))
    for i, feed in enumerate(steps(proto, np.ones((1, 5)), [1, 1, 1])):
        if i == 2:
            profile = decoder.profile(feed, runs=2)
        assert_same(decoder.run(feed), expected(feed))
    assert profile.named_fraction == 1
    assert {k.name for k in profile.kernels} <= {k.name for k in decoder.kernels()}
    assert "unknown" not in {node.fate for node in decoder.source_map().nodes()}
    decoder.report(tmp_path / "step.html", profile=profile)
    assert "MatMul" in (tmp_path / "step.html").read_text()


@both_kinds
def test_a_given_state_replaces_the_held_one(kind):
    proto, model, reference = loaded(kind)
    cache = {name: floats(1, 2, 9, 16, seed=i) for i, name in enumerate(decoders.PASTS)}
    decoder, expected = model.with_state(STATE), FeedingBack(reference, cache)
    _, first, second = steps(proto, np.ones((1, 9)), [1, 1])
    mine = {name: x.copy() for name, x in cache.items()}
    assert_same(decoder.run(first | mine), expected(first))
    assert_same(mine, cache, 0)
    assert_same(decoder.run(second), expected(second))


@both_kinds
def test_a_context_past_the_models_limit(kind):
    proto, model, _ = loaded(kind)
    cache = {name: floats(1, 2, decoders.POSITIONS - 1, 16) for name in decoders.PASTS}
    _, last, beyond = steps(proto, np.ones((1, decoders.POSITIONS - 1)), [1, 1])
    decoder = model.with_state(STATE)
    assert np.isfinite(decoder.run(last | cache)["logits"]).all()
    for _ in range(2):
        with pytest.raises(jaxgraph.Error, match="index 300 is out of range"):
            decoder.run(beyond)
    decoder.reset()
    follow(kind, decoder.run, np.ones((1, 5)), [1])


@pytest.mark.parametrize("is_held", [True, False])
def test_an_encoders_keys_are_set_once(is_held):
    model, heard = jaxgraph.load(proto := decoders.merged()), floats(2, 21, 8)
    empty = dict.fromkeys(["past.own", "past.heard"], np.zeros((2, 0, 8), np.float32))
    run = model.with_state(STATE).run if is_held else FeedingBack(model.run, empty)
    expected = FeedingBack(reference_session(proto), empty)
    with compilations() as seen:
        for i in range(30):
            feed = {
                "x": floats(2, 1 if i else 3, 8, seed=i),
                "heard": heard,
                "use_cache": np.array([i > 0]),
            }
            assert_same(run(feed), expected(feed))
    assert len(seen) <= 3
