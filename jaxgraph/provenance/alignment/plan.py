"""The plan: the dataflow that XLA was given, in which every op still has its name.

Views are left out, and ops that compute the same thing are one op with all their scopes, which is
what XLA's own elimination of common subexpressions will make of them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from jaxgraph.ir.scopes import is_product
from jaxgraph.provenance.hlo.dataflow import Op, connect, flatten, unique
from jaxgraph.provenance.hlo.opcodes import HEAVY, VIEWS
from jaxgraph.provenance.hlo.parser import Module

# What differs between equal instructions. Equal reducers have different names, but the same
# primitive.
_INCIDENTAL = re.compile(r"metadata=\{[^{}]*+\}|to_apply=[^,\s]*+")
_NEUTRAL = {"add": "0", "subtract": "0", "multiply": "1", "divide": "1", "power": "1"}


class Plan:
    def __init__(self, ops: list[Op], idle_fates: dict[str, str]) -> None:
        self.ops = ops
        # For each scope, its fate if no kernel turns out to do its work.
        self.idle_fates = idle_fates
        connect(ops)
        self.by_token: dict[str, list[Op]] = defaultdict(list)
        for op in ops:
            for token in op.tokens:
                self.by_token[token].append(op)
        self.ports = {
            (op.opcode, op.primitive): op for op in ops if op.opcode in ("parameter", "output")
        }

    @classmethod
    def of(cls, module: Module) -> Plan:
        """The plan of a module that XLA has not optimized yet."""
        numbers: dict[Op, int] = {}  # equal for ops that compute the same
        number_of: dict[Hashable, int] = {}
        planned: dict[int, Op] = {}
        stands_for: dict[Op, tuple[Op, ...]] = {}
        kinds: dict[str, set[str]] = defaultdict(set)
        for op in flatten(module).ops:
            key = _identity(op), op.owner, tuple(numbers[input] for input in op.inputs)
            numbers[op] = number = number_of.setdefault(key, len(number_of))
            inputs = unique(each for input in op.inputs for each in stands_for[input])
            kind = _kind(op)
            for token in op.tokens:
                kinds[token].add(kind)
            if op.opcode in VIEWS or kind == "removed":
                stands_for[op] = inputs
            else:
                twin = planned.setdefault(number, Op(op.opcode, list(inputs), op.size))
                twin.tokens, twin.primitive = unique((*twin.tokens, *op.tokens)), op.primitive
                stands_for[op] = (twin,)
        order = ("unknown", "removed", "view", "folded")
        fates = {token: min(found, key=order.index) for token, found in kinds.items()}
        return cls(list(planned.values()), fates)

    def share_out(self, token: str, op_types: Mapping[str, str]) -> None:
        """In a scope with a dot for each of several products, as attention has, tell them apart.

        `op_types` has the scope's nodes in the model's order.
        """
        ops = [op for op in self.by_token.get(token, ()) if op.tokens == (token,)]
        dots = [op for op in ops if op.opcode in HEAVY]
        products = [id for id, op_type in op_types.items() if is_product(op_type)]
        if not len(dots) == len(products) > 1:
            return
        others = tuple(id for id in op_types if id not in products)
        # A softmax begins with a reduction, so it has no part in the scaling and masking before it.
        nodes = tuple(id for id in others if "Softmax" not in op_types[id]) or (products[0],)
        for op in ops:
            nodes = others if op.opcode == "reduce" else nodes
            op.nodes = (products[dots.index(op)],) if op in dots else nodes

    def to_json(self, tokens: dict[str, int]) -> list[list[Any]]:
        index = {op: position for position, op in enumerate(self.ops)}
        return [
            [
                op.opcode,
                op.primitive,
                op.size,
                [tokens[t] for t in op.tokens],
                [index[i] for i in op.inputs],
                list(op.nodes),
            ]
            for op in self.ops
        ]

    @classmethod
    def from_json(cls, rows: list[list[Any]], idle_fates: dict[str, str]) -> Plan:
        ops: list[Op] = []
        tokens = list(idle_fates)
        for opcode, primitive, size, scopes, inputs, nodes in rows:
            op = Op(str(opcode), [ops[i] for i in inputs], int(size))
            op.tokens, op.primitive = tuple(tokens[i] for i in scopes), str(primitive)
            op.nodes = tuple(map(str, nodes))
            ops.append(op)
        return cls(ops, idle_fates)


def _identity(op: Op) -> Hashable:
    instruction = op.instruction
    if instruction is None:
        return op.opcode, op.primitive
    if op.opcode in ("while", "conditional") or "..." in instruction.argument:
        return instruction  # its text does not say all that it is
    content = instruction.argument if op.opcode == "constant" else ""
    reducer = op.primitive if "to_apply=" in instruction.attributes else ""
    return (
        op.opcode,
        instruction.shape,
        content,
        reducer,
        _INCIDENTAL.sub("", instruction.attributes),
    )


def _kind(op: Op) -> str:
    if op.is_constant and op.opcode not in ("while", "conditional"):
        return "folded"
    if op.opcode in VIEWS or op.opcode in ("transpose", "slice", "copy"):
        return "view"
    operands = op.inputs if op.opcode in ("add", "multiply") else op.inputs[1:]
    is_neutral = op.opcode in _NEUTRAL and _NEUTRAL[op.opcode] in map(_scalar, operands)
    return "removed" if is_neutral else "unknown"


def _scalar(op: Op) -> str:
    while op.opcode in VIEWS and len(op.inputs) == 1:
        op = op.inputs[0]
    return op.instruction.argument if op.opcode == "constant" and op.instruction else ""
