"""Control flow that `lax` cannot express, which the host drives."""

import numpy as np
import pytest

import jaxgraph
from tests.graphs import agree_on_all, compilations, departures, stages
from tests.support import assert_same, floats, ints, ops, oracle, parse

pytestmark = pytest.mark.filterwarnings("error::jaxgraph.PerformanceWarning")

CONSTANTS = {"one": np.int64(1), "first": ints(0), "five": ints(5), "w": floats(3, seed=1)}


def model(nodes, outputs="y"):
    return parse(f"g (float[3] x, bool c, int64 n) => ({outputs}) {{ {nodes} }}", **CONSTANTS)


def feed(c=True, n=2):
    return {"x": floats(3), "c": np.array(c), "n": np.array(n, np.int64)}


def test_branches_of_different_shapes():
    nodes = """a = Exp(x) b = If(c) <
        then_branch = t () => (p) { [same] s = Identity(a) [join] p = Concat<axis = 0>(s, w) },
        else_branch = e () => (p) { p = Neg(a) }> y = Sin(b)"""
    program = agree_on_all(model(nodes), feed(True), feed(False), strict=True)
    last = departures(stages(program)[-1])
    assert (last["same"], last["join"]) == ("dead", "dead")


def test_a_branch_that_does_not_fit_fails_only_when_taken():
    nodes = """y = If(c) <then_branch = t () => (p) { p = Neg(x) },
                          else_branch = e () => (p) { [bad] p = Reshape(x, five) }>"""
    program = agree_on_all(model(nodes), feed(True))
    with pytest.raises(jaxgraph.Error, match=r"node 'bad' .* cannot reshape"):
        program.run(feed(False))


def test_growing_state():
    nodes = """a = Exp(x) [loop] b = Loop(n, c, x) <body = b (int64 i, bool go, s) => (go, t) {
        k = Mul(a, w) t = Concat<axis = 0>(s, k) }> y = Neg(b)"""
    program = agree_on_all(model(nodes), feed(), feed(n=0), feed(c=False), strict=True)
    assert departures(stages(program)[0])["loop"] == "host"
    with compilations() as seen:
        program.run(feed())
    assert not seen


def test_unknown_length_with_scan_outputs_compiles_its_body_once():
    nodes = """y, rows, steps = Loop(, c, x) <
        body = b (int64 i, bool go, float[3] s) => (more, t, float[3] row, int64 step) {
            more = Less(i, n) t = Add(s, w) row = Neg(t) step = Identity(i) }>"""
    proto = model(nodes, "y, rows, steps")
    program = agree_on_all(proto, feed(), feed(n=0), feed(c=False))
    with compilations() as seen:
        assert program.run(feed(n=20))["rows"].shape == (21, 3)
    assert not seen


def test_a_trip_count_that_is_an_input_with_scan_outputs():
    nodes = """y, rows = Loop(n, c, x) <body = b (int64 i, bool go, s) => (go, t, float[3] row) {
        t = Add(s, w) row = Neg(t) }>"""
    agree_on_all(model(nodes, "y, rows"), feed(), feed(n=0), feed(n=-1), feed(c=False))


def test_a_shape_that_depends_on_the_iteration():
    nodes = """y = Loop(n, , x) <body = b (int64 i, bool go, s) => (go, t) {
        count = Add(i, one) end = Unsqueeze(count, first) head = Slice(s, first, end)
        sum = ReduceSum(head) t = Add(s, sum) }>"""
    agree_on_all(model(nodes), feed(n=3))


def test_a_sequence_is_carried():
    nodes = """empty = SequenceEmpty() items = Loop(n, , empty) <
        body = b (int64 i, bool go, s) => (go, t) {
            f = Cast<to = 1>(i) item = Mul(x, f) t = SequenceInsert(s, item) }>
        y = SequenceLength(items)"""
    agree_on_all(model(nodes, "y, items"), feed(), feed(n=0))


def test_a_branch_returns_a_sequence():
    nodes = """s = SequenceConstruct(x, w) y = If(c) <
        then_branch = t () => (p) { p = SequenceErase(s) },
        else_branch = e () => (p) { p = SequenceInsert(s, x) }>"""
    agree_on_all(model(nodes), feed(True), feed(False))


def test_host_and_lax_control_flow_nest_either_way():
    nodes = """a = Sin(x) y = Loop(n, , x) <body = outer (int64 i, bool go, s) => (go, t) {
        grown = Loop(n, , s) <body = inner (int64 j, bool on, u) => (on, v) {
            v = If(c) <then_branch = t () => (p) { p = Concat<axis = 0>(u, a) },
                       else_branch = e () => (p) { p = Mul(u, w) }> }>
        sum = ReduceSum(grown)
        t = Loop(n, , s) <body = steady (int64 k, bool up, q) => (up, r) { r = Add(q, sum) }> }>"""
    agree_on_all(model(nodes), feed(True), feed(False), feed(n=0))


def test_a_scan_whose_body_has_a_shape_that_depends_on_data():
    text = """g (float[3] x, int64[1,3] ends) => (y, rows) {
        y, rows = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[3] s, int64[1] end) => (float[3] t, float[3] row) {
                head = Slice(s, first, end) sum = ReduceSum(head) t = Add(s, sum) row = Neg(t)
            }>(x, ends) }"""
    agree_on_all(parse(text, first=ints(0)), {"x": floats(3), "ends": ints(1, 3, 2)[None]})


def test_sequence_map():
    nodes = """short = ReduceSum(x) s = SequenceConstruct(x, short)
        y, z = SequenceMap(s, w) <
        body = b (float[N] item, float[3] other) => (float[3] p, float[N] q) {
            p = Add(item, other) q = Neg(item) }>"""
    x, w = feed()["x"], CONSTANTS["w"]
    short = x.sum(keepdims=True)
    expected = {"y": [x + w, short + w], "z": [-x, -short]}
    assert_same(jaxgraph.load(model(nodes, "y, z")).run(feed()), expected)


def test_scan_outputs_of_changing_shape_are_refused():
    nodes = """[loop] y, rows = Loop(n, , x) <body = b (int64 i, bool go, s) => (go, t, row) {
        t = Concat<axis = 0>(s, x) row = Neg(t) }>"""
    with pytest.raises(jaxgraph.Error, match=r"node 'loop' .* same shape"):
        jaxgraph.load(model(nodes, "y, rows")).run(feed())


@pytest.mark.parametrize(("stop", "is_scan"), [(0, True), (2, False)])
def test_a_condition_that_only_counts(stop, is_scan):
    """As tf2onnx spells a recurrent layer. A loop that stops before its limit stays on the host."""
    text = """g (float[t, 3] x) => (last, rows) {
        shape = Shape(x)  n = Gather(shape, zero)  end = Sub(n, stop)
        count, last, rows = Loop(n, yes, zero, start) <
            body = b (int64 i, bool go, int64 j, float[3] s)
                => (bool on, int64 k, float[3] t, float[3] row) {
                item = Gather(x, j)  t = Add(s, item)  row = Tanh(t)  k = Add(j, one)
                a = Cast<to=1>(k)  b = Cast<to=1>(end)  on = Less(a, b) }> }"""
    scalars = {"zero": np.int64(0), "one": np.int64(1), "stop": np.int64(stop), "yes": np.True_}
    model = jaxgraph.load(proto := parse(text, start=floats(3), **scalars))
    for length in (5, 7):
        feed = {"x": floats(length, 3)}
        assert_same(model.run(feed, buckets={"t": [8]}), oracle(proto, feed))
    assert ("scan" in ops(model.compile(feed))) == is_scan
