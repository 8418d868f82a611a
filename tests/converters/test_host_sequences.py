"""A loop over a sequence takes a few compilations, however long the sequence gets."""

from pathlib import Path

import numpy as np
import pytest

import jaxgraph
from tests.graphs import compilations
from tests.support import assert_same, floats, ints, oracle, parse

pytestmark = pytest.mark.filterwarnings("error::jaxgraph.PerformanceWarning")

CASE = Path(__file__).parents[1] / "cases" / "runs" / "loop_sequence_recompiles.onnxtxt"
SCALARS = {"zero": 0, "one": 1, "two": 2, "last": -1}
CONSTANTS = {name: np.int64(x) for name, x in SCALARS.items()} | {"first": ints(0)}
ROW = "f = Cast<to=1>(i)  row = Mul(x, f)"
RAGGED = "count = Add(i, one)  end = Unsqueeze(count, first)  row = Slice(long, first, end)"
BODIES = {
    "front": f"{ROW}  r = SequenceInsert(q, row, zero)",
    "position from data": f"{ROW}  at = Div(i, two)  r = SequenceInsert(q, row, at)",
    "ragged": f"{RAGGED}  sine = Sin(row)  r = SequenceInsert(q, sine)",
    "length": "k = SequenceLength(q)  f = Cast<to=1>(k)  v = Add(x, f)  r = SequenceInsert(q, v)",
    "last": "old = SequenceAt(q, last)  v = Sub(x, old)  r = SequenceInsert(q, v)",
    "last grows": "old = SequenceAt(q, last)  v = Concat<axis=0>(old, x)  r = SequenceInsert(q, v)",
    "captured": "item = SequenceAt(items, i)  v = Neg(item)  r = SequenceInsert(q, v)",
    "erase": f"""{ROW}  a = SequenceInsert(q, row)  b = SequenceInsert(a, x)  e = Identity(b)
        r = SequenceErase(e, zero)""",
    "joined in the body": """all = ConcatFromSequence<axis=0, new_axis=1>(q)
        top = ReduceMax<axes=[0], keepdims=0>(all)  v = Add(top, x)  r = SequenceInsert(q, v)""",
    "branch": f"""{ROW}  rest = Mod(i, two)  is_odd = Equal(rest, one)  r = If(is_odd) <
        then_branch = t () => (p) {{ p = SequenceInsert(q, row) }},
        else_branch = e () => (p) {{ p = Identity(q) }}>""",
    "nested": """r = Loop(two, , q) <body = inner (int64 j, bool on, u) => (on, w) {
        g = Cast<to=1>(j)  v = Add(x, g)  w = SequenceInsert(u, v) }>""",
}


def looping(body, after="y = ConcatFromSequence<axis=0>(s)", outputs="y, s"):
    text = f"""g (float[2] x, int64 n) => ({outputs}) {{
        start = SequenceConstruct(x)  items = SplitToSequence(long)
        s = Loop(n, , start) <body = b (int64 i, bool go, q) => (go, r) {{ {body} }}>
        {after} }}"""
    return parse(text, long=floats(270), **CONSTANTS)


def feed(n):
    return {"x": floats(2), "n": np.array(n, np.int64)}


def count_compilations(proto, is_exact, counts):
    model, found = jaxgraph.load(proto), []
    run = None if is_exact else model.run
    for n in counts:
        with compilations() as seen:
            run = run or model.compile(feed(n), strict=True).run
            assert_same(run(feed(n)), oracle(proto, feed(n)))
        found.append(len(seen))
    return found


@pytest.mark.parametrize("is_exact", [False, True])
def test_a_loop_that_appends(is_exact):
    proto = parse(CASE.read_text().split("\n", 1)[1])
    assert count_compilations(proto, is_exact, [270, 270, 1, 100, 600]) == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("name", BODIES)
def test_other_bodies(name):
    first, *later = count_compilations(looping(BODIES[name]), True, [270, 270, 0, 33])
    assert first <= 20 and not any(later)


def test_sequence_map_over_ragged_elements():
    after = """t = SequenceMap(s) <body = m (float[N] item) => (float[N] p) { p = Exp(item) }>
        y = ConcatFromSequence<axis=0>(t)"""
    first, *later = count_compilations(looping(BODIES["ragged"], after), False, [60, 60, 41])
    assert first <= 20 and not any(later)


def test_sequence_map_over_an_input_of_any_length():
    proto = parse(
        """g (seq(float[N]) s, float[k] x) => (y) { top = ReduceMax(x)  t = SequenceMap(s, top) <
            body = m (float[N] item, float[1] other) => (float[N] p) { p = Add(item, other) }>
            y = ConcatFromSequence<axis=0>(t) }"""
    )
    model = jaxgraph.load(proto)
    with compilations() as seen:
        for count in range(1, 30):
            given = {"s": [floats(3, seed=i) for i in range(count)], "x": floats(2 + count % 5)}
            assert_same(model.run(given), oracle(proto, given))
    assert len(seen) == 3


def test_what_follows_the_joined_sequence_gets_buckets():
    after = "all = ConcatFromSequence<axis=-1, new_axis=1>(s)  y = Relu(all)"
    counts = count_compilations(looping(BODIES["front"], after), False, range(8, 24))
    assert sum(counts) <= 6


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        ("SequenceAt(s, two)", "the position 2 is outside a sequence of 2"),
        ("SequenceInsert(s, two)", "one element type"),
        ("SequenceErase(s, two)", "the position 2 is outside"),
        ("ConcatFromSequence<axis=1>(s)", "axis 1 is out of bounds"),
        ("Relu(s)", "sequence"),
    ],
)
def test_misuse_is_refused(node, complaint):
    with pytest.raises(jaxgraph.Error, match=f"node 'it' .*{complaint}"):
        jaxgraph.load(looping(BODIES["front"], f"[it] y = {node}")).run(feed(1))


def test_the_joined_sequence_is_bounded():
    proto = looping("r = SequenceInsert(q, long)")
    with pytest.raises(jaxgraph.Error, match=r"ConcatFromSequence.*bytes"):
        jaxgraph.load(proto, limits=jaxgraph.Limits(bytes=10_000)).run(feed(20))


def test_the_tools_see_true_shapes():
    model = jaxgraph.load(looping(BODIES["ragged"]))
    assert model.verify(feed(4)).ok
    rows = [node for node in model.compile(feed(4)).dump(feed(4)).nodes if node.op_type == "Sin"]
    assert [node.outputs[0].shape for node in rows] == [(1,), (2,), (3,), (4,)]
    diagnosis = model.diagnose(feed(4))
    assert diagnosis.error is None
    assert {x.op_type for x in diagnosis.outside} == {
        "Loop",
        "SequenceInsert",
        "ConcatFromSequence",
    }
