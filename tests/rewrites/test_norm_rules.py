"""RMSNorm, GroupNorm, TensorFlow's LayerNorm, and a LayerNorm with its sum."""

import numpy as np
import pytest

from tests.graphs import declined, work
from tests.rewrites.spelled import assert_stays, only, run
from tests.support import floats, ints, ops

FEED = {
    "x": floats(2, 4, 4, 4),
    "skip": floats(2, 4, 4, 4, seed=1),
    "half": floats(2, 4, 4, 4, dtype=np.float16) * 300,  # its squares overflow
    "row": floats(4),
    "ids": ints(2, 0, -1),
    "kinds": ints(1, 1, 0),
}
CONSTANTS = {
    **{"one": 1.0, "two": 2.0, "epsilon": 0.01, "inverse_root": -0.5, "epsilons": floats(4) ** 2},
    **{"scale": floats(4), "bias": floats(4, seed=1), "scale16": floats(4, dtype=np.float16)},
    **{"gains": floats(2), "shifts": floats(2, seed=1), "deep": floats(2, 1, 1, 1, 1)},
    **{"gamma": floats(4, 1, 1), "beta": floats(4, 1, 1, seed=1), "square": floats(2, 2)},
    **{"groups": [2, 2, -1], "whole": [2, 4, 4, 4], "across": [1, 2, -1], "last": [2, 4, 4, 2, 2]},
    **{"words": floats(5, 4), "types": floats(2, 4), "positions": floats(3, 4)},
}


def norm(nodes, outputs="y"):
    return run(nodes, FEED, CONSTANTS, outputs)


RMS = {
    "squared": "Pow(x, two)",
    "variance": "ReduceMean<axes = [-1]>(squared)",
    "padded": "Add(variance, epsilon)",
    "root": "Sqrt(padded)",
    "inverse": "Reciprocal(root)",
    "normal": "Mul(x, inverse)",
    "y": "Mul(scale, normal)",
}


def test_rms_norm_has_the_names_of_its_parts():
    assert work(norm(RMS).graph) == [("rms_norm", sorted(RMS))]


@pytest.mark.parametrize(
    "nodes",
    [
        {"inverse": "Div(one, root)"},
        {"inverse": "Pow(padded, inverse_root)"},
        {"squared": "Mul(x, x)", "normal": "Div(x, root)"},
        {"variance": "ReduceMean<axes = [1]>(squared)"},
    ],
)
def test_rms_norm_is_recognized(nodes):
    assert ops(norm(RMS | nodes)) == ["rms_norm"]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ({"variance": "ReduceMean<axes = [0], keepdims = 0>(squared)"}, "keep its axes"),
        ({"padded": "Add(variance, epsilons)"}, "not a scalar"),
        ({"inverse": "Div(two, root)"}, ""),
        ({"normal": "Mul(skip, inverse)"}, ""),
    ],
)
def test_what_only_resembles_rms_norm_stays(nodes, reason):
    assert_stays(norm(RMS | nodes), "rms_norm", "recognize_rms_norm", reason)


@pytest.mark.parametrize(
    ("nodes", "outputs", "reason"),
    [({}, "y, normal", "another user"), ({"y": "Mul(normal, deep)"}, "y", "broadcasts")],
)
def test_the_scale_stays_outside_rms_norm(nodes, outputs, reason):
    program = norm(RMS | nodes, outputs)
    assert ops(program) == ["rms_norm", "mul"]
    assert reason in declined(program.graph)["rms_norm_scale"]


@pytest.mark.parametrize(
    ("changes", "outputs", "expected"),
    [
        ({}, "y", ["rms_norm"]),
        ({}, "y, normal", ["cast", "rms_norm", "cast", "mul"]),
        ({"y": "Cast<to = 11>(normal)"}, "y", ["cast", "rms_norm", "cast"]),
    ],
)
def test_casts_around_a_norm(changes, outputs, expected):
    casts = {"x": "Cast<to = 1>(half)", "low": "Cast<to = 10>(normal)", "y": "Mul(low, scale16)"}
    assert ops(run(RMS | casts | changes, FEED, CONSTANTS, outputs, tolerance=2e-3)) == expected


TENSORFLOW = RMS | {
    "mean": "ReduceMean<axes = [-1]>(x)",
    "centred": "Sub(x, mean)",
    "squared": "Mul(centred, centred)",
    "gain": "Mul(inverse, scale)",
    "normal": "Mul(x, gain)",
    "offset": "Mul(mean, gain)",
    "shift": "Sub(bias, offset)",
    "y": "Add(normal, shift)",
}


@pytest.mark.parametrize(
    "nodes",
    [
        {},
        {"gain": "Identity(inverse)"},
        {"minus": "Neg(mean)", "offset": "Mul(minus, gain)", "shift": "Add(offset, bias)"},
        {"minus": "Neg(mean)", "shift": "Mul(minus, gain)"},
        {"mean": "GlobalAveragePool(x)", "variance": "GlobalAveragePool(squared)"},
        {"normal": "Mul(centred, gain)", "y": "Add(normal, bias)"},
        {
            "squared": "Mul(x, x)",
            "power": "ReduceMean<axes = [-1]>(squared)",
            "excess": "Mul(mean, mean)",
            "variance": "Sub(power, excess)",
        },
    ],
)
def test_tensorflow_layer_norm_is_recognized(nodes):
    assert ops(norm(TENSORFLOW | nodes)) == ["layer_norm"]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ({"gain": "Mul(inverse, deep)"}, "broadcasts"),
        ({"mean": "ReduceMean<axes = [1]>(x)"}, "the same axes"),
        ({"offset": "Mul(mean, inverse)"}, ""),
        ({"shift": "Sub(offset, bias)"}, ""),
    ],
)
def test_what_only_resembles_tensorflow_layer_norm_stays(nodes, reason):
    assert_stays(norm(TENSORFLOW | nodes), "layer_norm", "recognize_layer_norm", reason)


GROUP = {
    "grouped": "Reshape(x, groups)",
    "normal": "InstanceNormalization(grouped, gains, shifts)",
    "back": "Reshape(normal, whole)",
    "scaled": "Mul(back, gamma)",
    "y": "Add(scaled, beta)",
}
BY_MOMENTS = GROUP | {
    "mean": "ReduceMean<axes = [2]>(grouped)",
    "centred": "Sub(grouped, mean)",
    "squared": "Mul(centred, centred)",
    **{name: RMS[name] for name in ("variance", "padded", "root")},
    "normal": "Div(centred, root)",
}
CHANNELS_LAST = BY_MOMENTS | {
    "grouped": "Reshape(x, last)",
    "mean": "ReduceMean<axes = [1, 2, 4]>(grouped)",
    "variance": "ReduceMean<axes = [1, 2, 4]>(squared)",
    "scaled": "Mul(normal, square)",
    "back": "Reshape(scaled, whole)",
    "y": "Add(back, bias)",
}


@pytest.mark.parametrize(
    "nodes", [GROUP, BY_MOMENTS, BY_MOMENTS | {"y": "Add(back, beta)"}, CHANNELS_LAST]
)
def test_group_norm_is_recognized(nodes):
    program = norm(nodes)
    assert ops(program) == ["group_norm"]
    assert {"grouped", "normal", "back", "y"} <= set(only(program, "group_norm").symbols)


@pytest.mark.parametrize(
    ("nodes", "outputs", "rule", "reason"),
    [
        (GROUP | {"grouped": "Reshape(x, across)"}, "y", "from_instance_norm", "one example"),
        (GROUP, "y, normal", "from_instance_norm", "another user"),
        (BY_MOMENTS, "y, normal", "from_layer_norm", "another user"),
        (CHANNELS_LAST | {"scaled": "Mul(normal, gains)"}, "y", "from_layer_norm", "each channel"),
        (
            CHANNELS_LAST
            | {
                "mean": "ReduceMean<axes = [1, 3, 4]>(grouped)",
                "variance": "ReduceMean<axes = [1, 3, 4]>(squared)",
            },
            "y",
            "from_layer_norm",
            "whole channels",
        ),
        (GROUP | {"scaled": "Mul(back, scale)"}, "y", "affine", "each channel"),
        (GROUP, "y, back", "affine", "another user"),
    ],
)
def test_what_group_norm_cannot_take_stays(nodes, outputs, rule, reason):
    assert reason in declined(norm(nodes, outputs).graph)[f"group_norm_{rule}"]


SKIP = {"total": "Add(x, skip)", "y": "LayerNormalization(total, scale, bias)"}
EMBED = SKIP | {
    "word": "Gather(words, ids)",
    "kind": "Gather(types, kinds)",
    "both": "Add(word, kind)",
    "total": "Add(both, positions)",
}


def test_skip_layer_norm_is_recognized():
    assert work(norm(SKIP).graph) == [("skip_layer_norm", ["total", "y"])]


def test_embed_layer_norm_leaves_the_lookups_their_own_names():
    nodes = work(norm(EMBED).graph)
    checks = [each for each in nodes if each[0] != "gather" and {"word", "kind"} >= {*each[1]}]
    assert [each for each in nodes if each not in checks] == [
        ("gather", ["word"]),
        ("gather", ["kind"]),
        ("embed_layer_norm", ["both", "total", "y"]),
    ]


@pytest.mark.parametrize(
    ("nodes", "outputs", "op", "reason"),
    [
        (SKIP, "y, total", "skip_layer_norm", "another user"),
        (SKIP | {"total": "Add(x, row)"}, "y", "skip_layer_norm", "broadcast"),
        (EMBED, "y, total", "embed_layer_norm", "another user"),
        (EMBED, "y, both", "embed_layer_norm", ""),
        (EMBED | {"kind": "Neg(row)"}, "y", "embed_layer_norm", ""),
    ],
)
def test_the_sum_stays_outside(nodes, outputs, op, reason):
    assert_stays(norm(nodes, outputs), op, f"recognize_{op}", reason)
