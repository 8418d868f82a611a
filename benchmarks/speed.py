"""CPU time over ONNX Runtime's: `python -m benchmarks.speed [model ...] [--batch 8]`."""

from __future__ import annotations

import argparse

import jaxgraph
from benchmarks import timing, zoo

MODELS = (
    *("resnet50", "resnet50-bn", "resnet50-dynamo", "bert", "bert-dynamo"),
    *("distilgpt2", "distilgpt2-dynamo", "minilm", "piper"),
)


def measure(name: str, batch: int) -> None:
    feed = zoo.inputs(name, batch)
    model, session = jaxgraph.load(zoo.path(name)), timing.onnx_runtime(zoo.path(name))
    first = timing.seconds(lambda: model.run(feed, target="cpu"))
    ours, theirs = timing.race(
        {"ours": lambda: model.run(feed, target="cpu"), "theirs": lambda: session.run(None, feed)}
    ).values()
    row = f"{name:18} {ours * 1e3:8.1f} {theirs * 1e3:8.1f} {ours / theirs:6.2f} {first:8.1f}"
    if not name.startswith("resnet50"):
        shorter = zoo.inputs(name, batch, tokens=next(iter(feed.values())).shape[1] - 7)
        row += f" {timing.seconds(lambda: model.run(shorter, target='cpu')):12.1f}"
    print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    print(timing.describe_machine())
    print("model               ours ms   ORT ms  ratio  first s  new length s")
    for name in arguments.models:
        measure(name, arguments.batch)


if __name__ == "__main__":
    main()
