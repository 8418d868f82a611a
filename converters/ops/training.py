"""One step of an optimizer, for any number of tensors.

The inputs are the learning rate, the number of steps taken, all tensors, all their gradients, and
then each kind of state for all tensors. The outputs are the new tensors and the new states.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.ir.graph import Value

_DOMAIN = "ai.onnx.preview.training"

Values = tuple[Value, ...]


def _update_each(
    c: Context, update: Callable[..., Values], inputs: Sequence[Value], states: int, decay: float
) -> Values:
    """Calls `update(tensor, gradient, *state)`, with the weight decay added to the gradient."""
    count, rest = divmod(len(inputs), 2 + states)
    fits = count > 0 and not rest and None not in inputs
    c.require(fits, f"needs {2 + states} inputs for each tensor")
    results = []
    for x, gradient, *state in (inputs[i::count] for i in range(count)):
        results.append(update(x, c.add(c.mul(x, decay), gradient), *state))
    return tuple(itertools.chain(*zip(*results, strict=True)))


def _descend(c: Context, x: Value, rate: Value, direction: Value) -> Value:
    return c.sub(x, c.mul(c.as_type(rate, x.dtype), direction))


@converts("Adagrad", domain=_DOMAIN)
def adagrad(
    c: Context,
    rate: Value,
    step: Value,
    *inputs: Value,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
) -> Values:
    rate = c.div(rate, c.add(c.mul(c.as_type(step, rate.dtype), decay_factor), 1))

    def update(x: Value, gradient: Value, squares: Value) -> Values:
        squares = c.add(squares, c.mul(gradient, gradient))
        return _descend(c, x, rate, c.div(gradient, c.add(c.sqrt(squares), epsilon))), squares

    return _update_each(c, update, inputs, 1, norm_coefficient)


@converts("Adam", domain=_DOMAIN)
def adam(
    c: Context,
    rate: Value,
    step: Value,
    *inputs: Value,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> Values:
    first, second = (c.sub(1, c.pow(base, c.as_type(step, np.float64))) for base in (alpha, beta))
    correction = c.where(c.greater(step, 0), c.div(c.sqrt(second), first), 1)
    rate = c.mul(c.as_type(rate, np.float64), correction)

    def update(x: Value, gradient: Value, mean: Value, squares: Value) -> Values:
        mean = c.add(c.mul(mean, alpha), c.mul(gradient, 1 - alpha))
        squares = c.add(c.mul(squares, beta), c.mul(c.mul(gradient, gradient), 1 - beta))
        x = _descend(c, x, rate, c.div(mean, c.add(c.sqrt(squares), epsilon)))
        return c.mul(x, 1 - norm_coefficient_post), mean, squares

    return _update_each(c, update, inputs, 2, norm_coefficient)


@converts("Momentum", domain=_DOMAIN)
def momentum(
    c: Context,
    rate: Value,
    step: Value,
    *inputs: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> Values:
    c.require(mode in ("standard", "nesterov"), f"mode={mode!r} is not supported")

    def update(x: Value, gradient: Value, velocity: Value) -> Values:
        push = c.where(c.greater(step, 0), c.mul(gradient, beta), gradient)
        velocity = c.add(c.mul(velocity, alpha), push)
        direction = velocity if mode == "standard" else c.add(gradient, c.mul(velocity, alpha))
        return _descend(c, x, rate, direction), velocity

    return _update_each(c, update, inputs, 1, norm_coefficient)
