"""A profile as a bar chart, and a comparison's errors along the network."""

from __future__ import annotations

import math
from typing import Any

from jaxgraph.debug.compare.records import ModelComparison
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.printer import printable
from jaxgraph.provenance.profile import Profile, Share, TimedKernel
from jaxgraph.util.display import shortened
from jaxgraph.util.extras import import_extra

_GROUPINGS = ("kernel", "node", "op_type", "module")
_LITERALLY = {"parse_math": False, "usetex": False}  # or a name with two `$` would be a formula


def plot(profile: Profile, by: str, top: int, axes: Any) -> Any:
    if by not in _GROUPINGS:
        choices = ", ".join(map(repr, _GROUPINGS))
        raise Error(f"by is one of {choices}, not {by!r}.{did_you_mean(str(by), _GROUPINGS)}")
    if not isinstance(top, int) or top < 1:
        raise Error(f"top must be 1 or more, not {top!r}")
    if by == "kernel":
        every = [(_label(kernel), Share(kernel.seconds, 0)) for kernel in profile.kernels]
    else:
        every = [(_short(name), share) for name, share in getattr(profile, f"by_{by}").items()]
    bars = every[:top]
    if axes is None:
        pyplot = import_extra("matplotlib.pyplot", "notebook")
        _, axes = pyplot.subplots(figsize=(9, 1.2 + 0.28 * len(bars)), layout="constrained")

    places = range(len(bars))
    own = [share.own_seconds * 1e3 for _, share in bars]
    shared = [share.shared_seconds * 1e3 for _, share in bars]
    outermost = axes.barh(places, own, color="C0", label="own")
    if any(shared):
        outermost = axes.barh(places, shared, left=own, color="C0", alpha=0.4, label="shared")
        axes.legend(loc="lower right", frameon=False)
    fractions = [f"{share.seconds / (profile.total_seconds or 1):.1%}" for _, share in bars]
    axes.bar_label(outermost, fractions, padding=3, fontsize="small", **_LITERALLY)
    axes.set_yticks(places, [label for label, _ in bars], fontsize="small", **_LITERALLY)
    axes.set_ylim(max(len(bars), 1) - 0.4, -0.6)
    longest = max((share.seconds * 1e3 for _, share in bars), default=0)
    axes.set_xlim(0, 1.12 * longest or 1)  # with room for its label
    axes.set_xlabel("ms a run")
    part = f", the slowest {top} of {len(every):,}" if len(every) > top else ""
    axes.set_title(f"Time by {by.replace('_', ' ')}{part}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def plot_errors(comparison: ModelComparison, axes: Any) -> Any:
    if axes is None:
        pyplot = import_extra("matplotlib.pyplot", "notebook")
        _, axes = pyplot.subplots(figsize=(9, 4), layout="constrained")
    tensors = list(enumerate(comparison.tensors))
    accumulated = [(i, x.error) for i, x in tensors if 0 < x.error < math.inf]
    local = [(i, x.local_error) for i, x in tensors if 0 < x.local_error < math.inf]
    for points, style, label in ((accumulated, "-", "accumulated"), (local, ".", "arises here")):
        axes.plot([i for i, _ in points], [error for _, error in points], style, label=label)
    for rank, (i, error) in enumerate(sorted(local, key=lambda point: -point[1])[:3]):
        axes.annotate(
            _short(comparison.tensors[i].node),
            (i, error),
            (0.02, 0.2 - 0.07 * rank),
            textcoords="axes fraction",
            fontsize="small",
            arrowprops={"arrowstyle": "-", "color": "0.7", "relpos": (1, 0.5)},
            **_LITERALLY,
        )
    axes.set_yscale("log" if accumulated or local else "linear")
    axes.set_xlabel("paired tensors, in the first model's order")
    axes.set_ylabel("relative error")
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _label(kernel: TimedKernel) -> str:
    """A bar's label: the kernel's heaviest node, then XLA's name to tell two such apart."""
    if not kernel.nodes:
        return _short(kernel.name)
    others = f" +{len(kernel.nodes) - 1}" if len(kernel.nodes) > 1 else ""
    return f"{_short(kernel.nodes[0])}{others}  ({shortened(kernel.name, 24)})"


def _short(name: str) -> str:
    return shortened(printable(name), 50)
