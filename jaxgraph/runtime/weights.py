"""Weights on a device, shared by all programs of one model."""

from __future__ import annotations

import contextlib
import functools
import mmap
import threading
import weakref
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxgraph.ir.constants import Constant, Initializer, Recipe, before_swap, weight_name
from jaxgraph.ir.graph import Graph
from jaxgraph.limits import DEFAULT_LIMITS, Limits, exhaustion_as_error
from jaxgraph.ops.cast import bit_width
from jaxgraph.ops.folding import evaluate
from jaxgraph.util import ahead
from jaxgraph.util.memory import aligned_empty

_STRIP = 16  # columns
_WORTH_A_THREAD = 1 << 19  # bytes


def named_weights(graph: Graph) -> dict[str, Constant]:
    """The graph's weights, each under its first initializer's name, numbered where that repeats."""
    weights = dict.fromkeys(node.attrs["value"] for node in graph.walk() if node.op == "weight")
    return with_unique_names([(weight_name(weight) or "constant", weight) for weight in weights])


def with_unique_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for position, (name, item) in enumerate(pairs):
        # Argument names share op_name's limits.
        name = name[-200:].encode("ascii", "replace").decode()
        while name in named:
            name += f"#{position}"
        named[name] = item
    return named


class WeightStore:
    """Evaluates each recipe once for each device or sharding, and keeps it while it is used."""

    def __init__(self, limits: Limits = DEFAULT_LIMITS) -> None:
        self.limits = limits  # for all that the model's programs put on a device
        self._arrays: weakref.WeakValueDictionary[Any, jax.Array] = weakref.WeakValueDictionary()
        self._locks = weakref.WeakValueDictionary[Any, Any]()
        self._lock = threading.Lock()

    @exhaustion_as_error
    def get(self, weight: Constant, place: Any) -> jax.Array:
        key = weight.digest, place
        if (array := self._arrays.get(key)) is not None:
            return array
        with self._lock:
            own = self._locks.setdefault(key, threading.Lock())
        with own:
            if (array := self._arrays.get(key)) is None:
                # Under a user's `jit`, the store would otherwise keep a tracer.
                with jax.enable_x64(True), jax.core.eval_context():
                    content = _in_order(evaluate(weight))
                    self._arrays[key] = array = put(content, place)
                _release_file(weight)
                if getattr(place, "platform", None) == "cpu":
                    _free_first_layout(weight, array)
            return array

    def get_all(self, weights: Collection[Constant], device: Any) -> list[jax.Array]:
        """NumPy releases the GIL to lay out a large weight, so other threads begin at the end."""
        made: list[jax.Array] = []  # the store itself keeps none alive
        default = jax.config.jax_default_device  # type: ignore[attr-defined]

        def make(weight: Constant) -> None:
            with jax.default_device(default):  # a recipe that needs JAX rounds as it would here
                made.append(self.get(weight, device))

        with ahead.queue(ahead.thread_count() - 1) as add:
            for each in reversed(list(weights)):
                is_work = isinstance(each, Recipe) and each.type.nbytes >= _WORTH_A_THREAD
                if is_work and (each.digest, device) not in self._arrays:
                    add(functools.partial(make, each))
            return [self.get(each, device) for each in weights]


def _in_order(content: np.ndarray) -> np.ndarray:
    """The array in C order. NumPy copies a transposed matrix three times as fast in strips."""
    if content.ndim != 2 or content.flags.c_contiguous:
        return np.asarray(content, order="C")
    ordered = aligned_empty(content.shape, content.dtype)
    for start in range(0, content.shape[1], _STRIP):
        ordered[:, start : start + _STRIP] = content[:, start : start + _STRIP]
    return ordered


def _free_first_layout(weight: Constant, array: jax.Array) -> None:
    """Frees an initializer that the CPU holds transposed, by making it a view of that copy."""
    original = before_swap(weight)
    if isinstance(original, Initializer) and array.ndim == 2 and array.dtype == np.float32:
        original.array = np.asarray(array).T


def _release_file(weight: Constant) -> None:
    """Unmaps the pages of external data that a recipe has read. What is read again comes back."""
    source = weight
    while isinstance(source, Recipe) and source.name:
        source = next(filter(weight_name, source.operands))
    if isinstance(source, Initializer) and source is not weight:
        owner: Any = source.array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            with contextlib.suppress(OSError):  # locked pages stay
                owner.madvise(mmap.MADV_DONTNEED)


def put(content: np.ndarray, place: Any) -> jax.Array:
    if isinstance(place, jax.sharding.Sharding):
        # Each process takes its own parts. `device_put` would first compare the processes' copies.
        return jax.make_array_from_callback(content.shape, place, content.__getitem__)
    return put_together([content], place)[0]


def put_together(contents: list[np.ndarray], device: Any) -> list[jax.Array]:
    """One call for many arrays takes half the time of one for each."""
    devices = [None if is_never_committed(each.dtype) else device for each in contents]
    with jax.default_device(device):
        return jax.device_put(contents, devices)


def is_never_committed(dtype: np.dtype) -> bool:
    """JAX 0.10 refuses a committed argument of under 8 bits an element, for its layout."""
    return jax.__version_info__ < (0, 12) and bit_width(dtype) < 8
