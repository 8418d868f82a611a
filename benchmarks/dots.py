"""XLA's CPU dot alone, over ONNX Runtime's, on BERT's largest weights: `python -m benchmarks.dots`.

There are enough weights that none stays in the cache, as in a model.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks import timing
from benchmarks.scale import Network

WIDTH, HIDDEN, LAYERS = 768, 3072, 6


def write_model(path: Path, weights: Sequence[np.ndarray]) -> None:
    network, y = Network(), "x"
    for weight in weights:
        y = network("Relu", network("MatMul", y, network.constant(weight)))
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("x", y)]
    graph = helper.make_graph(network.nodes, "dots", *ends, network.initializers)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def on_the_right(weights: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    return functools.reduce(lambda x, weight: jax.nn.relu(x @ weight), weights, x)


def on_the_left(weights: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    return functools.reduce(lambda x, weight: jax.nn.relu(weight @ x), weights, x)


def forms(weights: Sequence[np.ndarray], x: np.ndarray) -> dict[str, Callable[[], object]]:
    def timed(function: Callable[..., jax.Array], *arguments: object) -> Callable[[], object]:
        jitted, placed = jax.jit(function), jax.device_put(arguments)
        return lambda: jitted(*placed).block_until_ready()

    return {
        "weights on the right": timed(on_the_right, weights, x),
        "as constants": timed(functools.partial(on_the_right, weights), x),
        "on the left": timed(on_the_left, [weight.T.copy() for weight in weights], x.T.copy()),
    }


def main() -> None:
    rng = np.random.default_rng(0)
    shapes = [(WIDTH, HIDDEN), (HIDDEN, WIDTH)] * LAYERS
    weights = [rng.standard_normal(shape, np.float32) / 32 for shape in shapes]
    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder, "dots.onnx"), weights)
        session = timing.onnx_runtime(path)
    print(timing.describe_machine())
    for rows in (16, 128, 1024):
        x = rng.standard_normal((rows, WIDTH), np.float32)
        calls = forms(weights, x)
        times = timing.race({"ORT": functools.partial(session.run, None, {"x": x}), **calls}, 15)
        ratios = ", ".join(f"{name} {times[name] / times['ORT']:.2f}" for name in calls)
        print(f"{rows:4} rows: ORT {times['ORT'] * 1e3:.1f} ms; {ratios}")


if __name__ == "__main__":
    main()
