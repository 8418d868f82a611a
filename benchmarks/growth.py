"""Time and peak memory at BERT's size and at ten times that: `python -m benchmarks.growth`.

Each case runs from the file to its first result in a new process. The largest needs 4.4 GB of
temporary files.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import jaxgraph
from benchmarks.startup import peak_bytes

BERT_NODES, BERT_MEGABYTES = 977, 436
_NODES_PER_BLOCK = 8
_TOKENS = 16


def write_model(path: Path, nodes: int, megabytes: float) -> None:
    """Residual blocks of one square weight each, which is as wide as the total asks for."""
    blocks = max(nodes // _NODES_PER_BLOCK, 1)
    width = max(round(math.sqrt(megabytes * 1e6 / 4 / blocks)), 2)
    graph, rng = onnx.GraphProto(name="growth"), np.random.default_rng(0)

    def node(op_type: str, *inputs: str) -> str:
        name = f"{op_type}_{len(graph.node)}"
        graph.node.append(helper.make_node(op_type, inputs, [name], name))
        return name

    with path.with_suffix(".data").open("wb") as data:

        def weight(*shape: int) -> str:
            name, offset = f"weight_{len(graph.initializer)}", data.tell()
            length = data.write((rng.random(shape, np.float32) - 0.5) / math.sqrt(width))
            tensor = graph.initializer.add(name=name, dims=shape, data_type=TensorProto.FLOAT)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": Path(data.name).name, "offset": offset, "length": length}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            return name

        x = "x"
        for _ in range(blocks):
            y = node("LayerNormalization", x, weight(width), weight(width))
            y = node("Add", node("MatMul", y, weight(width, width)), weight(width))
            y = node("Mul", node("Tanh", node("Mul", y, node("Sigmoid", y))), weight(width))
            x = node("Add", x, y)
    graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, (_TOKENS, width)))
    graph.output.add(name=x)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def first_result(path: Path) -> tuple[float, int]:
    """Seconds, and the bytes by which the peak exceeds that of a process that has started JAX."""
    import jax

    from jaxgraph.runtime import targets

    load = jaxgraph.load
    targets.resolve("cpu")
    jax.block_until_ready(jax.jit(abs)(1.0))
    idle, start = peak_bytes(), time.perf_counter()
    model = load(path)
    x = np.random.default_rng(0).random(model._compiler.interface.declared["x"].shape, np.float32)
    (y,) = model.run({"x": x}, target="cpu").values()
    seconds = time.perf_counter() - start
    assert np.isfinite(y).all()
    return seconds, peak_bytes() - idle


def in_new_process(*arguments: object) -> str:
    command = [sys.executable, "-m", "benchmarks.growth", *map(str, arguments)]
    return subprocess.check_output(command, text=True)


def report(nodes: int, megabytes: float) -> None:
    base = None
    for more_nodes, more_weights in ((1, 1), (10, 1), (1, 10), (10, 10)):
        count, size = nodes * more_nodes, megabytes * more_weights
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            # Written elsewhere too: on Linux a child's peak starts at its parent's.
            in_new_process("--write", path, "--nodes", count, "--megabytes", size)
            seconds, memory = json.loads(in_new_process("--run", path))
        base = base or (seconds, max(memory, 1))
        print(
            f"{count:6,} nodes, {size:6,.0f} MB of weights: "
            f"{seconds:6.2f} s ({seconds / base[0]:4.1f} times), "
            f"{memory / 1e6:6,.0f} MB above an idle process ({memory / base[1]:4.1f} times)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=BERT_NODES, help="of the smallest case")
    parser.add_argument("--megabytes", type=float, default=BERT_MEGABYTES, help="of its weights")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--run", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.write:
        write_model(given.write, given.nodes, given.megabytes)
    elif given.run:
        print(json.dumps(first_result(given.run)))
    else:
        report(given.nodes, given.megabytes)
