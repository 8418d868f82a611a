import numpy as np
import pytest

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
