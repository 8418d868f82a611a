"""The hook by which a notebook shows our objects."""

from __future__ import annotations


class Displayed:
    __slots__ = ()

    def _repr_html_(self) -> str:
        from jaxgraph.views.notebook import to_html

        return to_html(self)
