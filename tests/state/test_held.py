"""A state stays on the device, outlives a refused step, and is its own in a copy."""

import copy
from unittest import mock

import numpy as np
import pytest

import jaxgraph
from jaxgraph.runtime import host_arrays
from jaxgraph.serving.held import Step
from tests.buckets.support import poisoned
from tests.graphs import compilations
from tests.state import decoders
from tests.state.decoders import STATE, FeedingBack, empty_cache, steps
from tests.state.test_decoding import both_kinds, loaded
from tests.support import assert_same, floats, ints, parse, reference_session
from tests.test_cases import case

_HEAD = """g (float[1, n, 8] x, float[{0}] "past.k") => (y, float[{1}] "present.k") {{
    k = MatMul(x, w)  {2}
    mean = ReduceMean<axes=[1]>(all)  y = Add(x, mean) }}"""
# name -> the state's shape when it is empty, and the model
CACHES = {
    "plain": (
        (1, 0, 8),
        _HEAD.format(
            "1, p, 8", "1, t, 8", 'all = Concat<axis=1>("past.k", k) "present.k" = Identity(all)'
        ),
    ),
    "stacked": (
        (2, 1, 0, 8),
        _HEAD.format(
            "2, 1, p, 8",
            "2, 1, t, 8",
            """a = Gather("past.k", first)  b = Gather("past.k", second)
            an = Concat<axis=1>(a, k)  bn = Concat<axis=1>(b, x)  all = Mul(an, bn)
            au = Unsqueeze(an, zero)  bu = Unsqueeze(bn, zero)
            "present.k" = Concat<axis=0>(au, bu)""",
        ),
    ),
    "transposed": (
        (1, 8, 0),
        _HEAD.format(
            "1, 8, p",
            "1, 8, t",
            """rows = Transpose<perm=[0, 2, 1]>("past.k")  all = Concat<axis=1>(rows, k)
            "present.k" = Transpose<perm=[0, 2, 1]>(all)""",
        ),
    ),
    "windowed": (
        (1, 0, 8),
        _HEAD.format(
            "1, p, 8",
            "1, t, 8",
            'all = Concat<axis=1>("past.k", k)  "present.k" = Slice(all, window, end, one)',
        ),
    ),
}


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_grows_without_the_host(kind):
    empty, text = CACHES[kind]
    indices = {"zero": ints(0), "one": ints(1), "window": ints(-100), "end": ints(2**31 - 1)}
    proto = parse(text, w=floats(8, 8), first=np.int64(0), second=np.int64(1), **indices)
    stream = jaxgraph.load(proto).with_state(STATE)
    expected = FeedingBack(reference_session(proto), {"past.k": np.zeros(empty, np.float32)})
    assert_same(stream.run(prompt := {"x": floats(1, 5, 8)}), expected(prompt), terms=1)
    on_host = dict.fromkeys(["_upload", "_fetch"], mock.Mock(side_effect=AssertionError))
    with mock.patch.multiple(Step, **on_host), compilations() as seen, poisoned():
        for i in range(135):
            inputs = {"x": floats(1, 1, 8, seed=i)}
            assert_same(stream.run(inputs), expected(inputs), terms=1)
            assert "input_output_alias" in stream.hlo()
    assert len(seen) <= 5  # a step for each capacity, and a move from each to the next


@both_kinds
@pytest.mark.parametrize("mask", [[[1] * 5], [[1] * 5, [1] * 5, [1] * 5]], ids=["one", "three"])
def test_a_token_out_of_range_loses_nothing(kind, mask):
    proto, model, reference = loaded(kind)
    decoder, expected = model.with_state(STATE), FeedingBack(reference, empty_cache(len(mask)))
    for i, inputs in enumerate(steps(proto, mask, [1] * 61)):
        if i in (0, 1, 2, 59, 60, 61):  # also where the cache changes its capacity
            bad = inputs | {"input_ids": inputs["input_ids"] + decoders.WORDS}
            with pytest.raises(jaxgraph.Error, match="out of range"):
                decoder.run(bad)
        assert_same(decoder.run(inputs), expected(inputs))


def test_a_refused_step_leaves_a_state_that_is_overwritten():
    text = """g (int64 i, float[2] sum) => (y, next) {
        x = Gather(t, i)  next = Add(sum, x)  y = Neg(next) }"""
    stream = jaxgraph.load(parse(text, t=np.ones((3, 2), np.float32))).with_state({"sum": "next"})
    assert stream.run({"i": 0})["y"][0] == -1
    with pytest.raises(jaxgraph.Error, match="index 3 is out of range"):
        stream.run({"i": 3})
    assert stream.run({"i": 2})["y"][0] == -2


@both_kinds
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent(kind, copied):
    proto, model, reference = loaded(kind)
    decoder, expected = model.with_state(STATE), FeedingBack(reference, empty_cache(1))
    prompt, first, second, third = steps(proto, np.ones((1, 5)), [1, 1, 1])
    for inputs in (prompt, first):
        decoder.run(inputs), expected(inputs)
    twin, twins_expected = copied(decoder), FeedingBack(reference, expected.cache)
    for inputs in (second, third):
        other = inputs | {"input_ids": (inputs["input_ids"] + 1) % decoders.WORDS}
        assert_same(twin.run(other), twins_expected(other))
        assert_same(decoder.run(inputs), expected(inputs))


class GroupQuery:
    """A held cache beside ONNX Runtime's, which is fed back."""

    def __init__(self, cache):
        proto = case("gqa_held_cache")
        self.held = jaxgraph.load(proto).with_state({"pk": "nk", "pv": "nv"})
        self.reference, self.given = reference_session(proto), {"pk": cache, "pv": cache}
        self.cache = self.given

    def inputs(self, count, total, lengths=None):
        lengths = np.int32(lengths or [total]) - 1
        sizes = {"q": 16, "k": 8, "v": 8}
        new = {x: floats(len(lengths), count, n, seed=total + ord(x)) for x, n in sizes.items()}
        return new | {"lens": lengths, "total": np.array(total, np.int32)}

    def step(self, inputs):
        expected = self.reference(inputs | self.cache)
        y, self.given = self.held.run(inputs | self.given)["y"], {}
        self.cache = {"pk": expected["nk"], "pv": expected["nv"]}
        return y, expected["y"]


@pytest.mark.parametrize("total", [6, 9], ids=["shorter", "hidden"])
def test_a_rewind_over_an_infinity(total):
    """The cache is cut by its shape, or it grows while the lengths go back."""
    both = GroupQuery(floats(1, 1, 0, 8))
    both.step(both.inputs(5, 5))
    (spoilt := both.inputs(3, 8))["v"][0, 2, 0] = spoilt["k"][0, 2, 0] = np.inf
    both.step(spoilt)
    for i in range(2):
        y, expected = both.step(both.inputs(1, total + i, [6 + i]))
        assert np.isfinite(expected).all()
        assert_same(y, expected)


def test_a_given_buffer_may_hold_anything_past_its_length():
    both = GroupQuery(np.full((2, 1, 16, 8), np.nan, np.float32))
    assert_same(*both.step(both.inputs(5, 5, [5, 5])))
    for lengths in ([6, 4], [7, 5], [7, 6]):
        assert_same(*both.step(both.inputs(1, max(lengths), lengths)))


def test_a_refused_rewind_leaves_the_later_rows():
    both = GroupQuery(floats(2, 1, 0, 8))
    both.step(both.inputs(5, 5, [5, 5])), both.step(both.inputs(1, 6, [6, 6]))
    with pytest.raises(jaxgraph.Error, match="out of range"):
        both.held.run(both.inputs(1, 7, [2, 99]))
    assert_same(*both.step(both.inputs(1, 7, [7, 7])))


def test_a_total_length_beyond_the_past_and_the_new_tokens():
    both = GroupQuery(floats(1, 1, 0, 8))
    with pytest.raises(Exception, match="total_sequence_length=21"):
        both.reference(both.inputs(1, 21) | both.cache)
    with pytest.raises(jaxgraph.Error, match="total length 21 is beyond 0 past and 1 new"):
        both.held.run(both.inputs(1, 21))


@both_kinds
def test_ctrl_c_while_the_results_are_read_undoes_the_step(kind):
    proto, model, reference = loaded(kind)
    decoder, expected = model.with_state(STATE), FeedingBack(reference, empty_cache(1))
    for inputs in steps(proto, np.ones((1, 5)), [1, 1]):
        interrupted = mock.patch.object(host_arrays, "to_numpy", side_effect=KeyboardInterrupt)
        with interrupted, pytest.raises(KeyboardInterrupt):
            decoder.run(inputs)
        assert_same(decoder.run(inputs), expected(inputs))
