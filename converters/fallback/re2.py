r"""Translates RE2's patterns, which ONNX specifies, for Python's `re`.

The two read the same text differently: in RE2 `\w` is ASCII, `$` does not match before a last
newline, and `a{,2}` is no repetition. So each class is spelled out as ranges of code points, each
anchor as what it tests, and the result needs no flag.
"""

from __future__ import annotations

import functools
import itertools
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

Ranges = list[tuple[int, int]]  # of code points, both ends included

_MOST_REPEATS = 1000

# Each pair of characters is a range.
_PERL = {"d": "09", "s": "\t\n\f\r  ", "w": "09AZ__az"}
_POSIX = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\0\x7f",
    "blank": "\t\t  ",
    "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": _PERL["w"],
    "xdigit": "09AFaf",
}
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
_ANCHORS = {"A": r"\A", "z": r"\Z", "b": r"(?a:\b)", "B": r"(?a:(?!\b))"}


@functools.lru_cache(maxsize=64)
def compile_re2(pattern: str) -> re.Pattern[str]:
    """Raises `ValueError` for what RE2 refuses, and for its scripts and single bytes."""
    try:
        return re.compile(_Translator(pattern).translate())
    except (ValueError, re.error) as error:
        reason = error.msg if isinstance(error, re.error) else error
        raise ValueError(f"cannot read {pattern!r} as an RE2 pattern: {reason}") from None


class _Translator:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._position = pattern, 0
        self._flags = [set[str]()]  # for each open group

    def translate(self) -> str:
        parts, is_repeated = [], False
        while self._position < len(self._pattern):
            repetition = self._take(r"(?:[*+?]|\{(0|[1-9][0-9]*)(?:,(0|[1-9][0-9]*)?)?\})\??")
            if repetition and is_repeated:
                raise ValueError("a repetition is repeated")
            if repetition and max(map(int, repetition.groups("0"))) > _MOST_REPEATS:
                raise ValueError(f"{repetition[0]} is more than {_MOST_REPEATS} repetitions")
            parts.append(repetition[0] if repetition else self._item())
            is_repeated = bool(repetition)
        return "".join(parts)

    def _take(self, token: str) -> re.Match[str] | None:
        if found := re.compile(token, re.DOTALL).match(self._pattern, self._position):
            self._position = found.end()
        return found

    def _item(self) -> str:
        flags = self._flags[-1]
        if found := self._take(r"\(\?([imsU]*)(?:-([imsU]+))?([:)])"):
            changed = (flags | set(found[1])) - set(found[2] or "")
            self._flags[-1:] = [flags, changed] if found[3] == ":" else [changed]
            return "(?:" if found[3] == ":" else ""
        if self._take(r"\((?:\?P?<\w+>|(?!\?))"):
            self._flags.append(flags)
            return "(?:"
        if found := self._take(r"\(\?.?"):
            raise ValueError(f"RE2 has no {found[0]}")
        if self._take(r"\)"):
            self._flags = self._flags[:-1] or self._flags  # `re` complains of one too many
            return ")"
        if self._take(r"\|"):
            return "|"
        if found := self._take(r"[$^]"):
            in_text = r"\A" if found[0] == "^" else r"\Z"
            return f"(?m:{found[0]})" if "m" in flags else f"(?:{in_text})"
        if found := self._take(r"\\([AzbB])"):
            return f"(?:{_ANCHORS[found[1]]})"
        if found := self._take(r"\\Q(.*?)(?:\\E|\Z)"):
            return "".join(_spelled(self._cased([(ord(x), ord(x))])) for x in found[1])
        if self._take(r"\."):
            return "(?s:.)" if "s" in flags else "."
        if found := self._take(r"\[(\^?)"):
            members = self._members()
            return _spelled(_complement(members) if found[1] else members)
        if (named := self._named_class()) is not None:
            return _spelled(named)
        return _spelled(self._cased([(code := self._character(), code)]))

    def _members(self) -> Ranges:
        """Up to the closing bracket, which is a member if it comes first."""
        members, first = Ranges(), self._position
        while self._position == first or not self._take(r"\]"):
            if found := self._take(r"\[:(\^?)(.*?):\]"):
                if found[2] not in _POSIX:
                    raise ValueError(f"there is no class {found[0]}")
                members += self._cased(_pairs(_POSIX[found[2]]), bool(found[1]))
            elif (named := self._named_class()) is not None:
                members += named
            else:
                low = self._character()
                high = self._character() if self._take(r"-(?=[^\]])") else low
                if high < low:
                    raise ValueError(f"the range {chr(low)}-{chr(high)} runs backwards")
                members += self._cased([(low, high)])
        return members

    def _named_class(self) -> Ranges | None:
        if found := self._take(r"\\([dswDSW])"):
            return self._cased(_pairs(_PERL[found[1].lower()]), found[1].isupper())
        if found := self._take(r"\\([pP])(?:\{(\^?)(.*?)\}|(.))"):
            name = found[3] or found[4]
            if name not in _categories():
                raise ValueError(f"{found[0]} is no general category, and scripts are unsupported")
            return self._cased(_categories()[name], (found[1] == "P") != bool(found[2]))
        return None

    def _character(self) -> int:
        if found := self._take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return int(found[1], 8)
        if found := self._take(
            r"\\x(?:([0-9a-fA-F]{2})|\{0*((?:10|[0-9a-fA-F])?[0-9a-fA-F]{1,4})\})"
        ):
            return int(found[1] or found[2], 16)
        if found := self._take(r"\\([afnrtv])"):
            return ord(_CONTROLS[found[1]])
        if found := self._take(r"(?:\\(?=[\0-/:-@\[-`{-\x7f])|(?!\\))(.)"):
            return ord(found[1])
        escape = self._pattern[self._position : self._position + 2]
        raise ValueError(f"the escape {escape} is not supported" if escape else "a ] is missing")

    def _cased(self, ranges: Ranges, is_negated: bool = False) -> Ranges:
        """With their other cases, under the flag `i`. A negation leaves out all of those."""
        if "i" in self._flags[-1]:
            is_member = re.compile(_spelled(ranges)).search
            others = (ord(x) for cases in _case_classes() if is_member(cases) for x in cases)
            ranges = [*ranges, *((code, code) for code in others)]
        return _complement(ranges) if is_negated else ranges


def _pairs(ends: str) -> Ranges:
    return list(zip(map(ord, ends[::2]), map(ord, ends[1::2]), strict=True))


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, 0)]:
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def _spelled(ranges: Ranges) -> str:
    members = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)
    return f"[{members}]" if members else "(?!)"


def _characters() -> Iterable[str]:
    return map(chr, range(sys.maxunicode + 1))


@functools.cache
def _categories() -> dict[str, Ranges]:
    """Unicode's general categories, such as L and Lu. An unassigned code point is in none."""
    found = defaultdict[str, Ranges](list, Any=[(0, sys.maxunicode)])
    for category, run in itertools.groupby(_characters(), unicodedata.category):
        characters = "".join(run)
        for name in (category, category[0]) if category != "Cn" else ():
            found[name].append((ord(characters[0]), ord(characters[-1])))
    return dict(found)


@functools.cache
def _case_classes() -> list[str]:
    """The characters that differ only in case. `re` would also take a dotless i for an i."""
    classes = defaultdict[str, str](str)
    for character in _characters():
        if character.casefold() != character or character.upper() != character:
            classes[character.casefold()] += character
    return [cases for cases in classes.values() if len(cases) > 1]
