"""RegexFullMatch reads its pattern as RE2 does, which ONNX Runtime uses."""

import numpy as np
import pytest

import jaxgraph
from tests.support import assert_same, one_node, oracle

pytestmark = pytest.mark.filterwarnings("ignore::jaxgraph.PerformanceWarning")

TEXTS = [
    *"abAkKsSiI_-]^\\.7 \t\n\r\v\0éÉß٣²",
    *"\u00a0\u212a\u017f\u0130\u0131\u1e9e\u03c3\u03c2\u03a3😀\u0378",
    *("", "ab", "aB", "AB", "aa", "ss", "a\n", "a\nb", "aé", "a b", "a{,2}", "a{02}", "a.b", "a]"),
]

PATTERNS = r"""
    \w \W \d \D \s \S [\w] [^\w] [\W\d] [^\S\n] a\b.* a\B.* \B \b.\b \b*a
    . (?s). a$\n? (?m)a$\n^b (?m)a\n^ \Aa\z a\z\n ^*a
    [[:alpha:]] [[:^alpha:]] [[:space:][:digit:]] [[:punct:]] [[:cntrl:]] [[:print:]] [:alpha:]
    \pL \p{Lu} \P{Lu} \p{^Ll} \P{^N} [\pN\pZ] \p{Any} \pC [^\p{Any}]
    (?i)k (?i)[a-z] (?i)[^k] (?i)\w (?i)\W (?i)i (?i)é (?i)ß (?i)\x{3c3} (?i)\p{Lu} (?i)[[:^upper:]]
    a(?i)b (?i:a)b ((?i)a)b (?i)a(?-i)b a(?i)b|k (?U)a+ (?P<n>a)b (?<n>a)b (|a)+
    a{,2} a{02} a{2} a{1,} a{1,2}? a{ \Qa.b\E \Qa.\E?b \Qa] \x61 \x{1F600} \141 \0 \v \_ \-
    []] [^]] [a-] [-a] [\d-a] [a-b-k] [[] [a]] [a&&b] [+--] [\^\\]
"""

REFUSED = r"""
    (?=a)a (?!a) (?<=a) (?#a) (?>a) (?x)a (?P=n) (a)\1 \8 a*+ a** a{2}{3} a{1001} a{2,1} * (*
    \Z \u0061 \e \é [\b] [b-a] [a [] (a a) \x{110000} \xg [[:vowel:]] \p{Vowel} \p{Cn} (?i-) a\
"""


def node(pattern):
    return one_node("RegexFullMatch", np.array(TEXTS, object), pattern=pattern, opset=20)


@pytest.mark.parametrize("pattern", PATTERNS.split())
def test_a_pattern(pattern):
    model, feed = node(pattern)
    assert_same(jaxgraph.load(model).run(feed), oracle(model, feed))


@pytest.mark.parametrize("pattern", REFUSED.split())
def test_what_re2_refuses(pattern):
    model, feed = node(pattern)
    with pytest.raises(Exception, match="Invalid regex"):
        oracle(model, feed)
    with pytest.raises(jaxgraph.Error, match="as an RE2 pattern"):
        jaxgraph.load(model).run(feed)


@pytest.mark.parametrize("pattern", [r"\p{Greek}", r"\C"])
def test_scripts_and_single_bytes_are_refused(pattern):
    model, feed = node(pattern)
    with pytest.raises(jaxgraph.Error, match=r"unsupported|not supported"):
        jaxgraph.load(model).run(feed)
