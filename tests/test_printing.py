"""Printed results fold what repeats across layers."""

import functools

import jaxgraph
from tests.support import floats, parse

LAYERS = 12
FEED = {"t0": floats(4, 8)}


@functools.cache
def layered():
    nodes = (
        f'["layer.{i}/dense/MatMul"] m{i} = MatMul(t{i}, w) present_{i} = Relu(m{i}) '
        f'["layer.{i}/Identity"] u{i} = Identity(m{i}) ["layer.{i}/Neg"] s{i} = Neg(u{i}) '
        f'["layer.{i}/Back"] t{i + 1} = Neg(s{i})'
        for i in range(LAYERS)
    )
    outputs = ", ".join(f"float[4,8] present_{i}" for i in range(LAYERS))
    text = f"g (float[4,8] t0) => ({outputs}) {{ {' '.join(nodes)} }}"
    return jaxgraph.load(parse(text, w=floats(8, 8) / 3))


def test_a_profile_has_its_top_modules_and_kernels():
    profile = layered().compile().profile(FEED, runs=1)
    text = str(profile)
    assert "layer.*/dense (x12)" in text.partition("Kernels:")[0]
    assert profile.kernels[0].name in text.partition("Kernels:")[2].splitlines()[1]


def test_a_diff_has_a_row_for_all_layers_but_keeps_every_change():
    diff = jaxgraph.diff(layered().compile(optimize=False), layered().compile())
    assert len(diff.to_pandas()) == len(diff.changes) >= LAYERS - 1
    assert "layer.*/" in str(diff) and len(str(diff).splitlines()) < LAYERS / 2


def test_verify_and_diagnose_have_a_row_for_all_outputs():
    result = layered().verify(FEED)
    assert len(result.outputs) == len(result.to_pandas()) == LAYERS
    for text in (str(result), str(layered().diagnose(FEED))):
        assert "present_* (x12)" in text and "present_3" not in text
