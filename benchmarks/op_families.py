"""Each heavy op family against ONNX Runtime: `python -m benchmarks.op_families [word ...]`.

A case is one node with NCHW inputs, so its time includes the change of layout that a whole network
makes only once.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

import jaxgraph
from benchmarks import timing
from jaxgraph.util.memory import aligned_copy

_RNG = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return _RNG.standard_normal(shape, np.float32)


def indices(count: int, *shape: int) -> np.ndarray:
    return _RNG.integers(count, size=shape)


def node(
    op_type: str, data: list[Any], weights: list[Any], outputs: int = 1, **attributes: Any
) -> Any:
    """A model and its inputs. A weight may be None. JAX would copy an unaligned input."""
    feed = {f"x{i}": aligned_copy(x) for i, x in enumerate(data)}
    fixed = {f"w{i}": np.asarray(x) for i, x in enumerate(weights) if x is not None}
    names = [*feed, *(f"w{i}" * (x is not None) for i, x in enumerate(weights))]
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        list(map(helper.make_empty_tensor_value_info, results)),
        [numpy_helper.from_array(x, name) for name, x in fixed.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    return model.SerializeToString(), feed


def conv(
    x: tuple[int, ...], kernel: tuple[int, ...], op_type: str = "Conv", **attributes: Any
) -> Any:
    gap = attributes.get("dilations", [1])[0]
    attributes.setdefault("pads", [(n - 1) * gap // 2 for n in kernel[2:]] * 2)
    return node(op_type, [floats(*x)], [floats(*kernel)], **attributes)


def resize(mode: str) -> Any:
    return node("Resize", [floats(1, 64, 80, 80)], [None, np.float32([1, 1, 2, 2])], mode=mode)


def recurrent(op_type: str, gates: int, batch: int, size: int, **attributes: Any) -> Any:
    weights = [floats(1, gates * size, size) / size, floats(1, gates * size, size) / size]
    return node(op_type, [floats(100, batch, size)], weights, hidden_size=size, **attributes)


def boxes(count: int) -> np.ndarray:
    corners = _RNG.random((1, count, 2), np.float32) * 600
    return np.concatenate([corners, corners + 20 + 80 * _RNG.random(corners.shape, np.float32)], 2)


CASES = {
    "Conv, depthwise 3x3": lambda: conv((1, 144, 56, 56), (144, 1, 3, 3), group=144),
    "Conv, depthwise 7x7": lambda: conv((1, 384, 14, 14), (384, 1, 7, 7), group=384),
    "Conv, depthwise 1-D": lambda: conv((1, 512, 400), (512, 1, 31), group=512),
    "Conv, 32 groups": lambda: conv((1, 256, 28, 28), (256, 8, 3, 3), group=32),
    "Conv, 16 groups 1-D": lambda: conv((1, 768, 200), (768, 48, 127), group=16),
    "Conv, dilated": lambda: conv((1, 256, 33, 33), (256, 256, 3, 3), dilations=[6, 6]),
    "Conv, stem": lambda: conv((1, 3, 224, 224), (32, 3, 3, 3), strides=[2, 2]),
    "Conv, patches": lambda: conv(
        (1, 3, 224, 224), (384, 3, 16, 16), strides=[16, 16], pads=[0] * 4
    ),
    "Conv, 1-D": lambda: conv((1, 128, 4000), (128, 128, 7), dilations=[3]),
    "Conv, 3-D": lambda: conv((1, 32, 16, 28, 28), (32, 32, 3, 3, 3)),
    "ConvTranspose, 2x2": lambda: conv(
        (1, 128, 64, 64), (128, 64, 2, 2), "ConvTranspose", strides=[2, 2]
    ),
    "ConvTranspose, 4x4": lambda: conv(
        (1, 128, 32, 32), (128, 64, 4, 4), "ConvTranspose", strides=[2, 2]
    ),
    "ConvTranspose, 1-D": lambda: conv((1, 256, 400), (256, 128, 16), "ConvTranspose", strides=[8]),
    "MaxPool, 3x3": lambda: node(
        "MaxPool", [floats(1, 64, 112, 112)], [], kernel_shape=[3, 3], strides=[2, 2]
    ),
    "MaxPool, 5x5": lambda: node(
        "MaxPool", [floats(1, 256, 20, 20)], [], kernel_shape=[5, 5], pads=[2] * 4
    ),
    "AveragePool, 3x3": lambda: node(
        "AveragePool", [floats(1, 256, 35, 35)], [], kernel_shape=[3, 3], pads=[1] * 4
    ),
    "GlobalAveragePool": lambda: node("GlobalAveragePool", [floats(8, 512, 28, 28)], []),
    "Resize, nearest": lambda: resize("nearest"),
    "Resize, linear": lambda: resize("linear"),
    "Resize, cubic": lambda: resize("cubic"),
    "GridSample": lambda: node("GridSample", [floats(1, 32, 96, 96), floats(1, 96, 96, 2) / 2], []),
    "LSTM, one sequence": lambda: recurrent("LSTM", 4, 1, 128),
    "LSTM, 16 sequences": lambda: recurrent("LSTM", 4, 16, 256),
    "GRU": lambda: recurrent("GRU", 3, 1, 256, linear_before_reset=1),
    "Gather, rows": lambda: node("Gather", [floats(30000, 384), indices(30000, 8, 512)], []),
    "GatherElements": lambda: node(
        "GatherElements", [floats(512, 1024), indices(1024, 512, 512)], [], axis=1
    ),
    "GatherND": lambda: node("GatherND", [floats(200, 200, 64), indices(200, 10000, 2)], []),
    "ScatterND": lambda: node(
        "ScatterND",
        [floats(200, 200, 64), indices(200, 10000, 2), floats(10000, 64)],
        [],
        reduction="add",
    ),
    "ScatterElements": lambda: node(
        "ScatterElements",
        [floats(2000, 64), indices(2000, 8000, 64), floats(8000, 64)],
        [],
        reduction="add",
    ),
    "TopK, 50 of 50,000": lambda: node("TopK", [floats(4, 50000)], [[50]], 2),
    "TopK, 2 of 64": lambda: node("TopK", [floats(2048, 64)], [[2]], 2),
    "NonMaxSuppression": lambda: node(
        "NonMaxSuppression",
        [boxes(8400), _RNG.random((1, 8, 8400), np.float32) ** 40],
        [[100], np.float32([0.5]), np.float32([0.25])],
    ),
}


def measure(name: str) -> None:
    content, feed = CASES[name]()
    model, session = jaxgraph.load(content), timing.onnx_runtime(content)
    calls = {"ours": lambda: model.run(feed), "peer": lambda: session.run(None, feed)}
    times = timing.race(calls, rounds=9)
    print(
        f"{name:24} {times['peer'] * 1e3:8.2f} ms {times['ours'] / times['peer']:6.1f}", flush=True
    )


if __name__ == "__main__":
    print(f"{timing.describe_machine()}. ONNX Runtime's time, and ours over it:")
    for each in CASES:
        if not sys.argv[1:] or any(word in each for word in sys.argv[1:]):
            measure(each)
