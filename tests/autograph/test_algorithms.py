"""Algorithms with no `smart_*` call equal NumPy's run of the same code, compiled and exported."""

import pytest
from keras import ops

import kerasutils as ku
from tests.autograph.algorithms import ALGORITHMS, INPUTS, expected
from tests.autograph.tracing import assert_same_numbers
from tests.helpers import Fn


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_equals_numpy(algorithm, mode):
    run = mode(Fn(ku.autograph(lambda x: algorithm(ops, x))))
    for x in INPUTS[:2]:
        assert_same_numbers(run(x), expected(algorithm, x))
