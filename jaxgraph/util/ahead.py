"""Threads that do work ahead of need, such as XLA's compilations, which release the GIL.

A task must keep its own result, and be called again by whoever needs that. The second call waits
for the first, or does the work if no thread has, or raises its error. So nothing depends on timing.
No thread is a daemon, since a process that ends while XLA compiles can crash.
"""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator

Task = Callable[[], object]

_MOST_THREADS = 4  # XLA has threads of its own, and a compilation can take hundreds of megabytes


class _Helper(threading.Thread):
    pass


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def is_ahead() -> bool:
    """Whether this is one of these threads."""
    return isinstance(threading.current_thread(), _Helper)


def stop_if_exiting() -> None:
    """A task calls this between its steps, so that the interpreter waits for one step at most."""
    if is_ahead() and not threading.main_thread().is_alive():
        raise SystemExit


def start(task: Task) -> None:
    """In a thread of its own. A task that is ahead already starts no others."""

    def attempt() -> None:
        with contextlib.suppress(Exception, SystemExit):
            stop_if_exiting()
            task()

    if not is_ahead():
        with contextlib.suppress(RuntimeError):  # the process may have no more threads
            _Helper(target=attempt, name="jaxgraph", daemon=False).start()


@contextlib.contextmanager
def queue(threads: int) -> Iterator[Callable[[Task], None]]:
    """Gives a function that queues a task. Those that have not begun at the end are dropped."""
    waiting, free = collections.deque[Task](), threading.Semaphore(threads)

    def work() -> None:
        try:
            while waiting:
                stop_if_exiting()
                with contextlib.suppress(Exception):  # also if another has taken the last task
                    waiting.popleft()()
        finally:
            free.release()

    def add(task: Task) -> None:
        waiting.append(task)
        if free.acquire(blocking=False):
            start(work)

    try:
        yield add
    finally:
        waiting.clear()
