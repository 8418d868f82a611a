"""Small graphs of the kinds that optimizers get wrong. Each file's first line says which."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import agree, floats, parse

CASES = sorted(Path(__file__).with_name("cases").glob("*.onnxtxt"))


def feed_for(model):
    feed = {}
    for position, input in enumerate(model.graph.input):
        tensor = input.type.tensor_type
        noise = floats(*(dim.dim_value for dim in tensor.shape.dim), seed=position)
        feed[input.name] = np.asarray(
            noise * 3, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        )
    return feed


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, optimize):
    model = parse(path.read_text().split("\n", 1)[1])
    agree(model, feed_for(model), optimize=optimize)
