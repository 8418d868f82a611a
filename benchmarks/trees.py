"""Ensembles of trees, in CPU time over ONNX Runtime's: `python -m benchmarks.trees [model ...]`."""

from __future__ import annotations

import argparse

import numpy as np

import jaxgraph
from benchmarks import timing, zoo


def measure(name: str, rows: int) -> None:
    feed, path = zoo.inputs(name, rows), zoo.path(name)
    model, session = jaxgraph.load(path), timing.onnx_runtime(path)
    calls = {
        "ORT": lambda: session.run(None, feed),
        "ours": lambda: model.run(feed, target="cpu", strict=True),
    }
    first = timing.seconds(calls["ours"])
    ours, theirs = [*calls["ours"]().values()][-1], calls["ORT"]()[-1]
    times = timing.race(calls, rounds=50)
    print(
        f"{name}: ORT {times['ORT'] * 1e3:.2f} ms; ours {times['ours'] / times['ORT']:.2f},",
        f"first call {first:.1f} s, error {np.abs(ours - theirs).max() / np.abs(theirs).max():.0e}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--rows", type=int, default=1000)
    arguments = parser.parse_args()
    print(timing.describe_machine())
    for name in arguments.models or zoo.FORESTS:
        measure(name, arguments.rows)


if __name__ == "__main__":
    main()
