"""Time a decoder's tokens at batch 1, each from its id on the host to its logits on the host."""

from __future__ import annotations

import dataclasses
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import jaxgraph
from benchmarks import generation, llama
from benchmarks.on_gpu.cases import DECODERS, Case, Result
from benchmarks.on_gpu.device import Call, Device, allow_tf32, largest_error
from benchmarks.on_gpu.torch_llama import Llama, Weights

Step = Callable[[int], Any]  # the index of a token -> its logits


class Tokens:
    """All peers go on from one seeded KV cache, so that none has to compile a prefill."""

    def __init__(self, case: Case, device: Device) -> None:
        self.precision, self.device, config = case.precision, device, DECODERS[case.network]
        # PyTorch's cache has as many slots as jaxgraph's bucket.
        self.slots, self.start, count, self.rounds = 1024, 896, 64, 4
        if device.on_cpu:
            config = dataclasses.replace(llama.SMALL, is_tied=config.is_tied)
            self.slots, self.start, count, self.rounds = 64, 8, 3, 1
        rng, shape = np.random.default_rng(0), (1, config.kv_heads, self.start, config.head_size)
        self.config, self.tokens = config, rng.integers(config.vocabulary, size=count).tolist()
        self.past = {
            f"past_key_values.{i}.{part}": rng.standard_normal(shape, np.float32).astype(np.float16)
            for i in range(config.layers)
            for part in ("key", "value")
        }

    def measure(self) -> Result:
        allow_tf32(False)
        expected = list(map(self._pytorch_step(self._network(torch.float32)), self._indices))
        self.device.release()
        runs = {peer: self._run(step) for peer, step in self._pytorch().items()}
        bandwidth = self.device.copy_bandwidth()
        self.device.release()
        with tempfile.TemporaryDirectory() as folder:
            runs["jaxgraph"] = self._run(self._jaxgraph(Path(folder)))
        context = self.start + len(self.tokens) // 2
        return Result(
            {peer: seconds for peer, (seconds, _) in runs.items()},
            {peer: largest_error(logits, expected) for peer, (_, logits) in runs.items()},
            llama.bytes_per_token(self.config, self.precision, context),
            bandwidth,
        )

    def warm_cache(self) -> None:
        self._pytorch()["compiled"](0)

    @property
    def _indices(self) -> range:
        return range(len(self.tokens))

    def _run(self, step: Step) -> tuple[float, list[Any]]:
        """The median time of a step and the logits, both from the last round, which is warm."""
        for _ in range(self.rounds):
            clock, logits = [time.perf_counter()], []
            for index in self._indices:
                logits.append(step(index))
                clock.append(time.perf_counter())
        return float(statistics.median(np.diff(clock))), logits

    def _network(self, dtype: torch.dtype) -> Llama:
        weights = Weights(llama.weights(self.config, self.precision), self.device.name, dtype)
        network = Llama(self.config, weights, self.slots)
        network.fill_cache(list(self.past.values()))
        return network

    def _pytorch(self) -> dict[str, Step]:
        eager = self._network(torch.bfloat16 if self.precision == "int4" else torch.float16)
        # As in gpt-fast: Inductor writes and tunes the one-row products. Freezing would copy the
        # weights, which are merged already.
        compiled = self.device.compile(eager, coordinate_descent_tuning=True, freezing=False)
        return {"eager": self._pytorch_step(eager), "compiled": self._pytorch_step(compiled)}

    def _pytorch_step(self, network: Call) -> Step:
        feeds = torch.tensor([[token, self.start + i] for i, token in enumerate(self.tokens)])
        held = feeds[0].to(self.device.name, copy=True)
        torch._dynamo.mark_static_address(held)
        return lambda index: network(held.copy_(feeds[index])).cpu()

    def _jaxgraph(self, folder: Path) -> Step:
        model = jaxgraph.load(llama.save(self.config, self.precision, folder / "model.onnx"))
        decoder = model.with_state(generation.STATE, target=self.device.target, strict=True)
        feeds = [
            {
                "input_ids": np.array([[token]]),
                "attention_mask": np.ones((1, self.start + i + 1), np.int64),
            }
            for i, token in enumerate(self.tokens)
        ]
        feeds[0] |= self.past
        return lambda index: decoder.run(feeds[index])["logits"]
