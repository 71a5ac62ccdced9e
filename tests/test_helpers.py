"""The comparison that most other tests rest on."""

import numpy as np
import pytest
from keras import ops

from tests.helpers import assert_close

ONES = np.ones(2, "float32")


@pytest.mark.parametrize(
    ("actual", "expected", "options"),
    [
        (ONES + 1e-6, ONES, {}),
        ({"a": [ONES, None]}, {"a": [ONES, None]}, {}),
        (ONES, [1, 1], {}),
        (ONES[0], 1.0, {}),
        (np.int64([2**60 + 1]), [2**60 + 1], {}),
        (ONES, np.ones(2), {"dtype": "float32"}),
        (ONES * np.nan, ONES * np.nan, {"equal_nan": True}),
    ],
)
def test_what_is_close(actual, expected, options):
    assert_close(actual, expected, **options)


@pytest.mark.parametrize(
    ("actual", "expected", "options"),
    [
        (ONES + 1e-3, ONES, {}),
        (ONES, ONES[:1], {}),
        (ONES, None, {}),
        (ONES, np.ones(2), {}),
        (ONES, [ONES[0], ONES[1]], {}),
        (ONES, [True, True], {}),
        (np.int32([1, 1]), [1.0, 1.0], {}),
        (np.int32([1, 1]), np.int64([1, 1]), {}),
        (np.int64([2**60]), np.int64([2**60 + 1]), {}),
        (np.ones(2), np.ones(2), {"dtype": "float32"}),
        (ONES * np.nan, ONES * np.nan, {}),
    ],
)
def test_what_is_not(actual, expected, options):
    with pytest.raises(AssertionError):
        assert_close(actual, expected, **options)


def test_a_tensor_is_compared_in_its_own_dtype():
    half = ops.cast(ONES, "bfloat16")
    assert_close(half, [1.0, 1.0])
    with pytest.raises(AssertionError, match="bfloat16, not float32"):
        assert_close(half, ONES)
