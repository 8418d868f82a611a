import locale

import numpy as np
import pytest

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
