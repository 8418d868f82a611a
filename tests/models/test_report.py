"""The explorer of a real model."""

from pathlib import Path

import pytest

import jaxgraph
from benchmarks import zoo
from tests.explorer.driver import PANES, linked_lines
from tests.provenance.networks import TARGETS

pytestmark = pytest.mark.models


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["bert", "bert-dynamo"])
def test_berts_report_is_small_and_links_every_computed_node(name, target, tmp_path):
    feed = zoo.inputs(name)
    program = jaxgraph.load(zoo.path(name)).compile(feed, target=target)
    profile = program.profile(feed, runs=1) if target == "cpu" else None
    report = program.report(tmp_path / "report.html", profile=profile)
    assert (tmp_path / "report.html").stat().st_size < 5e6
    for folder in (zoo.FOLDER, Path(jaxgraph.__file__).parent):
        assert str(folder) not in report._html
    computed = {node.id for node in program.source_map().nodes() if node.fate == "computed"}
    for pane in PANES:
        assert computed <= {id for _, ids in linked_lines(report, pane) for id in ids}, pane
