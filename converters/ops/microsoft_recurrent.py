"""The layers of ONNX Runtime's hybrid language models, whose state has a fixed size."""

from __future__ import annotations

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.convolution import causal_conv_with_state
from jaxgraph.ir.graph import Value

_UPDATE_RULES = ("linear", "gated", "delta", "gated_delta")


@converts("CausalConvWithState", domain="com.microsoft")
def causal_conv(
    c: Context,
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
    state_length: int = 0,
    state_channels_last: int = -1,
    state_update_capacity: int = 0,
    input_channels: int = 0,
    input_channel_offset: int = 0,
) -> tuple[Value, ...]:
    c.require(ndim == 1, "only ndim=1 is supported")
    c.refuse(
        state_window=state_window,
        state_length=state_length,
        state_channels_last=state_channels_last not in (-1, channels_last),
        state_update_capacity=state_update_capacity,
        input_channels=input_channels,
        input_channel_offset=input_channel_offset,
    )
    if not channels_last:
        return causal_conv_with_state(
            c, x, kernel, bias, past, activation=activation, dilation=dilation
        )
    fits = x.rank >= 3 and (past is None or past.shape[2:] == x.shape[2:])
    c.require(fits, f"{x.type} and its state are not [batch, sequence, channels]")

    def turned(each: Value) -> Value:
        return c.transpose(c.reshaped(each, (*each.shape[:2], kernel.shape[0])), perm=(0, 2, 1))

    results = causal_conv_with_state(
        c, turned(x), kernel, bias, past and turned(past), activation=activation, dilation=dilation
    )
    rows = (c.transpose(each, perm=(0, 2, 1)) for each in results)
    return tuple(c.reshaped(each, (*each.shape[:2], *x.shape[2:])) for each in rows)


@converts("LinearAttention", domain="com.microsoft")
def linear_attention(
    c: Context,
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # only a hint
    state_window: int = 0,
) -> tuple[Value, Value]:
    c.require(update_rule in _UPDATE_RULES, f"the update rule {update_rule!r} is not supported")
    c.require(not state_window, "state_window is not supported")
    c.require(decay is not None or "gated" not in update_rule, f"{update_rule} needs a decay")
    c.require(beta is not None or "delta" not in update_rule, f"{update_rule} needs a beta")
    c.require(
        query.rank == 3 and min(q_num_heads, kv_num_heads) > 0,
        "needs [batch, sequence, heads * size]",
    )
    (batch, steps, _), heads = query.shape, max(q_num_heads, kv_num_heads)

    def split(x: Value, count: int, wanted: int) -> Value:
        """As [batch, steps, wanted, size]. Adjacent heads share one of the `count`."""
        fits = x.rank == 3 and x.shape[:2] == (batch, steps) and count > 0
        fits = fits and x.shape[2] % count == wanted % count == 0
        c.require(fits, f"cannot split {x.type} into {count} heads, for {wanted}")
        x = c.reshape(x, shape=(batch, steps, count, x.shape[2] // count))
        return x if count == wanted else c.repeat(x, axis=2, count=wanted // count)

    q = split(query, q_num_heads, heads)
    size = q.shape[3]
    c.require(size > 0 and heads % kv_num_heads == 0, "its heads do not fit together")
    k, v = split(key, key.shape[-1] // size, kv_num_heads), split(value, kv_num_heads, kv_num_heads)
    shape = (batch, kv_num_heads, size, v.shape[3])
    past = c.full(shape, 0, query.dtype) if past is None else past
    c.require(past.shape == shape, f"the past state must be {list(shape)}, not {past.type}")
    nothing = c.full((batch, steps, kv_num_heads, 1), 0, query.dtype)
    is_delta = "delta" in update_rule
    decay = (
        split(decay, kv_num_heads, kv_num_heads) if decay and "gated" in update_rule else nothing
    )
    beta = split(beta, beta.shape[-1], kv_num_heads) if beta and is_delta else nothing
    fits = k.shape[3] == size and decay.shape[3] in (1, size)
    c.require(fits, f"the keys or the decay do not fit queries of the size {size}")
    y, present = c.linear_attention(
        q, k, v, decay, beta, past, scale=scale or size**-0.5, is_delta=is_delta
    )
    return c.reshape(y, shape=(batch, steps, heads * v.shape[3])), present
