"""ONNX Runtime's `InferenceSession`, for programs that are written against it."""

from jaxgraph.inference_session.node_args import NodeArg
from jaxgraph.inference_session.session import InferenceSession

__all__ = ["InferenceSession", "NodeArg"]
