"""Exported models, node for node, with seeded weights, so that a test needs no download.

`graphs/` holds the zoo's files without their weights. `python -m tests.models.seeded` writes them.
"""

import gzip
from pathlib import Path

import numpy as np
import onnx

from benchmarks import zoo

NAMES = ("resnet50", "bert", "narrow-optimum")


def _stored(name):
    return Path(__file__).with_name("graphs") / f"{name}.onnx.gz"


def model(name, scale=1):
    proto = onnx.ModelProto.FromString(gzip.decompress(_stored(name).read_bytes()))
    rng = np.random.default_rng(0)
    for weight in proto.graph.initializer:
        numbers = rng.random(tuple(weight.dims), np.float32) - 0.5
        weight.raw_data = (numbers * scale if len(weight.dims) > 1 else numbers).tobytes()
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
