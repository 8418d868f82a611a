"""Measured time for each kernel, rolled up by ONNX node, op type and module path."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxgraph.ir.printer import printable
from jaxgraph.provenance.records import Explanation, Kernel, stage_prefix
from jaxgraph.provenance.source_map import SourceMap
from jaxgraph.provenance.trace import UNMATCHED, Event
from jaxgraph.util import atomic, display, repeats
from jaxgraph.util.display import Rows, Tabular, counted

_TOP = 8


@dataclass(frozen=True)
class TimedKernel(Kernel):
    """A kernel with its time in one run. `flops` and `bytes` are for one of its `calls`."""

    seconds: float
    calls: float


@dataclass(frozen=True)
class Share:
    """A group's time: in kernels that hold only its nodes, and in those that hold others too.

    Shared time is never split, so it appears under each of those that share it.
    """

    own_seconds: float
    shared_seconds: float

    @property
    def seconds(self) -> float:
        return self.own_seconds + self.shared_seconds


class TimedKernels(Rows[TimedKernel]):
    def __repr__(self) -> str:
        return f"<{counted(len(self), 'kernel')}: {sum(k.seconds for k in self) * 1e3:.3f} ms>"


class Shares(Tabular, dict[str, Share]):
    """The time of each group, the slowest first. It prints in full; its `repr` is short."""

    _grouping = "group"

    def __str__(self) -> str:
        return dict.__repr__(self)

    def __repr__(self) -> str:
        return f"<The times of {counted(len(self), self._grouping.replace('_', ' '))}>"


class Profile(Tabular):
    """Times are means for one run. Kernels that overlap can add up to more than the wall time."""

    def __init__(
        self, source_map: SourceMap, events: Sequence[Event], wall_seconds: float, runs: int
    ) -> None:
        self._map, self.runs, self.wall_seconds = source_map, runs, wall_seconds / runs
        self._events = _by_kernel(source_map, events)
        known = {kernel.name: kernel for kernel in source_map.kernels()}
        spans, calls = Counter[str](), _calls(self._events)
        for name, event in self._events:
            spans[name] += event.duration_ns  # type: ignore[assignment]
        own, launched = dict(spans), {name for name, event in self._events if event.is_launch}
        for name in spans.keys() & known.keys():
            outer = known[name].within
            if name in launched and outer is None:  # a stage's only kernel follows itself
                calls[name] = max(calls[name], runs)
            elif name not in launched and outer in own:  # a loop's event spans those of its body
                own[outer] -= spans[name]
        kernels = [
            TimedKernel(
                **vars(known.get(name) or Kernel(name, "unknown", (), (), 0, 0, None)),
                seconds=max(nanoseconds, 0) / 1e9 / runs,
                calls=calls[name] / runs,
            )
            for name, nanoseconds in own.items()
        ]
        self.kernels = TimedKernels(sorted(kernels, key=lambda kernel: -kernel.seconds))
        self.total_seconds = sum(kernel.seconds for kernel in kernels)

    @property
    def named_fraction(self) -> float:
        """The share of kernel time that has ONNX nodes. On a GPU, of all the device's events."""
        unnamed = sum(kernel.seconds for kernel in self.kernels if not kernel.nodes)
        return 1 - unnamed / self.total_seconds if unnamed else 1.0

    @functools.cached_property
    def by_node(self) -> Shares:
        return self._roll_up("node", lambda node: [node.id])

    @functools.cached_property
    def by_op_type(self) -> Shares:
        return self._roll_up("op_type", lambda node: [node.op_type])

    @functools.cached_property
    def by_module(self) -> Shares:
        """The time of each module path, and of each of its prefixes."""

        def paths(node: Explanation) -> list[str]:
            parts = node.module.split("/")
            prefixes = ("/".join(parts[: end + 1]) for end in range(len(parts)))
            return list(filter(None, prefixes)) or ["/"]

        return self._roll_up("module", paths)

    def _roll_up(self, grouping: str, groups_of: Callable[[Explanation], Iterable[str]]) -> Shares:
        totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for kernel in self.kernels:
            members = Counter(g for id in kernel.nodes for g in groups_of(self._map.explain(id)))
            for group, count in members.items():
                totals[group][count < len(kernel.nodes)] += kernel.seconds
        ranked = sorted(totals.items(), key=lambda item: -sum(item[1]))
        shares = Shares((group, Share(*seconds)) for group, seconds in ranked)
        shares._grouping = grouping
        return shares

    def plot(self, by: str = "kernel", *, top: int = 15, ax: Any = None) -> Any:
        """Bars for the `top` slowest, by "kernel", "node", "op_type" or "module".

        It returns the matplotlib axes that it drew on: `ax`, or those of a new figure.
        """
        return display.viewer().plot(self, by, top, ax)

    def to_json(self, path: atomic.PathLike | None = None) -> str:
        """The profile as JSON text. Like the other exports, it also writes it if given a path."""
        document = {
            "target": self._map.target,
            "runs": self.runs,
            "wall_seconds": self.wall_seconds,
            "total_seconds": self.total_seconds,
            "kernels": [vars(kernel) for kernel in self.kernels],
        }
        for name in ("by_node", "by_op_type", "by_module"):
            document[name] = {group: vars(share) for group, share in getattr(self, name).items()}
        return self._exported(json.dumps(document, indent=1), path)

    def to_csv(self, path: atomic.PathLike | None = None) -> str:
        """One row a kernel. Its nodes are a JSON list, so no name can pass for a formula."""
        text = io.StringIO()
        writer = csv.writer(text)
        columns = ("name", "kind", "seconds", "calls", "flops", "bytes")
        writer.writerow((*columns, "nodes", "inferred"))
        for kernel in self.kernels:
            lists = json.dumps(kernel.nodes), json.dumps(kernel.inferred)
            writer.writerow((*(getattr(kernel, column) for column in columns), *lists))
        return self._exported(text.getvalue(), path)

    def to_perfetto(self, path: atomic.PathLike | None = None) -> str:
        """The timeline of all runs, in the JSON trace format that ui.perfetto.dev opens."""
        nodes = {kernel.name: kernel.nodes for kernel in self.kernels}
        tracks = {
            track: i for i, track in enumerate(dict.fromkeys(e.track for _, e in self._events))
        }
        threads = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": index, "args": {"name": track}}
            for track, index in tracks.items()
        ]
        slices = [
            {
                "ph": "X",
                "name": ", ".join(nodes[name]) or name,
                "pid": 0,
                "tid": tracks[event.track],
                "ts": event.start_ns / 1e3,
                "dur": event.duration_ns / 1e3,
                "args": {"kernel": name},
            }
            for name, event in self._events
        ]
        return self._exported(json.dumps({"traceEvents": threads + slices}), path)

    def _exported(self, text: str, path: atomic.PathLike | None) -> str:
        if path is not None:
            self._map._model_files.spare(path)
            atomic.write_text(path, text)
        return text

    def __str__(self) -> str:
        """Each kernel counts here for its heaviest node's module, so the modules add up."""

        def line(seconds: float, name: str) -> str:
            share = seconds / (self.total_seconds or 1)
            return f"  {seconds * 1e3:9.3f} ms {share:6.1%}  {printable(name)}"

        def heaviest(kernel: Kernel) -> str:
            return kernel.nodes[0] if kernel.nodes else "no node"

        modules: dict[str, float] = defaultdict(float)
        for kernel in self.kernels:
            module = kernel.nodes and self._map.explain(kernel.nodes[0]).module
            modules[module or heaviest(kernel)] += kernel.seconds
        groups = repeats.grouped(modules, repeats.pattern)
        totals = sorted(
            ((sum(modules[x] for x in group), repeats.label(group)) for group in groups),
            reverse=True,
        )
        kernels = (line(x.seconds, f"{x.name}: {heaviest(x)}") for x in self.kernels[:_TOP])
        return "\n".join(
            [
                repr(self)[1:-1],
                "",
                "Modules:",
                *(line(*x) for x in totals[:_TOP]),
                "",
                "Kernels:",
                *kernels,
            ]
        )

    def __repr__(self) -> str:
        return (
            f"<Profile: {self.total_seconds * 1e3:.3f} ms in {len(self.kernels)} kernels, "
            f"{self.wall_seconds * 1e3:.3f} ms of wall time>"
        )


def _by_kernel(source_map: SourceMap, events: Sequence[Event]) -> list[tuple[str, Event]]:
    """The events, each with its kernel's name. On the CPU, other modules' are left out."""
    prefixes = {stage.module: stage_prefix(i) for i, stage in enumerate(source_map._stages)}
    prefixes[""] = ""
    outer = {kernel.within for kernel in source_map.kernels()}

    def name(event: Event) -> str:
        if event.instruction.startswith(UNMATCHED):
            return event.instruction
        if event.module not in prefixes:
            return f"{UNMATCHED}{event.module}/{event.instruction}"
        prefix = prefixes[event.module]
        if event.other_instruction and prefix + event.instruction in outer:
            return prefix + event.other_instruction
        return prefix + event.instruction

    return [(name(e), e) for e in events if e.is_launch or e.module in prefixes]


def _calls(events: Sequence[tuple[str, Event]]) -> Counter[str]:
    """How often each kernel ran. A library's call on a GPU is any number of launches in a row."""
    calls = Counter(name for name, event in events if not event.is_launch)
    streams = defaultdict(list)
    for name, event in sorted(events, key=lambda each: each[1].start_ns):
        if event.is_launch and name.startswith(UNMATCHED):
            calls[name] += 1
        elif event.is_launch:
            streams[event.track].append(name)
    for names in streams.values():  # one call may use several
        calls |= Counter(name for name, _ in itertools.groupby(names))
    return calls
