"""The one comparison: what it must catch, and what it must let pass."""

import ml_dtypes
import numpy as np
import pytest

from kerasutils._probing.comparing import compare, difference, jittered
from tests.helpers import randn


def differs(actual, expected, tolerance=1e-4, **options):
    return compare([np.asarray(actual)], [np.asarray(expected)], tolerance, **options).difference


@pytest.mark.parametrize("ordinary", [1, 30, 3000])
@pytest.mark.parametrize(
    "huge",
    [
        lambda x: np.full_like(x, -1e9),
        lambda x: np.full_like(x, -np.inf),
        lambda x: np.full_like(x, np.finfo("float32").min),
        lambda x: x - 1e4,
        lambda x: x * 1e12,
    ],
    ids=["constant", "infinity", "lowest", "shifted", "spread"],
)
def test_huge_values_hide_no_error_however_many_they_are(huge, ordinary):
    small, rest = np.abs(randn(ordinary)) + 0.1, huge(np.abs(randn(200_000, seed=1)) + 0.01)
    assert differs(np.append(small * 1.002, rest), np.append(small, rest))
    assert not differs(np.append(small * 1.00001, rest), np.append(small, rest))


def test_a_mask_does_not_hide_an_error_among_tiny_values():
    x = np.append(randn(9) * 1e-9, -1e9)
    assert differs(np.append(x[:-1] * 1.01, -1e9), x, least_floors=[0])


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("after", [lambda x: x, lambda x: np.maximum(x, 0)], ids=["linear", "relu"])
def test_another_order_of_summing_passes_at_any_scale(scale, after):
    x, w = randn(64, 512) * np.float32(scale), randn(512, 64, seed=1)
    exact = (x.astype("float64") @ w).astype("float32")
    assert not differs(after(x @ w), after(exact), least_floors=[0])
    assert differs(after(x @ w) * 1.001, after(exact), least_floors=[0])


def test_an_element_that_rounding_alone_moves_as_much_passes():
    def centre(x):
        return x - x.mean()

    x, rng = np.float32([1e4, 2e4, 3e4 + 0.03]), np.random.default_rng(0)
    expected = centre(x)
    options = {"reruns": lambda: ([centre(jittered(x, 1e-4, rng))] for _ in range(4))}
    assert differs(expected + 0.004, expected)
    assert not differs(expected + 0.004, expected, **options)
    assert differs(expected + 0.9, expected, **options)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.int64([2**62 + 1]), np.int64([2**62])),
        (np.int32([0]), np.int64([2**40])),
        ([np.nan, 1.0], [1.0, np.nan]),
        ([1.0], [np.nan]),
        ([np.inf], [3e38]),
        ([3e38], [np.inf]),
        ([-np.inf], [np.inf]),
        (np.zeros((0, 3)), np.zeros((3, 0))),
        (np.array(["a"]), np.array(["b"])),
        (np.array([1 + 1j]), np.array([1 - 1j])),
        (np.array(2, ml_dtypes.bfloat16), np.array(1, ml_dtypes.bfloat16)),
        ([True], [False]),
    ],
)
def test_what_no_tolerance_forgives(actual, expected):
    assert differs(actual, expected, 0.05)
    assert not differs(expected, expected, 0)


def test_the_message_names_the_worst_element():
    found = difference([np.float32([[1, 2.5], [3.1, 4]])], [np.float32([[1, 2], [3, 4]])], 1e-4)
    assert found == "output 0 is off by up to 0.5 (element [0, 1] is 2.5, not 2)"


@pytest.mark.parametrize(("ties", "is_excused"), [(1, True), (50, False)])
def test_rounding_may_break_a_few_near_ties_either_way(ties, is_excused):
    x = np.append(np.ones(ties, "float32"), np.full(500, 0.5, "float32"))

    def reruns():
        return ([np.int32(x * (1 + move))] for move in (1e-6, -1e-6))

    assert is_excused == (not differs(np.int32(x * 0.99), np.int32(x), reruns=reruns))
    assert differs(np.append(np.int32(x[:-1]), 1), np.int32(x), reruns=reruns)
