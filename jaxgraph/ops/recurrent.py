"""One direction of a recurrent layer, as a scan over time.

`inputs` is (time, batch, gate * hidden): the input projection and the biases are applied before,
to all steps at once. `recurrence` is (hidden, gate * hidden). The results are the hidden state of
every step, zero past each sequence's length, and then the final state.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgraph.ops import loops
from jaxgraph.ops.axes import Axes, AxesRule, Shape, along, zero
from jaxgraph.ops.elementwise import div, widen
from jaxgraph.ops.registry import Array, op

State = tuple[Array, ...]  # the hidden state first
Activations = tuple[tuple[str, tuple[float, ...]], ...]  # each a name, and its alpha and beta


class Activation(NamedTuple):
    function: Callable[..., Array]
    defaults: tuple[float | None, ...] = ()  # of alpha and beta, as far as it has them


ACTIVATIONS: Mapping[str, Activation] = {
    "relu": Activation(jax.nn.relu),
    "tanh": Activation(jnp.tanh),
    "sigmoid": Activation(lax.logistic),
    "affine": Activation(lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": Activation(jax.nn.leaky_relu, (0.01,)),
    "thresholdedrelu": Activation(lambda x, alpha: jnp.where(x >= alpha, x, 0), (1.0,)),
    "scaledtanh": Activation(lambda x, alpha, beta: alpha * jnp.tanh(beta * x), (None, None)),
    "hardsigmoid": Activation(lambda x, alpha, beta: (alpha * x + beta).clip(0, 1), (0.2, 0.5)),
    "elu": Activation(jax.nn.elu, (1.0,)),
    "softsign": Activation(jax.nn.soft_sign),
    "softplus": Activation(jax.nn.softplus),
}


def _activation(
    name: str, parameters: tuple[float, ...], clip: float | None
) -> Callable[..., Array]:
    function = ACTIVATIONS[name].function
    return lambda x: function(x if clip is None else x.clip(-clip, clip), *parameters)


def _scan(
    cell: Callable[..., State], inputs: Array, initial: State, lengths: Array | None, reverse: bool
) -> tuple[Array, ...]:
    def step(state: State, item: tuple[Array, Array | None]) -> tuple[State, Array]:
        x, is_active = item
        new = cell(widen(x), *state)
        if is_active is None:
            return new, new[0]
        kept = tuple(jnp.where(is_active, *pair) for pair in zip(new, state, strict=True))
        return kept, jnp.where(is_active, new[0], 0)

    active = None if lengths is None else (jnp.arange(len(inputs))[:, None] < lengths)[..., None]
    final, outputs = loops.scan(step, tuple(map(widen, initial)), (inputs, active), reverse=reverse)
    if lengths is not None:  # as in ONNX Runtime, an empty sequence ends in zeros
        final = tuple(jnp.where(lengths[:, None] > 0, each, 0) for each in final)
    return tuple(each.astype(inputs.dtype) for each in (outputs, *final))


def _axes(*states: str) -> AxesRule:
    """`states` has the labels of the operands between the recurrence and the lengths."""

    def rule(*_: Shape, quantized: bool = False, **attrs: Any) -> Axes:
        batch = None if quantized else "b"  # a quantized state has one scale for the whole batch
        operands = [["t", batch], "", *states, "b"]
        return Axes(operands, ["tb", *[each for each in states if each]], {"t": None})

    return rule


@op(axes=_axes("b"))
def rnn(
    inputs: Array,
    recurrence: Array,
    hidden: Array,
    lengths: Array | None = None,
    *,
    activations: Activations,
    clip: float | None,
    reverse: bool,
) -> tuple[Array, ...]:
    f, weights = _activation(*activations[0], clip), widen(recurrence)
    return _scan(lambda x, h: (f(x + h @ weights),), inputs, (hidden,), lengths, reverse)


@op(axes=_axes("b", ""))
def gru(
    inputs: Array,
    recurrence: Array,
    hidden: Array,
    candidate_bias: Array,
    lengths: Array | None = None,
    *,
    activations: Activations,
    clip: float | None,
    reverse: bool,
    linear_before_reset: bool,
) -> tuple[Array, ...]:
    """The gates are update, reset and candidate. The last has its recurrent bias apart."""
    f, g = (_activation(*each, clip) for each in activations)
    weights, cut = widen(recurrence), [2 * hidden.shape[1]]
    gate_weights, candidate_weights = jnp.split(weights, cut, 1)

    def cell(x: Array, h: Array) -> State:
        x_gates, x_candidate = jnp.split(x, cut, 1)
        if linear_before_reset:
            h_gates, h_candidate = jnp.split(h @ weights, cut, 1)
            update, reset = jnp.split(f(x_gates + h_gates), 2, 1)
            recurrent = reset * (h_candidate + candidate_bias)
        else:
            update, reset = jnp.split(f(x_gates + h @ gate_weights), 2, 1)
            recurrent = (reset * h) @ candidate_weights + candidate_bias
        return ((1 - update) * g(x_candidate + recurrent) + update * h,)

    return _scan(cell, inputs, (hidden,), lengths, reverse)


@op(axes=_axes("b", "b"))
def lstm(
    inputs: Array,
    recurrence: Array,
    hidden: Array,
    memory: Array,
    lengths: Array | None = None,
    peepholes: Array | None = None,
    *,
    activations: Activations,
    clip: float | None,
    reverse: bool,
    input_forget: bool,
    quantized: bool,
) -> tuple[Array, ...]:
    """The gates are input, output, forget and candidate. The first three can have peepholes."""
    f, g = (_activation(*each, clip) for each in activations[:2])
    squash = _activation(*activations[2], clip=None)  # ONNX Runtime clips only the gates
    weights = widen(recurrence)

    def cell(x: Array, h: Array, c: Array) -> State:
        gates = jnp.split(x + (round_to_256_levels(h) if quantized else h) @ weights, 4, 1)

        def gate(index: int, seen: Array) -> Array:
            if peepholes is None:
                return f(gates[index])
            return f(gates[index] + jnp.split(peepholes, 3)[index] * seen)

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(gates[3])
        return gate(1, c) * squash(c), c

    return _scan(cell, inputs, (hidden, memory), lengths, reverse)


@op(axes=lambda x: along(zero)(x, axes=tuple(range(len(x)))))
def round_to_256_levels(x: Array) -> Array:
    """What is left of `x` after dynamic quantization to uint8."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = jnp.where(high == low, 1, div(jnp, high - low, 255))
    zero = jnp.rint(div(jnp, -low, scale))
    return jnp.rint(div(jnp, x, scale)).clip(-zero, 255 - zero) * scale


def _linear_attention_axes(*_: Shape, **attrs: Any) -> Axes:
    """A step with a key of zeros, and a decay of exp(0), leaves the state as it is."""
    return Axes([*["bt"] * 5, "b"], ["bt", "b"], {"t": zero})


@op(axes=_linear_attention_axes)
def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    beta: Array,
    state: Array,
    *,
    scale: float,
    is_delta: bool,
) -> tuple[Array, Array]:
    """S = exp(decay) S + k ⊗ u, and then y = scale qᵀ S. u is v, or else beta (v - Sᵀ k).

    The state is [batch, groups, key size, value size], and the others [batch, time, heads, size].
    Only q has more heads than groups.
    """

    def step(state: Array, item: State) -> tuple[Array, Array]:
        q, k, v, decay, beta = map(widen, item)
        state = state * jnp.exp(decay)[..., None]
        if is_delta:
            v = beta * (v - (state * k[..., None]).sum(2))
        state += k[..., None] * v[:, :, None]
        y = (state[:, :, None] * q.reshape(*k.shape[:2], -1, k.shape[2], 1)).sum(3)
        return state, (y * scale).reshape(*q.shape[:2], v.shape[2])

    items = tuple(x.swapaxes(0, 1) for x in (q, k, v, decay, beta))
    last, y = loops.scan(step, widen(state), items)
    return y.swapaxes(0, 1).astype(q.dtype), last.astype(state.dtype)
