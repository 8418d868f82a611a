"""Time for a token, over ONNX Runtime's: `python -m benchmarks.decoding [smollm2-int4 ...]`."""

from __future__ import annotations

import statistics
import sys
import time

import numpy as np

import jaxgraph
from benchmarks import generation, timing, zoo

MODELS = [f"smollm2-{each}" for each in ("optimum", "fp32", "fp16", "int8", "int4")] + ["whisper"]
PROMPT, STEPS, LONG_PROMPT = 16, 40, 880


def tokens(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(100, 20000, (1, count))


def measure(name: str) -> None:
    path, start = zoo.path(name), time.perf_counter()
    model = jaxgraph.load(path)
    loading, context = time.perf_counter() - start, {}
    if name == "whisper":
        context["encoder_hidden_states"] = (
            np.random.default_rng(0).normal(size=(1, 1500, 384)).astype(np.float32)
        )
    peer, decoder = (
        generation.by_name(timing.onnx_runtime(path)),
        model.with_state(generation.STATE),
    )

    def conversations() -> dict[str, generation.Conversation]:
        decoder.reset()
        return {
            "with_state": generation.Conversation(decoder.run, model.inputs, context),
            "own loop": generation.FeedingBack(model.run, model.inputs, context),
            "peer": generation.FeedingBack(peer, model.inputs, context),
        }

    def in_turns(talks: dict[str, generation.Conversation], new: np.ndarray) -> dict[str, float]:
        return {key: timing.seconds(lambda x=x: x.step(new)) for key, x in talks.items()}

    for length in (PROMPT,) if name == "whisper" else (PROMPT, LONG_PROMPT):
        cold = in_turns(talks := conversations(), prompt := tokens(length, 0))
        first = in_turns(talks, tokens(1, 0))
        warm = in_turns(talks := conversations(), prompt)
        times = [in_turns(talks, tokens(1, seed)) for seed in range(STEPS)]
        each = {key: statistics.median(row[key] for row in times) for key in talks}
        print(
            f"{name}, {length} to {length + STEPS} tokens. A token takes the peer "
            f"{each['peer'] * 1e3:.1f} ms; with_state {each['with_state'] / each['peer']:.2f} "
            f"times that, the own loop {each['own loop'] / each['peer']:.2f}. "
            f"The prompt takes the peer {warm['peer'] * 1e3:.0f} ms, and with_state "
            f"{warm['with_state'] * 1e3:.0f} ms. Cold, "
            f"after {loading:.1f} s of loading: the prompt {cold['with_state']:.1f} s, the next "
            f"token {first['with_state']:.1f} s.",
            flush=True,
        )


if __name__ == "__main__":
    print(timing.describe_machine())
    for each in sys.argv[1:] or MODELS:
        measure(each)
