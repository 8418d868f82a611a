"""The options of `Model.compile`, checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from jaxgraph.errors import Error
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.rules import Rule
from jaxgraph.runtime import targets


@dataclass(frozen=True)
class Options:
    target: targets.Target
    passes: tuple[pipeline.Pass, ...]
    precision: str | None
    symbols: bool
    strict: bool
    seed: int | None

    @classmethod
    def of(
        cls,
        *,
        target: str | None,
        precision: str | None,
        optimize: bool,
        disable: Iterable[str],
        rules: Iterable[Rule],
        symbols: bool,
        strict: bool,
        seed: int | None,
    ) -> Options:
        if precision not in (None, "highest"):
            raise Error(f'the precision {precision!r} is not supported: use None or "highest"')
        if not isinstance(seed, int | None):
            raise Error(f"the seed must be an integer, not {seed!r}")
        resolved = targets.resolve(target)
        disable = [disable] if isinstance(disable, str) else list(disable)
        rules = list(rules) if isinstance(rules, Iterable) else [rules]
        passes = pipeline.passes(resolved.platform, optimize, disable, rules)
        return cls(resolved, tuple(passes), precision, symbols, strict, seed)
