"""Identities, casts and slices: what each rule leaves, where it fires and where it must not."""

import numpy as np
import pytest

from tests.graphs import declined, departures, fired, work
from tests.rewrites import cases
from tests.support import floats, ints, ops

INPUTS = {
    "x": floats(4, 4),
    "z": floats(4, 4, seed=1),
    "row": floats(4),
    "nothing": floats(0, 4),
    "odd": np.float32([np.nan, np.inf, -np.inf, -0.0, 1.0001, -7.5]),
    "whole": np.int32([-7, 300, 2**24 + 1]),
    "small": np.int16([-7, 300]),
    "mask": floats(4, 4) > 0,
}
CONSTANTS = {
    **{f"n{i}": ints(i) for i in range(9)},
    "back": ints(-1),
    "before": ints(-9),
    "two": np.float32(2),
    "three": np.float32(3),
    "huge": np.float32(2.0**127),
    "twos": np.full((1, 1, 1), 2, np.float32),
    "int_two": np.int32(2),
    "square": ints(4, 4),
    "halves": ints(2, 2),
    "uneven": ints(3, 5),
    "always": np.ones((4, 4), bool),
    "never": np.array(False),
    "mixed": np.eye(4, dtype=bool),
}
FLIP = "Slice({}, back, before, n{}, back)"


def run(nodes, outputs="y"):
    return cases.run(nodes, INPUTS, CONSTANTS, outputs)


@pytest.mark.parametrize(
    ("rule", "nodes", "left"),
    [
        ("cancel_involution", "a = Neg(odd) y = Neg(a)", ""),
        ("cancel_involution", "a = Not(mask) y = Not(a)", ""),
        ("cancel_involution", f"a = {FLIP.format('x', 0)} y = {FLIP.format('a', 0)}", ""),
        ("idempotent_op", "a = Round(odd) y = Round(a)", "round"),
        ("idempotent_op", "y = Max(odd, odd)", ""),
        ("absorb_negation", "a = Neg(z) y = Add(a, x)", "sub"),
        ("absorb_negation", "a = Neg(z) y = Sub(x, a)", "add"),
        ("divide_by_power_of_two", "y = Div(odd, two)", "mul"),
        ("square_as_product", "y = Pow(odd, two)", "mul"),
        ("constant_condition", "y = Where(never, x, z)", ""),
        ("constant_condition", "y = Where(always, row, z)", "broadcast"),
        ("negated_condition", "a = Not(mask) y = Where(a, x, z)", "where"),
        ("absorb_broadcast", "a = Expand(row, square) y = Sub(a, x)", "sub"),
        ("absorb_broadcast", "a = Expand(row, square) y = Mul(a, a)", "broadcast mul"),
        ("merge_casts", "a = Cast<to = 11>(odd) y = Cast<to = 1>(a)", ""),
        ("merge_casts", "a = Cast<to = 7>(whole) y = Cast<to = 3>(a)", "cast"),
        ("merge_casts", "a = Cast<to = 1>(mask) y = Cast<to = 9>(a)", ""),
        ("merge_casts", "a = Cast<to = 1>(small) y = Cast<to = 6>(a)", "cast"),
        ("merge_slices", "a = Slice(x, n1, n4, n1, n2) y = Slice(a, n1, n2, n1)", "slice"),
        ("merge_slices", "a = Slice(x, n1, n4) y = Slice(a, n2, n1)", "slice"),
        ("slice_of_concat", "a = Concat<axis = 0>(x, z) y = Slice(a, n4, n8)", ""),
        ("slice_of_concat", "a = Concat<axis = 1>(x, z) y = Slice(a, n5, n8, n1, n2)", "slice"),
        ("concat_of_split", "a, b = Split(x, halves) y = Concat<axis = 0>(a, b)", ""),
        ("split_of_concat", "a = Concat<axis = 0>(x, z) b, y = Split(a, square)", ""),
        ("drop_empty_parts", "y = Concat<axis = 0>(nothing, x)", ""),
        ("drop_empty_parts", "y = Concat<axis = 0>(x, nothing, z)", "concat"),
    ],
)
def test_fires(rule, nodes, left):
    program = run(nodes)
    assert rule in fired(program.graph)
    assert ops(program) == left.split()


@pytest.mark.parametrize(
    ("rule", "nodes", "reason"),
    [
        ("cancel_involution", f"a = {FLIP.format('x', 0)} y = {FLIP.format('a', 1)}", ""),
        ("idempotent_op", "a = Floor(x) y = Abs(a)", ""),
        ("idempotent_op", "y = Xor(mask, mask)", ""),
        ("absorb_negation", "a = Neg(z) y = Sub(a, x)", ""),
        ("divide_by_power_of_two", "y = Div(x, three)", ""),
        ("divide_by_power_of_two", "y = Div(two, x)", ""),
        ("divide_by_power_of_two", "y = Div(whole, int_two)", "truncates"),
        ("divide_by_power_of_two", "a = Div(x, huge) y = IsNaN(a)", "subnormal"),
        ("square_as_product", "y = Pow(x, twos)", "broadcasts"),
        ("square_as_product", "y = Pow(two, x)", ""),
        ("constant_condition", "y = Where(mixed, x, z)", ""),
        ("negated_condition", "a = Not(mask) y = And(a, mixed)", ""),
        ("absorb_broadcast", "a = Expand(row, square) y = Add(a, two)", ""),
        ("absorb_broadcast", "a = Expand(row, square) y = MatMul(a, x)", ""),
        ("merge_casts", "a = Cast<to = 10>(odd) y = Cast<to = 1>(a)", "does not hold"),
        ("merge_casts", "a = Cast<to = 1>(whole) y = Cast<to = 6>(a)", "does not hold"),
        ("merge_casts", "a = Cast<to = 12>(small) y = Cast<to = 7>(a)", "does not hold"),
        ("merge_casts", "a = Cast<to = 9>(x) y = Cast<to = 1>(a)", "does not hold"),
        ("merge_casts", "a = Cast<to = 11>(whole) y = Cast<to = 1>(a)", "different ways"),
        ("merge_slices", f"a = {FLIP.format('x', 0)} y = Slice(a, n1, n2)", ""),
        ("slice_of_concat", "a = Concat<axis = 0>(x, z) y = Slice(a, n3, n5)", "several"),
        ("slice_of_concat", "a = Concat<axis = 0>(x, z) y = Slice(a, n0, n2, n1)", "several"),
        ("concat_of_split", "a, b = Split(x, halves) y = Concat<axis = 0>(b, a)", "in order"),
        ("concat_of_split", "a, b = Split(x, halves) y = Concat<axis = 1>(a, b)", "axis"),
        ("split_of_concat", "a = Concat<axis = 0>(x, z) b, y = Split(a, uneven)", "cut"),
        ("drop_empty_parts", "y = Concat<axis = 1>(nothing, nothing)", ""),
    ],
)
def test_declines(rule, nodes, reason):
    graph = run(nodes).graph
    assert rule not in fired(graph)
    assert reason in declined(graph).get(rule, "")


def test_an_inner_op_that_is_an_output_stays():
    graph = run("[e] e = Exp(x) [a] a = Neg(e) [y] y = Neg(a)", "y, a").graph
    assert [op for op, _ in work(graph)] == ["exp", "neg"]
    assert departures(graph) == {"y": "removed"}


@pytest.mark.parametrize(
    "ending",
    [
        "[y] y = Where(always, a, b)",
        "[c] c = Concat<axis = 0>(a, b) [y] y = Slice(c, n0, n4)",
        "[c] c = Concat<axis = 0>(a, b) [y] y, unused = Split(c, square)",
    ],
)
def test_what_is_not_selected_is_dead(ending):
    graph = run(f"[a] a = Exp(x) [b] b = Sin(z) {ending}").graph
    ((op, symbols),) = work(graph)
    assert op == "exp" and "b" not in symbols
    assert departures(graph)["b"] == "dead"
