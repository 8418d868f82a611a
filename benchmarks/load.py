"""Memory over many runs and over many signatures: `python -m benchmarks.load`."""

from __future__ import annotations

import argparse
import gc
import os
import subprocess
import warnings
from collections.abc import Callable

import jax
import numpy as np
import onnx

import jaxgraph
from benchmarks.scale import BLOCKS, SHAPE, stacked

_SAMPLES = 5


def network(is_staged: bool) -> onnx.ModelProto:
    """One transformer layer with an open batch size. A NonZero after it makes a second stage."""
    model = stacked(BLOCKS["transformer"], 1)
    graph = model.graph
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    if is_staged:
        graph.node.append(onnx.helper.make_node("NonZero", [graph.output[0].name], ["places"]))
        graph.output.add(name="places")
    return model


def resident_megabytes() -> float:
    """Now, where `resource` knows only the peak."""
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


def report(title: str, count: int, step: Callable[[int], object]) -> None:
    print(title)
    for done in range(1, count + 1):
        step(done)
        if done == 1 or done % max(count // _SAMPLES, 1) == 0:
            gc.collect()
            print(
                f"  after {done:6,}: {resident_megabytes():6.1f} MB resident, "
                f"{len(gc.get_objects()):9,} objects, {len(jax.live_arrays()):3} arrays"
            )


def measure(is_staged: bool, runs: int, signatures: int) -> None:
    model, rng = jaxgraph.load(network(is_staged)), np.random.default_rng(0)

    def run(batch: int) -> object:
        return model.run({"x": rng.random((batch, *SHAPE[1:]), np.float32)}, target="cpu")

    kind = "two stages" if is_staged else "one stage"
    report(f"runs, {kind}", runs, lambda _: run(1))
    report(f"signatures, {kind}", signatures, run)
    # A model keeps too few programs to remember any of these, so each is compiled anew.
    report("the same, twice more", 2 * signatures, lambda done: run(1 + (done - 1) % signatures))
    report("after jax.clear_caches()", 1, lambda _: jax.clear_caches())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--signatures", type=int, default=200)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jaxgraph.PerformanceWarning)
    for staged in (False, True):
        measure(staged, arguments.runs, arguments.signatures)
