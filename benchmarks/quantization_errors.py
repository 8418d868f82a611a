"""Does `compare` name what quantization hurts? `python -m benchmarks.quantization_errors`.

Five nodes are left in float, and ONNX Runtime measures the error of the output on other inputs.
"""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import jaxgraph
from benchmarks import ort_tools, zoo

QUANTIZED = {"minilm": "minilm-quantized", "resnet50": "resnet50-qdq"}
NODES = 5


def input_sets(name: str, first: int, count: int) -> Iterator[dict[str, np.ndarray]]:
    batch = zoo.inputs(name, batch=8, tokens=32)
    return ({k: x[row : row + 1] for k, x in batch.items()} for row in range(first, first + count))


def left_in_float(name: str, ids: Collection[str]) -> onnx.ModelProto:
    if name == "resnet50":
        with tempfile.TemporaryDirectory() as folder:
            ort_tools.quantize_resnet(name, path := Path(folder, "model.onnx"), ids)
            return onnx.load(path)
    # The published file cannot be made again, so the float nodes are put back into it.
    plain, model = (onnx.load(zoo.path(each)) for each in (name, QUANTIZED[name]))
    restored = {node.output[0]: node for node in plain.graph.node if node.name in ids}
    for node in model.graph.node:
        if node.output[0] in restored:
            node.CopyFrom(restored[node.output[0]])
            node.name += "_float"
    missing = {each for node in restored.values() for each in node.input}
    missing -= {each.name for each in model.graph.initializer}
    model.graph.initializer.extend(x for x in plain.graph.initializer if x.name in missing)
    return model


def outputs(name: str, model: onnx.ModelProto) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return np.stack([session.run(None, feed)[0] for feed in input_sets(name, 2, 4)])


def errors(name: str, draws: int) -> tuple[float, float, list[float]]:
    """With no node in float, with the worst, and with each draw of quantized nodes."""
    expected = outputs(name, onnx.load(zoo.path(name)))

    def error(model: onnx.ModelProto) -> float:
        return float(np.linalg.norm(outputs(name, model) - expected) / np.linalg.norm(expected))

    result = jaxgraph.compare(zoo.path(name), zoo.path(QUANTIZED[name]), input_sets(name, 0, 2))
    ranked = [id for id, each in result.by_node.items() if each > result.tolerance]
    rng = np.random.default_rng(0)
    choices = [ranked[:NODES], *(rng.choice(ranked, NODES, False).tolist() for _ in range(draws))]
    worst, *drawn = (error(left_in_float(name, ids)) for ids in choices)
    return error(onnx.load(zoo.path(QUANTIZED[name]))), worst, drawn


if __name__ == "__main__":
    for name in QUANTIZED:
        whole, worst, drawn = errors(name, draws=5)
        print(
            f"{name}: an error of {whole:.4f}; {worst:.4f} with the worst {NODES} in float, and "
            f"{statistics.mean(drawn):.4f} with random ones ({min(drawn):.4f} to {max(drawn):.4f})",
            flush=True,
        )
