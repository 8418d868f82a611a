"""A state begins as the model means it, or is asked for, and an empty result empties it."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxgraph
from jaxgraph.compiler import build
from tests.graphs import compilations
from tests.state import decoders
from tests.support import assert_same, floats, ints, parse, reference_session

RUNS = Path(__file__).parents[1] / "cases" / "runs"
WINDOW = {"start": ints(-4), "end": ints(1000), "one": ints(1)}


def case(name):
    return parse((RUNS / f"{name}.onnxtxt").read_text().split("\n", 1)[1])


def agree_in_turn(proto, first, feeds, gives_first=False):
    """`next` feeds `buf`, which ONNX Runtime gets as `first`."""
    stream, run = jaxgraph.load(proto).with_state({"buf": "next"}), reference_session(proto)
    held = first
    for feed in feeds:
        expected = run(feed | {"buf": held})
        given = {"buf": first} if gives_first and held is first else {}
        held = expected.pop("next")
        assert_same(stream.run(feed | given), expected)


def imports():
    return mock.patch.object(build, "import_stage", wraps=build.import_stage)


@pytest.mark.parametrize("flushes", [(0, 0, 1, 0), (1, 0, 1, 1, 0, 0)])
def test_a_flush_empties_the_state(flushes):
    feeds = [{"x": floats(2, seed=i), "flush": np.array(bool(x))} for i, x in enumerate(flushes)]
    agree_in_turn(case("state_flush_ignored"), floats(0), feeds)


@pytest.mark.parametrize("kept", ["Identity(x)", "Concat<axis={axis}>(buf, x)"])
@pytest.mark.parametrize(
    ("x", "buf", "shape", "axis"),
    [
        ("n", "past", (2,), 0),
        ("n", "n", (2,), 0),
        ("n, 3", "n, 3", (2, 3), 0),
        ("?, 3", "?, 3", (2, 3), 0),
        ("b, n, 3", "b, past, 3", (1, 2, 3), 1),
        ("n, b, 3", "past, b, 3", (2, 1, 3), 0),
    ],
)
def test_a_flush_that_reads_the_state_is_no_placeholder(x, buf, shape, axis, kept):
    empty = np.take(floats(*shape), np.arange(0), axis)
    text = f"""g (float[{x}] x, bool flush, float[{buf}] buf) => (float y, next) {{
        y, next = If(flush) <
            then_branch = t () => (sum, none) {{
                sum = ReduceSum<keepdims=0>(buf)
                none = Constant<value=float{list(empty.shape)} {{}}>() }},
            else_branch = e () => (top, kept) {{
                top = ReduceMax<keepdims=0>(x)  kept = {kept.format(axis=axis)} }}> }}"""
    flushes = enumerate([False, False, True, True, False, True])
    feeds = [{"x": floats(*shape, seed=i), "flush": np.array(flush)} for i, flush in flushes]
    agree_in_turn(parse(text), empty, feeds, gives_first=True)


@pytest.mark.parametrize("fixed", [{}, {"b": 2}, {"frames": 1}])
def test_a_merged_decoder_keeps_the_encoders_keys(fixed):
    proto, heard = decoders.merged(), floats(2, fixed.get("frames", 5), 8)
    for dim in (dim for each in proto.graph.input for dim in each.type.tensor_type.shape.dim):
        if dim.dim_param in fixed:
            dim.dim_value = fixed[dim.dim_param]
    first = {"past.own": floats(2, 0, 8), "past.heard": 0 * heard}
    expected = decoders.FeedingBack(reference_session(proto), first)
    decoder = jaxgraph.load(proto).with_state(decoders.STATE)
    for i in range(3):
        feed = {"x": floats(2, 1, 8, seed=i), "heard": heard, "use_cache": np.array([i > 0])}
        assert_same(decoder.run(feed), expected(feed))


def test_a_window_with_the_inputs_name_is_asked_for():
    stream = jaxgraph.load(case("state_window_same_name")).with_state({"past": "next"})
    x = np.ones((1, 4), np.float32)
    for _ in range(2):
        with pytest.raises(jaxgraph.Error, match=r"axis 1 of 'past'.* give it as an input"):
            stream.run({"x": x})
    assert stream.run({"x": x, "past": floats(1, 0)})["y"] == 1
    assert stream.run({"x": 3 * x})["y"] == 2
    assert stream.run({"x": x, "past": 0 * x})["y"] == 0.5


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("all = Concat<axis=1>(a, x)  an = Slice(all, start, end, one)  bn = Add(b, x)", (2, 4)),
        ("all = Concat<axis=1>(a, x)  an = Identity(x)  bn = Identity(x)", (1, 1)),
        ("all = Concat<axis=0>(a, x)  an = Slice(all, start, end)  bn = Neg(b)", (4, 3)),
        (
            """k = Concat<axis=1>(a, x)  v = Concat<axis=1>(b, x)  all = Mul(k, v)
            an = Slice(k, start, end, one)  bn = Slice(v, start, end, one)""",
            (1, 4),
        ),
        (
            """found = NonZero(x)  count = Size(found)  f = Cast<to=1>(count)  scaled = Mul(x, f)
            all = Concat<axis=1>(a, scaled)  an = Slice(all, start, end, one)  bn = Neg(x)""",
            (1, 4),
        ),
    ],
)
def test_other_windows_are_asked_for(nodes, shape):
    text = f"""g (float[n, t] x, float[n, t] a, float[n, t] b) => (y, an, bn) {{
        {nodes}  y = ReduceMean(all) }}"""
    stream = jaxgraph.load(parse(text, **WINDOW)).with_state({"a": "an", "b": "bn"})
    with pytest.raises(jaxgraph.Error, match=r"of 'a' is at first, and takes it empty"):
        stream.run({"x": floats(*shape)})


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "nodes",
    [
        "next = Mean(x, buf)  y = Neg(next)",
        "change = Sub(x, buf)  y = ReduceL2(change)  next = Identity(x)",
        "y = Concat<axis=1>(buf, x)  next = Slice(y, start, end, one)",
        "y = Neg(x)  next = Abs(x)",
    ],
)
def test_a_named_batch_begins_as_zeros_in_one_compilation(nodes, batch):
    text = f"g (float[batch, 4] x, float[batch, 4] buf) => (y, next) {{ {nodes} }}"
    feeds = [{"x": floats(batch, 4, seed=i)} for i in range(3)]
    with compilations() as seen:
        agree_in_turn(parse(text, **WINDOW), 0 * feeds[0]["x"], feeds)
    assert len(seen) == 1


def test_an_lstm_at_batch_1_is_tried_once_for_all_conversations():
    text = """g (float[t, b, 4] x, float[1, b, 5] buf) => (y, next) {
        y, next = LSTM<hidden_size=5>(x, w, r, , , buf) }"""
    proto, feed = parse(text, w=floats(1, 20, 4), r=floats(1, 20, 5)), {"x": floats(3, 1, 4)}
    expected = reference_session(proto)(feed | {"buf": 0 * floats(1, 1, 5)})["y"]
    model = jaxgraph.load(proto)
    assert_same(model.with_state({"buf": "next"}).run(feed)["y"], expected)
    with imports() as imported:
        assert_same(model.with_state({"buf": "next"}).run(feed)["y"], expected)
    assert not imported.called


@pytest.mark.parametrize("make", [decoders.spelled_out, decoders.merged])
def test_a_decoders_first_step_costs_what_it_does_with_a_given_cache(make):
    proto, costs = make(), []
    feed, cache = next(decoders.steps(proto, np.ones((2, 3)), [])), decoders.empty_cache(2)
    if make is decoders.merged:
        feed = {"x": floats(2, 3, 8), "heard": floats(2, 5, 8), "use_cache": np.array([False])}
        cache = {"past.own": floats(2, 0, 8), "past.heard": floats(2, 5, 8)}
    for given in ({}, cache):
        with imports() as imported, compilations() as seen:
            jaxgraph.load(proto).with_state(decoders.STATE).run(feed | given)
        costs.append((imported.call_count, len(seen)))
    assert costs[0] == costs[1]
