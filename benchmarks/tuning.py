"""Tuned programs against ONNX Runtime: `python -m benchmarks.tuning [bert:16 ...]`."""

from __future__ import annotations

import sys

import jaxgraph
from benchmarks import timing, zoo

CASES = ("resnet50:0", "bert:128", "bert:16", "minilm:8", "minilm:32")  # a model, and its tokens


def measure(case: str) -> None:
    name, _, tokens = case.partition(":")
    path, feed = zoo.path(name), zoo.inputs(name, tokens=int(tokens or 128))
    model, session = jaxgraph.load(path), timing.onnx_runtime(path)
    seconds = timing.seconds(lambda: model.compile(feed, tune=True))
    plain, tuned = model.compile(feed), model.compile(feed, tune=True)
    calls = {"plain": lambda: plain.run(feed), "tuned": lambda: tuned.run(feed)}
    times = timing.race({"peer": lambda: session.run(None, feed), **calls})
    ratios = ", ".join(f"{key} {times[key] / times['peer']:.2f}" for key in calls)
    print(f"{case}: the peer {times['peer'] * 1e3:.1f} ms; {ratios}, after {seconds:.0f} s")
    print(*(f"  {trial}" for trial in tuned.tuning), sep="\n", flush=True)


if __name__ == "__main__":
    print(timing.describe_machine())
    for each in sys.argv[1:] or CASES:
        measure(each)
