"""ONNX Runtime's mixtures of experts, MoE and QMoE. Weights are [experts, outputs, inputs]."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.microsoft_block_quantization import unpacked
from jaxgraph.errors import Error
from jaxgraph.ir.dims import is_open
from jaxgraph.ir.graph import Value

Pick = Callable[[Value], Value]  # from a tensor for all experts, to those that are computed


class _Layer(NamedTuple):
    weights: Callable[[Pick], Value]
    bias: Value | None


@converts("MoE", domain="com.microsoft")
def mixture_of_experts(
    c: Context,
    x: Value,
    router: Value,
    weights_1: Value,
    bias_1: Value | None,
    weights_2: Value,
    bias_2: Value | None = None,
    weights_3: Value | None = None,
    bias_3: Value | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Value:
    def layer(weights: Value, bias: Value | None) -> _Layer:
        _require_experts(c, weights, router)
        return _Layer(lambda pick: pick(weights), bias)

    layers = [layer(weights_1, bias_1), layer(weights_2, bias_2)]
    layers += [layer(weights_3, bias_3)] if weights_3 else []
    c.require(not use_sparse_mixer, "use_sparse_mixer is not supported")
    activation = _Activation(
        activation_type,
        activation_alpha,
        activation_beta,
        swiglu_fusion,
        swiglu_limit,
        bool(swiglu_limit_after_activation),
    )
    return _mix(
        c, x, *_route(c, router, k, normalize_routing_weights), layers, activation, router.shape[1]
    )


@converts("QMoE", domain="com.microsoft")
def quantized_mixture_of_experts(
    c: Context,
    x: Value,
    router: Value,
    codes_1: Value,
    scales_1: Value | None,
    bias_1: Value | None,
    codes_2: Value,
    scales_2: Value | None = None,
    bias_2: Value | None = None,
    codes_3: Value | None = None,
    scales_3: Value | None = None,
    bias_3: Value | None = None,
    zeros_1: Value | None = None,
    zeros_2: Value | None = None,
    zeros_3: Value | None = None,
    router_weights: Value | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    quant_type: str = "int",
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,  # the scales' shapes say it too
    accuracy_level: int = 0,  # the least that is allowed
    weights_prepacked: int = -1,
) -> Value:
    c.require(quant_type == "int", f"quant_type={quant_type!r} is not supported")
    c.require(weights_prepacked != 1, "weights prepacked for a CUDA kernel are not supported")
    c.require(not use_sparse_mixer, "use_sparse_mixer is not supported")

    def layer(
        codes: Value, scales: Value | None, zeros: Value | None, bias: Value | None, bits: int
    ) -> _Layer:
        _require_experts(c, codes, router)
        if scales is None:
            raise Error("each weight needs its scales")
        bits = bits or expert_weight_bits
        return _Layer(lambda pick: _dequantized(c, pick, codes, scales, zeros, bits, x.dtype), bias)

    layers = [
        layer(codes_1, scales_1, zeros_1, bias_1, fc1_expert_weight_bits),
        layer(codes_2, scales_2, zeros_2, bias_2, fc2_expert_weight_bits),
    ]
    layers += [layer(codes_3, scales_3, zeros_3, bias_3, fc3_expert_weight_bits)] if codes_3 else []
    activation = _Activation(
        activation_type,
        activation_alpha,
        activation_beta,
        swiglu_fusion,
        swiglu_limit,
        bool(swiglu_limit_after_activation),
    )
    routes = _route(
        c, router, k, True if router_weights is None else normalize_routing_weights, router_weights
    )
    return _mix(c, x, *routes, layers, activation, router.shape[1])


def _require_experts(c: Context, weights: Value, router: Value) -> None:
    fits = weights.rank == 3 and router.rank == 2 and weights.shape[0] == router.shape[1]
    c.require(fits, f"the weights {weights.type} do not fit the router's {router.type}")


def _dequantized(
    c: Context, pick: Pick, codes: Value, scales: Value, zeros: Value | None, bits: int, dtype: Any
) -> Value:
    """Picks first, so that for few tokens only the chosen experts are read."""
    c.require(bits in (2, 4, 8), f"{bits} bits are not supported")
    experts, rows, depth = codes.shape[0], codes.shape[1], codes.shape[2] * 8 // bits
    blocks = scales.shape[2] if scales.rank == 3 else 1
    fits = scales.rank in (2, 3) and scales.shape[:2] == (experts, rows) and blocks > 0
    c.require(fits and depth % blocks == 0, f"the scales {scales.type} do not fit {codes.type}")
    codes = unpacked(c, pick(codes), bits, depth)
    per_block = (*codes.shape[:-1], blocks, 1)
    if zeros is None:
        zeros = c.literal(2 ** (bits - 1), np.uint8)
    else:
        zeros = unpacked(c, pick(zeros), bits, blocks if zeros.rank == 3 else rows)
        zeros = c.reshape(zeros, shape=per_block)
    in_blocks = c.reshape(codes, shape=(*per_block[:-1], depth // blocks))
    weights = c.dequantize(in_blocks, c.reshape(pick(scales), shape=per_block), zeros, to=dtype)
    return c.reshape(weights, shape=codes.shape)


def _route(
    c: Context, router: Value, k: int, normalizes: int, given: Value | None = None
) -> tuple[Value, Value]:
    """Each token's experts, and their shares. Of equal ones the later wins, as in ONNX Runtime."""
    experts, scores = router.shape[1], c.as_type(router, np.float32)
    c.require(0 < k <= experts, f"cannot choose k={k} of {experts} experts")
    _, from_end = c.top_k(c.flip(scores, axes=[1]), k=k, axis=1, largest=True)
    chosen = c.sub(experts - 1, from_end)
    c.require(given is None or given.shape == router.shape, "needs a weight for each score")
    all_shares = c.softmax(scores, axes=[1]) if given is None else c.as_type(given, np.float32)
    shares = c.gather_elements(all_shares, chosen, axis=1)
    if normalizes:
        total = c.reduce_sum(shares, axes=[1], keepdims=True)
        shares = c.where(c.equal(total, 0), 0, c.div(shares, total))
    return chosen, shares


class _Activation(NamedTuple):
    name: str
    alpha: float
    beta: float
    fusion: int  # the gate and the linear half alternate (1), or follow each other (2)
    limit: float
    limits_result: bool

    def apply(self, c: Context, x: Value, linear: Value | None) -> Value:
        if self.name in ("swiglu", "geglu") and linear is None:
            half = x.shape[2] // 2
            c.require(x.shape[2] % 2 == 0, f"cannot split {x.type} into a gate and a linear half")
            parts = (
                [(0, half, 1), (half, 2 * half, 1)]
                if self.fusion == 2
                else [(0, 2 * half, 2), (1, 2 * half, 2)]
            )
            x, linear = (
                c.slice(x, ranges=[*((0, n, 1) for n in x.shape[:2]), each]) for each in parts
            )
        if self.name == "swiglu" and linear is not None:
            x = x if self.limits_result else c.min(x, self.limit)
            x = c.quick_gelu(x, alpha=self.alpha)
            linear = c.add(c.max(c.min(linear, self.limit), -self.limit), self.beta)
            return c.mul(c.min(x, self.limit) if self.limits_result else x, linear)
        if self.name in ("gelu", "geglu"):
            x = c.gelu(x, approximate=True)
        elif self.name in ("relu", "silu"):
            x = c.emit(self.name, x)
        elif self.name == "relu2":
            x = c.mul(x := c.relu(x), x)
        else:
            c.require(self.name == "identity", f"the activation {self.name!r} is not supported")
        return x if linear is None else c.mul(x, linear)


def _mix(
    c: Context,
    x: Value,
    chosen: Value,
    shares: Value,
    layers: list[_Layer],
    activation: _Activation,
    experts: int,
) -> Value:
    count, k = chosen.shape
    fits = x.rank in (2, 3) and math.prod(x.shape[:-1]) == count
    c.require(fits, f"the router has {count} rows, and not one for each token of {x.type}")
    # With more tokens, a product with every expert costs less than a matrix for each choice.
    reads_chosen = not is_open(count) and count * k <= experts

    def pick(tensor: Value) -> Value:
        return c.gather(tensor, chosen, axis=0) if reads_chosen else tensor

    def project(layer: _Layer, rows: Value) -> Value:
        weights = layer.weights(pick)
        fits = weights.shape[-1] == rows.shape[-1]
        c.require(fits, f"an expert takes {weights.shape[-1]} inputs, not {rows.shape[-1]}")
        equation = f"{'tk' if rows.rank == 2 else 'tek'},{'tenk' if reads_chosen else 'enk'}->ten"
        y = c.einsum(rows, weights, equation=equation)
        if layer.bias is None:
            return y
        c.require(
            layer.bias.shape == (experts, y.shape[2]), f"the bias {layer.bias.type} does not fit"
        )
        return c.add(y, pick(layer.bias))

    tokens, (first, second, *third) = c.reshaped(x, (count, x.shape[-1])), layers
    hidden = activation.apply(
        c, project(first, tokens), project(third[0], tokens) if third else None
    )
    y = project(second, hidden)
    c.require(y.shape[2] == x.shape[-1], f"the experts give {y.shape[2]} outputs for {x.type}")
    if not reads_chosen:
        rows = c.broadcast(c.reshape(chosen, shape=(count, k, 1)), shape=(count, k, y.shape[2]))
        y = c.gather_elements(y, rows, axis=1)
    y = c.mul(c.as_type(y, np.float32), c.reshape(shares, shape=(count, k, 1)))
    return c.reshaped(c.as_type(c.reduce_sum(y, axes=[1], keepdims=False), x.dtype), x.shape)
