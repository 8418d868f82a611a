"""A mutant of one of our files gives a result or a `jaxgraph.Error`: no other error, crash or hang.

For a long search with new mutants, set JAXGRAPH_EXAMPLES to their number for each target.
"""

import os
import random
from collections import Counter

import pytest

from tests.files.capped import run_capped
from tests.fuzz import targets

EXAMPLES = int(os.environ.get("JAXGRAPH_EXAMPLES", 0))
NAMES = list(targets.ALL) if EXAMPLES else [target.__name__ for target in targets.QUICK]

SEARCH = """
import sys
from tests.fuzz.search import search
first, count, *names = sys.argv[1:]
for name in names:
    search(name, range(int(first), int(first) + int(count)))
"""


def test_mutants_are_accepted_or_refused():
    first = random.randrange(2**32) if EXAMPLES else 0
    lines = run_capped(
        SEARCH, first, EXAMPLES or 150, *NAMES, gigabytes=4, seconds=None
    ).splitlines()
    if findings := [line for line in lines if "FINDING" in line]:
        pytest.fail("\n".join(findings))
    outcomes = Counter((name, outcome) for name, _, outcome, *_ in map(str.split, lines))
    for name in NAMES:  # or the mutants are too wild, or too tame, to find anything
        assert outcomes[name, "accepted"] and outcomes[name, "refused"], outcomes
