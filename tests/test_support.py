"""The comparison that most other tests rest on."""

import numpy as np
import pytest

from tests.support import assert_same


@pytest.mark.parametrize(
    ("actual", "expected", "terms"),
    [
        ([1e9, 1.001, 2], [1e9, 1, 2], None),
        ([-3e38, 0.5], [-3e38, 1], None),
        ([1e9, 1, 0.001], [1e9, 1, 0], None),
        ([1, 1, 2e-9], [1, 1, 1e-9], 0),
        ([1, 0.001], [1, 0], 1e9),
        ([1e-30], [0], None),
        ([np.nan, 1], [1, 1], None),
        ([1, 1], [np.nan, 1], None),
        ([3e38, 1], [np.inf, 1], None),
        ([-np.inf], [np.inf], None),
        (1.001, 1, None),
    ],
)
def test_a_wrong_element_is_found(actual, expected, terms):
    with pytest.raises(AssertionError, match=r"1 of \d elements differ"):
        assert_same(np.array(actual, "f4"), np.array(expected, "f4"), terms=terms)


def test_rounding_and_equal_specials_pass():
    expected = np.float32([1e9, 1, 2, 0, np.inf, np.nan])
    assert_same(expected + np.float32([1024, 1e-6, 0, 1e-6, 0, 0]), expected)
