"""What the bounds checks on indices cost `run`: `python -m benchmarks.index_checks [model ...]`."""

from __future__ import annotations

import sys
from unittest import mock

import jaxgraph
from benchmarks import timing, zoo


def measure(name: str, tokens: int) -> None:
    model, feed = jaxgraph.load(zoo.path(name)), zoo.inputs(name, tokens=tokens)
    # Seeds that nothing uses make three programs that share their weights.
    checked = model.compile(feed, seed=0)
    with mock.patch("jaxgraph.converters.importing.frontier.build_reports", return_value=[]):
        bare, twin = (model.compile(feed, seed=seed) for seed in (1, 2))
    programs = {"checked": checked, "bare": bare, "twin": twin}
    times = timing.race({key: lambda p=each: p.run(feed) for key, each in programs.items()}, 300)
    print(
        f"{name:17} {tokens:3} tokens: {times['bare'] * 1e3:6.2f} ms without checks, "
        f"{times['checked'] / times['bare']:.3f} of that with them "
        f"(noise: a second program without takes {times['twin'] / times['bare']:.3f}), "
        f"{len(checked.kernels()) - len(bare.kernels())} more kernels",
        flush=True,
    )


if __name__ == "__main__":
    print(timing.describe_machine())
    for each in sys.argv[1:] or ("minilm", "minilm-quantized"):
        for count in (8, 32, 128):
            measure(each, count)
