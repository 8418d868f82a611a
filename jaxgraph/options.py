"""The options of `Model.compile`, checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from jaxgraph.atomic import PathLike, make_folder
from jaxgraph.errors import Error
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.rules import Rule
from jaxgraph.runtime import targets
from jaxgraph.runtime.executable import Dump


@dataclass(frozen=True)
class Options:
    target: targets.Target
    passes: pipeline.Pipeline
    precision: str | None
    symbols: bool
    strict: bool
    seed: int | None
    dump: Dump | None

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
        dump_to: PathLike | None,
        dump_passes: bool,
    ) -> Options:
        if precision not in (None, "highest"):
            raise Error(f'the precision {precision!r} is not supported: use None or "highest"')
        if not isinstance(seed, int | None):
            raise Error(f"the seed must be an integer, not {seed!r}")
        resolved = targets.resolve(target)
        disable = [disable] if isinstance(disable, str) else list(disable)
        rules = list(rules) if isinstance(rules, Iterable) else [rules]
        passes = pipeline.passes(resolved.platform, optimize, disable, rules)
        if dump_passes and dump_to is None:
            raise Error("dump_passes needs a folder to write to: give dump_to")
        dump = None if dump_to is None else Dump(make_folder(dump_to), dump_passes)
        return cls(resolved, passes, precision, symbols, strict, seed, dump)
