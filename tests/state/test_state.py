"""Any output may feed an input, and no failure leaves a state that is silently wrong."""

import threading
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph
from jaxgraph.serving.run import Caller
from tests.graphs import compilations
from tests.support import assert_same, floats, oracle, parse

COUNTER = parse(
    """g (float[2] x, float[2] sum, float[2] gain)
        => (y, float[2] next, float[3] other, int64[2] n) {
        next = Add(sum, x)  y = Mul(next, gain)
        other = Constant<value=float[3] {1, 2, 3}>()  n = Cast<to=7>(x) }"""
)
ONES = np.ones(2, np.float32)


def counter():
    decoder = jaxgraph.load(COUNTER).with_state({"sum": "next", "gain": None})
    decoder.run({"x": ONES, "gain": 2 * ONES})
    return decoder


def count(decoder):
    return decoder.run({"x": ONES})["y"][0] / 2


@pytest.mark.parametrize("batch", ["b", "?"])
def test_an_lstm_streams(batch):
    text = f"""g (float[{batch}, t, 4] x, float[1, {batch}, 5] h, float[1, {batch}, 5] c)
        => (y, hn, cn) {{
        steps = Transpose<perm=[1, 0, 2]>(x)
        y, hn, cn = LSTM<hidden_size=5>(steps, w, r, , , h, c) }}"""
    proto, audio = parse(text, w=floats(1, 20, 4), r=floats(1, 20, 5)), floats(3, 15, 4)
    zeros = np.zeros((1, 3, 5), np.float32)
    expected = oracle(proto, {"x": audio, "h": zeros, "c": zeros})["y"]
    stream = jaxgraph.load(proto).with_state({"h": "hn", "c": "cn"})
    chunks = [stream.run({"x": x})["y"] for x in np.split(audio, [4, 8, 10], axis=1)]
    assert_same(np.concatenate(chunks), expected)


def test_a_window_that_slides_and_a_stage_that_waits():
    text = """g (float[n] x, float[m] kept) => (found, float[k] rest) {
        all = Concat<axis=0>(kept, x)
        rest = Slice(all, start, end)
        is_large = Greater(all, zero)  found = Compress(all, is_large) }"""
    proto = parse(text, start=np.array([-4]), end=np.array([99]), zero=np.float32(0))
    stream, kept = jaxgraph.load(proto).with_state({"kept": "rest"}), floats(0)
    for seed in range(4):
        expected = oracle(proto, {"x": (x := floats(3, seed=seed)), "kept": kept})
        kept = expected.pop("rest")
        assert_same(stream.run({"x": x}), expected)


def test_no_step_writes_into_what_the_caller_holds():
    text = """g (float[20000] x, float[20000] a, float[20000] b, float[20000] c)
        => (y, an, bn, cn) {
        an = Add(a, b)  bn = Identity(an)  y = Identity(an)  cn = Identity(x) }"""
    stream = jaxgraph.load(parse(text)).with_state({"a": "an", "b": "bn", "c": "cn"})
    given = jnp.ones(20000)
    results = [stream.run({"x": given, "a": given})["y"]]
    results[0][1:] = 0
    results += [stream.run({"x": given})["y"] for _ in range(2)]
    assert [each[0] for each in results] == [1, 2, 4]
    assert results[2].min() == 4 and given.min() == 1


def test_a_state_begins_as_its_default():
    proto = parse("g (float[2] sum) => (y, next) { next = Add(sum, sum)  y = Neg(next) }", sum=ONES)
    stream = jaxgraph.load(proto).with_state({"sum": "next"})
    assert [stream.run({})["y"][0] for _ in range(2)] == [-2, -4]
    stream.reset()
    assert stream.run({})["y"][0] == -2


def test_a_state_of_a_fixed_size_compiles_once():
    with compilations() as seen:
        decoder = counter()
        assert [count(decoder) for _ in range(3)] == [2, 3, 4]
    assert len(seen) == 1
    decoder.reset()
    with pytest.raises(jaxgraph.Error, match=r"'gain' .* must be given once"):
        count(decoder)


def test_a_size_that_the_model_does_not_say():
    text = """g (float[n] x, float[n] kept) => (y, float[n] all) {
        all = Concat<axis=0>(kept, x)  y = Neg(all) }"""
    stream = jaxgraph.load(parse(text)).with_state({"kept": "all"})
    with pytest.raises(jaxgraph.Error, match=r"axis 0 of 'kept'.* give it as an input"):
        stream.run({"x": ONES})
    stream.run({"x": ONES, "kept": floats(0)})
    assert stream.run({"x": ONES})["y"].shape == (4,)


@pytest.mark.parametrize(
    ("state", "complaint"),
    [
        ({"sun": "next"}, "'sun' matches no input. Did you mean 'sum'"),
        ({"s*": "nex*"}, "'nex.' matches no output: the input 'sum' would be fed by 'nexum'"),
        ({"s*": "next"}, r"as many \*"),
        ({"sum": "other"}, r"'other' is float32\[3\], and cannot feed 'sum'"),
        ({"sum": "n"}, "'n' is int64"),
        ({"sum": "next", "gain": "next"}, "twice"),
        ({"sum": 3}, "names to names"),
        ({}, "must map"),
        ("sum", "must map"),
    ],
)
def test_a_bad_pattern(state, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        jaxgraph.load(COUNTER).with_state(state)


def test_an_undeclared_result_that_does_not_fit():
    proto = parse("g (float[2] sum) => (next) { next = Concat<axis=0>(sum, sum) }")
    with pytest.raises(jaxgraph.Error, match=r"'next' cannot feed.*'sum' has the shape \[4\]"):
        jaxgraph.load(proto).with_state({"sum": "next"}).run({})


def test_a_refused_step_leaves_the_state():
    decoder = counter()
    for feed in ({"x": floats(3)}, {}, {"x": ONES, "sum": floats(5)}):
        with pytest.raises(jaxgraph.Error):
            decoder.run(feed)
    assert count(decoder) == 2


@pytest.mark.parametrize("has_begun", [False, True])
def test_ctrl_c(has_begun):
    decoder, in_xla = counter(), Caller.in_xla

    def interrupted(*arguments):
        if has_begun:
            in_xla(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(Caller, "in_xla", interrupted), pytest.raises(KeyboardInterrupt):
        count(decoder)
    if has_begun:
        with pytest.raises(jaxgraph.Error, match="must be reset"):
            count(decoder)
        assert decoder.run({"x": ONES, "sum": 4 * ONES})["y"][0] == 10
    else:
        assert count(decoder) == 2


def test_two_threads_on_one_state():
    decoder, in_xla = counter(), Caller.in_xla
    is_inside, may_go_on = threading.Event(), threading.Event()

    def slow(*arguments):
        is_inside.set()
        may_go_on.wait(60)
        return in_xla(*arguments)

    with mock.patch.object(Caller, "in_xla", slow):
        (thread := threading.Thread(target=count, args=[decoder])).start()
        is_inside.wait(60)
        with pytest.raises(jaxgraph.Error, match="another thread"):
            count(decoder)
        may_go_on.set()
        thread.join()
    assert count(decoder) == 3


def test_there_is_nothing_to_show_before_a_step():
    with pytest.raises(jaxgraph.Error, match="no step has been compiled"):
        jaxgraph.load(COUNTER).with_state({"sum": "next"}).kernels()
