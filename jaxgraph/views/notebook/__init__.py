"""What a notebook shows for each of our objects."""

from typing import Any

from jaxgraph.views.drawing import draw
from jaxgraph.views.explorer import report_errors, report_quantization
from jaxgraph.views.notebook.cards import card_of, render, table_of
from jaxgraph.views.plotting import plot, plot_errors

__all__ = [
    "draw",
    "plot",
    "plot_errors",
    "report_errors",
    "report_quantization",
    "to_html",
    "to_pandas",
]


def to_html(subject: object) -> str:
    return render(card_of(subject))


def to_pandas(subject: object) -> Any:
    return table_of(subject).to_pandas()
