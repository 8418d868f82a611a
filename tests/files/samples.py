"""One small model, and ways to store it."""

import numpy as np
import onnx
import pytest

import jaxgraph
from jaxgraph import cli
from tests.support import floats, parse

FEED = {"x": floats(2, 40)}


def model():
    nodes = "[first] a = MatMul(x, w) [bias] b = Add(a, c) [second] y = MatMul(b, v)"
    weights = {"w": floats(40, 40), "c": floats(40) * (np.arange(40) % 7 == 0)}
    return parse(
        f"g (float[2,40] x) => (float[2,40] y) {{ {nodes} }}", **weights, v=floats(40, 40, seed=1)
    )


def save_with_data(folder):
    """Saves a model with external data, as model.onnx and weights.bin."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(model(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def refusal(source):
    with pytest.raises(jaxgraph.Error) as caught:
        jaxgraph.load(source).compile()
    return str(caught.value)


def command(*arguments):
    """Runs the command, and returns its exit status."""
    with pytest.raises(SystemExit) as exit:
        cli.main(list(map(str, arguments)))
    return exit.value.code or 0
