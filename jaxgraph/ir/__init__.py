"""The intermediate representation. It knows neither JAX nor ONNX."""

from jaxgraph.ir.edit import replace
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import TensorType
from jaxgraph.ir.verify import InvalidGraphError, verify

__all__ = ["Graph", "InvalidGraphError", "Node", "TensorType", "Value", "replace", "verify"]
