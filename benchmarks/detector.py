"""A detector of YOLOv8n's shape with seeded weights, from the pixels to NonMaxSuppression."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

PIXELS, CLASSES = 640, 80
_BINS = 16  # of each side's distance from the anchor
_STRIDES = (8, 16, 32)
_GAIN = 1.55  # keeps the activations' size through the SiLUs
_BACKGROUND = -1.95  # the classes' bias, which leaves a few hundred scores over the threshold


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.channels = {"images": 3}
        self._rng = np.random.default_rng(0)

    def op(self, op_type: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        operands = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, operands, [name], name, **attributes))
        counts = [self.channels.get(each, 0) for each in operands]
        self.channels[name] = sum(counts) if op_type == "Concat" else counts[0]
        return name

    def _constant(self, array: np.ndarray) -> str:
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def halves(self, x: str, axis: int = 1) -> list[str]:
        names = [f"{x}_first", f"{x}_second"]
        self.nodes.append(helper.make_node("Split", [x], names, f"Split_{x}", axis=axis))
        self.channels |= dict.fromkeys(names, self.channels[x] // 2)
        return names

    def linear(self, x: str, filters: int, size: int = 1, stride: int = 1, bias: float = 0) -> str:
        kernel = self._rng.standard_normal((filters, self.channels[x], size, size), np.float32)
        kernel -= kernel.mean((1, 2, 3), keepdims=True)
        kernel *= _GAIN / kernel[0].size ** 0.5
        biases = self._rng.normal(bias, 0.1, filters).astype(np.float32)
        y = self.op("Conv", x, kernel, biases, strides=[stride] * 2, pads=[size // 2] * 4)
        self.channels[y] = filters
        return y

    def conv(self, x: str, filters: int, size: int = 1, stride: int = 1) -> str:
        y = self.linear(x, filters, size, stride)
        return self.op("Mul", y, self.op("Sigmoid", y))

    def stage(self, x: str, filters: int, depth: int = 1, is_residual: bool = False) -> str:
        parts = self.halves(self.conv(x, filters))
        for _ in range(depth):
            y = self.conv(self.conv(parts[-1], filters // 2, 3), filters // 2, 3)
            parts.append(self.op("Add", parts[-1], y) if is_residual else y)
        return self.conv(self.op("Concat", *parts, axis=1), filters)

    def pyramid(self, x: str) -> str:
        parts = [self.conv(x, self.channels[x] // 2)]
        for _ in range(3):
            parts.append(self.op("MaxPool", parts[-1], kernel_shape=[5, 5], pads=[2] * 4))
        return self.conv(self.op("Concat", *parts, axis=1), self.channels[x])

    def features(self) -> list[str]:
        x, levels = self.conv("images", 16, 3, 2), []
        for filters, depth in (32, 1), (64, 2), (128, 2), (256, 1):
            levels.append(x := self.stage(self.conv(x, filters, 3, 2), filters, depth, True))
        levels = [*levels[1:3], self.pyramid(x)]
        for i in 1, 0:
            larger = self.op("Resize", levels[i + 1], "", np.float32([1, 1, 2, 2]), mode="nearest")
            levels[i] = self.stage(self.op("Concat", larger, levels[i], axis=1), 64 << i)
        for i in 1, 2:
            smaller = self.conv(levels[i - 1], 32 << i, 3, 2)
            levels[i] = self.stage(self.op("Concat", smaller, levels[i], axis=1), 64 << i)
        return levels

    def head(self, levels: list[str], filters: int, bias: float) -> str:
        """(1, filters, anchors)"""
        maps = (self.conv(self.conv(x, filters, 3), filters, 3) for x in levels)
        outputs = (self.linear(x, filters, bias=bias) for x in maps)
        rows = [self.op("Reshape", y, np.int64([1, filters, -1])) for y in outputs]
        return self.op("Concat", *rows, axis=2)

    def boxes(self, bins: str) -> str:
        """(1, anchors, 4)"""
        grids = [np.indices((PIXELS // n,) * 2, np.float32).reshape(2, -1) + 0.5 for n in _STRIDES]
        anchors = np.concatenate(grids, 1)[None]
        strides = np.repeat(np.float32(_STRIDES), [each.shape[1] for each in grids])
        by_side = self.op("Reshape", bins, np.int64([1, 4, _BINS, -1]))
        odds = self.op("Softmax", self.op("Transpose", by_side, perm=[0, 2, 1, 3]), axis=1)
        mean = self.op("Conv", odds, np.arange(_BINS, dtype=np.float32).reshape(1, -1, 1, 1))
        before, after = self.halves(self.op("Reshape", mean, np.int64([1, 4, -1])))
        corners = self.op("Sub", anchors, before), self.op("Add", anchors, after)
        in_pixels = self.op("Mul", self.op("Concat", *corners, axis=1), strides)
        return self.op("Transpose", in_pixels, perm=[0, 2, 1])


def export(_: str, path: Path) -> None:
    b = _Builder()
    levels = b.features()
    boxes = b.boxes(b.head(levels, 4 * _BINS, 0))
    scores = b.op("Sigmoid", b.head(levels, CLASSES, _BACKGROUND))
    limits = np.int64([100]), np.float32([0.45]), np.float32([0.25])
    chosen = b.op("NonMaxSuppression", boxes, scores, *limits)
    graph = helper.make_graph(
        b.nodes,
        "detector",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, PIXELS, PIXELS])],
        [
            helper.make_tensor_value_info(boxes, TensorProto.FLOAT, [1, "anchors", 4]),
            helper.make_tensor_value_info(chosen, TensorProto.INT64, ["detections", 3]),
        ],
        b.initializers,
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
