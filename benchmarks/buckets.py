"""Inputs that change size on every call: `python -m benchmarks.buckets [minilm piper ...]`.

`ladders` compares choices of capacities on the MiniLM stream.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax.monitoring
import numpy as np

import jaxgraph
from benchmarks import timing, zoo

Feed = dict[str, np.ndarray]

QUERY_LENGTHS = np.clip(np.random.default_rng(0).lognormal(3.4, 0.7, 300), 4, 256).astype(int)
# name -> the model, and the batch and length of each call
STREAMS = {
    "minilm": ("minilm", [(1, n) for n in QUERY_LENGTHS]),
    "minilm-quantized": ("minilm-quantized", [(1, n) for n in QUERY_LENGTHS]),
    "bert": ("bert", [(3, n) for n in range(40, 52)]),
    "bert-both": ("bert", [(2 + n % 5, n) for n in range(40, 52)]),
    "distilgpt2": ("distilgpt2", [(3, n) for n in range(40, 52)]),
    "distilgpt2-both": ("distilgpt2", [(2 + n % 5, n) for n in range(40, 52)]),
    "mobilenetv2": ("mobilenetv2", [(1, n) for n in range(218, 230)]),
    "piper": ("piper", [(1, n) for n in range(49, 61)]),
}
LADDERS = {
    "one an octave": [8, 16, 32, 64, 128, 256],
    "the default": [],
    "four an octave": [
        8,
        12,
        16,
        20,
        24,
        28,
        32,
        40,
        48,
        56,
        64,
        80,
        96,
        112,
        128,
        160,
        192,
        224,
        256,
    ],
}

_compilations: list[float] = []


def _count(event: str, seconds: float, **_: Any) -> None:
    if event.endswith("backend_compile_duration"):
        _compilations.append(seconds)


def _each(run: Callable[[Feed], object], feeds: Sequence[Feed]) -> Callable[[], object]:
    return lambda: [run(feed) and None for feed in feeds]


def measure(stream: str, label: str = "", **options: Any) -> None:
    name, sizes = STREAMS[stream]
    path, feeds = zoo.path(name), [zoo.inputs(name, *each) for each in sizes]
    runs: dict[str, Callable[[Feed], Any]] = {}

    def ours() -> None:
        model = jaxgraph.load(path)
        runs["ours"] = lambda feed: model.run(feed, **options)
        _each(runs["ours"], feeds)()

    def peer() -> None:
        session = timing.onnx_runtime(path)
        runs["peer"] = lambda feed: session.run(None, feed)
        _each(runs["peer"], feeds)()

    _compilations.clear()
    cold, count = timing.seconds(ours), len(_compilations)
    peer_cold = statistics.median(timing.seconds(peer) for _ in range(3))
    if name == "piper":  # each round has sentences that are new, but whose buckets are warm
        fresh = (feed | {"input": np.roll(feed["input"], i)} for i in range(1, 5) for feed in feeds)
        times = []
        for feed in fresh:
            before = len(_compilations)
            row = [timing.seconds(_each(run, [feed])) for run in runs.values()]
            times += [row] * (len(_compilations) == before)
        warm = dict(zip(runs, np.sum(times, 0), strict=True))
    else:
        # A few calls at a time, so that both meet the same load on the machine.
        parts = [feeds[start : start + 10] for start in range(0, len(feeds), 10)]
        races = [timing.race({k: _each(run, x) for k, run in runs.items()}, 3) for x in parts]
        warm = {key: sum(each[key] for each in races) for key in runs}
    print(
        f"{label or stream}: {len(feeds)} calls, {count} executables. "
        f"Cold {cold:.1f} s, {cold / peer_cold:.1f} times the peer's {peer_cold:.2f} s. "
        f"Warm {warm['ours']:.2f} s, {warm['ours'] / warm['peer']:.2f} times."
    )


def main(names: list[str]) -> None:
    print(timing.describe_machine())
    jax.monitoring.register_event_duration_secs_listener(_count)
    for name in names or STREAMS:
        if name != "ladders":
            measure(name)
        for label, ladder in LADDERS.items() if name == "ladders" else ():
            measure("minilm", label, buckets={"sequence_length": ladder} if ladder else None)


if __name__ == "__main__":
    main(sys.argv[1:])
