"""Dims against Python's integers."""

import itertools
import operator
import random

import numpy as np
import pytest

from jaxgraph.compiler.ladders import Ladder
from jaxgraph.ir import dims

STEPS = [
    *(operator.add, operator.sub, operator.mul, min, max, dims.minimum, dims.maximum),
    *(operator.floordiv, operator.mod) * 2,
    lambda a, b: a + 1 if a == b else b,
    lambda a, b: abs(-a) if a <= b else b,
    lambda a, b: a if b else 7,
]


def computation(seed):
    """A function of two sizes, which branches on them."""

    def compute(*sizes):
        rng, values = random.Random(seed), list(sizes)
        for _ in range(6):
            a, b = (rng.choice([rng.choice(values), values[-1], rng.randint(-3, 8)]) for _ in "ab")
            values.append(rng.choice(STEPS)(a, b))
        return values

    return compute


def test_a_result_is_right_for_all_sizes_that_its_guards_admit():
    others = 0
    for seed in range(600):
        compute, dimensions = computation(seed), dims.Dimensions([2 + seed % 7, 2 + seed % 5])
        try:
            results = compute(*dimensions.variables)
        except ZeroDivisionError:
            continue
        assert dimensions.guards.hold(dimensions.at(dimensions.sizes)), seed
        for sizes in itertools.product(range(2, 11), repeat=2):
            if dimensions.guards.hold(size_of := dimensions.at(sizes)):
                others += 1
                assert [size_of(dims.simplified(x)) for x in results] == compute(*sizes), seed
    assert others > 10_000


def test_one_size_has_one_form():
    n, m = dims.Dimensions([37, 5]).variables
    assert dims.same(((n - 1) // 2 + 1 - 1) // 2 + 1, (n + 3) // 4)
    assert dims.same((n + m) * 768 * n // (64 * (m + n)), 12 * n)
    assert dims.same(6 * n % 3, 0)


@pytest.mark.parametrize(
    "use", [int, range, hash, float, np.zeros, lambda n: n * 0.5, lambda n: np.ones(2) * n]
)
def test_what_reads_the_number_pins(use):
    dimensions = dims.Dimensions([6, 6, 9])
    n, twin, _ = dimensions.variables
    assert n == twin
    use(twin // 2)
    assert dimensions.free == [2]
    assert not dimensions.guards.hold(dimensions.at([7, 7, 9]))
    assert dimensions.guards.hold(dimensions.at([6, 6, 3]))


def test_an_equation_decides_a_variable():
    dimensions = dims.Dimensions([5, 3, 8])
    past, new, total = dimensions.variables
    assert total == past + new
    assert dimensions.free == [0, 1]
    assert dims.same(total - new, past)


def test_a_coincidence_is_no_guard_where_dims_compare_structurally():
    dimensions = dims.Dimensions([12])
    (n,) = dimensions.variables
    with dimensions.structurally():
        assert len({(n, 1), (12, 1), (n + 0, 1)}) == 2
    assert dimensions.guards.hold(dimensions.at([13]))


@pytest.mark.parametrize("ladder", [Ladder(), Ladder((5, 100)), Ladder((64,), range(3, 700, 7))])
def test_buckets_do_not_overlap(ladder):
    for size in ladder.sizes or range(2, 700):
        bucket = ladder.bucket(size)
        assert size in bucket
        assert ladder.bucket(bucket[0]) == ladder.bucket(bucket[-1]) == bucket
