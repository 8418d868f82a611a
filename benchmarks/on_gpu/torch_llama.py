"""A decode step of `benchmarks.llama` in PyTorch, with a static KV cache as CUDA graphs need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import llama

_INNER_K_TILES = 8  # of the int4 kernel's layout; it needs rows of a multiple of 128 weights


class Linear(nn.Module):
    """Float16 weights, widened in each call for a wider input: 8B in float32 would not fit."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.matrix.to(x.dtype))


class Int4Linear(nn.Module):
    """PyTorch's own kernel for `(code - 8) * scale + zero`. It takes bfloat16."""

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        super().__init__()
        if codes.is_cpu:
            packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        else:  # unlike in ONNX, the first of a pair is the high half of its byte
            pairs = codes[:, ::2] << 4 | codes[:, 1::2]
            packed = torch.ops.aten._convert_weight_to_int4pack(pairs, _INNER_K_TILES)
        scales = scales.T.bfloat16().contiguous()
        self.register_buffer("packed", packed)
        self.register_buffer("scales", torch.stack([scales, torch.zeros_like(scales)], -1))

    def forward(self, x: Tensor) -> Tensor:
        aten = torch.ops.aten
        kernel = aten._weight_int4pack_mm_for_cpu if x.is_cpu else aten._weight_int4pack_mm
        return kernel(x, self.packed, llama.BLOCK_SIZE, self.scales)


class Weights:
    """The ONNX model's arrays on a device, for activations of `dtype`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: str, dtype: torch.dtype) -> None:
        self.arrays, self.device, self.dtype = arrays, device, dtype

    def stored(self, name: str) -> Tensor:
        return torch.from_numpy(self.arrays[name]).to(self.device)

    def floats(self, name: str) -> Tensor:
        return self.stored(name).to(self.dtype)

    def codes(self, name: str) -> Tensor:
        pairs = self.stored(f"{name}_Q4")
        return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)

    def matrix(self, name: str) -> Tensor:
        """As (outputs, inputs), in float16."""
        if name in self.arrays:
            return self.stored(name).T.contiguous()
        blocks = self.codes(name).unflatten(1, (-1, llama.BLOCK_SIZE)).half() - 8
        return (blocks * self.stored(f"{name}_scales")[..., None]).flatten(1)

    def linear(self, *names: str) -> nn.Module:
        """One product for all the matrices. In bfloat16, int4 weights stay quantized."""
        if names[0] in self.arrays or self.dtype != torch.bfloat16:
            return Linear(torch.cat([self.matrix(name) for name in names]))
        codes = torch.cat([self.codes(name) for name in names])
        return Int4Linear(codes, torch.cat([self.stored(f"{name}_scales") for name in names]))


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, eps=llama.EPSILON).to(x.dtype) * weight


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, config: llama.Config, weights: Weights, index: int, slots: int) -> None:
        super().__init__()
        self.config, scope = config, f"model.layers.{index}"

        def linear(*names: str) -> nn.Module:
            return weights.linear(*(f"{scope}.{name}_proj.MatMul.weight" for name in names))

        self.qkv, self.output = linear("attn.qkv"), linear("attn.o")
        self.gate_and_up, self.down = linear("mlp.gate", "mlp.up"), linear("mlp.down")
        for name in "input_layernorm", "post_attention_layernorm":
            self.register_buffer(name, weights.floats(f"{scope}.{name}.weight"))
        shape = (config.kv_heads, slots, config.head_size)
        for name in "keys", "values":
            self.register_buffer(name, self.input_layernorm.new_zeros(shape))

    def attend(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        groups, size = self.config.kv_heads, self.config.head_size
        q, k, v = self.qkv(x).view(-1, 1, size).split([self.config.heads, groups, groups])
        self.keys.index_copy_(1, position, _rotate(k, cos, sin))
        self.values.index_copy_(1, position, v)
        # The heads of a group are the rows of one product, so that the cache is read once.
        scores = _rotate(q, cos, sin).view(groups, -1, size) @ self.keys.mT
        is_unwritten = torch.arange(self.keys.shape[1], device=x.device) > position
        scores = (scores.float() * size**-0.5).masked_fill(is_unwritten, -torch.inf)
        return self.output((scores.softmax(-1).to(x.dtype) @ self.values).view(1, -1))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attend(_norm(x, self.input_layernorm), position, cos, sin)
        gate, up = self.gate_and_up(_norm(x, self.post_attention_layernorm)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    """At batch 1, with room for `slots` tokens."""

    def __init__(self, config: llama.Config, weights: Weights, slots: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(config, weights, i, slots) for i in range(config.layers))
        self.head = weights.linear(llama.HEAD)
        words = weights.matrix(llama.HEAD) if config.is_tied else weights.stored(llama.EMBEDDING)
        norm = weights.floats(f"model.layers.{config.layers}.final_norm_layernorm.weight")
        tables = {name: weights.stored(f"{name}_cache").float() for name in ("cos", "sin")}
        for name, tensor in {"words": words, "norm": norm, **tables}.items():
            self.register_buffer(name, tensor)
        for tensor in self.buffers():  # or there is no CUDA graph, since the step writes to some
            torch._dynamo.mark_static_address(tensor)

    def fill_cache(self, past: Sequence[np.ndarray]) -> None:
        """From the ONNX model's inputs: each layer's keys, and then its values."""
        caches = (cache for layer in self.layers for cache in (layer.keys, layer.values))
        for cache, array in zip(caches, past, strict=True):
            cache[:, : array.shape[2]].copy_(torch.from_numpy(array[0]))

    def forward(self, token_and_position: Tensor) -> Tensor:
        """The logits as the ONNX model gives them. The input is one tensor, for one transfer."""
        token, position = token_and_position.split(1)
        x, cos, sin = self.words[token].to(self.norm.dtype), self.cos[position], self.sin[position]
        for layer in self.layers:
            x = layer(x, position, cos, sin)
        return self.head(_norm(x, self.norm))[None].half()
