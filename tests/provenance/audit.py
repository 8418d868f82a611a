"""Holds a source map against the HLO text itself, with a reading of that text of its own."""

import collections
import math
import re

from jaxgraph.ir.scopes import escape

HEAVY_NODES = ("Conv", "MatMul", "Gemm", "MatMulInteger", "MatMulNBits")
NO_WORK = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
_HEAVY = re.compile(r" (?:dot|convolution)\(|custom_call_target=\"[^\"]*(?:conv|gemm|matmul|fmha)")
_RELU = re.compile(r" (?:maximum|clamp)\(|\"activation_mode\":\"kRelu\"|\"epilogue\":\"\w*RELU")
# An op type -> what one of its kernels must hold.
_MARKS = {
    "Relu": _RELU,
    **dict.fromkeys(("Softmax", "GroupQueryAttention"), r" exponential\(|fmha"),
    **dict.fromkeys(("Gather", "GatherBlockQuantized"), r" (?:gather|dynamic-slice|slice)\("),
    **dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear"), r" round-nearest-even\("),
    **dict.fromkeys(("Sqrt", "LayerNormalization"), r" r?sqrt\("),
    **dict.fromkeys(
        ("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"), r"sqrt\("
    ),
    **dict.fromkeys(("MaxPool", "GlobalAveragePool", "ReduceSum"), r" (?:reduce|maximum)\b"),
    "Sigmoid": r" (?:logistic|exponential)\(",
    "Tanh": r" (?:tanh|logistic|exponential)\(|GELU",
}
# The most kernels that may list a node for less than full-size work, however deep the model is.
# Copies and the small steps of a norm or an attention are such kernels.
_MOST_MINOR = collections.defaultdict(lambda: 10, GroupQueryAttention=24)
_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)", re.MULTILINE
)


def kernel_texts(hlo):
    """For each instruction that does work: its line, and the bodies that it calls."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) .*\{\n((?:  .*\n)+)", hlo, re.MULTILINE))

    def whole(text):
        return text + "".join(whole(bodies[name]) for name in re.findall(r"calls=%([\w.-]+)", text))

    texts, pending = {}, re.findall(r"^ENTRY %(\S+)", hlo, re.MULTILINE)
    while pending:
        for line in bodies[pending.pop()].splitlines():
            name, opcode = re.match(r"\s*(?:ROOT )?%(\S+) = .*? ([a-z][\w-]*)\(", line).groups()
            if opcode not in NO_WORK:
                texts[name] = whole(line + "\n")
            if opcode in ("while", "conditional", "call"):
                tail = line.split(", metadata=")[0].rpartition("), ")[2]
                pending += re.findall(r"%([\w.-]+)", tail)
    return texts


def evidence(text):
    """The attributes of a kernel's instructions: of those that its operands reach, which leaves out
    the constants that XLA shares, and of those among them that work at the kernel's full size."""
    (_, result, *_, header), *body = _INSTRUCTION.findall(text)
    variable, working, major = set(), [header], [header]
    for name, shape, opcode, operands, rest in body:
        if opcode == "parameter" or variable.intersection(re.findall(r"%([\w.-]+)", operands)):
            variable.add(name)
            working.append(rest)
            if opcode not in ("broadcast", *NO_WORK) and _size(shape) >= _size(result):
                major.append(rest)
    return "\n".join(working), "\n".join(major)


def _size(shape):
    arrays = re.findall(r"\[([\d,]*)\]", shape)
    return max((math.prod(map(int, re.findall(r"\d+", dims))) for dims in arrays), default=0)


def looseness(node, texts, evidences):
    """How a node of any op type is missing from the kernel that does its work, or is in others."""
    mark = _MARKS.get(node.op_type) if node.fate == "computed" else None
    if mark and not any(re.search(mark, texts[name]) for name in node.kernels):
        yield f"{node.id} is in no kernel that does a {node.op_type}'s work"
    minor = [name for name in node.kernels if escape(node.id) not in evidences[name][1]]
    if len(minor) > _MOST_MINOR[node.op_type]:
        yield f"{node.id} does little or nothing in {len(minor)} kernels"
    recorded = [k for k in node.kernels if k not in node.inferred and "%+" not in texts[k]]
    # A call's names are those of the kernels in it, which are audited by themselves.
    recorded = [k for k in recorded if " call(" not in texts[k].partition("\n")[0]]
    idle = [name for name in recorded if escape(node.id) not in evidences[name][0]]
    if 0 < len(idle) < len(recorded):
        yield f"{node.id} only names a constant in {idle}"


def faults(program):
    """Each way in which the map is incomplete, wrong or loose."""
    texts, source_map = kernel_texts(program.hlo()), program.source_map()
    kernels = {kernel.name: kernel for kernel in source_map.kernels()}
    nodes = {node.id: node for node in source_map.nodes()}
    found = [f"{name} is not listed, or does not exist" for name in kernels.keys() ^ texts.keys()]
    found += [f"{name} has no node" for name, kernel in kernels.items() if not kernel.nodes]
    found += [str(node) for node in nodes.values() if node.fate == "unknown"]

    evidences = {name: evidence(text) for name, text in texts.items()}
    dots = collections.Counter({name: len(_HEAVY.findall(text)) for name, text in texts.items()})
    for node in nodes.values():
        if node.fate in ("dead", "folded"):
            continue
        if node.op_type in HEAVY_NODES:
            homes = [name for name in node.kernels if dots[name]]
            for sum_ in (
                rf" reduce\(.*{re.escape(escape(node.id))}",
                r" reduce\(",
            ):  # a dot of one row
                homes = homes or [name for name in node.kernels if re.search(sum_, texts[name])]
            if {"depthwise_conv_by_taps", "narrow_conv_by_taps"} & set(node.rules):
                taps = rf" multiply\(.*{re.escape(escape(node.id))}"
                homes = [name for name in node.kernels if re.search(taps, texts[name])]
            if not 1 <= len(homes) <= 2:
                found.append(f"{node.id} is in the dot kernels {homes}")
        found += looseness(node, texts, evidences)
    for name, kernel in kernels.items():
        heavy = [id for id in kernel.nodes if nodes[id].op_type in HEAVY_NODES]
        if len(heavy) > 3 * dots[name] > 0:
            found.append(f"{name} names {heavy}")
        spelt = [
            id for id in kernel.nodes if id not in kernel.inferred and escape(id) not in texts[name]
        ]
        if spelt and "%+" not in texts[name] and kernel.kind != "call":
            found.append(f"{name} does not record {spelt}")
    return found
