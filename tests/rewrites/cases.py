"""Runs a few lines of ONNX through the whole pipeline, against the oracle."""

import re

import numpy as np
from onnx import helper

from tests.support import agree, parse


def run(nodes, inputs, constants, outputs="y", **options):
    """The program. Of `inputs` and `constants`, the model has those that `nodes` mention."""
    words = set(re.findall(r"\w+", nodes))
    feed = {name: np.asarray(array) for name, array in inputs.items() if name in words}
    used = {name: np.asarray(array) for name, array in constants.items() if name in words}
    model = parse(f"g () => ({outputs}) {{ {nodes} }}", **used)
    model.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    )
    return agree(model, feed, **options)
