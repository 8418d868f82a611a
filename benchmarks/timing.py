"""Timing that is fair between peers: one process, the same threads, calls interleaved."""

from __future__ import annotations

import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np
import onnxruntime

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine() -> str:
    cpu = platform.processor() or platform.machine()
    return f"{THREADS} cores ({cpu}), JAX {jax.__version__}, ONNX Runtime {onnxruntime.__version__}"


def onnx_runtime(path: Path) -> onnxruntime.InferenceSession:
    """With all of its optimizations, and as many threads as XLA takes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    # Otherwise its idle threads spin, and take the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def openvino(path: Path, feed: Mapping[str, np.ndarray]) -> Callable[[], object] | None:
    """A call of the model in float32, for these shapes. None if OpenVINO is not installed."""
    # Keeps its converter from loading, which reports usage over the network and is not needed.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    try:
        from openvino import Core
    except ImportError:
        return None
    core = Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    compiled = core.compile_model(model, "CPU", {**settings, "ENABLE_CPU_PINNING": False})
    return lambda: compiled(dict(feed))


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(
    calls: Mapping[str, Callable[[], object]], rounds: int = 25, warm_rounds: int = 3
) -> dict[str, float]:
    """The median time of each call, after the rounds that warm up."""
    times = [
        {name: seconds(call) for name, call in calls.items()} for _ in range(warm_rounds + rounds)
    ]
    return {name: statistics.median(row[name] for row in times[warm_rounds:]) for name in calls}
