"""What is measured, and in which order."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import NamedTuple

from benchmarks import llama

NETWORKS = ("resnet50", "bert", "distilgpt2")
DECODERS = {"llama-1b": llama.LLAMA_1B, "llama-8b": llama.LLAMA_8B}
STREAM = "stream"  # BERT's queries of changing length, from the host to the host
NAMES = (*NETWORKS, *DECODERS, STREAM)
PEERS = ("jaxgraph", "eager", "compiled")
TUNING_SECONDS = 20


class Case(NamedTuple):
    precision: str
    batch: int
    network: str
    tune: float = 0  # seconds

    def __str__(self) -> str:
        return f"{self.network + '*' * bool(self.tune):<11}{self.precision:<10}{self.batch:>5}"


class Result(NamedTuple):
    seconds: dict[str, float]
    # The norm of the error over that of the result, against PyTorch in float32 without TF32.
    errors: dict[str, float]
    # For a decoder: what a token has to read, and the bytes a second that a copy reads and writes.
    bytes_per_token: int | None = None
    bandwidth: float | None = None


def plan(names: Collection[str], on_cpu: bool) -> list[Case]:
    """What matters most comes first, since the time may run out."""
    decoders = [Case(precision, 1, name) for name in DECODERS for precision in llama.PRECISIONS]
    if on_cpu:  # by default, each path of the benchmark once
        others = NETWORKS[1:] if set(names) != set(NAMES) else ()
        cases = [Case("bfloat16", 2, "resnet50", 0.1), *decoders]
        cases += [Case("tf32", 1, name) for name in (*others, STREAM)]
    else:
        half, tf32 = (
            [Case(precision, *each) for each in itertools.product((1, 32), NETWORKS)]
            for precision in ("bfloat16", "tf32")
        )
        tuned = [Case("bfloat16", 1, name, TUNING_SECONDS) for name in NETWORKS]
        cases = [*half[:2], *decoders, *half[2:], Case("bfloat16", 1, STREAM), *tf32, *tuned]
    return [case for case in cases if case.network in names]
