"""`generate`'s time over ONNX Runtime's, warm: `python -m benchmarks.generate [FILE ...]`.

ONNX Runtime gets the loop that a user would write. onnxruntime-genai, which takes only the model
builder's files, runs beside it in the Python that `--genai` names.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import jaxgraph
from benchmarks import generation, timing, zoo

Generate = Callable[[list[int], int], list[int]]  # a prompt and a count -> the new ids

FILES = ("smollm2-optimum", "smollm2-fp32", "smollm2-int4")
CASES = {"long-prompt": (900, 1), "tokens": (16, 100), "short-prompt": (16, 1)}
# The most that we may take of ONNX Runtime's time, in the order of the cases.
GOALS = dict(zip(FILES, [(1.0, 1.0, None), (1.1, 1.1, None), (1.4, 1.4, 2.5)], strict=True))


def ours(model: jaxgraph.Model) -> Generate:
    return lambda prompt, count: model.with_state().generate([prompt], max_new_tokens=count)[0]


def onnx_runtime(model: jaxgraph.Model, path: Path) -> Generate:
    run = generation.by_name(timing.onnx_runtime(path))

    def generate(prompt: list[int], count: int) -> list[int]:
        talk, new, ids = generation.FeedingBack(run, model.inputs), prompt, []
        for _ in range(count):
            ids += (new := [int(talk.step(np.array([new]))[0, -1].argmax())])
        return ids

    return generate


@contextlib.contextmanager
def genai(python: str | None, path: Path) -> Iterator[Generate | None]:
    """None for a file that is not the builder's, or without a Python to run it."""
    script = Path(__file__).with_name("genai_peer.py")
    if not (python and path.with_name("genai_config.json").exists()):
        yield None
        return
    command = [python, "-P", str(script), str(path.parent), str(timing.THREADS)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        assert peer.stdin and peer.stdout
        requests, replies = peer.stdin, peer.stdout

        def generate(prompt: list[int], count: int) -> list[int]:
            print(json.dumps([prompt, count]), file=requests, flush=True)
            return json.loads(replies.readline())

        if not replies.readline():
            raise SystemExit(f"{python} could not load {path.parent} in onnxruntime-genai")
        yield generate


def measure(name: str, case: str, peers: dict[str, Generate], rounds: int) -> str:
    length, count = CASES[case]
    prompt, start = np.random.default_rng(0).integers(100, 20000, length).tolist(), time.monotonic()
    ids, cold = peers["jaxgraph"](prompt, count), time.monotonic() - start
    agreeing = np.cumprod(np.equal(ids, peers["onnxruntime"](prompt, count))).sum()
    calls = {peer: lambda call=call: call(prompt, count) for peer, call in peers.items()}
    seconds = timing.race(calls, rounds, warm_rounds=1)
    ratios = {peer: each / seconds["onnxruntime"] for peer, each in seconds.items()}
    goal = dict(zip(CASES, GOALS.get(name, ()), strict=False)).get(case)
    verdict = f"{'met' if ratios['jaxgraph'] <= goal else 'MISSED'} {goal}" if goal else ""
    beside = f"{ratios['genai']:.2f}" if "genai" in ratios else "-"
    return (
        f"{name:<17}{case:<14}{seconds['onnxruntime'] * 1e3:>8.0f}{ratios['jaxgraph']:>10.2f}"
        f"{beside:>7}{cold:>9.1f}{f'{agreeing}/{count}':>10}  {verdict}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=FILES, help="SmolLM2's files in the zoo")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    parser.add_argument("--genai", help="a Python with onnxruntime-genai")
    parser.add_argument("--warm-up", action="store_true", help="time whole programs, not regions")
    arguments = parser.parse_args()
    print(timing.describe_machine())
    print("; ".join(f"{case}: {n} ids and {count} more" for case, (n, count) in CASES.items()))
    print(f"{'file':<17}{'case':<14}ORT (ms)  jaxgraph  genai  cold (s)  same ids  goal")
    for name in arguments.files:
        model = jaxgraph.load(path := zoo.path(name))
        with genai(arguments.genai, path) as third:
            peers = {"jaxgraph": ours(model), "onnxruntime": onnx_runtime(model, path)}
            peers |= {"genai": third} if third else {}
            for case in arguments.cases:
                if arguments.warm_up:
                    model.with_state().warm_up(batch_size=1, max_length=sum(CASES[case]))
                rounds = arguments.rounds * (5 if case == "short-prompt" else 1)
                print(measure(name, case, peers, rounds), flush=True)


if __name__ == "__main__":
    main()
