"""A decoder like GPT-2 with a cache of keys and values, built in ONNX from seeded weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

HEAD_SIZE = 64


@dataclass(frozen=True)
class Config:
    layers: int = 6
    heads: int = 12
    vocabulary: int = 50257
    positions: int = 128

    @property
    def width(self) -> int:
        return self.heads * HEAD_SIZE


SMALL = Config(layers=1, heads=2, vocabulary=101, positions=32)


def weights(config: Config) -> dict[str, np.ndarray]:
    rng, width = np.random.default_rng(0), config.width
    shapes = {"words": (config.vocabulary, width), "positions": (config.positions, width)}
    for i in range(config.layers):
        shapes |= {f"{name}{i}": (width, width) for name in ("query", "key", "value", "output")}
        shapes |= {f"up{i}": (width, 4 * width), f"down{i}": (4 * width, width)}
    scale = np.float32(width**-0.5)
    return {name: rng.standard_normal(shape, np.float32) * scale for name, shape in shapes.items()}


def model(config: Config) -> onnx.ModelProto:
    """Its inputs and outputs have the names that `benchmarks.generation` knows."""
    heads, layers = config.heads, range(config.layers)
    caches = [f"{i}.{part}" for i in layers for part in ("key", "value")]
    past, present = (
        ", ".join(f'float[batch,{heads},{size},{HEAD_SIZE}] "{name}.{each}"' for each in caches)
        for name, size in (("past_key_values", "past"), ("present", "total"))
    )
    body = "".join(
        f"""a{i} = LayerNormalization(x{i}, ones)
        q{i} = MatMul(a{i}, query{i})  k{i} = MatMul(a{i}, key{i})  v{i} = MatMul(a{i}, value{i})
        y{i}, "present.{i}.key", "present.{i}.value" =
            Attention<is_causal = 1, q_num_heads = {heads}, kv_num_heads = {heads}>
            (q{i}, k{i}, v{i}, , "past_key_values.{i}.key", "past_key_values.{i}.value")
        o{i} = MatMul(y{i}, output{i})  r{i} = Add(x{i}, o{i})
        n{i} = LayerNormalization(r{i}, ones)  u{i} = MatMul(n{i}, up{i})
        g{i} = Gelu<approximate = "tanh">(u{i})  d{i} = MatMul(g{i}, down{i})
        x{i + 1} = Add(r{i}, d{i})
        """
        for i in layers
    )
    proto = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 23]>
        decoder (int64[batch,new] input_ids, int64[batch,new] position_ids, {past})
            => (float[batch,new,{config.vocabulary}] logits, {present}) {{
        w = Gather(words, input_ids)  p = Gather(positions, position_ids)  x0 = Add(w, p)
        {body}
        last = LayerNormalization(x{config.layers}, ones)
        head = Transpose(words)  logits = MatMul(last, head) }}"""
    )
    arrays = weights(config) | {"ones": np.ones(config.width, np.float32)}
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    return proto
