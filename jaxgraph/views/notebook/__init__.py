"""What a notebook shows for each of our objects."""

from jaxgraph.views.notebook.cards import card_of, table_of
from jaxgraph.views.notebook.rendering import render

__all__ = ["table_of", "to_html"]


def to_html(subject: object) -> str:
    return render(card_of(subject))
