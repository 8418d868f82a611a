import re

import numpy as np
import pytest

from jaxgraph.runtime import lowering
from tests.provenance import networks
from tests.support import agree, floats, parse


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", ["demo", "transformer", "looping"])
def test_a_long_graph_is_cut_and_keeps_its_results_and_names(name, optimize, monkeypatch):
    model, feed = getattr(networks, name)()

    def working(program):
        fates = {node.id: node.fate for node in program.source_map().nodes()}
        assert "unknown" not in fates.values()
        return {id for id, fate in fates.items() if fate in ("computed", "view")}

    whole = agree(model, feed, 1e-4, target="cpu", optimize=optimize)
    monkeypatch.setattr(lowering, "_LONGEST_WHOLE", 2)
    monkeypatch.setattr(lowering, "_SECTION", 4)
    cut = agree(model, feed, 1e-4, target="cpu", optimize=optimize)
    assert 'inlineable="false"' in cut.hlo()
    assert working(cut) == working(whole)
    assert cut.profile(feed, runs=1).total_seconds > 0


def test_a_long_body_is_cut_too(monkeypatch):
    text = """g (float[3] x, int64 n) => (y) { y = Loop(n, , x) <body = step (
        int64 i, bool go, float[3] s) => (bool again, float[3] d) {
            again = Identity(go) a = Sin(s) b = Cos(a) c = Tanh(b) d = Exp(c) }> }"""
    monkeypatch.setattr(lowering, "_LONGEST_WHOLE", 3)
    monkeypatch.setattr(lowering, "_SECTION", 2)
    program = agree(parse(text), {"x": floats(3), "n": np.array(2)}, target="cpu")
    assert len(re.findall('call @section.*inlineable = "false"', program.stablehlo())) == 2
