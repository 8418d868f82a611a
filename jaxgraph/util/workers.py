"""Threads for work that releases the GIL, as XLA's compiler does."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_MOST_THREADS = 4  # XLA has threads of its own, and a compilation can take hundreds of megabytes


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


@contextlib.contextmanager
def workers() -> Iterator[Callable[[Callable[[], object]], None]]:
    """Gives a function that starts a task. The block's end waits for all, and raises their errors.

    After an error or Ctrl-C it waits for none, and drops those that have not begun.
    """
    pool, futures = ThreadPoolExecutor(thread_count(), "jaxgraph-compile"), list[Future[object]]()

    def start(task: Callable[[], object]) -> None:
        try:
            futures.append(pool.submit(task))
        except RuntimeError:  # no thread may begin once the main one has ended
            task()

    try:
        yield start
        for future in futures:
            future.result()
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()
