"""What cannot pass to another process: JAX's threads by a fork, and XLA's programs by pickle."""

from __future__ import annotations

import contextlib
import os
from typing import Any, NoReturn, Self

from jaxgraph.errors import Error

_had_started = _is_stranded = False


def _before_fork() -> None:
    global _had_started
    with contextlib.suppress(ImportError):  # JAX has no public way to ask
        from jax._src.xla_bridge import backends_are_initialized

        _had_started = backends_are_initialized()  # it takes a lock, which the child could not


def _in_child() -> None:
    global _is_stranded
    _is_stranded = _had_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def require_own_runtime() -> None:
    """A fork copies no threads, so whatever the child asked of JAX would wait for ever."""
    if _is_stranded:
        raise Error(
            "this process was forked after JAX had started, and JAX would hang in it. Fork before "
            'the first compile, use threads, or use multiprocessing.get_context("spawn") and load '
            "the model in each process."
        )


class ProcessLocal:
    """Refuses to be pickled. Its holders may share it, so a deep copy is the object itself."""

    def __reduce__(self) -> NoReturn:
        raise Error(
            "a model, its programs and its JAX function cannot be pickled. Pass the model's path "
            "or bytes, and call jaxgraph.load in the other process; or serialize program.export()."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
