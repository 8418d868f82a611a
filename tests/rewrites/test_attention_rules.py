"""Attention and rotary embedding: the exporters' forms, and the near misses."""

import numpy as np
import pytest

from tests.graphs import work
from tests.rewrites.spelled import assert_stays, only, run
from tests.support import assert_same, floats, ops, oracle

KEEP = floats(2, 1, 3, 3) > 0
KEEP[0, 0, 0], KEEP[1, 0, 1] = False, True  # a row that is masked whole, and one that is not at all
FEED = {
    **{name: floats(2, 4, 3, 6, seed=i) for i, name in enumerate("qkv")},
    "few_k": floats(2, 2, 3, 6),
    "few_v": floats(2, 2, 3, 6, seed=1),
    "one": floats(2, 1, 3, 6),
    "single": floats(1, 4, 3, 6),
    "tokens": floats(2, 3, 4, 6),
    "past": floats(2, 4, 2, 6),
    "new": floats(2, 4, 1, 6),
    "mask": floats(2, 1, 1, 3),
    "deep": floats(2, 1, 1, 1, 3),
    "hollow": floats(2, 4, 3, 0),
    "keep": KEEP,
}
CONSTANTS = {
    **{"zero": 0.0, "c": 0.4, "cap": 2.0, "inf": -np.inf, "least": -3.4e38, "low": -1e4},
    "causal": np.tri(3, dtype=bool),
    "per_head": floats(4, 1, 1),
    **{"flat": [8, 3, -1], "heads": [2, 4, 3, -1], "turned": [2, 4, 6, 3]},
    "all": [2, 1, 4, 3, 6],
    **{"first": [1], "second": [2], "copies": [2, 2, 2, 3, 6], "twice": [1, 1, 2, 1, 1]},
}
ATTENTION = {
    "kt": "Transpose<perm = [0, 1, 3, 2]>(k)",
    "product": "MatMul(q, kt)",
    "scaled": "Mul(product, c)",
    "scores": "Add(scaled, mask)",
    "p": "Softmax(scores)",
    "y": "MatMul(p, v)",
}
GUARD = {"nan": "IsNaN(p)", "safe": "Where(nan, zero, p)", "y": "MatMul(safe, v)"}
FLAT = {
    **{f"{name}3": f"Reshape({name}, flat)" for name in "qkv"},
    "kt": "Transpose<perm = [0, 2, 1]>(k3)",
    "product": "MatMul(q3, kt)",
    "y": "MatMul(p, v3)",
}


def attention(nodes, outputs="y"):
    return run(ATTENTION | nodes, FEED, CONSTANTS, outputs)


def repeated(name, axis="second", copy="Expand({}, copies)"):
    return {
        f"{name}5": f"Unsqueeze(few_{name}, {axis})",
        f"{name}s": copy.format(f"{name}5"),
        name: f"Reshape({name}s, heads)",
    }


def test_attention_has_the_names_of_its_parts():
    assert work(attention({}).graph) == [("attention", sorted(ATTENTION))]


FORMS = {
    "divided": {"scaled": "Div(product, c)", "scores": "Add(mask, scaled)"},
    "bare": {"p": "Softmax(product)"},
    "scaled operands": {"qs": "Mul(q, c)", "ks": "Mul(c, kt)", "scaled": "MatMul(qs, ks)"},
    "keys scaled first": {"ks": "Div(k, c)", "kt": "Transpose<perm = [0, 1, 3, 2]>(ks)"},
    "merged transposes": {"kt": "Transpose<perm = [0, 2, 3, 1]>(tokens)"},
    "transpose in reshapes": {
        "k3": "Reshape(k, flat)",
        "t3": "Transpose<perm = [0, 2, 1]>(k3)",
        "kt": "Reshape(t3, turned)",
    },
    "keys given as columns": {"kt": "Reshape(k, turned)"},
    "rank 3": FLAT | {"p": "Softmax(scaled)"},
    "rank 3 masked at rank 4": FLAT
    | {"s4": "Reshape(scaled, heads)", "m4": "Add(s4, mask)", "scores": "Reshape(m4, flat)"},
    "where": {"scores": "Where(keep, scaled, least)"},
    "masked_fill": {"scores": "Where(keep, inf, scaled)"},
    "causal and padded": {"seen": "Where(causal, scaled, inf)", "scores": "Add(seen, mask)"},
    "padded and causal": {"seen": "Add(scaled, mask)", "scores": "Where(causal, seen, least)"},
    "guarded": GUARD | {"bias": "Where(keep, zero, inf)", "scores": "Add(scaled, bias)"},
    "guarded where": GUARD | {"scores": "Where(keep, scaled, inf)"},
    "capped": {"t": "Tanh(scaled)", "capped": "Mul(t, cap)", "scores": "Add(capped, mask)"},
    "one group": {"k": "Identity(one)", "v": "Neg(one)"},
    "one key": {"k": "Identity(new)", "v": "Neg(new)", "p": "Softmax(scaled)"},
    "cached": {"k": "Concat<axis = 2>(past, new)"},
}


@pytest.mark.parametrize("form", FORMS)
def test_attention_is_recognized(form):
    found = ops(attention(FORMS[form]))
    assert found.count("attention") == 1
    assert not {"matmul", "softmax", "mul", "div", "tanh", "is_nan"} & set(found)


@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
@pytest.mark.parametrize(
    "masks",
    [
        {"scores": "Where(keep, scaled, least)"},
        {"drop": "Not(keep)", "scores": "Where(drop, inf, scaled)"},
        {"seen": "Where(keep, scaled, inf)", "scores": "Add(seen, mask)"},
        {"seen": "Where(causal, scaled, least)", "scores": "Where(keep, seen, inf)"},
        GUARD | {"seen": "Where(keep, scaled, inf)", "scores": "Where(causal, seen, inf)"},
    ],
)
def test_a_score_that_is_overwritten_need_not_be_finite(masks, spoilt):
    feed = {name: FEED[name].copy() for name in ("q", "k", "v")}
    feed["k"][:, :, 2, 0] = spoilt  # as in a cache's unused rows
    constants = CONSTANTS | {"keep": np.array([True, True, False]), "mask": FEED["mask"]}
    program = run(ATTENTION | masks, feed, constants)
    y = program.run(feed)
    assert "attention" in ops(program) and np.isfinite(y["y"]).all()
    assert_same(oracle(program.to_onnx(), feed), y)


def test_scales_that_keep_the_product_in_range_stay_before_it():
    feed = FEED | {name: FEED[name] * np.float32(1e20) for name in "qk"}
    program = run(ATTENTION | FORMS["scaled operands"], feed, {"c": 1e-20})
    assert only(program, "attention").attrs["scale"] == 1


@pytest.mark.parametrize("size", [1e20, 1e21])
def test_moderate_scales_stay_before_a_product_that_would_overflow_without_them(size):
    feed = FEED | {name: FEED[name] * np.float32(size) for name in "qk"}
    program = run(ATTENTION | FORMS["scaled operands"], feed, {"c": 1e-3})
    feed = {name: feed[name] for name in ("q", "k", "v", "mask")}
    y = program.run(feed)
    assert ops(program) == ["attention"] and np.isfinite(y["y"]).all()
    assert_same(oracle(program.to_onnx(), feed), y)


@pytest.mark.parametrize("spoilt", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", ["q", "few_k", "few_v", "mask"])
@pytest.mark.parametrize("queries", [1, 20])  # the guard is on the softmax, or on the result
def test_a_guard_zeroes_every_nan_of_the_softmax_and_no_other(queries, operand, spoilt):
    feed = {name: FEED[name].copy() for name in ("few_k", "few_v", "mask")}
    feed["q"] = floats(2, 4, queries, 6)
    feed[operand][0, 0, 0, 0] = spoilt
    program = run(ATTENTION | GUARD | repeated("k") | repeated("v"), feed, CONSTANTS)
    assert only(program, "attention").attrs["zero_nan_rows"] == (queries == 1)
    assert_same(oracle(program.to_onnx(), feed), program.run(feed))


TWO_MASKS = {"up": "Add(scaled, mask)", "scores": "Add(up, other)"}


def test_masks_that_cancel_still_absorb_the_scores():
    huge = np.full_like(FEED["mask"], 1e9)
    program = run(ATTENTION | TWO_MASKS, FEED | {"mask": huge, "other": -huge}, CONSTANTS)
    assert_stays(program, "attention", "recognize_attention", "may cancel")


@pytest.mark.parametrize(
    "masks",
    [
        {"other": "Where(causal, zero, inf)"},
        {"other": "Where(causal, zero, least)", "mask": "Where(keep, zero, low)"},
    ],
)
def test_masks_that_cannot_cancel_are_joined(masks):
    feed = FEED | {"keep": np.array([True, True, False])}
    assert "attention" in ops(run(ATTENTION | TWO_MASKS | masks, feed, CONSTANTS))


def test_no_rows_are_searched_for_where_the_mask_is_finite():
    program = attention(GUARD | {"scores": "Where(keep, scaled, least)"})
    assert ops(program) == ["where", "attention"]
    assert "scores" in only(program, "attention").symbols  # which does the select


@pytest.mark.parametrize(
    "casts",
    [
        {"wide": "Cast<to = 1>(scores)", "p32": "Softmax(wide)"},
        {"p16": "Softmax(scores)", "p32": "Cast<to = 1>(p16)"},
    ],
)
def test_casts_around_the_softmax_go(casts):
    feed = {name: FEED[name].astype(np.float16) for name in ("q", "k", "v", "mask")}
    nodes = ATTENTION | casts | {"p": "Cast<to = 10>(p32)"}
    assert ops(run(nodes, feed, {"c": np.float16(0.4)}, tolerance=2e-3)) == ["attention"]


@pytest.mark.parametrize(
    ("nodes", "outputs", "reason"),
    [
        ({}, "y, p", "probabilities have another user"),
        (GUARD, "y, nan", "probabilities have another user"),
        (GUARD, "y, p", "probabilities have another user"),
        ({}, "y, product", "scores have another user"),
        ({"p": "Softmax<axis = 2>(scores)"}, "y", "not over the keys"),
        ({"scores": "Add(scaled, deep)"}, "y", "mask broadcasts"),
        ({"scores": "Where(keep, scaled, low)"}, "y", "cannot stand for"),
        ({"scaled": "Add(product, mask)", "scores": "Mul(scaled, c)"}, "y", "after a mask"),
        ({"v": "Neg(one)"}, "y", "broadcast in another way"),
        ({"k": "Neg(single)", "v": "Abs(single)"}, "y", "broadcast in another way"),
        ({"v": "Neg(hollow)"}, "y", "empty"),
        ({"scaled": "Mul(product, per_head)"}, "y", ""),
        ({"scaled": "Div(c, product)"}, "y", ""),
        (GUARD | {"safe": "Where(nan, c, p)"}, "y", ""),
        ({"p32": "Softmax(scores)", "h": "Cast<to = 10>(p32)", "p": "Cast<to = 1>(h)"}, "y", ""),
    ],
)
def test_what_only_resembles_attention_stays(nodes, outputs, reason):
    assert_stays(attention(nodes, outputs), "attention", "recognize_attention", reason)


@pytest.mark.parametrize(
    ("nodes", "groups"),
    [
        (repeated("k") | repeated("v"), 2),
        (repeated("k", copy="Tile({}, twice)") | repeated("v"), 2),
        (repeated("k"), 4),
        (
            repeated("k")
            | repeated("v")
            | {"v5": "Unsqueeze(one, second)", "vs": "Expand(v5, all)"},
            4,
        ),
        (repeated("k", "first") | repeated("v", "first"), 4),  # heads 0, 1, 0, 1
    ],
)
def test_heads_are_grouped_only_if_neighbours_repeat(nodes, groups):
    _, k, v, _ = only(attention(nodes), "attention").inputs
    assert k.shape[1] == v.shape[1] == groups


ROTARY = {
    "angles": "Concat<axis = -1>(theta, theta)",
    "cosines": "Cos(angles)",
    "sines": "Sin(angles)",
    "a": "Slice(x, start, middle, last)",
    "b": "Slice(x, middle, end, last)",
    "minus": "Neg(b)",
    "turned": "Concat<axis = -1>(minus, a)",
    "straight": "Mul(x, cosines)",
    "across": "Mul(turned, sines)",
    "y": "Add(straight, across)",
}
NEIGHBOURS = {
    "column": "Unsqueeze(theta, last)",
    "both": "Concat<axis = -1>(column, column)",
    "angles": "Reshape(both, table)",
    "a": "Slice(x, start, end, last, two)",
    "b": "Slice(x, one, end, last, two)",
    "a1": "Unsqueeze(a, last)",
    "b1": "Unsqueeze(minus, last)",
    "pairs": "Concat<axis = -1>(b1, a1)",
    "turned": "Reshape(pairs, whole)",
}


def rotary(nodes):
    feed = {"x": floats(2, 3, 6), "theta": floats(3, 3), "free": floats(3, 6)}
    constants = {"start": [0], "one": [1], "two": [2], "middle": [3], "end": [6], "last": [-1]}
    constants |= {"table": [3, 6], "whole": [2, 3, 6], "deep": [2, 1, 3, 6], "rows": [2, 0, 1]}
    constants |= {"learnt": floats(3, 3), "stored": floats(3, 6), "twins": [0, 0, 1, 1, 2, 2]}
    return run(ROTARY | nodes, feed, constants)


def literal(*numbers):
    return f"Constant<value = float[6] {{{', '.join(map(str, numbers))}}}>()"


@pytest.mark.parametrize(
    ("nodes", "interleaved"),
    [
        ({}, False),
        ({"angles": "Concat<axis = -1>(learnt, learnt)"}, False),
        ({"angles": literal(1, 2, 3, 1, 2, 3)}, False),
        ({"all": "Cos(angles)", "cosines": "Gather(all, rows)"}, False),
        ({"c, d": "Split<axis = -1>(x)", "a": "Identity(c)", "b": "Identity(d)"}, False),
        (NEIGHBOURS, True),
        (NEIGHBOURS | {"angles": "Gather<axis = 1>(theta, twins)"}, True),
    ],
)
def test_rotary_is_recognized(nodes, interleaved):
    program = rotary(nodes)
    assert only(program, "rotary").attrs["interleaved"] == interleaved
    assert not {"mul", "neg", "add"} & set(ops(program))


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ({"angles": "Neg(free)"}, "the same angle"),
        ({"angles": "Neg(stored)"}, "the same angle"),
        ({"angles": "Concat<axis = -1>(theta, learnt)"}, "the same angle"),
        ({"angles": literal(1, 1, 2, 2, 3, 3)}, "the same angle"),
        ({"sines": "Add(angles, free)"}, "the same angle"),
        (NEIGHBOURS | {"angles": ROTARY["angles"]}, "the same angle"),
        (NEIGHBOURS | {"pairs": "Concat<axis = 2>(b1, a1)"}, "not put back"),
        ({"cosines": "Expand(angles, deep)"}, "broadcasts"),
        ({"cosines": "ReduceMax(angles)"}, "no angle"),
        ({"minus": "Neg(a)", "turned": "Concat<axis = -1>(minus, b)"}, ""),
        ({"a": "Slice(x, middle, end, last)"}, ""),
    ],
)
def test_what_only_resembles_rotary_stays(nodes, reason):
    assert_stays(rotary(nodes), "rotary", "recognize_rotary", reason)
