"""ONNX out: writes a graph as standard ONNX.

Ops that rules create or change have exporters. An ONNX node that would become any other op is
kept whole through the rules instead, so no op needs an inverse of its converter.
"""

from jaxgraph.converters.export import attention, layers, tensors  # noqa: F401  (register exporters)
