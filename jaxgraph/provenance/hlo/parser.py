"""Reads HLO text: `as_text()` and the files of `--xla_dump_to`, from any pass.

It goes line by line, takes what attribution needs, and passes over all that it does not know.
Every pattern is anchored or possessive, which keeps the time linear.
"""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass, field

from jaxgraph.errors import Error

_NAME = r"[A-Za-z_][\w.-]*+"
_MODULE = re.compile(rf"\bHloModule %?({_NAME})")
_COMPUTATION = re.compile(rf"\s*+(ENTRY )?%?({_NAME}) [({{]")
_INSTRUCTION = re.compile(rf"\s*+(ROOT )?%?({_NAME}) = (?=\(|\w++\[)")
_OPCODE = re.compile(r" ([a-z][\w-]*+)\(")
_PARENTHESIS = re.compile(r"[()]")
_OPERAND = re.compile(rf"(?<![\w.-])({_NAME})(?![\[=])")
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*+)"?')
_ARRAY = re.compile(r"\b([a-z]\w*+)\[([\d,<=]*+)\]")
_PARTITIONS = re.compile(r"\bnum_partitions=([1-9]\d{0,8})")
_NUMBER = re.compile(r"\d{1,18}")


@dataclass(frozen=True, slots=True)
class ArrayShape:
    bits: int
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return (self.size * self.bits + 7) // 8


@dataclass(eq=False, slots=True)
class Instruction:
    name: str
    opcode: str
    shape: str
    operands: list[Instruction]
    argument: str  # the text in its parentheses: a constant's value, a parameter's number
    attributes: str  # the text after them, without op_name
    op_name: str
    line: int

    @property
    def arrays(self) -> tuple[ArrayShape, ...]:
        return _arrays(self.shape)

    @property
    def size(self) -> int:
        """The number of elements in its first result."""
        return self.arrays[0].size if self.arrays else 0

    def attribute(self, name: str) -> str:
        """The value of `name=`, or of `"name":` in the backend config; empty if there is none."""
        found = _attribute_pattern(name).search(self.attributes)
        return found[1].strip('{}[]"\\%') if found else ""

    def numbers(self, name: str) -> list[int]:
        return [int(number) for number in _NUMBER.findall(self.attribute(name))]


@dataclass(eq=False)
class Computation:
    name: str
    instructions: dict[str, Instruction] = field(default_factory=dict)
    root: Instruction | None = None


@dataclass(eq=False)
class Module:
    name: str
    is_scheduled: bool = False
    devices: int = 1
    computations: dict[str, Computation] = field(default_factory=dict)
    entry: Computation | None = None

    def is_share(self, size: int, whole: int) -> bool:
        """Whether each device may hold `size` elements of a tensor that has `whole`."""
        return size == whole or (0 < size < whole and size * self.devices % whole == 0)

    def called(self, instruction: Instruction, *attributes: str) -> list[Computation]:
        names = [name for each in attributes for name in instruction.attribute(each).split(",")]
        # Without the attribute the name is empty, as that of a fragment's own computation is.
        found = (self.computations.get(bare) for name in names if (bare := name.strip(" %")))
        return [computation for computation in found if computation is not None]


def read(text: str) -> list[Module]:
    """The modules in the text. A few instructions without a header are one nameless module."""
    modules = [Module("")]
    loose = Computation("")
    current: Computation | None = None
    for number, line in enumerate(text.split("\n")):
        if start := _INSTRUCTION.match(line):
            _add_instruction(current or loose, start, line, number)
        elif header := _MODULE.search(line):
            _require_closed(current)
            devices = int(found[1]) if (found := _PARTITIONS.search(line)) else 1
            modules.append(Module(header[1], "is_scheduled=true" in line, devices))
        elif (opening := _COMPUTATION.match(line)) and line.rstrip().endswith("{"):
            current = modules[-1].computations[opening[2]] = Computation(opening[2])
            if opening[1]:
                modules[-1].entry = current
        elif line.lstrip().startswith("}") and current and current.root is not None:
            current = None
    _require_closed(current)

    for module in modules[1:]:
        if module.entry is None:
            raise Error(f"the HLO is cut off: the module {module.name} has no ENTRY computation")
    fragment = modules[0]
    if loose.instructions:
        fragment.computations[""] = loose
    fragment.entry = fragment.entry or next(reversed(fragment.computations.values()), None)
    is_fragment = any(each.instructions for each in fragment.computations.values())
    if not is_fragment and len(modules) == 1:
        raise Error("the text is not HLO or StableHLO: it has no module and no instruction")
    return modules if is_fragment else modules[1:]


def _require_closed(computation: Computation | None) -> None:
    if computation is not None:
        raise Error(f"the HLO is cut off inside the computation {computation.name}")


def _add_instruction(computation: Computation, start: re.Match[str], line: str, at: int) -> None:
    call = _OPCODE.search(line, start.end())
    if call is None:
        return
    end = _closing_parenthesis(line, call.end())
    argument, attributes, op_name = line[call.end() : end], line[end + 1 :], ""
    if named := _OP_NAME.search(attributes):
        op_name, attributes = named[1], attributes[: named.start()] + attributes[named.end() :]
    names = [] if call[1] == "constant" else _OPERAND.findall(argument)
    operands = [
        computation.instructions[name] for name in names if name in computation.instructions
    ]
    shape = line[start.end() : call.start()]
    instruction = Instruction(start[2], call[1], shape, operands, argument, attributes, op_name, at)
    computation.instructions[instruction.name] = instruction
    if start[1]:
        computation.root = instruction


def _closing_parenthesis(line: str, position: int) -> int:
    depth = 1
    for found in _PARENTHESIS.finditer(line, position):
        depth += 1 if found[0] == "(" else -1
        if not depth:
            return found.start()
    return len(line)


@functools.cache
def _attribute_pattern(name: str) -> re.Pattern[str]:
    return re.compile(rf'(?<!\w){name}(?:=|\\?":)(\{{[^{{}}]*+\}}|\[[^\[\]]*+\]|[^,\s}}]*+)')


@functools.lru_cache(maxsize=4096)
def _arrays(shape: str) -> tuple[ArrayShape, ...]:
    def bits(element: str) -> int:
        width = _NUMBER.search(element)
        return int(width[0]) if width else 8

    return tuple(
        ArrayShape(bits(element), tuple(map(int, _NUMBER.findall(dims)[:64])))
        for element, dims in _ARRAY.findall(shape)
    )
