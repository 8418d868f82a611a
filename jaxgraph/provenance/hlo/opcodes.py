"""What attribution knows about XLA's opcodes, and about what XLA turns one into."""

from __future__ import annotations

from jaxgraph.provenance.hlo.parser import Instruction

# No kernel runs for these.
NOT_KERNELS = frozenset(
    {
        *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
        *("after-all", "add-dependency", "opt-barrier"),
    }
)
# XLA adds, drops and renames these at will, so they say nothing about whose work is done.
VIEWS = frozenset({"constant", "bitcast", "reshape", "broadcast", "merge"})
# These move or retype data. XLA shifts them across their neighbours, but mostly keeps them.
MOVES = frozenset({"transpose", "copy", "slice", "concatenate", "pad", "reverse", "convert"})
CONTROL = frozenset({"while", "conditional"})
HEAVY = frozenset({"dot", "convolution"})
# What XLA inserts between devices. These two finish a sum of which each device has a part.
SUMMING = frozenset({"all-reduce", "reduce-scatter"})
COLLECTIVES = SUMMING | {"all-gather", "all-to-all", "collective-permute", "collective-broadcast"}

# An opcode that we emit -> others that XLA may compute it with.
_BECOMES = {
    "dot": {"multiply", "reduce", "reduce-window", "convolution"},
    "convolution": {"dot", "multiply", "reduce"},
    "divide": {"multiply"},
    "subtract": {"add"},
    "power": {"multiply", "divide", "sqrt", "rsqrt"},
    "sqrt": {"rsqrt", "abs"},
    "logistic": {"negate", "exponential", "add", "divide"},
    "reduce": {"reduce-window"},
    "reduce-window": {"reduce"},
    "maximum": {"clamp"},
    "minimum": {"clamp"},
    "gather": {"dynamic-slice", "clamp", "while"},
    "scatter": {"dynamic-update-slice", "while"},
    "sort": {"custom-call"},
    "transpose": {"copy"},
    "custom-partitioning": {*HEAVY, "custom-call"},
}
# An opcode -> the pairs of ours that XLA makes it from.
CONTRACTIONS = {
    "clamp": {("maximum", "minimum"), ("minimum", "maximum")},
    "rsqrt": {("sqrt", "divide")},
}


def may_compute(opcode: str, planned: str) -> bool:
    return opcode == planned or opcode in _BECOMES.get(planned, ())


def effective_opcode(instruction: Instruction) -> str:
    """The opcode of an instruction's work: "dot" for a call to cuBLAS, say."""
    if (work := instruction.opcode.removesuffix("-start").removesuffix("-done")) in COLLECTIVES:
        return work
    if instruction.opcode.endswith("-done"):  # it only waits for the work that its start began
        return "bitcast"
    if instruction.opcode != "custom-call":
        return instruction.opcode
    target = instruction.attribute("custom_call_target").lower()
    if target == "customspmdpartitioning":  # on a mesh, JAX's stand-in for cuDNN's attention
        return "custom-partitioning"
    if "conv" in target and "reorder" not in target:
        return "convolution"
    if "gemm" in target or "matmul" in target or "fmha" in target:
        return "dot"
    # These only annotate their operand.
    return "bitcast" if "sharding" in target or "xla.sdy" in target else "custom-call"


def epilogue(call: Instruction) -> set[str]:
    """The opcodes that a library call's config says it applies with no operand but constants."""
    mode = (call.attribute("activation_mode") + call.attribute("epilogue")).lower()
    scales = (call.attribute("conv_result_scale"), call.attribute("alpha_real"))
    opcodes = {"multiply", "divide"} if set(scales) - {"", "1"} else set()
    if "relu" in mode:
        opcodes |= {"maximum", "minimum", "clamp"} if "relu6" in mode else {"maximum"}
    if any(name in mode for name in ("gelu", "silu", "leaky", "kelu")):
        opcodes |= {"add", "multiply", "tanh", "logistic", "compare", "select"}
        opcodes |= {"exponential-minus-one", "negate", "exponential", "divide"}
    return opcodes
