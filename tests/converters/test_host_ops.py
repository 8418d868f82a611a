import locale

import numpy as np
import pytest
from onnx import helper

import jaxgraph
from tests.support import agree, floats, ints, one_node

pytestmark = pytest.mark.filterwarnings("ignore::jaxgraph.PerformanceWarning")


@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [4, 7, 9]}, {"classlabels_strings": ["a", "b", "c"]}]
)
@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_zip_map(labels, shape):
    agree(*one_node("ZipMap", floats(*shape), domain="ai.onnx.ml", **labels))


@pytest.mark.parametrize("x", [ints(1, 5, 2), np.array([["b", "z"]], object)])
def test_category_mapper(x):
    categories = {"cats_int64s": [1, 2], "cats_strings": ["a", "b"]}
    agree(*one_node("CategoryMapper", x, domain="ai.onnx.ml", **categories))


@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("is_case_sensitive", [0, 1])
def test_string_normalizer(action, is_case_sensitive):
    words = np.array([["The", "the", "the end", "", "Café", "Straße"]], object)
    attributes = {"case_change_action": action, "is_case_sensitive": is_case_sensitive}
    agree(*one_node("StringNormalizer", words, stopwords=["the"], locale="C.UTF-8", **attributes))


def test_a_model_cannot_set_the_locale(monkeypatch):
    model, feed = one_node("StringNormalizer", np.array(["a"], object), locale="C")
    changes, real = [], locale.setlocale
    monkeypatch.setattr(
        locale, "setlocale", lambda kind, new=None: changes.append(new) or real(kind)
    )
    assert jaxgraph.load(model).run(feed)["out0"].tolist() == ["a"]
    assert not any(changes)


FROM_PANDAS = np.array([["a", np.nan, None, 1, 2.5, True, b"a", np.float32(0.1)]], object)
THEIR_TEXT = ["nan", "None", "1", "2.5", "True", "b'a'", "0.1"]


@pytest.mark.parametrize(
    ("op_type", "node"),
    [
        ("OneHotEncoder", {"domain": "ai.onnx.ml", "cats_strings": THEIR_TEXT}),
        ("LabelEncoder", {"domain": "ai.onnx.ml", "classes_strings": THEIR_TEXT}),
        ("StringNormalizer", {"stopwords": ["nan"], "is_case_sensitive": 1, "locale": "C"}),
        ("RegexFullMatch", {"pattern": "[a-z]+", "opset": 20}),
        ("Identity", {}),
    ],
)
def test_an_object_stands_for_its_text(op_type, node):
    model, feed = one_node(op_type, FROM_PANDAS, **node)
    agree(model, feed)
    if op_type == "LabelEncoder":
        model.opset_import[1].version = 2
        keys = model.graph.node[0].attribute[0]
        keys.name = "keys_strings"
        model.graph.node[0].attribute.append(helper.make_attribute("values_int64s", range(7)))
        agree(model, feed)


def test_the_first_label_encoder_from_numbers():
    agree(*one_node("LabelEncoder", ints(1, 5, 0), domain="ai.onnx.ml", classes_strings=["a", "b"]))


def test_strings_in_other_forms():
    model = jaxgraph.load(one_node("Identity", np.array(["", ""], object))[0])
    utf8 = np.array(["é".encode(), b"1"])
    for given in (["é", 1], np.array(["é", "1"]), np.array(["é", "1"], "T"), utf8):
        assert model.run({"in0": given})["out0"].tolist() == ["é", "1"]
    with pytest.raises(jaxgraph.Error, match="'in0' holds bytes that are not UTF-8"):
        model.run({"in0": np.array([b"\xff", b""])})
