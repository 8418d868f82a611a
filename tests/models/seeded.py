"""Exported models, node for node, with seeded weights: for tests that compile and do not run.

`graphs/` holds the zoo's files without their weights. `python -m tests.models.seeded` writes them.
"""

import gzip
from pathlib import Path

import numpy as np
import onnx

from benchmarks import zoo

NAMES = ("resnet50", "bert")


def _stored(name):
    return Path(__file__).with_name("graphs") / f"{name}.onnx.gz"


def model(name):
    proto = onnx.ModelProto.FromString(gzip.decompress(_stored(name).read_bytes()))
    rng = np.random.default_rng(0)
    for weight in proto.graph.initializer:
        weight.raw_data = (rng.random(tuple(weight.dims), np.float32) - 0.5).tobytes()
    return proto


def store(name):
    proto = onnx.load(zoo.path(name))
    for weight in proto.graph.initializer:
        assert weight.data_type == onnx.TensorProto.FLOAT, weight.name
        weight.ClearField("raw_data")
    _stored(name).write_bytes(gzip.compress(proto.SerializeToString(), mtime=0))


if __name__ == "__main__":
    for name in NAMES:
        store(name)
