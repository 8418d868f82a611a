"""The tests and the measurements run in processes of their own, which end at a deadline."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.on_gpu.cases import DECODERS, Case, Result

if TYPE_CHECKING:
    from benchmarks.on_gpu.calls import Calls
    from benchmarks.on_gpu.tokens import Tokens

ROOT = Path(__file__).resolve().parents[2]
PROCESSES = multiprocessing.get_context("spawn")


def start_tests(on_cpu: bool) -> subprocess.Popen[bytes]:
    """They print a line each as they end. With a target named, none skips for want of a GPU."""
    settings = {
        "JAXGRAPH_TEST_TARGET": "cpu" if on_cpu else "gpu",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [
        sys.executable,
        "-um",
        "pytest",
        "-v",
        "--tb=short",
        "-pno:cacheprovider",
        "tests/gpu",
    ]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | settings)


def finish_tests(tests: subprocess.Popen[bytes], deadline: float) -> str:
    try:
        return "FAILED" if tests.wait(max(0, deadline - time.monotonic())) else "passed"
    except subprocess.TimeoutExpired:
        tests.send_signal(signal.SIGINT)  # so that pytest still shows the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            tests.wait(5)
        tests.kill()
        tests.wait()
        return "FAILED: out of time"


def _bench(case: Case, on_cpu: bool) -> Calls | Tokens:
    """Only a worker imports JAX and PyTorch."""
    from benchmarks.on_gpu.calls import Calls
    from benchmarks.on_gpu.device import Device
    from benchmarks.on_gpu.tokens import Tokens

    return (Tokens if case.network in DECODERS else Calls)(case, Device(on_cpu))


def _warm_cache(case: Case, on_cpu: bool) -> None:
    _bench(case, on_cpu).warm_cache()


def warm_caches(cases: list[Case], on_cpu: bool, deadline: float) -> None:
    """Fill torch.compile's cache on disk, on all cores at once. One by one it would not fit."""
    workers = [PROCESSES.Process(target=_warm_cache, args=(case, on_cpu)) for case in cases]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
        worker.kill()
        worker.join()


def _measure(cases: list[Case], on_cpu: bool, pipe: Connection) -> None:
    from benchmarks.on_gpu.device import Device

    print(Device(on_cpu).describe(), flush=True)
    for case in cases:
        try:
            pipe.send(_bench(case, on_cpu).measure())
        except Exception as error:
            traceback.print_exc()
            pipe.send(f"FAILED: {type(error).__name__}")


def measure(cases: list[Case], on_cpu: bool, deadline: float) -> Iterator[Result | str]:
    """A result or a failure for each case, until the time is up. One process has the GPU."""
    pending = list(cases)
    while pending and time.monotonic() < deadline:
        receiver, sender = PROCESSES.Pipe(duplex=False)
        worker = PROCESSES.Process(target=_measure, args=(list(pending), on_cpu, sender))
        worker.start()
        sender.close()
        try:
            while pending and receiver.poll(max(0, deadline - time.monotonic())):
                pending.pop(0)
                yield receiver.recv()
        except EOFError:
            yield "FAILED: the worker died"
        finally:
            worker.kill()
            worker.join()
