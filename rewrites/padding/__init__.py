"""The padding pass: from a graph with open sizes to a static one for a bucket's capacities."""

from jaxgraph.rewrites.padding import arithmetic, control, moves  # noqa: F401  (register the rules)
from jaxgraph.rewrites.padding.bucket import Bucket, limits
from jaxgraph.rewrites.padding.padder import pad

__all__ = ["Bucket", "limits", "pad"]
