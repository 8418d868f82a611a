"""ONNX out: writes a graph as ONNX, for exact sizes or with its sizes open.

Ops that rules create or change have exporters. An ONNX node that would become any other op is
kept whole through the rules instead, so no op needs an inverse of its converter.
"""

from jaxgraph.converters.export import (  # noqa: F401  (register exporters)
    attention,
    layers,
    ort_attention,
    ort_layers,
    reshapes,
    tensors,
)
