"""Small graphs of the kinds that optimizers get wrong. Each file's first line says which."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import agree, assert_same, every_way, floats, oracle, parse

FOLDER = Path(__file__).with_name("cases")
CASES = sorted(FOLDER.glob("*.onnxtxt"))
# What XLA itself would get wrong must also be right where the user compiles it.
OF_XLA = [
    "attention_guard_nan_score",
    "cast_uint8_after_softmax",
    "conv3x3_no_data_pixel",
    "floor_div_exact_multiple",
    "mean_of_equal_values",
    "topk_nan_from_division",
    "uint8_wraps_beside_reduce",
]


def feed_for(model):
    feed = {}
    for position, input in enumerate(model.graph.input):
        tensor = input.type.tensor_type
        noise = floats(*(dim.dim_value for dim in tensor.shape.dim), seed=position)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feed[input.name] = np.asarray(abs(noise) * 50 if dtype == np.uint8 else noise * 3, dtype)
    return feed


def case(name):
    """One that takes several calls, which its first line gives."""
    return parse((FOLDER / f"runs/{name}.onnxtxt").read_text().split("\n", 1)[1])


def read(path):
    model = parse(path.read_text().split("\n", 1)[1])
    return model, feed_for(model)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, optimize):
    agree(*read(path), optimize=optimize)


@pytest.mark.parametrize("name", OF_XLA)
def test_case_in_run_to_jax_and_export(name):
    model, feed = read(FOLDER / f"{name}.onnxtxt")
    for outputs in every_way(model, feed):
        assert_same(outputs, oracle(model, feed))
