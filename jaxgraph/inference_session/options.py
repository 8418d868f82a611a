"""The attributes and configuration entries of ONNX Runtime's `SessionOptions`."""

from __future__ import annotations

import types
import warnings
from typing import Any

from jaxgraph.errors import Error
from jaxgraph.util.extras import import_extra

# The session's options that jaxgraph cannot honour, with their defaults.
_FIXED = {
    "intra_op_num_threads": 0,
    "inter_op_num_threads": 0,
    "optimized_model_filepath": "",
    "use_deterministic_compute": False,
    "enable_cpu_mem_arena": True,
    "enable_mem_pattern": True,
    "enable_mem_reuse": True,
    "execution_mode": 0,
    "execution_order": 0,
}
_ALL_OPTIMIZATIONS = 99
# The entries with which ONNX Runtime gives up accuracy. jaxgraph computes the model as it is.
_APPROXIMATIONS = (
    "optimization.enable_gelu_approximation",
    "optimization.enable_cast_chain_elimination",
    "session.enable_quant_qdq_cleanup",
    "session.moe.offload.min_expert_weight",
    "session.moe.offload.tail_substitution_threshold",
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
)


def default_options() -> Any:
    """Without ONNX Runtime, an object with the same attributes."""
    try:
        return import_extra("onnxruntime").SessionOptions()
    except Error:
        return types.SimpleNamespace(
            graph_optimization_level=_ALL_OPTIMIZATIONS, enable_profiling=False, **_FIXED
        )


def config_entry(session: Any, key: str) -> str:
    try:
        return session.get_session_config_entry(key)
    except (AttributeError, RuntimeError):  # it is not set
        return ""


def compile_options_of(session: Any) -> dict[str, Any]:
    if session is None:
        return {}
    if not hasattr(session, "graph_optimization_level"):
        raise Error(f"sess_options must be ONNX Runtime's SessionOptions, not {session!r:.100}")
    for name, default in _FIXED.items():
        value = getattr(session, name, default)
        if getattr(value, "value", value) != default:
            warn(f"the session's option {name}={value} has no effect in jaxgraph")
    for key in _APPROXIMATIONS:
        if config_entry(session, key) not in ("", "0"):
            warn(f"the session's entry {key} has no effect in jaxgraph")
    if (layout := config_entry(session, "session.gqa_value_layout")) not in ("", "BNSH"):
        raise Error(f"session.gqa_value_layout={layout} is not supported: a cache is BNSH")
    return {} if int(session.graph_optimization_level) else {"optimize": False}


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
