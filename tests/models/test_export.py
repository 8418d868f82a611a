"""Real models, exported and loaded again."""

import pytest

from benchmarks import zoo
from tests.export.checks import round_trip
from tests.provenance.audit import faults

pytestmark = pytest.mark.models


@pytest.mark.parametrize("name", ["minilm", "minilm-ort", *zoo.EXPORTED])
def test_exports_as_standard_onnx(name):
    exported, again = round_trip(zoo.path(name), zoo.inputs(name, 2, 16), 1e-4)
    assert [each.domain for each in exported.opset_import] == [""]
    assert faults(again) == []
    if name == "minilm":
        assert len(exported.graph.node) < 250
