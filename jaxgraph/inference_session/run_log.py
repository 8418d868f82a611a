"""What `enable_profiling` records: the time of each run, in Chrome's trace format."""

from __future__ import annotations

import collections
import json
import os
import threading
import time
from datetime import datetime

from jaxgraph.util import atomic

_RUNS_KEPT = 100_000


class RunLog:
    def __init__(self, prefix: str) -> None:
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._origin = time.perf_counter_ns()
        self._runs: collections.deque[tuple[int, int, int]] = collections.deque(maxlen=_RUNS_KEPT)

    def add(self, began: int) -> None:
        """A run that ends now. `began` is from `time.perf_counter_ns`."""
        times = (began - self._origin) // 1000, (time.perf_counter_ns() - began) // 1000
        self._runs.append((threading.get_native_id(), *times))

    def save(self) -> str:
        common = {"cat": "Session", "name": "model_run", "ph": "X", "pid": os.getpid(), "args": {}}
        runs = (dict(zip(("tid", "ts", "dur"), x, strict=True)) for x in self._runs.copy())
        atomic.write_text(self._path, json.dumps([common | each for each in runs]))
        return self._path
