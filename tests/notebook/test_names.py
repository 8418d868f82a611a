"""A name is text, whichever language it is shown in."""

import csv
import dataclasses
import io

import pytest

from jaxgraph import ir
from jaxgraph.cli import console
from jaxgraph.rewrites import Builder
from jaxgraph.views import tables
from jaxgraph.views.notebook import table_of
from tests.notebook.subjects import Page, everything, texts

MARKUP = "=<img src=x>{{1}}[/b]$^$"
OUR_TAGS = {"div", "p", "b", "i", "span", "pre", "table", "thead", "tbody", "tr", "th", "td"}


def test_in_html():
    for kind, subject in everything(MARKUP).items():
        page = Page(subject)
        assert MARKUP in page.text, kind
        assert page.tags <= OUR_TAGS, kind
        assert "mathjax_ignore" in subject._repr_html_()


def test_in_a_terminal(capsys):
    for kind in ("kernels", "nodes", "profile", "shares", "dump", "verification", "diff"):
        console.show(table_of(everything(MARKUP)[kind]))
        assert MARKUP in capsys.readouterr().out, kind


def test_escape_codes_in_any_field_of_a_saved_map(capsys):
    code = "\x1b[2J[/b]"
    fields = {"id": code, "op_type": code, "fate": code, "kernels": (code,), "rules": (code,)}
    node = dataclasses.replace(everything()["explanation"], **fields)
    console.show(tables.nodes([node]))
    console.show(tables.diff(dataclasses.replace(everything()["diff"], _targets=(code, "cpu"))))
    shown = capsys.readouterr().out
    assert shown.count(r"\x1b[2J[/b]") == 5
    assert "\x1b" not in shown + repr(node) + repr(type(everything()["nodes"])([node]))
    assert "\x1b" not in node._repr_html_()


@pytest.mark.parametrize("by", ["kernel", "node", "module"])
def test_in_a_plot(by, pyplot):
    with pyplot.rc_context({"svg.fonttype": "none"}):
        axes = everything(MARKUP)["profile"].plot(by)
        axes.figure.savefig(svg := io.StringIO(), format="svg")
    assert "{{1}}[/b]$^$" in svg.getvalue()  # as a formula, it would not even parse


def test_in_csv():
    rows = csv.reader(io.StringIO(everything(MARKUP)["profile"].to_csv()))
    cells = [cell for row in rows for cell in row]
    assert any(MARKUP in cell for cell in cells)
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)


def test_a_frame_has_the_name_itself():
    assert everything(MARKUP)["nodes"].to_pandas().id[0] == MARKUP + "a/turn"


@pytest.mark.graphviz
@pytest.mark.parametrize(
    "name",
    ['a"b', "ends\\", r"\N\G\l\n", "<b>x</b>", "<", "{a|<p>b}", "a:b", "&lt;&#65;", "]", "层"],
)
def test_in_a_drawing(name):
    graph = ir.Graph()
    x = graph.add_input(ir.TensorType("float32", (4,)), name)
    graph.outputs = [Builder(graph, [name]).relu(x)]
    assert texts(graph.draw(around=name)).count(name) == 2


@pytest.mark.graphviz
def test_in_a_drawing_of_a_program():
    shown = texts(everything(MARKUP)["graph"].draw(around=MARKUP + "a/dot"))
    assert MARKUP + "a/dot" in shown and MARKUP + "x" in shown
    assert any(line.startswith(MARKUP + "a/dot (MatMul) is computed") for line in shown)
