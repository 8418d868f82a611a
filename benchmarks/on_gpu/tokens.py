"""Time greedy decoding at batch 1, with the loop on the device, and check each peer's logits."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import jaxgraph
from benchmarks import llama, timing
from benchmarks.on_gpu.cases import DECODERS, Case, Result
from benchmarks.on_gpu.device import Call, Device, allow_tf32, largest_error
from benchmarks.on_gpu.torch_llama import Llama, Weights


class Peer(NamedTuple):
    step: Callable[[int], Any]  # the index of a given token -> its logits
    generate: Callable[[], list[int]]  # greedy ids, one fewer than the given tokens


class Tokens:
    """All peers go on from one seeded KV cache, so that none has to compile a prefill."""

    def __init__(self, case: Case, device: Device) -> None:
        self.precision, self.device, config = case.precision, device, DECODERS[case.network]
        # PyTorch's cache has as many slots as jaxgraph's bucket.
        self.slots, self.start, count, self.rounds = 1024, 896, 64, 4
        if device.on_cpu:
            config = dataclasses.replace(llama.SMALL, is_tied=config.is_tied)
            self.slots, self.start, count, self.rounds = 64, 8, 3, 2
        rng, shape = np.random.default_rng(0), (1, config.kv_heads, self.start, config.head_size)
        self.config, self.tokens = config, rng.integers(config.vocabulary, size=count).tolist()
        self.past = {
            f"past_key_values.{i}.{part}": rng.standard_normal(shape, np.float32).astype(np.float16)
            for i in range(config.layers)
            for part in ("key", "value")
        }

    def measure(self) -> Result:
        allow_tf32(False)
        expected = list(map(self._pytorch_peer(self._network(torch.float32)).step, self._indices))
        self.device.release()
        runs = {name: self._run(peer) for name, peer in self._pytorch().items()}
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
        self._pytorch()["compiled"].step(0)

    @property
    def _indices(self) -> range:
        return range(len(self.tokens))

    def _run(self, peer: Peer) -> tuple[float, list[Any]]:
        """The time for a token in the last round, which is warm, and the given tokens' logits."""
        logits = list(map(peer.step, self._indices))
        seconds = [timing.seconds(peer.generate) for _ in range(self.rounds)]
        return seconds[-1] / (len(self.tokens) - 1), logits

    def _network(self, dtype: torch.dtype) -> Llama:
        weights = Weights(llama.weights(self.config, self.precision), self.device.name, dtype)
        network = Llama(self.config, weights, self.slots)
        network.fill_cache(list(self.past.values()))
        return network

    def _pytorch(self) -> dict[str, Peer]:
        eager = self._network(torch.bfloat16 if self.precision == "int4" else torch.float16)
        # As in gpt-fast: Inductor writes and tunes the one-row products. Freezing would copy the
        # weights, which are merged already.
        compiled = self.device.compile(eager, coordinate_descent_tuning=True, freezing=False)
        return {"eager": self._pytorch_peer(eager), "compiled": self._pytorch_peer(compiled)}

    def _pytorch_peer(self, network: Call) -> Peer:
        feeds = torch.tensor([[token, self.start + i] for i, token in enumerate(self.tokens)])
        held = feeds[0].to(self.device.name, copy=True)
        torch._dynamo.mark_static_address(held)

        def generate() -> list[int]:
            held.copy_(feeds[1])
            ids = []
            for _ in self.tokens[1:]:
                ids.append(network(held).argmax())
                held[0] = ids[-1]
                held[1] += 1
            return torch.stack(ids).tolist()

        return Peer(lambda index: network(held.copy_(feeds[index])).cpu(), generate)

    def _jaxgraph(self, folder: Path) -> Peer:
        model = jaxgraph.load(llama.save(self.config, self.precision, folder / "model.onnx"))
        decoder = model.with_state(target=self.device.target, strict=True)
        feeds = [
            {
                "input_ids": np.array([[token]]),
                "attention_mask": np.ones((1, self.start + i + 1), np.int64),
            }
            for i, token in enumerate(self.tokens)
        ]
        feeds[0] |= self.past

        def generate() -> list[int]:
            decoder.rewind(self.start + 1)
            return decoder.generate([self.tokens[1:2]], max_new_tokens=len(self.tokens) - 1)[0]

        return Peer(lambda index: decoder.run(feeds[index])["logits"], generate)
