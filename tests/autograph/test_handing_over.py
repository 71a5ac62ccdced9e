"""A run-time number stays Python's in the user's own code, or that call is refused."""

import contextlib
import functools
import logging

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.autograph.tracing import assert_same_numbers, eager, traced
from tests.helpers import Fn, assert_close

INPUTS = [np.float32([[-1, -2]]), np.float32([[3, 1]]), np.float32([[30, 9]])]


class Decay(keras.Layer):
    def call(self, x, step=0, is_last=False):
        return x * 2**-step * 0.5**step + (1 if is_last is True else 0)


class Decorated(Decay):
    call = ku.autograph(Decay.call)


class Powers:
    def __getitem__(self, step):
        return 2**-step


@pytest.mark.parametrize("kind", [Decay, Decorated])
def test_a_sublayer_gets_pythons_numbers(kind, mode):
    decay = kind()

    def function(x):
        step = 0
        while ops.max(x) > 2:
            x, step = decay(x / 2, step=step), step + 1
        return decay(x, step=step, is_last=step > 0) + decay.call(x, step) + Powers()[step]

    run = mode(Fn(ku.autograph(function), decay))
    for x in INPUTS:
        assert_close(run(x), eager(function)(x))
    assert "call" not in vars(decay)


def generated(step):
    yield 2**-step


@functools.singledispatch
def dispatched(step):
    return 0


@contextlib.contextmanager
def managed(step):
    yield 2**-step


@pytest.mark.parametrize("helper", [generated, dispatched, managed])
def test_a_helper_that_cannot_be_converted_is_refused_a_number(helper):
    with pytest.raises(ValueError, match=f"gives `{helper.__name__}` a Python number"):
        traced(ku.autograph(lambda x: helper(1 if x[0, 0] > 0 else 0)))(INPUTS[0])


def test_a_skipped_helper_gets_a_tensor():
    helper = ku.autograph.skip(lambda step: ops.is_tensor(step))
    assert traced(ku.autograph(lambda x: helper(1 if x[0, 0] > 0 else 0)))(INPUTS[0])


def test_a_generator_cannot_count_a_list_of_unknown_length():
    @ku.autograph
    def function(x):
        kept = []

        def each():
            yield from kept

        if x[0, 0] > 0:
            kept.append(x)
        return sum(1 for _ in each())

    with pytest.raises(ValueError, match="length is known only at run time"):
        traced(function)(INPUTS[0])


def test_a_log_shows_a_run_time_number_as_its_source(caplog):
    def function(x):
        step = 1 if x[0, 0] > 0 else 0
        logging.getLogger("user").warning(f"took {step:3d} steps")
        return step

    assert_same_numbers(traced(ku.autograph(function))(INPUTS[1]), 1)
    assert caplog.messages[0] == "took {step} steps"
