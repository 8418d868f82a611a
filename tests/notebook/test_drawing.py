import json

import numpy as np
import pytest

import jaxgraph
from jaxgraph import ir
from jaxgraph.rewrites import Builder
from tests.notebook.subjects import everything, texts
from tests.provenance.networks import compiled, demo
from tests.support import parse


def clusters(picture):
    """Each cluster's label with its nodes' labels, as dot reads them."""
    objects = json.loads(picture.pipe("dot_json"))["objects"]
    return {
        each["label"]: " ".join(objects[index]["label"] for index in each["nodes"])
        for each in objects
        if each["name"].startswith("cluster")
    }


def together(picture, kernel):
    (members,) = (text for label, text in clusters(picture).items() if f">{kernel}<" in label)
    return members


@pytest.mark.graphviz
def test_a_kernel_is_a_cluster():
    program = everything()["program"]
    (kernel,) = program.explain("b/log").kernels
    members = together(program.graph.draw(), kernel)
    assert "b/log" in members and "b/sin" in members and "a/dot" not in members


@pytest.mark.graphviz
@pytest.mark.gpu_compiler
def test_an_inferred_link_is_marked():
    program = compiled(demo, "h100")
    members = together(program.graph.draw("stem/Relu"), *program.explain("stem/Relu").kernels)
    assert "~stem/Relu" in members and ">stem/Conv" in members


@pytest.mark.graphviz
@pytest.mark.parametrize(
    ("radius", "ops"),
    [(0, {"sin"}), (1, {"neg", "sin", "log"}), (2, {"matmul", "neg", "sin", "log", "return"})],
)
def test_the_radius(radius, ops):
    shown = set(texts(everything()["graph"].draw("b/sin", radius=radius)))
    assert shown & {"x", "matmul", "neg", "sin", "log", "return"} == ops
    assert "…" in shown


@pytest.mark.graphviz
@pytest.mark.parametrize(
    ("id", "fate", "is_drawn"),
    [("a/turn", "folded", True), ("a/same", "removed", True), ("dead", "dead", False)],
)
def test_a_node_that_is_gone_says_its_fate(id, fate, is_drawn):
    graph = everything()["graph"]
    shown = texts(graph.draw(id))
    assert f") is {fate}" in " ".join(shown)
    assert ("matmul" in shown) == is_drawn
    assert f"left the graph: {fate}" in " ".join(texts(graph.copy().draw(id)))


@pytest.mark.graphviz
def test_bodies_stages_and_calls():
    text = """
    <ir_version: 10, opset_import: ["" : 17, "my" : 1]>
    g (float[4] x, bool c) => (float[1,n] y) {
      [call] t = my.F(x)
      [choice] u = If(c) <
        then_branch = a () => (float[4] p) { [inner] p = Sin(t) },
        else_branch = b () => (float[4] q) { q = Cos(t) }>
      [find] i = NonZero(u)
      [late] y = Cast<to = 1>(i)
    }
    <domain: "my", opset_import: ["" : 17]> F (a) => (b) { [held] b = Exp(a) }"""
    program = jaxgraph.load(parse(text)).compile()
    assert "no run has reached" in " ".join(texts(program.graph.draw("late")))
    program.run({"x": np.ones(4, np.float32), "c": np.array(True)})
    for id, neighbour in (("call", "call/held"), ("inner", "choice"), ("late", "cast")):
        assert neighbour in texts(program.graph.draw(id, radius=1))
    assert {"sin", "cos", "cast"} <= set(texts(program.graph.draw()))


@pytest.mark.graphviz
def test_a_huge_neighbourhood_is_bounded():
    graph = ir.Graph()
    hub = Builder(graph, ["hub"]).relu(graph.add_input(ir.TensorType("float32", (4,))))
    builder = Builder(graph)
    graph.outputs = [builder.sin(hub) for _ in range(10_000)]
    for picture in (graph.draw("hub"), graph.draw()):
        shown = texts(picture)
        assert "hub" in shown and shown.count("sin") == 78
        assert any("leaves out 9,923 nodes" in line for line in shown)


@pytest.mark.graphviz
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"around": "b/Sin"}, "Did you mean 'b/sin'"),
        ({"around": 3}, "an ONNX node's id"),
        ({"radius": -1}, "0 or more"),
    ],
)
def test_bad_arguments(arguments, complaint):
    for graph in (everything()["graph"], everything()["graph"].copy()):
        with pytest.raises(jaxgraph.Error, match=complaint):
            graph.draw(**arguments)


def test_without_dot(monkeypatch, tmp_path):
    graph = everything()["graph"]
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(jaxgraph.Error, match="apt install graphviz"):
        graph.draw()
