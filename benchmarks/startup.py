"""File to first result, and peak memory, in a new process: `python -m benchmarks.startup`."""

from __future__ import annotations

import resource
import subprocess
import sys
import time

from benchmarks import zoo


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(name: str) -> None:
    path, feed = zoo.path(name), zoo.inputs(name)
    size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
    start = time.perf_counter()
    from jaxgraph import load

    imported = time.perf_counter()
    model = load(path)
    model.run(feed, target="cpu")
    done, peak = time.perf_counter(), peak_bytes()
    model.run(zoo.inputs(name, batch=2, tokens=64), target="cpu")
    print(
        f"{name:12} import {imported - start:.2f} s, file to first result {done - imported:.2f} s, "
        f"peak memory {peak / size:.2f} times the file's {size / 1e6:.0f} MB, "
        f"{peak_bytes() / size:.2f} after a second signature"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        for each in ("bert", "bert-dynamo"):
            subprocess.run([sys.executable, "-m", "benchmarks.startup", each], check=True)
