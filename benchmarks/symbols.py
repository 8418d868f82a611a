"""What symbols cost: `python -m benchmarks.symbols [model ...]`."""

from __future__ import annotations

import re
import sys

import jaxgraph
from benchmarks import timing, zoo

_INCIDENTAL = re.compile(r', metadata=\{(?:[^"}]|"(?:[^"\\]|\\.)*")*\}|^HloModule .*|^\d+ .*', re.M)


def without_metadata(hlo: str) -> str:
    """Names are metadata too: XLA derives some from `op_name`. They are numbered in order."""
    numbers: dict[str, int] = {}
    bare = re.sub(r"^((?:ENTRY )?%\S+) \(.*", r"\1", _INCIDENTAL.sub("", hlo), flags=re.M)
    renamed = re.sub(
        r"%[\w.-]+", lambda name: f"%{numbers.setdefault(name[0], len(numbers))}", bare
    )
    return re.sub(r"\n+", "\n", renamed)


def measure(name: str) -> None:
    model, feed = jaxgraph.load(zoo.path(name)), zoo.inputs(name)
    named, bare = (model.compile(feed, target="cpu", symbols=each) for each in (True, False))
    is_same = without_metadata(named.hlo()) == without_metadata(bare.hlo())
    times = timing.race({"named": lambda: named.run(feed), "bare": lambda: bare.run(feed)})
    fresh = jaxgraph.load(zoo.path(name)).compile(feed, target="cpu")
    print(
        f"{name:11} same HLO: {is_same}, run time {times['named'] / times['bare']:.3f} of that "
        f"without symbols, source map in {timing.seconds(fresh.source_map):.2f} s, "
        f"{named.profile(feed).named_fraction:.1%} of kernel time named",
        flush=True,
    )


if __name__ == "__main__":
    print(timing.describe_machine())
    for each in sys.argv[1:] or ("resnet50", "bert", "distilgpt2", "minilm"):
        measure(each)
