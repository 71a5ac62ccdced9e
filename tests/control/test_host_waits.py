"""How often eager control flow reads a tensor. On a GPU, each read waits for the device."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils.backends import backend
from tests.helpers import assert_close

pytestmark = pytest.mark.backends("torch")
READS = {"numpy", "tolist", "cpu", "item", "nonzero", "__array__", "__bool__", "__int__"}
READS |= {"__float__", "__index__"}


@pytest.fixture
def reads_of(torch):
    """Gives the number of elements in each read that a function makes, in it and its gradient."""

    def count(function):
        sizes, x = [], ops.ones((8, 8)).requires_grad_()
        function(x)  # Builds the layers.

        class Reads(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if getattr(function, "__name__", "") in READS:
                    sizes.append(args[0].numel())
                return function(*args, **(kwargs or {}))

        with Reads():
            function(x).sum().backward()
        return sizes

    return count


def depth():
    layer = ku.layers.StochasticDepth(keras.layers.Dense(8), 0.5)
    return lambda x: layer(x, training=True)


def cond_layer():
    layer = ku.layers.Cond(keras.layers.Dense(8), keras.layers.Dense(8))
    return lambda x: layer(x, pred=x.sum() > 0)


ONCE = {
    "check": lambda: lambda x: ku.error_if(x, x < 0, "negative"),
    "cond": lambda: lambda x: ku.smart_cond(x.sum() > 0, lambda: x, lambda: -x),
    "cond on an int": lambda: lambda x: ku.smart_cond(x.argmax(), lambda: x, lambda: -x),
    "case": lambda: lambda x: ku.smart_case([(x.sum() < n, x.cos) for n in (0, 9, 99)], x.sin),
    "switch": lambda: lambda x: ku.smart_switch(x.argmax(), [x.cos] * 7),
    "Cond": cond_layer,
    "StochasticDepth": depth,
}


@pytest.mark.parametrize("name", ONCE)
def test_a_decision_waits_once_for_a_few_elements(reads_of, name):
    (size,) = reads_of(ONCE[name]())
    assert size <= 3


@pytest.mark.parametrize("max_steps", [None, 10])
def test_a_loop_waits_once_for_each_test_of_its_condition(reads_of, max_steps):
    def three_steps(x):
        return ku.smart_while(lambda x: x.max() < 8, lambda x: 2 * x, x, max_steps)

    assert reads_of(three_steps) == [1] * 4


def test_a_scan_never_waits(reads_of):
    assert reads_of(lambda x: ku.smart_scan(lambda s, row: (s + row, None), x[0], x)[0]) == []


def test_the_draw_on_the_host_is_the_one_that_keras_makes_on_a_cpu():
    with keras.device("cpu"):
        ours, theirs = keras.random.SeedGenerator(7), keras.random.SeedGenerator(7)
        drawn = np.float32([backend.runtime.draw_uniform(ours) for _ in range(5)])
        assert_close(drawn, ops.stack([keras.random.uniform((), seed=theirs) for _ in range(5)]), 0)
