"""A short window at a large offset costs what the window costs."""

import itertools

import numpy as np
import pytest

import jaxgraph
from tests.buckets.support import agree_in_buckets, poisoned, runner_of
from tests.graphs import compilations
from tests.support import Fixed, assert_same, floats, ints, one_node, parse, reference_session
from tests.test_cases import case

LARGEST = 2**63 - 1


def agree_in_turn(model, feeds):
    """The loaded model, and how many compilations each feed took."""
    loaded, expected, counts = jaxgraph.load(model), reference_session(model), []
    for feed in feeds:
        with compilations() as seen, poisoned():
            assert_same(loaded.run(feed), expected(feed))
        counts.append(len(seen))
    return loaded, counts


def largest_output(loaded):
    *_, last = runner_of(loaded).stages
    return max(value.type.size for value in last.imported.graph.outputs)


def test_an_end_of_int64_max_from_data():
    bounds = (2, 5), (3, 7), (3, LARGEST), (-LARGEST - 1, LARGEST), (LARGEST, 4)
    feeds = [{"x": floats(20), "s": ints(s), "e": ints(e)} for s, e in bounds]
    agree_in_turn(case("slice_end_int64_max"), feeds)


def test_one_program_serves_a_window_at_every_offset():
    x, starts = floats(2_000_000), (2, 18, 50_000, 100_000, 1_000_000, 0, -17, -70_000, 1_999_984)
    bounds = [(start, start + 16) for start in starts] + [(start, start + 11) for start in starts]
    feeds = [{"x": x, "start": ints(start), "stop": ints(stop)} for start, stop in bounds]
    loaded, counts = agree_in_turn(case("slice_window_far_offset"), feeds)
    assert sum(counts[1:]) == 1  # the bucket, once the length has changed
    assert largest_output(loaded) == 16


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_bounds_from_data_are_clamped_as_constant_ones_are(step):
    bounds = -LARGEST - 1, -12, -11, -4, 0, 3, 10, 11, 2**31 - 1, LARGEST
    model, _ = one_node("Slice", floats(2, 11), ints(0), ints(0), Fixed([1]), Fixed([step]))
    pairs = itertools.product(bounds, repeat=2)
    agree_in_turn(model, ({"in0": floats(2, 11), "in1": ints(s), "in2": ints(e)} for s, e in pairs))


@pytest.mark.parametrize("end", [2**31 - 1, LARGEST, 2**40])
def test_a_constant_largest_end_backwards(end):
    model, feed = one_node("Slice", floats(5), *map(Fixed, ([3], [end], [0], [-1])))
    agree_in_turn(model, [feed])


def test_windows_from_data_on_open_axes():
    model = parse(
        """g (float[m,n] x, int32[2] s, int32[2] e) => (y) <int32[2] axes = {1, 0},
          int32[2] steps = {-1, 2}> { w = Slice(x, s, e, axes, steps) y = Softmax(w) }"""
    )
    feeds = [
        {"x": floats(m, n), "s": np.int32(s), "e": np.int32(e)}
        for m, n, s, e in [
            (9, 7, (6, 1), (2, 8)),
            (12, 8, (-1, 9), (4, 99)),
            (5, 6, (3, 0), (-9, 5)),
        ]
    ]
    agree_in_buckets(model, feeds, {"m": [12], "n": [8]}, programs=None)


@pytest.mark.parametrize(
    ("window", "feed"),
    [
        (
            "(int64 a, int64 b) => (y) <int64 step = {1}> { r = Range(a, b, step)",
            lambda start, stop: {"a": np.array(start), "b": np.array(stop)},
        ),
        (
            "(float[m] a, float[n] b) => (y) { s = Shape(a) e = Shape(b) r = Slice(b, s, e)",
            lambda start, stop: {"a": floats(start), "b": floats(stop)},
        ),
    ],
    ids=["range", "shapes"],
)
def test_a_difference_of_open_sizes_has_a_capacity_near_its_size(window, feed):
    rest = "f = Cast<to = 1>(r) c = Flatten(f) p = Mul(c, f) y = Flatten<axis = 0>(p) }"
    bounds = (2, 9), (18, 30), (1_000_000, 1_000_012), (1_020_000, 1_020_016), (990_000, 990_013)
    loaded, counts = agree_in_turn(parse(f"g {window} {rest}"), itertools.starmap(feed, bounds))
    assert not any(counts[3:])
    assert largest_output(loaded) <= 2 * 16 * 16


def test_an_end_from_data_after_a_large_constant_start():
    model, _ = one_node("Slice", x := floats(1_100_000), Fixed([1_000_000]), ints(0))
    ends = LARGEST - 1, LARGEST, 1_000_009, 1_000_016
    loaded, counts = agree_in_turn(model, ({"in0": x, "in2": ints(end)} for end in ends))
    assert (counts[-1], largest_output(loaded)) == (0, 16)


def test_a_deciding_value_beyond_the_last_capacity():
    model = parse("g (int64 a, int64 b) => (y) <int64 step = {1}> { y = Range(a, b, step) }")
    loaded = jaxgraph.load(model)
    for start in (2, 18, LARGEST - 5):
        y = loaded.run({"a": start, "b": start + 5})["y"]
        assert y.tolist() == list(range(start, start + 5))
