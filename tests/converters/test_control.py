"""If, Loop and Scan as `lax` control flow."""

import numpy as np
import pytest

import jaxgraph
from jaxgraph.rewrites import pipeline
from tests.graphs import agree_on_all, departures, stages, work
from tests.support import agree, floats, ints, ops, parse

YES, NO = np.array(True), np.array(False)
X = floats(3)
CONSTANTS = {
    "zero": np.float32(0),
    "two": np.float32(2),
    "three": np.int64(3),
    "yes": YES,
    "no": NO,
    "w": floats(3, seed=1),
}


def model(nodes, outputs="y", inputs="float[3] x, bool c, int64 n", opset=17):
    return parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", opset, **CONSTANTS)


def feed(c=True, n=3):
    return {"x": X, "c": np.array(c), "n": np.array(n, np.int64)}


def control_flow(program):
    assert len(stages(program)) == 1
    return [op for op in ops(program) if op in ("if", "while", "scan")]


def test_branches_capture_different_values_and_weights():
    nodes = """a = Exp(x) b = Sin(x) y, z = If(c) <
        then_branch = t () => (p, q) { p = Mul(a, w) q = Identity(x) },
        else_branch = e () => (p, q) <float[3] own = {1, 2, 3}> { p = Sub(b, a) q = Neg(own) }>"""
    assert control_flow(agree_on_all(model(nodes, "y, z"), feed(True), feed(False))) == ["if"]


@pytest.mark.parametrize(
    ("condition", "expected", "dead"),
    [
        ("k = Identity(yes)", "exp", "else"),
        ("s = Shape(x) k = Greater(s, three)", "neg", "then"),
    ],
)
def test_a_constant_if_is_inlined(condition, expected, dead):
    nodes = f"""{condition} [if] y = If(k) <
        then_branch = t () => (p) {{ [then] p = Exp(x) }},
        else_branch = e () => (p) {{ [else] p = Neg(x) }}>"""
    program = agree(model(nodes), feed())
    assert ops(program) == [expected]
    assert departures(program.graph).items() >= {("if", "inlined"), (dead, "dead")}


def test_rules_and_symbols_work_inside_bodies():
    nodes = """[loop] y = Loop(n, , x) <body = b (int64 i, bool go, s) => (go, next) {
        [no_op] a = Add(s, zero) [fold] k = Mul(w, two) [unused] u = Exp(s)
        [if] next = If(c) <
            then_branch = t () => (p) { [one] e = Sin(a) [two] f = Sin(a) [sum] p = Add(e, f) },
            else_branch = e () => (p) { [scale] p = Mul(a, k) }> }>"""
    program = agree_on_all(model(nodes), feed(True), feed(False))
    assert work(program.graph) == [
        ("while", ["loop"]),
        ("if", ["if"]),
        ("sin", ["one", "two"]),
        ("add", ["sum"]),
        ("mul", ["scale"]),
    ]
    expected = {("no_op", "removed"), ("fold", "folded"), ("unused", "dead")}
    assert departures(program.graph).items() >= expected
    assert "onnx[one|two]" in program.stablehlo()


def test_a_capture_decides_a_shape_inside_a_body():
    nodes = """s = Shape(x) t = Concat<axis = 0>(s, s) y = If(c) <
        then_branch = t () => (p) { p = Expand(x, t) },
        else_branch = e () => (p) { p = Expand(two, t) }>"""
    assert control_flow(agree_on_all(model(nodes), feed(True), feed(False))) == ["if"]


def test_twin_loops_with_different_bodies_are_not_merged():
    loop = "Loop(n, , x) <body = b (int64 i, bool go, s) => (go, t) {{ t = {}(s) }}>"
    agree(model(f"y = {loop.format('Sin')} z = {loop.format('Cos')}", "y, z"), feed())


@pytest.mark.parametrize(
    ("header", "more", "op"),
    [
        ("three, ", "Identity(go)", "scan"),
        ("three, yes", "Identity(yes)", "scan"),
        ("n, ", "Identity(go)", "while"),
        ("three, c", "Identity(go)", "while"),
        ("three, yes", "Identity(c)", "while"),
        ("three, no", "Identity(yes)", "while"),
        (", c", "Less(i, n)", "while"),
        ("n, c", "Less(i, three)", "while"),
    ],
)
def test_each_way_for_a_loop_to_end(header, more, op):
    nodes = f"""y, z = Loop({header}, x, w) <body = b (int64 i, bool go, s, t) => (more, u, s2) {{
        more = {more} f = Cast<to = 1>(i) v = Mul(x, f) u = Add(t, v) s2 = Identity(s) }}>"""
    feeds = feed(), feed(n=0), feed(n=-1), feed(n=9), feed(c=False)
    assert control_flow(agree_on_all(model(nodes, "y, z"), *feeds)) == [op]


def test_a_counted_loop_stacks_its_scan_outputs():
    nodes = """y, rows, steps = Loop(three, yes, x) <
        body = b (int64 i, bool go, s) => (go, t, row, step) {
            t = Mul(s, two) row = Neg(t) step = Identity(i) }>"""
    assert control_flow(agree(model(nodes, "y, rows, steps"), feed())) == ["scan"]


def test_a_counter_and_a_condition_may_be_vectors():
    nodes = """y = Loop(n, c, n) <
        body = b (int64[1] i, bool[1] go, int64[1] s) => (bool[1] more, t) {
        t = Add(s, i) more = Less(i, three) }>"""
    proto = model(nodes, inputs="int64[1] n, bool[1] c")
    assert control_flow(agree(proto, {"n": ints(9), "c": np.array([True])})) == ["while"]


def test_loops_nest_and_capture_from_two_levels_up():
    nodes = """a = Sin(x) y = Loop(n, , x) <body = outer (int64 i, bool go, s) => (go, t) {
        t = Loop(i, , s) <body = inner (int64 j, bool on, u) => (on, v) {
            p = Mul(u, a) v = Add(p, s) }> }>"""
    assert control_flow(agree_on_all(model(nodes), feed(n=4), feed(n=1))) == ["while", "while"]


@pytest.mark.parametrize(
    "kept",
    [*([rule] for rule in pipeline.BUILT_IN), pipeline.BUILT_IN, []],
    ids=lambda rules: rules[0].name if len(rules) == 1 else len(rules),
)
def test_an_opset_9_loop_that_returns_the_outer_condition(kept):
    text = """g (int64[1] x) => (int64[1] y) {
        trips = Constant<value = int64 {4}>()
        outer = Constant<value = bool {1}>()
        y = Loop(trips, outer, x) <
            body = b (int64 i, bool go, int64[1] s) => (bool more, int64[1] t) {
                t = Add(s, i)
                more = Identity(outer)
            }> }"""
    disable = [rule.name for rule in pipeline.BUILT_IN if rule not in kept]
    agree(parse(text, 9), {"x": ints(2**40)}, disable=disable)


SCAN_BODY = """body = b (float[3] s, float[3] p, float[3] q) => (float[3] t, float[3] r) {
    m = Mul(p, w) a = Add(s, m) t = Mul(a, q) r = Neg(t) }"""


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (9, ""),
        (9, "scan_input_directions = [1, 0], scan_output_directions = [1],"),
        (11, "scan_input_axes = [1, -2], scan_output_axes = [-1],"),
        (17, "scan_input_axes = [0, 1], scan_input_directions = [0, 1], scan_output_axes = [1],"),
    ],
)
def test_scan(opset, attributes):
    nodes = f"y, z = Scan<num_scan_inputs = 2, {attributes} {SCAN_BODY}>(x, u, v)"
    proto = model(nodes, "y, z", "float[3] x, float[3,3] u, float[3,3] v", opset)
    program = agree(proto, {"x": X, "u": floats(3, 3), "v": floats(3, 3, seed=1)})
    assert control_flow(program) == ["scan"]


@pytest.mark.parametrize(("lengths", "directions"), [("", "[0, 0]"), ("lengths", "[1, 0]")])
def test_scan_with_a_batch_axis_in_opset_8(lengths, directions):
    attributes = f"num_scan_inputs = 2, directions = {directions}, {SCAN_BODY}"
    inputs = "float[2,3] x, float[2,4,3] u, int64[2] lengths"
    proto = model(f"y, z = Scan<{attributes}>({lengths}, x, u, u)", "y, z", inputs, 8)
    agree_on_all(proto, {"x": floats(2, 3), "u": floats(2, 4, 3), "lengths": ints(2, 4)})


def test_a_scan_in_a_loop_in_a_branch():
    nodes = """y = If(c) <else_branch = e () => (p) { p = Identity(x) }, then_branch = t () => (r) {
        r = Loop(n, , x) <body = b (int64 i, bool go, float[3] s) => (go, float[3] t) {
            total, t = Scan<num_scan_inputs = 1,
              body = each (float sum, float item) => (float next, float row) {
                next = Add(sum, item) row = Sin(next) }>(two, s) }> }>"""
    program = agree_on_all(model(nodes), feed(), feed(c=False))
    assert control_flow(program) == ["if", "while", "scan"]


BRANCHES = "then_branch = t () => (p) { p = Neg(x) }, else_branch = e () => (p) { p = Abs(x) }"
STEP = "body = b (i, go, s) => (go, t) { t = Neg(s) }"


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        (f"[it] y, z = If(c) <{BRANCHES}>", "number of outputs"),
        (f"m = Less(x, w) [it] y = If(m) <{BRANCHES}>", "condition is bool.3."),
        (f"[it] y = If(n) <{BRANCHES}>", "'cond' is int64"),
        (f"[it] y = Loop(n, c, x, x) <{STEP}>", "takes 3 inputs, not 4"),
        (f"[it] y = Loop(n, n, x) <{STEP}>", "'cond' is int64"),
        (f"[it] y = Loop(c, c, x) <{STEP}>", "'M' is bool"),
        (f"q = SequenceConstruct(n) [it] y = Loop(q, c, x) <{STEP}>", "'M' is a sequence"),
        ("[it] y = Loop(n, c, x) <body = b (i, go, s) => (i, s) {}>", "condition is i64"),
        ("[it] y = Scan<num_scan_inputs = 2, body = b (p) => (p) {}>(x)", "out of range"),
        ("[it] y = Scan<num_scan_inputs = 1, body = b (p) => (p) {}>(x, x)", "takes 1 inputs"),
        ("[it] y = Scan<num_scan_inputs = 1, body = b (p, q, r) => (p) {}>(x, x, x)", "too few"),
    ],
)
def test_bad_control_flow_is_refused(nodes, complaint):
    with pytest.raises(jaxgraph.Error, match=f"node 'it' .*{complaint}"):
        jaxgraph.load(model(nodes)).run(feed())


def test_a_scan_of_opset_8_needs_a_batch_axis():
    text = 'g (float[2] x) => (y) { y = Scan<num_scan_inputs = 1, body = b (p) => (p) {}>("", x) }'
    with pytest.raises(jaxgraph.Error, match=r"needs \[batch, length"):
        jaxgraph.load(parse(text, opset=8)).compile()
