"""Bad arguments and hostile names in the debugging and provenance API."""

import csv
import dataclasses
import functools
import gzip
import io

import onnx
import pytest

import jaxgraph
from tests.debug.test_verify import ERF, WRONG_ERF, X
from tests.notebook.subjects import texts
from tests.provenance.test_names import chain
from tests.support import floats, parse


@functools.cache
def model():
    return jaxgraph.load(parse(ERF))


@pytest.mark.parametrize(
    "call",
    [
        lambda: model().compile().kernels(1),
        lambda: model().compile().explain(["erf"]),
        lambda: model().compile().source_map().save(None),
        lambda: model().compile().dump(X, op_type=["Erf"]),
        lambda: model().compile().dump(X, save=""),
        lambda: model().compile().dump(X).tensor(1),
        lambda: model().verify(X, progress=True),
        lambda: model().verify(X, reference="onnxrt"),
        lambda: model().verify(X, reference={"y": ["a", "b", "c"]}),
        lambda: model().verify(X, reference={"y": [[1], [2, 3]]}),
        lambda: jaxgraph.SourceMap.load(1),
        lambda: jaxgraph.annotate(model().compile().hlo(), model().compile()),
    ],
)
def test_a_bad_argument_is_an_error(call):
    with pytest.raises(jaxgraph.Error):
        call()


def test_saved_outputs_may_be_lists():
    assert model().verify(X, reference={"y": model().run(X)["y"].tolist()}).ok


def test_a_reproduction_replaces_only_an_earlier_one(tmp_path):
    onnx.save(parse(ERF), path := tmp_path / "model.onnx")
    before, result = path.read_bytes(), jaxgraph.load(path, custom_ops=WRONG_ERF).verify(X)
    with pytest.raises(jaxgraph.Error, match="choose an empty folder"):
        result.reproduce(tmp_path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    assert result.reproduce(tmp_path / "small") == result.reproduce(tmp_path / "small")


def test_a_reproduction_minds_the_tolerance_that_was_given(tmp_path):
    product = parse("g (float[8,8] a, float[8,8] b) => (float[8,8] y) { y = MatMul(a, b) }")
    feed, options = {"a": floats(8, 8), "b": floats(8, 8, seed=1)}, {"precision": "bfloat16"}
    path = jaxgraph.load(product).verify(feed, tolerance=1e-5, **options).reproduce(tmp_path)
    assert jaxgraph.load(path).verify(feed, tolerance=1e-5, **options).culprit == "precision"


def test_a_gzip_bomb_is_not_unpacked(tmp_path):
    (path := tmp_path / "dump.txt.gz").write_bytes(gzip.compress(bytes(1 << 24)) * 64)
    with pytest.raises(jaxgraph.Error, match="unpacks to more than 256 MiB"):
        jaxgraph.annotate(path)


def test_no_name_is_a_formula_in_csv():
    names = ["=1+1", "+1", "-1", "@SUM(A1)", '",=1', "\n=1", "\t=1"]
    profile = jaxgraph.load(chain(names)).compile().profile({"t0": floats(4, 8)}, runs=1)
    cells = [cell for row in csv.reader(io.StringIO(profile.to_csv())) for cell in row]
    assert all(any(name in cell for cell in cells) for name in names[:4])
    assert all(cell[0].isalnum() or cell[0] == "[" for cell in cells)


@pytest.mark.graphviz
def test_escape_codes_stay_text():
    code = "\x1b[2J"
    program = jaxgraph.load(chain([code])).compile()
    assert any(r"\x1b[2J" in line for line in texts(program.graph.draw(around=code)))
    saved = dataclasses.replace(program.explain(code), kernels=(code,), rules=(code,))
    assert str(saved).count(r"\x1b[2J") == 3
    with pytest.raises(jaxgraph.Error, match=r"\\x1b\[2J"):
        jaxgraph.load(code)
