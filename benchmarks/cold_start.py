"""From `load` on, with all compilations: `python -m benchmarks.cold_start [case ...]`.

Each measurement has a process of its own, whose imports are not timed. Only `restart` has a
`cache_dir`. A ratio is to ONNX Runtime's time for the same work, in the same run.
"""

from __future__ import annotations

import functools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import generation, llama, timing, zoo
from benchmarks.buckets import QUERY_LENGTHS
from benchmarks.startup import peak_bytes
from jaxgraph import load  # now, since the package imports on first use

PROMPT, TOKENS = 32, 200
_RNG = np.random.default_rng(0)
# name -> the batch and the length, or the image's height, of each call
STREAMS = {
    "minilm": [(1, n) for n in QUERY_LENGTHS],
    "minilm-quantized": [(1, n) for n in QUERY_LENGTHS],
    "reranker": list(zip(_RNG.integers(1, 17, 35), _RNG.integers(24, 161, 35), strict=True)),
    "detr": [(1, n) for n in (480, 512, 427, 640, 375, 500, 333, 612)],
}
DECODERS = ("smollm2-optimum", "smollm2-int4")
DEPTHS = (30, 300)
_WARM_CALLS = 30


def in_new_process(function: Callable[..., Any], *arguments: str) -> Any:
    command = [sys.executable, "-m", "benchmarks.cold_start", "--child", function.__name__]
    done = subprocess.run([*command, *arguments], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def _warm_ratios(
    regional: Callable[[], object], whole: Callable[[], object], peer: Callable[[], object]
) -> str:
    times = timing.race({"regional": regional, "whole": whole, "peer": peer}, rounds=15)
    return (
        f"warm {times['regional'] / times['peer']:.2f} times the peer's, and "
        f"{times['regional'] / times['whole']:.2f} times that after warm_up"
    )


def stream(name: str) -> str:
    path, feeds = zoo.path(name), [zoo.inputs(name, *each) for each in STREAMS[name]]
    runs: dict[str, Callable[[Any], object]] = {}

    def cold(key: str, make: Callable[[], Callable[[Any], object]]) -> None:
        runs[key] = make()
        warm(key, feeds)

    def warm(key: str, feeds: Sequence[generation.Feed]) -> None:
        for feed in feeds:
            runs[key](feed)

    def session() -> Callable[[Any], object]:
        return functools.partial(timing.onnx_runtime(path).run, None)

    ours = timing.seconds(lambda: cold("regional", lambda: load(path).run))
    peer = timing.seconds(lambda: cold("peer", session))
    # The first sizes are compiled exactly, so that these calls take the same programs.
    same = [feeds[0]] * (_WARM_CALLS if name.startswith("minilm") else 1)
    runs["whole"] = load(path).compile(feeds[0]).run
    calls = (functools.partial(warm, key, same) for key in ("regional", "whole", "peer"))
    return (
        f"{len(feeds)} calls in {ours:.1f} s, {ours / peer:.2f} times the peer's {peer:.2f} s; "
        f"{_warm_ratios(*calls)}"
    )


def _steps(conversation: generation.Conversation, count: int) -> list[float]:
    """The seconds of a prompt, if it is the conversation's start, and of `count` tokens."""
    counts = [PROMPT] * (not conversation.length) + [1] * count
    tokens = (np.random.default_rng(i).integers(1000, size=(1, n)) for i, n in enumerate(counts))
    return [timing.seconds(functools.partial(conversation.step, each)) for each in tokens]


def _conversation(path: Path, is_whole: bool = False) -> generation.Conversation:
    model = load(path)
    decoder = model.with_state(generation.STATE)

    def run_whole(feed: generation.Feed) -> Any:
        outputs = decoder.run(feed)
        decoder.hlo()  # which compiles the whole step, as warm_up would
        return outputs

    return generation.Conversation(run_whole if is_whole else decoder.run, model.inputs)


def decode(name: str) -> str:
    path, made = zoo.path(name), list[generation.Conversation]()
    ours = timing.seconds(lambda: made.append(_conversation(path)))
    ours += sum(steps := _steps(made[0], TOKENS))
    peak = peak_bytes()

    def load_peer() -> None:
        run = generation.by_name(timing.onnx_runtime(path))
        made.append(generation.FeedingBack(run, made[0].inputs.values()))

    peer = timing.seconds(load_peer) + sum(_steps(made[1], TOKENS))
    whole = _conversation(path, is_whole=True)
    whole.step(np.zeros((1, made[0].length), np.int64))
    calls = (functools.partial(_steps, each, 2) for each in (made[0], whole, made[1]))
    return (
        f"a prompt and {TOKENS} tokens in {ours:.1f} s, {ours / peer:.2f} times the peer's "
        f"{peer:.2f} s; the prompt {steps[0]:.1f} s and the next token {steps[1]:.1f} s, then no "
        f"pause longer than {max(steps[2:]) / statistics.median(steps):.0f} tokens; "
        f"peak memory {peak / 1e9:.2f} GB; {_warm_ratios(*calls)}"
    )


def first_steps(path: str) -> list[float]:
    """The seconds of the prompt, of the first token, and of the first in a larger capacity."""
    prompt, first, *others = _steps(_conversation(Path(path)), 65 - PROMPT)
    return [prompt, first, max(others)]


def depth() -> str:
    with tempfile.TemporaryDirectory() as folder:
        paths = [
            llama.save(replace(llama.SMALL, layers=n), "int4", Path(folder, f"{n}.onnx"))
            for n in DEPTHS
        ]
        few, many = (in_new_process(first_steps, str(path)) for path in paths)
    steps = zip(("the prompt", "the first token", "a new bucket"), few, many, strict=True)
    times = (f"{step} {b:.1f} s against {a:.1f} s, {b / a:.1f} times" for step, a, b in steps)
    return f"{DEPTHS[1]} layers against {DEPTHS[0]}: {'; '.join(times)}"


def first_result(folder: str) -> float:
    """BERT's. Without a folder, ONNX Runtime's."""
    path, feed = zoo.path("bert"), zoo.inputs("bert")
    if not folder:
        return timing.seconds(lambda: timing.onnx_runtime(path).run(None, feed))
    return timing.seconds(lambda: load(path, cache_dir=folder).run(feed))


def restart() -> str:
    with tempfile.TemporaryDirectory() as folder:
        cold = in_new_process(first_result, folder)
        rounds = [[in_new_process(first_result, x) for x in (folder, "")] for _ in range(3)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"BERT's first result in {cold:.2f} s, and with a warm cache_dir in {ours:.2f} s, "
        f"{ours / peer:.2f} times the peer's {peer:.2f} s"
    )


CASES: dict[str, Callable[[], str]] = {
    **{name: functools.partial(in_new_process, stream, name) for name in STREAMS},
    **{name: functools.partial(in_new_process, decode, name) for name in DECODERS},
    "depth": depth,
    "restart": restart,
}


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in CASES]:
        sys.exit(f"there is no case {', '.join(unknown)}: choose from {', '.join(CASES)}")
    print(timing.describe_machine())
    for name in names or CASES:
        print(f"{name}: {CASES[name]()}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main(sys.argv[1:])
