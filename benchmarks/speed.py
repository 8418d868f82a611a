"""CPU time over ONNX Runtime's: `python -m benchmarks.speed [model ...] [options]`.

OpenVINO joins as a second peer if it is installed.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable

import jax
import numpy as np

import jaxgraph
from benchmarks import timing, zoo

FLOAT32 = ("resnet50", "bert", "distilgpt2", "minilm")
OTHERS = ("resnet50-qdq", "minilm-quantized", "piper", "mobilenetv2", "detector", *zoo.KERAS)


def square_product() -> tuple[Callable[[], object], int]:
    """The machine's best GEMM, and its FLOPs."""
    matrix, product = jax.device_put(np.ones((2048, 2048), np.float32)), jax.jit(jax.numpy.matmul)
    return lambda: product(matrix, matrix).block_until_ready(), 2 * 2048**3


def measure(name: str, batch: int, tokens: int, rounds: int, bfloat16: bool) -> None:
    feed, path = zoo.inputs(name, batch, 224 if name == "mobilenetv2" else tokens), zoo.path(name)
    model, session = jaxgraph.load(path), timing.onnx_runtime(path)
    run = functools.partial(model.run, target="cpu")
    notes = [f"first call {timing.seconds(lambda: run(feed)):.1f} s"]
    calls = {"ORT": lambda: session.run(None, feed), "ours": lambda: run(feed)}
    # Of a model of its own, since `run` would take the whole program too.
    program = jaxgraph.load(path).compile(feed, target="cpu")
    calls["compiled"] = lambda: program.run(feed)
    if name in FLOAT32 and bfloat16:
        calls["bfloat16"] = lambda: run(feed, precision="bfloat16")
        (ours,), (theirs,) = run(feed, precision="bfloat16").values(), session.run(None, feed)
        notes.append(f"bfloat16 error {abs(ours - theirs).max() / abs(theirs).max():.1%}")
    if name in FLOAT32 and (peer := timing.openvino(path, feed)):
        calls["OpenVINO"] = peer
    gemm, gemm_flops = square_product()
    times = timing.race({**calls, "gemm": gemm}, rounds)

    if name in FLOAT32:
        # Node for node, so that the multiplications which Winograd saves still count.
        kernels = model.compile(feed, target="cpu", optimize=False).kernels()
        peak = gemm_flops / times["gemm"]
        share = sum(kernel.flops for kernel in kernels) / times["ours"] / peak
        notes.append(f"{share:.0%} of {peak / 1e9:.0f} GFLOP/s")
    if name == "piper":
        shorter = zoo.inputs(name, batch, tokens - 7)
        notes.append(f"a new length {timing.seconds(lambda: run(shorter)):.1f} s")
    ratios = [f"{peer} {times[peer] / times['ORT']:.2f}" for peer in calls if peer != "ORT"]
    print(f"{name}: ORT {times['ORT'] * 1e3:.1f} ms;", ", ".join(ratios + notes), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--bfloat16", action="store_true")
    arguments = parser.parse_args()
    print(timing.describe_machine())
    for name in arguments.models or (FLOAT32 + OTHERS if arguments.batch == 1 else FLOAT32):
        rounds = max(25 // arguments.batch, 7)
        measure(name, arguments.batch, arguments.tokens, rounds, arguments.bfloat16)


if __name__ == "__main__":
    main()
