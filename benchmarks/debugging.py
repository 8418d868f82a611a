"""What a statistics dump costs: `python -m benchmarks.debugging [model]`."""

from __future__ import annotations

import math
import sys
import time

import jaxgraph
from benchmarks import timing, zoo
from benchmarks.startup import peak_bytes


def measure(name: str) -> None:
    feed = zoo.inputs(name)
    program = jaxgraph.load(zoo.path(name)).compile(feed, target="cpu")
    program.run(feed)
    before, start = peak_bytes(), time.perf_counter()
    dump = program.dump(feed)
    seconds = time.perf_counter() - start
    tensors = [x for node in dump.nodes for x in node.outputs if x.status == "measured"]
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in tensors)
    print(
        f"{name}: {len(tensors)} tensors of {size / 1e6:.0f} MB in {seconds:.1f} s, compiles "
        f"included; peak memory {peak_bytes() / 1e6:.0f} MB, against {before / 1e6:.0f} MB before"
    )


if __name__ == "__main__":
    print(timing.describe_machine())
    measure(sys.argv[1] if sys.argv[1:] else "bert")
