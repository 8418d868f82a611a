"""A kernel's arithmetic and memory traffic for one execution, from the shapes in the HLO."""

from __future__ import annotations

import math
from collections.abc import Iterable

from jaxgraph.provenance.hlo.dataflow import Op
from jaxgraph.provenance.hlo.opcodes import CONTROL
from jaxgraph.provenance.hlo.parser import Instruction, Module

_PARTIAL_READS = ("gather", "slice", "dynamic-slice")
_NO_ARITHMETIC = {*CONTROL, *_PARTIAL_READS, "iota", "dynamic-update-slice"}


def flops(ops: Iterable[Op]) -> int:
    """A multiply-add counts two, and any other operation on an element one."""
    return sum(_flops(op, op.instruction) for op in ops if op.computes and op.instruction)


def _flops(op: Op, instruction: Instruction) -> int:
    operands = [each.arrays[0] for each in instruction.operands if each.arrays]
    if op.opcode in _NO_ARITHMETIC or not operands:
        return 0
    if op.opcode == "dot":
        axes = instruction.numbers("lhs_contracting_dims")
        axes = axes or instruction.numbers("lhs_contracting_dimensions")
        return 2 * op.size * math.prod(operands[0].dims[axis] for axis in axes)
    if op.opcode == "convolution":
        labels = instruction.attribute("dim_labels").partition("_")[2]
        filters = operands[1].dims[labels.index("o")] if "o" in labels else 1
        return 2 * op.size * operands[1].size // max(filters, 1)
    if op.opcode == "reduce-window":
        return op.size * math.prod(instruction.numbers("size"))
    return operands[0].size if op.opcode == "reduce" else op.size


def bytes_moved(kernel: Instruction, module: Module) -> int:
    """The bytes of a kernel's results and operands. A gather or slice reads what it returns."""
    if kernel.opcode in CONTROL:
        return 0
    reads = [_nbytes(operand) for operand in kernel.operands]
    if kernel.opcode in _PARTIAL_READS and reads:
        reads[0] = min(reads[0], _nbytes(kernel))
    for body in module.called(kernel, "calls"):
        partial: dict[Instruction, int] = {}
        whole: set[Instruction] = set()
        for each in body.instructions.values():
            is_partial = each.opcode in _PARTIAL_READS
            whole.update(each.operands[is_partial:])
            if is_partial:
                partial[each.operands[0]] = partial.get(each.operands[0], 0) + _nbytes(each)
        for operand, size in partial.items():
            if operand.opcode == "parameter" and operand not in whole:
                position = int(operand.argument)
                reads[position] = min(reads[position], size)
    return sum(reads) + _nbytes(kernel)


def _nbytes(instruction: Instruction) -> int:
    return sum(array.nbytes for array in instruction.arrays)
