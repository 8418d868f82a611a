"""Runs a function under JAX's profiler, and picks out the events of HLO instructions."""

from __future__ import annotations

import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxgraph.errors import Error

_AT_ONCE_NS = 20_000  # less than any work that XLA hands to another thread
_DEVICE = "/device:"
UNMATCHED = "unmatched/"  # stands before the name of a GPU's event that is none of our kernels


class Event(NamedTuple):
    module: str
    instruction: str
    track: str  # a thread, or a GPU's stream
    start_ns: float
    duration_ns: float
    # In a loop on a GPU, the title may name both the kernel and the loop, in either order.
    other_instruction: str = ""

    @property
    def is_launch(self) -> bool:
        """A GPU has an event for each launch, copy or memset, and none that spans a loop."""
        return self.track.startswith(_DEVICE)


def record(run: Callable[[], object], runs: int) -> tuple[list[Event], float]:
    """The events of all runs, and the wall time of all runs in seconds."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise Error(f"JAX's profiler cannot start: {error}") from None
        try:
            start = time.perf_counter()
            for _ in range(runs):
                run()
            seconds = time.perf_counter() - start
        finally:
            _stop()
        files = Path(folder).rglob("*.xplane.pb")
        planes = [p for file in files for p in jax.profiler.ProfileData.from_file(str(file)).planes]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about jaxlib's own types
            return instruction_events(planes), seconds


def _stop() -> None:
    try:
        jax.profiler.stop_trace()
    except RuntimeError as error:
        raise Error(f"JAX's profiler cannot write its trace: {error}") from None


def instruction_events(planes: Iterable[Any]) -> list[Event]:
    """Each device of a mesh runs every kernel, so a module's events are those of its first device.

    Where a GPU ran the kernels, the host's events for them are only their launches.
    """
    found = [(plane.name, *each) for plane in planes for each in _events(plane)]
    found = [each for each in found if each[2].is_launch] or found
    first: dict[str, tuple[str, int]] = {}
    for plane, ordinal, event in found:
        first[event.module] = min(first.get(event.module, (plane, ordinal)), (plane, ordinal))
    return [event for plane, ordinal, event in found if first[event.module] == (plane, ordinal)]


def _events(plane: Any) -> Iterator[tuple[int, Event]]:
    """A plane's events, each with its CPU device's number. Each GPU has a plane of its own."""
    lines = list(plane.lines)
    # A GPU's other lines are derived from its streams, and would count each kernel again.
    lines = [line for line in lines if line.name.startswith("Stream")] or lines
    records = [(line.name, event, dict(event.stats)) for line in lines for event in line.events]
    ends = _ends(records)
    for line_name, event, stats in records:
        instructions = _named(stats, "hlo_op", inside="name")
        if not instructions and plane.name.startswith(_DEVICE):
            instructions = [UNMATCHED + event.name]
        if instructions:
            duration = max(event.duration_ns, ends.get(stats.get("_p"), 0) - event.start_ns)
            module = "".join(_named(stats, "hlo_module", inside="prefix")[:1])
            track = f"{plane.name} {line_name}"
            timed = Event(
                module, instructions[0], track, event.start_ns, duration, *instructions[1:]
            )
            yield int(stats.get("device_ordinal", 0)), timed


def _named(stats: dict[str, Any], key: str, inside: str) -> list[str]:
    """The values of a key in a GPU's titles, such as `Thunk:#name=onnx[/encoder,hlo_op=fusion.1#`.

    XLA ends the name where the kernel's op names begin to differ. If that leaves a bracket open,
    the profiler takes the rest of the title for part of the name.
    """
    swallowed = re.findall(rf",{key}=([^,]+)", str(stats.get(inside, "")))[-1:]
    return [*swallowed, *([str(stats[key])] if key in stats else [])]


def _ends(records: list[tuple[str, Any, dict[str, Any]]]) -> dict[Any, float]:
    """When the work ended that a kernel handed to the CPU's thread pool, by the kernel's event.

    A mark on the thread that finished it says so. But that thread first goes on with the kernels
    that were waiting, and their time must not count twice.
    """
    ends, resumed = {}, {}
    for line, event, stats in sorted(records, key=lambda each: _end_ns(each[1])):
        if event.name == "ThunkExecutor::Execute":
            resumed[line] = event
        elif "_c" in stats and event.name.startswith("end: "):
            after = resumed.get(line)
            is_late = after is not None and event.start_ns - _end_ns(after) < _AT_ONCE_NS
            ends[stats["_c"]] = resumed[line].start_ns if is_late else event.start_ns
    return ends


def _end_ns(event: Any) -> float:
    return event.start_ns + event.duration_ns
