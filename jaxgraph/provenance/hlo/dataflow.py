"""An HLO module as one flat graph: fusions, calls and control flow opened, tuples seen through."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jaxgraph.errors import Error
from jaxgraph.ir import scopes
from jaxgraph.provenance.hlo.opcodes import COLLECTIVES, MOVES, NOT_KERNELS, VIEWS, effective_opcode
from jaxgraph.provenance.hlo.parser import Computation, Instruction, Module

_DEEPEST_CALL = 150
_OPS_PER_INSTRUCTION = 1000  # a function is opened once for each call, which could multiply
_PASSED_THROUGH = VIEWS | MOVES | COLLECTIVES  # a collective is a move between devices

Tree = Any  # an Op, or a list of trees for a tuple


@dataclass(eq=False, slots=True)
class Op:
    """`sources` and `consumers` are the nearest ops that compute: views and moves lie between."""

    opcode: str
    inputs: list[Op]
    size: int = 0
    tokens: tuple[str, ...] = ()  # its innermost scopes
    primitive: str = ""  # JAX's name for it, or the number of a parameter or an output
    nodes: tuple[str, ...] = ()  # in a plan: its own among its scope's nodes, where that is known
    instruction: Instruction | None = None
    kernels: tuple[Instruction, ...] = ()  # the kernel that holds it, after any calls around that
    owner: Op | None = None  # the while or conditional around it
    sources: tuple[Op, ...] = ()
    consumers: tuple[Op, ...] = ()
    is_constant: bool = True  # no parameter lies behind it

    @property
    def computes(self) -> bool:
        return self.opcode not in _PASSED_THROUGH


def connect(ops: list[Op]) -> None:
    """Fill in what follows from `inputs`, for ops in topological order."""
    users: dict[Op, list[Op]] = {op: [] for op in ops}
    for op in ops:
        op.sources = unique(s for i in op.inputs for s in ((i,) if i.computes else i.sources))
        op.is_constant = op.opcode != "parameter" and all(i.is_constant for i in op.inputs)
        for input in op.inputs:
            users[input].append(op)
    for op in reversed(ops):
        op.consumers = unique(c for u in users[op] for c in ((u,) if u.computes else u.consumers))


def unique(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))


@functools.lru_cache(maxsize=1 << 14)
def innermost(op_name: str) -> tuple[tuple[str, ...], str]:
    """The scopes that did the work, and JAX's primitive. XLA joins folded names with `;`."""
    tokens, end = list[str](), 0
    for scope in scopes.decode(op_name):
        start = op_name.index(scope.token, end)
        if tokens and ";" not in op_name[end:start]:
            tokens.pop()
        tokens.append(scope.token)
        end = start + len(scope.token)
    return unique(tokens), op_name[end:].rpartition("/")[2]


@dataclass
class Dataflow:
    ops: list[Op] = field(default_factory=list)
    # Each kernel in the module's order, and the control-flow instruction or call that it runs in.
    kernels: dict[Instruction, Instruction | None] = field(default_factory=dict)


@dataclass(frozen=True)
class _Place:
    kernels: tuple[Instruction, ...] = ()
    is_fused: bool = False
    within: Instruction | None = None
    owner: Op | None = None
    tokens: tuple[str, ...] = ()  # a function's own names leave out those of its caller
    is_condition: bool = False
    depth: int = 0


def flatten(module: Module) -> Dataflow:
    flattener = _Flattener(module)
    assert module.entry is not None
    results = flattener.computation(module.entry, None, _Place())
    for position, result in enumerate(_leaves(results)):
        flattener.flow.ops.append(Op("output", [result], primitive=str(position)))
    connect(flattener.flow.ops)
    return flattener.flow


class _Flattener:
    def __init__(self, module: Module) -> None:
        self._module, self.flow = module, Dataflow()
        self._offsets: set[Op] = set()  # those that follow from the device's number alone
        count = sum(len(each.instructions) for each in module.computations.values())
        self._steps, self._most_steps = itertools.count(), _OPS_PER_INSTRUCTION * count

    def computation(self, body: Computation, arguments: list[Tree] | None, place: _Place) -> Tree:
        values: dict[Instruction, Tree] = {}
        for instruction in body.instructions.values():
            if next(self._steps) > self._most_steps or place.depth > _DEEPEST_CALL:
                raise Error(f"the HLO's calls are recursive or nest too deep, at {body.name}")
            operands = [values.get(operand, []) for operand in instruction.operands]
            if instruction.opcode != "parameter":
                values[instruction] = self._instruction(instruction, operands, place)
            elif arguments is None:
                values[instruction] = op = Op(
                    "parameter", [], instruction.size, (), instruction.argument
                )
                self.flow.ops.append(op)
            else:
                values[instruction] = _element(arguments, instruction.argument)
        return values.get(body.root, []) if body.root else []

    def _instruction(self, instruction: Instruction, operands: list[Tree], place: _Place) -> Tree:
        opcode = instruction.opcode
        if opcode == "tuple":
            return operands
        if opcode in ("get-tuple-element", "opt-barrier") and operands:
            return _element(operands[0], instruction.attribute("index") or None)

        kernels = place.kernels
        if not place.is_fused and opcode not in NOT_KERNELS:
            self.flow.kernels.setdefault(instruction, place.within)
            kernels = (*kernels, instruction)
        tokens, primitive = innermost(instruction.op_name)
        if not tokens or place.is_condition:  # XLA shares equal conditions between loops
            tokens = place.tokens

        def inside(**changes: Any) -> _Place:
            return _Place(**{**vars(place), "depth": place.depth + 1, **changes})

        called = self._module.called
        if opcode != "custom-call" and (bodies := called(instruction, "calls")):
            return self.computation(bodies[0], operands, inside(kernels=kernels, is_fused=True))
        if opcode == "call" and (bodies := called(instruction, "to_apply")):
            within = inside(kernels=kernels, within=instruction, tokens=tokens)
            return self.computation(bodies[0], operands, within)

        def add(inputs: list[Op]) -> Op:
            op = Op(work, inputs, instruction.size, tokens, primitive)
            op.instruction, op.kernels, op.owner = instruction, kernels, place.owner
            self.flow.ops.append(op)
            self._see_through_partitioning(op)
            return op

        work = effective_opcode(instruction)
        if work in COLLECTIVES and len(leaves := _leaves(operands)) > 1:
            return [add([leaf]) for leaf in leaves]  # XLA combines those of unrelated tensors
        # A while or a conditional stands for its overhead. The data flows through its bodies.
        op = add(_leaves(operands[:1] if opcode == "conditional" else operands))
        if opcode == "while":
            condition = inside(within=instruction, owner=op, tokens=tokens, is_condition=True)
            for body in called(instruction, "condition"):
                self.computation(body, operands, condition)
            for body in called(instruction, "body"):
                return self.computation(body, operands, inside(within=instruction, owner=op))
        if opcode == "conditional":
            branches = ("branch_computations", "true_computation", "false_computation")
            pairs = zip(called(instruction, *branches), operands[1:], strict=False)
            within = inside(within=instruction, owner=op)
            return self._merge([self.computation(body, [tree], within) for body, tree in pairs])
        return op

    def _see_through_partitioning(self, op: Op) -> None:
        """Counts as a plain move the dynamic slice by which a device takes its share."""

        def are_offsets(ops: list[Op]) -> bool:
            variable = [each for each in ops if each.opcode != "constant"]
            return bool(variable) and self._offsets.issuperset(variable)

        if op.opcode == "partition-id" or (op.size == 1 and are_offsets(op.inputs)):
            op.opcode = "bitcast"
            self._offsets.add(op)
        elif op.opcode == "dynamic-slice" and are_offsets(op.inputs[1:]):
            op.opcode = "slice"

    def _merge(self, trees: list[Tree]) -> Tree:
        if all(isinstance(tree, list) for tree in trees):
            return [self._merge(list(column)) for column in zip(*trees, strict=False)]
        self.flow.ops.append(Op("merge", _leaves(trees)))
        return self.flow.ops[-1]


def _element(tree: Tree, index: str | None) -> Tree:
    """One element of a tuple. An op with several results stands for each of them."""
    if index is None or not isinstance(tree, list):
        return tree
    is_valid = index.isdecimal() and len(index) < 10 and int(index) < len(tree)
    return tree[int(index)] if is_valid else []


def _leaves(tree: Tree) -> list[Op]:
    leaves, stack, seen = [], [tree], set()
    while stack:
        item = stack.pop()
        if not isinstance(item, list):
            leaves.append(item)
        elif id(item) not in seen:
            seen.add(id(item))
            stack.extend(reversed(item))
    return leaves
