"""File to first result with a warm `cache_dir`: `python -m benchmarks.restart`."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile

from benchmarks import timing, zoo
from jaxgraph import load

NAME = "bert"


def first_result(folder: str) -> float:
    """ONNX Runtime's, without a folder. Both libraries have been imported."""
    path, feed = zoo.path(NAME), zoo.inputs(NAME)
    if not folder:
        return timing.seconds(lambda: timing.onnx_runtime(path).run(None, feed))
    return timing.seconds(lambda: load(path, cache_dir=folder).run(feed, target="cpu"))


def in_new_process(folder: str) -> float:
    command = [sys.executable, "-m", "benchmarks.restart", folder]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cold = in_new_process(folder)
        rounds = [(in_new_process(folder), in_new_process("")) for _ in range(3)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{timing.describe_machine()}\n{NAME}: a first start {cold:.2f} s, a restart {ours:.2f} s,"
    )
    print(f"which is {ours / peer:.2f} times the peer's {peer:.2f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(first_result(sys.argv[1]))
    else:
        main()
