"""How import and rewriting grow with a model, and what a call costs: `python -m benchmarks.scale`.

Times are of the processor, and leave out XLA's compilation.
"""

from __future__ import annotations

import argparse
import gc
import time
import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import jaxgraph
from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.importing.frontier import Frontier, import_stage
from jaxgraph.converters.reading.files import read_model
from jaxgraph.ir import TensorType
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine.rules import RuleContext

WIDTH = 8
SHAPE = (1, WIDTH, WIDTH, WIDTH)


class Network:
    """Collects the nodes of a model. Each is named after its one result."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self._rng = np.random.default_rng(0)

    def __call__(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def weight(self, *shape: int) -> str:
        return self.constant(self._rng.random(shape, np.float32))

    def linear(self, x: str) -> str:
        return self("Add", self("MatMul", x, self.weight(WIDTH, WIDTH)), self.weight(WIDTH))


def transformer(n: Network, x: str) -> str:
    centred = n("Sub", x, n("ReduceMean", x, axes=[-1]))
    variance = n("ReduceMean", n("Mul", centred, centred), axes=[-1])
    y = n("Div", centred, n("Sqrt", n("Add", variance, n.weight())))
    y = n("Add", n("Mul", y, n.weight(WIDTH)), n.weight(WIDTH))
    query, key, value = (n("Transpose", n.linear(y), perm=[0, 2, 1, 3]) for _ in range(3))
    scores = n("Mul", n("MatMul", query, n("Transpose", key, perm=[0, 1, 3, 2])), n.weight())
    heads = n("Transpose", n("MatMul", n("Softmax", scores), value), perm=[0, 2, 1, 3])
    x = n("Add", x, n.linear(heads))
    return n("Add", x, n.linear(n("Relu", n.linear(x))))


def convolutional(n: Network, x: str) -> str:
    y = x
    for window in (1, 3):
        y = n("Conv", y, n.weight(WIDTH, WIDTH, window, window), pads=[window // 2] * 4)
        y = n("Relu", n("BatchNormalization", y, *(n.weight(WIDTH) for _ in range(4))))
    return n("Add", x, y)


def elementwise(n: Network, x: str) -> str:
    return n("Tanh", n("Add", n("Mul", x, n.weight()), n.weight(WIDTH)))


def fan_out(n: Network, total: str) -> str:
    """Each branch reads the model's input."""
    return n("Add", total, n("Mul", n.linear("x"), n("Max", "x", n.weight(WIDTH))))


BLOCKS = {block.__name__: block for block in (transformer, convolutional, elementwise, fan_out)}


def stacked(block: Callable[[Network, str], str], nodes: int) -> onnx.ModelProto:
    network, y = Network(), "x"
    while len(network.nodes) < nodes:
        y = block(network, y)
    x, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, SHAPE) for name in ("x", y))
    graph = helper.make_graph(network.nodes, block.__name__, [x], [result], network.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def import_and_rewrite(model: onnx.ModelProto) -> tuple[float, float]:
    gc.collect()  # the graphs of earlier measurements
    start = time.process_time()
    frontier = Frontier.of(read_model(model).graph)
    stage = import_stage(frontier, {"x": TensorType(np.float32, SHAPE)}, {}, Dialect({}))
    imported = time.process_time()
    pipeline.optimize(stage.graph, RuleContext("cpu"))
    return imported - start, time.process_time() - imported


def report_growth(name: str, nodes: int, rounds: int) -> None:
    import_and_rewrite(stacked(BLOCKS[name], 100))  # fills the cache of result types
    models = {count: stacked(BLOCKS[name], count) for count in (nodes // 10, nodes)}
    times = [list(map(import_and_rewrite, models.values())) for _ in range(rounds)]
    totals = []
    for count, samples in zip(models, zip(*times, strict=True), strict=True):
        importing, rewriting = min(samples, key=sum)
        totals.append(importing + rewriting)
        growth = f", {totals[-1] / totals[0]:.1f} times as long" if count == nodes else ""
        print(
            f"{name:14} {count:7,} nodes: import {importing:5.2f} s + rewrite {rewriting:5.2f} s "
            f"= {totals[-1]:5.2f} s{growth}"
        )


def report_call_overhead(calls: int = 2000) -> None:
    model = stacked(elementwise, 1)
    scale, bias = (jax.device_put(numpy_helper.to_array(each)) for each in model.graph.initializer)
    inputs = {"x": jax.device_put(np.ones(SHAPE, np.float32))}
    program = jaxgraph.load(model).compile(inputs)
    bare = jax.jit(lambda x, bias: jax.numpy.tanh(x * scale + bias))

    def microseconds(call: Callable[[], object]) -> float:
        rounds = timeit.repeat(lambda: jax.block_until_ready(call()), number=calls, repeat=7)
        return min(rounds) / calls * 1e6

    ours = microseconds(lambda: program(inputs))
    theirs = microseconds(lambda: bare(inputs["x"], bias))
    print(f"a warm call: {ours:.1f} µs, {ours - theirs:.1f} more than a bare jitted call")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*BLOCKS, "call"])
    parser.add_argument("--nodes", type=int, default=100_000, help="the larger of the two sizes")
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts")
    arguments = parser.parse_args()
    for each in BLOCKS:
        if arguments.only in (None, each):
            report_growth(each, arguments.nodes, arguments.rounds)
    if arguments.only in (None, "call"):
        report_call_overhead()
