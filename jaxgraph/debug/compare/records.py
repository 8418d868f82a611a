"""What `compare` returns."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from jaxgraph.ir.printer import printable
from jaxgraph.serving.runner import Runner
from jaxgraph.util import display
from jaxgraph.util.atomic import ModelFiles, PathLike
from jaxgraph.util.display import Tabular, counted, shortened

_TOP = 5


def decibels(error: float) -> float:
    return -20 * math.log10(error) if error else math.inf


@dataclass(frozen=True)
class TensorError:
    """Each error is the norm of the difference over that of the first model's tensor.

    `error` has accumulated from the inputs. `local_error` arises at `node`, a node of the first
    model: it is what is left when the second is given the first one's tensors before it.
    """

    node: str
    op_type: str
    module: str
    name: str
    name_b: str
    error: float
    local_error: float

    @property
    def snr_db(self) -> float:
        return decibels(self.error)

    @property
    def local_snr_db(self) -> float:
        return decibels(self.local_error)


@dataclass(frozen=True, repr=False)
class ModelComparison(Tabular):
    """`tensors` has the pairs, in the first model's order, and `outputs` those that it returns."""

    tensors: tuple[TensorError, ...]
    outputs: tuple[TensorError, ...]
    unpaired_a: tuple[str, ...]
    unpaired_b: tuple[str, ...]
    tolerance: float
    _names: tuple[str, str] = field(compare=False)
    _model_files: tuple[ModelFiles, ...] = field(compare=False)
    _compile: Callable[[], Runner] = field(compare=False)

    @property
    def first_divergence(self) -> str | None:
        """The first node at which an error of more than `tolerance` arises."""
        return next((x.node for x in self.tensors if x.local_error > self.tolerance), None)

    @property
    def by_node(self) -> dict[str, float]:
        """The error that arises at each node, the largest first."""
        return _ranked((each.node, each.local_error) for each in self.tensors)

    @property
    def by_module(self) -> dict[str, float]:
        """The same for each module path and its prefixes. Errors add up as squares."""
        paths = ((x.module.split("/"), x.local_error) for x in self.tensors if x.module)
        return _ranked(("/".join(p[: i + 1]), error) for p, error in paths for i in range(len(p)))

    @property
    def summary(self) -> str:
        first = self.first_divergence
        verdict = "No error arises" if first is None else f"The first error arises at {first!r}"
        unpaired = f"{len(self.unpaired_a):,} of A and {len(self.unpaired_b):,} of B are not"
        return f"{verdict}. {counted(len(self.tensors), 'tensor')} paired; {unpaired}."

    def plot(self, *, ax: Any = None) -> Any:
        """Both errors along the network, on `ax` or a new figure. It returns the axes."""
        return display.viewer().plot_errors(self, ax)

    def report(self, path: PathLike | None = None) -> Any:
        """The first model's explorer, with the errors in its graph."""
        return display.viewer().report_errors(self, path)

    def to_dict(self) -> dict[str, Any]:
        """The result as data for JSON, in which an infinite number is None."""

        def finite(numbers: dict[str, Any]) -> dict[str, Any]:
            return {k: None if x in (math.inf, -math.inf) else x for k, x in numbers.items()}

        def row(each: TensorError) -> dict[str, Any]:
            return finite(vars(each) | {"snr_db": each.snr_db, "local_snr_db": each.local_snr_db})

        return {
            "first_divergence": self.first_divergence,
            "tolerance": self.tolerance,
            "outputs": list(map(row, self.outputs)),
            "tensors": list(map(row, self.tensors)),
            "by_node": finite(self.by_node),
            "by_module": finite(self.by_module),
            "unpaired_a": self.unpaired_a,
            "unpaired_b": self.unpaired_b,
        }

    def __str__(self) -> str:
        def listed(title: str, errors: Iterable[tuple[str, float]]) -> list[str]:
            lines = [f"  {x:9.2e} {decibels(x):6.1f} dB  {printable(name)}" for name, x in errors]
            return ["", title, *lines[:_TOP]] if lines else []

        def notable(errors: dict[str, float]) -> Iterable[tuple[str, float]]:
            return (each for each in errors.items() if each[1] > self.tolerance)

        outputs = sorted(self.outputs, key=lambda each: -each.error)
        paths = [path for path in self.by_module if "/" in path]
        outer = {path.rpartition("/")[0] for path in paths}
        innermost = {path: error for path, error in self.by_module.items() if path not in outer}
        lines = listed("The outputs' errors:", ((each.name, each.error) for each in outputs))
        lines += listed("The nodes that add most:", notable(self.by_node))
        lines += listed("The innermost modules that add most:", notable(innermost))
        return "\n".join([printable(self.summary), *lines])

    def __repr__(self) -> str:
        return f"<ModelComparison: {shortened(printable(self.summary), 300)}>"


def _ranked(errors: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = collections.defaultdict(float)
    for name, error in errors:
        totals[name] = math.hypot(totals[name], error)
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
