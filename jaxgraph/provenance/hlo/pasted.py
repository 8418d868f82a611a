"""Gets a dump back as XLA printed it, from what a log, a terminal or an editor made of it.

Log formats are too many to list, so a prefix is learnt from the text: it is what stands before an
instruction. With its numbers left open, it is then taken off every line that has it.
"""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections import Counter

from jaxgraph.errors import Error

_MOST_PREFIXES = 16  # a log may hold the dumps of several writers
_LONGEST_PREFIX = 512
_LARGEST_UNPACKED = 256 << 20  # bytes. gzip can pack a gigabyte into a megabyte.

_COLOUR = re.compile(r"\x1b\[[\d;]*+[mK]")
_LONE_RETURN = re.compile(r"(?<!\r)\r++(?!\n)")
_ASSIGNMENT = r"(?:ROOT )?%?[\w.-]++(?::\d++)? = "
# An HLO instruction, or a StableHLO operation. Both are always indented.
_INSTRUCTION = re.compile(rf'(?<=\s){_ASSIGNMENT}(?:\(*+\w++\[|\(\)|"?(?:stablehlo|chlo)\.)')
_BARE = re.compile(rf"\s*+(?:{_ASSIGNMENT}|[%}}]|/[/*]|#loc|HloModule |module |ENTRY )")
_OPENING = re.compile(r"\bHloModule |\bmodule @|#loc\d*+ = loc\(")
_MARGIN = re.compile(rf"(\s*+)(?:{_OPENING.pattern})")  # of an indented block
_VARYING = re.compile(r"(\d+)|(\s+)|(.)")


def decode(data: bytes, subject: str) -> str:
    content = _unpacked(data, subject) if data.startswith(b"\x1f\x8b") else data
    return content.decode(json.detect_encoding(content), errors="replace")


def _unpacked(data: bytes, subject: str) -> bytearray:
    content = bytearray()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while len(content) <= _LARGEST_UNPACKED and (chunk := file.read(1 << 20)):
                content += chunk
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise Error(f"{subject} is a damaged or cut-off gzip file") from None
    if len(content) > _LARGEST_UNPACKED:
        size = f"{_LARGEST_UNPACKED >> 20} MiB"
        raise Error(f"{subject} unpacks to more than {size}. If that is right, gunzip it first")
    return content


def tidy(text: str) -> str:
    """The text without log prefixes, margins and colours. Other lines, and CRLF, stay."""
    text = _COLOUR.sub("", text.removeprefix("\ufeff")).replace("\xa0", " ")
    lines = _LONE_RETURN.sub("\n", text).split("\n")
    for prefix in _prefixes(lines):
        _take_off(prefix, lines)
    margin = next((found[1] for line in lines if (found := _MARGIN.match(line))), "")
    return "\n".join(_from_opening(line).removeprefix(margin) for line in lines)


def _prefixes(lines: list[str]) -> list[re.Pattern[str]]:
    counts: Counter[str] = Counter()
    has_bare_instructions = False
    for line in lines:
        if _BARE.match(line):
            has_bare_instructions = has_bare_instructions or bool(_INSTRUCTION.search(f" {line}"))
        elif found := _INSTRUCTION.search(line, 0, _LONGEST_PREFIX):
            counts[_pattern(line[: found.start()].strip())] += 1
    prefixes = [re.compile(pattern) for pattern, _ in counts.most_common(_MOST_PREFIXES) if pattern]
    if has_bare_instructions:  # then prose that quotes an instruction is no log line
        closings = [line for line in lines if "}" in line and "{" not in line]
        prefixes = [each for each in prefixes if any(map(each.match, closings))]
    return sorted(prefixes, key=lambda each: -len(each.pattern))  # one may begin with another


def _pattern(prefix: str) -> str:
    """A regex for a log prefix, with its times, line numbers, ids and padding left open."""
    parts = (
        r"\s*+\d++" if digits else "" if space else r"\s*+" + re.escape(other)
        for digits, space, other in _VARYING.findall(prefix)
    )
    return "".join(parts)


def _take_off(prefix: re.Pattern[str], lines: list[str]) -> None:
    rests = {
        i: line[found.end() :] for i, line in enumerate(lines) if (found := prefix.match(line))
    }
    gaps = (len(rest) - len(rest.lstrip()) for rest in rests.values() if rest.strip())
    gap = min(gaps, default=0)
    for i, rest in rests.items():
        lines[i] = rest[gap:] if rest.strip() else rest.lstrip(" \t")


def _from_opening(line: str) -> str:
    """The line from where a module opens: a log message may have a prefix only there."""
    found = None if _BARE.match(line) else _OPENING.search(line)
    return line[found.start() :] if found else line
