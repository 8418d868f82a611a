"""The built-in rules, described for people."""

from __future__ import annotations

import inspect
from typing import NamedTuple

from jaxgraph.rewrites import gpu_attention, pipeline, precision


class Entry(NamedTuple):
    name: str
    applies: str
    exactness: str
    summary: str


def catalogue() -> list[Entry]:
    used = {
        platform: {rule for rules in pipeline.passes(platform) for rule in rules}
        for platform in ("cpu", "gpu")
    }
    used["gpu"].add(gpu_attention.attention_to_cudnn)
    entries = []
    for rule in pipeline.BUILT_IN:
        platforms = [platform for platform, rules in used.items() if rule in rules]
        applies = "always" if len(platforms) == len(used) else ", ".join(platforms)
        if rule in precision.RULES:
            applies = (
                "half precision" if rule is precision.half_precision else "gpu, half precision"
            )
        summary = " ".join((inspect.getdoc(rule.function) or "").split("\n\n")[0].split())
        entries.append(Entry(rule.name, applies, "exact" if rule.exact else "rounding", summary))
    return entries
