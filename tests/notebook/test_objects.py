import pickle
import sys

import numpy as np
import pytest

import jaxgraph
from jaxgraph.runtime.executable import Executable
from tests.notebook.subjects import FEED, Page, everything
from tests.provenance.test_names import chain
from tests.support import parse

SAYS = {
    "model": ["x: float32[4, 8]", "7 nodes", "ai.onnx 17"],
    "program": ["for cpu", "y: f32[4,8]", "1 fold_constants"],
    "graph": ["= sin(", "# b/sin"],
    "explanation": ["b/sin (Sin)", "computed"],
    "kernels": ["a/dot", "b/log"],
    "nodes": ["a/turn", "folded"],
    "source map": ["7 nodes", "dead"],
    "profile": ["wall time", "a/dot"],
    "timed kernels": ["GFLOP/s", "a/dot"],
    "shares": ["shared ms", "b/neg"],
    "dump": ["The first NaN is made by 'b/log'", "-0.909297"],
    "verification": ["the rule wrong", "= neg(", "= abs("],
    "comparison": ["The first error arises at 'b/neg'", "accumulated"],
    "diagnosis": ["7 of 7 nodes", "Stage 0"],
    "diff": ["A (cpu)", "a/turn"],
}


@pytest.mark.parametrize("kind", SAYS)
def test_each_object_has_a_short_repr_and_a_page(kind):
    subject = everything()[kind]
    assert len(repr(subject)) < 200 and repr(subject).isprintable()
    text = Page(subject).text
    assert [phrase for phrase in SAYS[kind] if phrase not in text] == []


def test_showing_neither_compiles_nor_runs_nor_maps(monkeypatch):
    model = jaxgraph.load(parse("g (float[4] x) => (int64[1,n] y) { y = NonZero(x) }"))
    program = model.compile()
    for name in ("lower", "compile", "__call__"):
        monkeypatch.delattr(Executable, name)
    monkeypatch.delattr("jaxgraph.serving.runner.build")
    assert "1 NonZero" in Page(model).text
    assert "1 compiled so far" in Page(program).text
    assert "graph(" in Page(program.graph).text


def test_a_model_that_cannot_run_still_shows():
    model = jaxgraph.load(parse("g (float[n] x) => (float[n] y) { [odd] y = Unheard(x) }"))
    assert "1 Unheard" in Page(model).text
    diagnosis = model.diagnose()
    assert "cannot run" in repr(diagnosis) and "It cannot run" in Page(diagnosis).text
    assert diagnosis.to_pandas().values[:, :3].tolist() == [["odd", "Unheard", "unsupported"]]


def test_frames_hold_the_values_themselves():
    objects = everything()
    nodes = objects["source map"].to_pandas().set_index("id")
    assert list(nodes.fate[["a/turn", "a/same", "dead"]]) == ["folded", "removed", "dead"]
    kernels = objects["kernels"].to_pandas().explode("nodes").set_index("nodes")
    assert kernels.flops["a/dot"] >= 2 * 4 * 8 * 8
    profile = objects["profile"]
    assert list(profile.to_pandas().seconds) == [kernel.seconds for kernel in profile.kernels]
    shares = profile.by_op_type.to_pandas().set_index("op_type")
    assert shares.loc["Sin"].sum() == profile.by_op_type["Sin"].seconds
    made = objects["dump"].to_pandas().query("role == 'out'").set_index("tensor")
    assert (made["max"]["h"], made["nans"]["y"], made["shape"]["s"]) == (2, 32, (4, 8))
    assert objects["verification"].to_pandas()[["name", "ok"]].values.tolist() == [["y", False]]
    assert objects["diff"].to_pandas().set_index("id").fate_a["a/turn"] == "folded"


def test_an_empty_table_keeps_its_columns():
    frame = everything()["diagnosis"].to_pandas()
    assert frame.empty and list(frame) == ["id", "op_type", "place", "reason"]
    assert Page(everything()["kernels"][:0]).text.strip() == "0 kernels"


def test_tables_are_still_lists_and_dicts():
    kernels, shares = everything()["kernels"], everything()["shares"]
    assert isinstance(kernels, list) and isinstance(shares, dict)
    assert (str(kernels), str(shares)) == (str(list(kernels)), str(dict(shares)))
    assert pickle.loads(pickle.dumps((kernels, shares))) == (list(kernels), dict(shares))
    assert list(kernels[:1].to_pandas().name) == [kernels[0].name]


def test_a_page_is_small_however_large_the_model():
    ids = [f"layer.{index}/op" for index in range(10_000)]
    assert "10,000 nodes" in Page(jaxgraph.load(chain(ids))).text
    builder = jaxgraph.rewrites.Builder(graph := jaxgraph.ir.Graph())
    value = graph.add_input(jaxgraph.ir.TensorType("float32", (4,)))
    for _ in ids:
        value = builder.sin(value)
    graph.outputs = [value]
    graph.inputs[0].users[0].symbols |= set(ids)
    kernel = everything()["kernels"][0]
    kernel = type(kernel)(**vars(kernel) | {"name": "k" * 100_000, "nodes": tuple(ids)})
    kernels = type(everything()["kernels"])([kernel] * 10_000)
    for subject, confession in ((graph, "and 9,942 more"), (kernels, "1 to 30 of 10,000")):
        assert len(subject._repr_html_()) < 30_000 and len(repr(subject)) < 100
        assert confession in Page(subject).text


def test_a_long_dump_shows_the_origin_of_the_nan():
    steps = " ".join(f"[n{i}] t{i + 1} = {'Log' if i == 41 else 'Neg'}(t{i})" for i in range(60))
    model = jaxgraph.load(parse(f"g (float[2] t0) => (float[2] t60) {{ {steps} }}"))
    text = Page(model.compile(optimize=False).dump({"t0": np.ones(2, np.float32)})).text
    assert "n41 (Log)" in text and "n40 (Neg)" in text and "n0 (Neg)" not in text


def test_a_plot_has_a_bar_for_each_time(pyplot):
    profile = everything()["profile"]
    axes = profile.plot(top=1)
    assert [bar.get_width() for bar in axes.patches] == [profile.kernels[0].seconds * 1e3]
    _, mine = pyplot.subplots()
    assert profile.plot("node", ax=mine) is mine
    assert [label.get_text() for label in mine.get_yticklabels()] == list(profile.by_node)
    ends = [bar.get_x() + bar.get_width() for bar in mine.containers[-1]]
    assert ends == pytest.approx([share.seconds * 1e3 for share in profile.by_node.values()])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [({"by": "modules"}, "Did you mean 'module'"), ({"top": 0}, "1 or more")],
)
def test_a_plot_refuses(arguments, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        everything()["profile"].plot(**arguments)


@pytest.mark.parametrize(
    ("package", "extra", "use"),
    [
        ("pandas", "notebook", lambda objects: objects["dump"].to_pandas()),
        ("matplotlib", "notebook", lambda objects: objects["profile"].plot()),
        ("graphviz", "notebook", lambda objects: objects["graph"].draw()),
        ("onnxruntime", "onnxruntime", lambda o: o["model"].verify(FEED, reference="onnxruntime")),
    ],
)
def test_a_missing_extra_gives_its_install_command(package, extra, use, monkeypatch):
    objects = everything()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(jaxgraph.Error, match=rf"{package} is not installed.*'\.\[{extra}\]'"):
        use(objects)
    assert "b/log" in Page(objects["dump"]).text


def test_a_broken_extra_is_not_called_missing(monkeypatch, tmp_path):
    kernels = everything()["kernels"]
    (tmp_path / "pandas.py").write_text("import a_part_of_pandas")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "pandas", raising=False)
    with pytest.raises(jaxgraph.Error, match=r"pandas \S+ cannot be imported.*a_part_of_pandas"):
        kernels.to_pandas()
