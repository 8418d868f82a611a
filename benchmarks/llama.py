"""Llama-shaped decoders with seeded weights, as ONNX Runtime GenAI's model builder writes them.

The precisions "float16" and "int4" are its `-p fp16 -e cuda` and `-p int4 -e cuda`, with the same
nodes and names. The weights are overlapping windows of a few random pools, so that 8 billion of
them take seconds to make and 1 GB to store. On a device each is an array of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

PRECISIONS = ("float16", "int4")
BLOCK_SIZE = 32  # int4 weights for each scale
EPSILON = 1e-5
HEAD, EMBEDDING = "lm_head.MatMul.weight", "model.embed_tokens.weight"

_ROTARY_BASE = 500_000
_PERIOD = 1_000_003  # of a pool. A prime, so that no two rows of a matrix are equal.
_SHIFT = 64 * 67  # from one window to the next: aligned, and no whole number of rows
_MICROSOFT = {
    "GatherBlockQuantized",
    "GroupQueryAttention",
    "MatMulNBits",
    "SkipSimplifiedLayerNormalization",
}

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    vocabulary: int
    positions: int
    is_tied: bool = True  # the embedding is the head's matrix


LLAMA_1B = Config(16, 2048, 32, 8, 64, 8192, 128_256, 131_072)  # Llama-3.2-1B
LLAMA_8B = Config(32, 4096, 32, 8, 128, 14_336, 128_256, 131_072, is_tied=False)  # Llama-3.1-8B
SMALL = Config(2, 256, 4, 2, 64, 640, 1024, 8192)


def model(config: Config, precision: str = "float16") -> onnx.ModelProto:
    """With its weights inside. For one beyond protobuf's 2 GB, use `save`."""
    proto, arrays = _Builder(config, precision).model(), weights(config, precision)
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    return proto


def save(config: Config, precision: str, path: Path) -> Path:
    """Write the model, and beside it each pool once, as its external data."""
    proto, data = _Builder(config, precision).model(), path.with_name(f"{path.name}.data")
    starts: dict[int, int] = {}  # a pool's address -> its offset in the file
    with data.open("wb") as file:
        for name, array in weights(config, precision).items():
            pool = array if array.base is None else array.base
            if pool.ctypes.data not in starts:
                starts[pool.ctypes.data] = file.seek(-file.tell() % 64, 1)
                file.write(pool.data)
            offset = starts[pool.ctypes.data] + array.ctypes.data - pool.ctypes.data
            entries = {"location": data.name, "offset": offset, "length": array.nbytes}
            proto.graph.initializer.add(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=TensorProto.EXTERNAL,
                external_data=[{"key": key, "value": str(x)} for key, x in entries.items()],
            )
    onnx.save(proto, path)
    return path


def weights(config: Config, precision: str = "float16") -> dict[str, np.ndarray]:
    """By their ONNX names. A product keeps the size of its input, so activations stay near 1."""
    rng, deviation = np.random.default_rng(0), config.width**-0.5
    norms, matrices = _shapes(config)
    floats = {} if config.is_tied else {EMBEDDING: (config.vocabulary, config.width)}
    floats |= matrices if precision == "float16" else {}
    arrays = _windows(rng.normal(1, 0.1, _PERIOD).astype(np.float16), norms)
    arrays |= _windows(rng.normal(0, deviation, _PERIOD).astype(np.float16), floats)
    if precision == "int4":
        blocks = {name: (n, k // BLOCK_SIZE) for name, (k, n) in matrices.items()}
        codes = {f"{name}_Q4": (*shape, BLOCK_SIZE // 2) for name, shape in blocks.items()}
        arrays |= _windows(rng.integers(256, size=_PERIOD, dtype=np.uint8), codes)
        scales = rng.uniform(0.5, 1.5, _PERIOD) * rng.choice([-1, 1], _PERIOD)
        scales *= deviation / np.arange(16).std()
        # Exact in both half types, since PyTorch's int4 kernel takes bfloat16.
        scales = scales.astype(ml_dtypes.bfloat16).astype(np.float16)
        arrays |= _windows(scales, {f"{name}_scales": shape for name, shape in blocks.items()})
    frequencies = _ROTARY_BASE ** -(np.arange(0, config.head_size, 2) / config.head_size)
    angles = np.outer(np.arange(config.positions), frequencies)
    return arrays | {f"{f.__name__}_cache": f(angles).astype(np.float16) for f in (np.cos, np.sin)}


def bytes_per_token(config: Config, precision: str, context: int) -> int:
    """What a decode step at batch 1 has to read: the matrices, and `context` tokens of KV cache."""
    count = sum(map(math.prod, _shapes(config)[1].values()))
    matrices = count // 2 + 2 * count // BLOCK_SIZE if precision == "int4" else 2 * count
    return matrices + 2 * 2 * config.layers * config.kv_heads * config.head_size * context


def _shapes(config: Config) -> tuple[Shapes, Shapes]:
    """Of the norms' weights, and of the products' matrices as (inputs, outputs)."""
    width, size, layers = config.width, config.head_size, range(config.layers)
    norms = [f"{i}.{each}" for i in layers for each in ("input", "post_attention")]
    norms.append(f"{config.layers}.final_norm")
    layer = {
        "attn.qkv_proj": (width, (config.heads + 2 * config.kv_heads) * size),
        "attn.o_proj": (config.heads * size, width),
        "mlp.gate_proj": (width, config.intermediate),
        "mlp.up_proj": (width, config.intermediate),
        "mlp.down_proj": (config.intermediate, width),
    }
    matrices = {f"model.layers.{i}.{x}.MatMul.weight": layer[x] for i in layers for x in layer}
    return (
        {f"model.layers.{norm}_layernorm.weight": (width,) for norm in norms},
        matrices | {HEAD: (width, config.vocabulary)},
    )


def _windows(period: np.ndarray, shapes: Shapes) -> dict[str, np.ndarray]:
    pool = np.resize(period, max(map(math.prod, shapes.values()), default=0) + len(shapes) * _SHIFT)
    return {
        name: pool[i * _SHIFT :][: math.prod(shape)].reshape(shape)
        for i, (name, shape) in enumerate(shapes.items())
    }


class _Builder:
    """The graph without its weights."""

    def __init__(self, config: Config, precision: str) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"the precision is {precision!r}, and not one of {PRECISIONS}")
        self.config, self.is_int4, self.matrices = config, precision == "int4", _shapes(config)[1]
        self.nodes: list[onnx.NodeProto] = []

    def model(self) -> onnx.ModelProto:
        config, lengths = self.config, self.lengths()
        x, skip = self.embedding(), None
        for i in range(config.layers):
            x, skip = self.norm(f"/model/layers.{i}/input_layernorm", x, skip)
            x = self.attention(i, x, lengths)
            x, skip = self.norm(f"/model/layers.{i}/post_attention_layernorm", x, skip)
            x = self.mlp(f"/model/layers.{i}/mlp", x)
        x, _ = self.norm(f"/model/layers.{config.layers}/final_norm_layernorm", x, skip)
        del self.nodes[-1].output[1:]  # nothing reads the last sum
        self.product("/lm_head", x, "logits")
        inputs = [
            _declared("input_ids", TensorProto.INT64, "sequence_length"),
            _declared("attention_mask", TensorProto.INT64, "total_sequence_length"),
            *self.caches("past_key_values", "past_sequence_length"),
        ]
        outputs = [
            _declared("logits", TensorProto.FLOAT16, "sequence_length", config.vocabulary),
            *self.caches("present", "total_sequence_length"),
        ]
        graph = helper.make_graph(self.nodes, "main_graph", inputs, outputs)
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def caches(self, prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape = (self.config.kv_heads, length, "kv_cache_dim")
        return [
            _declared(f"{prefix}.{i}.{part}", TensorProto.FLOAT16, *shape)
            for i in range(self.config.layers)
            for part in ("key", "value")
        ]

    def node(
        self, op: str, name: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        outputs = outputs or [f"{name}/output_0"]
        domain = "com.microsoft" if op in _MICROSOFT else None
        self.nodes.append(helper.make_node(op, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0]

    def constant(self, value: int | list[int]) -> str:
        tensor = numpy_helper.from_array(np.array(value, np.int64))
        name, output = (f"/model/{each}/INT64/{value}" for each in ("constant_nodes", "constants"))
        return self.node("Constant", name, outputs=[output], value=tensor)

    def lengths(self) -> tuple[str, str]:
        """GroupQueryAttention's `seqlens_k` and `total_sequence_length`, from the mask."""
        scope, one = "/model/attn_mask_reformat/attn_mask_subgraph", self.constant([1])
        count = self.node("ReduceSum", f"{scope}/ReduceSum", "attention_mask", one, keepdims=0)
        last = self.node("Sub", f"{scope}/Sub", count, one)
        last = self.node("Cast", f"{scope}/Sub/Cast", last, to=TensorProto.INT32)
        shape = self.node("Shape", f"{scope}/Shape", "attention_mask")
        total = self.node("Gather", f"{scope}/Gather", shape, self.constant(1), axis=0)
        return last, self.node("Cast", f"{scope}/Gather/Cast", total, to=TensorProto.INT32)

    def embedding(self) -> str:
        config, scope, table = self.config, "/model/embed_tokens", EMBEDDING
        if config.is_tied and self.is_int4:
            shape = self.constant([config.vocabulary, config.width // 2])
            codes = self.node("Reshape", f"{scope}/Reshape", f"{HEAD}_Q4", shape)
            op, inputs = "GatherBlockQuantized", (codes, "input_ids", f"{HEAD}_scales")
            axes = {"gather_axis": 0, "quantize_axis": 1}
            return self.node(op, f"{scope}/{op}", *inputs, bits=4, block_size=BLOCK_SIZE, **axes)
        if config.is_tied:
            table = self.node("Transpose", f"{scope}/Transpose", HEAD, perm=[1, 0])
        return self.node("Gather", f"{scope}/Gather", table, "input_ids")

    def norm(self, scope: str, x: str, skip: str | None) -> tuple[str, str]:
        """The normalized sum of `x` and `skip`, and that sum."""
        weight, outputs = _weight_name(scope), [f"{scope}/output_0"]
        if skip is None:
            op, attributes = "SimplifiedLayerNormalization", {"axis": -1, "stash_type": 1}
            name, inputs, total = f"{scope}/LayerNorm", (x, weight), x
        else:
            op, attributes = "SkipSimplifiedLayerNormalization", {}
            name, inputs, total = f"{scope}/SkipLayerNorm", (skip, x, weight), f"{scope}/output_3"
            outputs += ["", "", total]
        return self.node(op, name, *inputs, outputs=outputs, epsilon=EPSILON, **attributes), total

    def product(self, scope: str, x: str, output: str | None = None) -> str:
        name = f"{scope}/MatMul"
        weight, outputs = _weight_name(name), [output or f"{name}/output_0"]
        if not self.is_int4:
            return self.node("MatMul", name, x, weight, outputs=outputs)
        (k, n), inputs = self.matrices[weight], (x, f"{weight}_Q4", f"{weight}_scales")
        attributes = {"K": k, "N": n, "bits": 4, "block_size": BLOCK_SIZE}
        return self.node("MatMulNBits", f"{name}_Q4", *inputs, outputs=outputs, **attributes)

    def attention(self, layer: int, x: str, lengths: tuple[str, str]) -> str:
        scope, op = f"/model/layers.{layer}/attn", "GroupQueryAttention"
        past, present = (
            [f"{prefix}.{layer}.{part}" for part in ("key", "value")]
            for prefix in ("past_key_values", "present")
        )
        qkv = self.product(f"{scope}/qkv_proj", x)
        y = self.node(
            op,
            f"{scope}/{op}",
            *(qkv, "", "", *past, *lengths, "cos_cache", "sin_cache", "", "", ""),
            outputs=[f"{scope}/{op}/output_0", *present],
            num_heads=self.config.heads,
            kv_num_heads=self.config.kv_heads,
            scale=self.config.head_size**-0.5,
            local_window_size=-1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )
        return self.product(f"{scope}/o_proj", y)

    def mlp(self, scope: str, x: str) -> str:
        gate, up = self.product(f"{scope}/gate_proj", x), self.product(f"{scope}/up_proj", x)
        sigmoid = self.node("Sigmoid", f"{scope}/act_fn/Sigmoid", gate)
        gate = self.node("Mul", f"{scope}/act_fn/Mul", gate, sigmoid)
        return self.product(f"{scope}/down_proj", self.node("Mul", f"{scope}/Mul", gate, up))


def _weight_name(scope: str) -> str:
    return f"{scope[1:].replace('/', '.')}.weight"


def _declared(name: str, element_type: int, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type, ["batch_size", *shape])
