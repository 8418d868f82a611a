"""RNN, GRU and LSTM. Each direction is one matrix product over all steps, and then a scan."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.index_checks import require_in_range
from jaxgraph.converters.importing.registry import converts
from jaxgraph.errors import Error
from jaxgraph.ir.graph import Value
from jaxgraph.ops.recurrent import ACTIVATIONS

_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULT_ACTIVATIONS = {
    "RNN": ("Tanh",),
    "GRU": ("Sigmoid", "Tanh"),
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
}


@converts("RNN", "GRU", "LSTM")
@converts("DynamicQuantizeLSTM", domain="com.microsoft")
def recurrent(
    c: Context,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    weights_scale: Value | None = None,
    weights_zero: Value | None = None,
    recurrence_scale: Value | None = None,
    recurrence_zero: Value | None = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    kind = c.source.op_type.removeprefix("DynamicQuantize")
    quantized = kind != c.source.op_type
    c.require(direction in _IS_REVERSED, f"direction={direction!r} is not supported")
    c.require(layout in (0, 1), f"layout={layout} is not supported")
    c.require(clip is None or clip > 0, f"clip must be positive, not {clip}")
    c.require(kind == "GRU" or not linear_before_reset, "only a GRU has linear_before_reset")
    c.require(x.rank == weights.rank == recurrence.rank == 3, "X, W and R must have three axes")
    if quantized:
        x = c.round_to_256_levels(x)
        weights = _dequantized(c, weights, weights_scale, weights_zero)
        recurrence = _dequantized(c, recurrence, recurrence_scale, recurrence_zero)
    else:
        weights, recurrence = (c.transpose(each, perm=(0, 2, 1)) for each in (weights, recurrence))

    def swapped(value: Value) -> Value:
        """Between the node's layout and the one with the batch second."""
        return c.transpose(value, perm=(1, 0, 2)) if layout else value

    def directions(name: str, value: Value | None, *shape: int) -> list[Value]:
        """Each direction's part of an operand, which is zero if absent."""
        if value is None:
            return [c.full(shape, 0, x.dtype)] * count
        fits = value.shape == (count, *shape) and value.dtype == x.dtype
        c.require(fits, f"{name} does not fit {count} x {size} hidden units and the input {x.type}")
        parts = c.split(value, axis=0, sizes=[1] * count) if count > 1 else [value]
        return [c.reshape(part, shape=shape) for part in parts]

    x = swapped(x)
    steps, batch, features = x.shape
    count, size = len(_IS_REVERSED[direction]), hidden_size or recurrence.shape[1]
    width = _GATES[kind] * size
    c.require(lengths is None or lengths.shape == (batch,), "needs one length for each sequence")
    if lengths is not None:
        require_in_range(c, lengths, steps, "length")
    elif peepholes is not None:  # only trailing operands can be left out
        lengths = c.full([batch], steps, np.int32)
    initial = [hidden, memory] if kind == "LSTM" else [hidden]
    results = []
    for reverse, functions, w, r, b, p, *states in zip(
        _IS_REVERSED[direction],
        _activations(c, kind, count, activations, activation_alpha, activation_beta),
        directions("W", weights, features, width),
        directions("R", recurrence, size, width),
        directions("B", bias, 2 * width),
        [None] * count if peepholes is None else directions("P", peepholes, 3 * size),
        *(directions("an initial state", each and swapped(each), batch, size) for each in initial),
        strict=True,
    ):
        attrs = {"activations": functions, "clip": clip, "reverse": reverse}
        input_bias, hidden_bias = c.split(b, axis=0, sizes=(width, width))
        if kind == "GRU":  # the reset gate can apply to the candidate's bias, so that stays inside
            gate_bias, candidate_bias = c.split(hidden_bias, axis=0, sizes=(2 * size, size))
            hidden_bias = c.concat(gate_bias, c.full([size], 0, x.dtype), axis=0)
            states.append(candidate_bias)
            attrs |= {"linear_before_reset": bool(linear_before_reset)}
        elif kind == "LSTM":
            attrs |= {"input_forget": bool(input_forget), "quantized": quantized}
        inputs = c.add(c.matmul(x, w), c.add(input_bias, hidden_bias))
        results.append(c.emit(kind.lower(), inputs, r, *states, lengths, p, **attrs))

    outputs, *finals = zip(*results, strict=True)
    y = _stacked(c, outputs, axis=1)
    y = c.transpose(y, perm=(2, 0, 1, 3)) if layout else y
    return y, *(swapped(_stacked(c, each, axis=0)) for each in finals)


def _stacked(c: Context, parts: Sequence[Value], axis: int) -> Value:
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return c.concat(*(c.reshape(part, shape=shape) for part in parts), axis=axis)


def _dequantized(c: Context, weights: Value, scale: Value | None, zero: Value | None) -> Value:
    """With a scale and a zero point for each direction, or for each of its columns."""
    if scale is None or zero is None:
        raise Error("its weights need a scale and a zero point")
    shape = (weights.shape[0], 1, weights.shape[2] if scale.rank > 1 else 1)
    scale, zero = c.reshape(scale, shape=shape), c.reshape(zero, shape=shape)
    return c.mul(c.sub(c.as_type(weights, scale.dtype), c.as_type(zero, scale.dtype)), scale)


def _activations(
    c: Context,
    kind: str,
    directions: int,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
) -> list[list[tuple[str, list[float | None]]]]:
    """Those of each direction. The alphas and betas go in order to the functions that take one."""
    each = len(_DEFAULT_ACTIVATIONS[kind])
    names = names or _DEFAULT_ACTIVATIONS[kind] * directions
    if kind == "RNN" and len(names) == 2:  # its schema's default has two, whatever the direction
        names = names[:directions]
    c.require(len(names) == each * directions, f"needs {each * directions} activations")
    given, functions = (iter(alphas), iter(betas)), []
    for name in names:
        c.require(name.lower() in ACTIVATIONS, f"the activation {name!r} is not supported")
        defaults = ACTIVATIONS[name.lower()].defaults
        parameters = [next(given[i], default) for i, default in enumerate(defaults)]
        c.require(None not in parameters, f"the activation {name!r} needs an alpha and a beta")
        functions.append((name.lower(), parameters))
    return [functions[i : i + each] for i in range(0, len(functions), each)]
