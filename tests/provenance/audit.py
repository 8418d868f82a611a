"""Holds a source map against the HLO text itself, with a reading of that text of its own."""

import collections
import re

HEAVY_NODES = ("Conv", "MatMul", "Gemm")
NO_WORK = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
_HEAVY = re.compile(r" (?:dot|convolution)\(|custom_call_target=\"[^\"]*(?:conv|gemm|matmul|fmha)")
_RELU = re.compile(r" (?:maximum|clamp)\(|\"activation_mode\":\"kRelu\"|\"epilogue\":\"\w*RELU")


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
                texts[name] = whole(line)
            if opcode in ("while", "conditional", "call"):
                tail = line.split(", metadata=")[0].rpartition("), ")[2]
                pending += re.findall(r"%([\w.-]+)", tail)
    return texts


def faults(program):
    """Each way in which the map is incomplete, wrong or loose."""
    texts, source_map = kernel_texts(program.hlo()), program.source_map()
    kernels = {kernel.name: kernel for kernel in source_map.kernels()}
    nodes = {node.id: node for node in source_map.nodes()}
    found = [f"{name} is not listed, or does not exist" for name in kernels.keys() ^ texts.keys()]
    found += [f"{name} has no node" for name, kernel in kernels.items() if not kernel.nodes]
    found += [str(node) for node in nodes.values() if node.fate == "unknown"]

    dots = collections.Counter({name: len(_HEAVY.findall(text)) for name, text in texts.items()})
    for node in nodes.values():
        if node.fate in ("dead", "folded"):
            continue
        if node.op_type in HEAVY_NODES:
            homes = [name for name in node.kernels if dots[name]]
            homes = homes or [name for name in node.kernels if " reduce(" in texts[name]]
            if not 1 <= len(homes) <= 2:
                found.append(f"{node.id} is in the dot kernels {homes}")
        if node.op_type == "Relu" and not any(_RELU.search(texts[name]) for name in node.kernels):
            found.append(f"{node.id} is in no kernel with a maximum")
    for name, kernel in kernels.items():
        heavy = [id for id in kernel.nodes if nodes[id].op_type in HEAVY_NODES]
        if len(heavy) > 3 * dots[name] > 0:
            found.append(f"{name} names {heavy}")
        spelt = [id for id in kernel.nodes if id not in kernel.inferred and id not in texts[name]]
        if spelt and "%+" not in texts[name] and kernel.kind != "call":
            found.append(f"{name} does not record {spelt}")
    return found
