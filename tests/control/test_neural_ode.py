"""An adaptive solver in plain Python, trained with no bound, against SciPy at a tight tolerance."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import BACKEND, assert_close, randn

KERNEL, END = np.float32([[-0.1, 2], [-1.5, -0.2]]), 6.0


def solve(field, y, end, tolerance):
    """Bogacki and Shampine's pair of orders 3 and 2. A step that errs too much is taken again."""
    time, size, steps = 0.0, 1.0, 0
    while time < end:
        size = ops.minimum(size, end - time)
        a = field(y)
        b = field(y + size / 2 * a)
        c = field(y + size * 3 / 4 * b)
        new = y + size * (2 * a + 3 * b + 4 * c) / 9
        error = size * (-5 * a + 6 * b + 8 * c - 9 * field(new)) / 72
        excess = ops.stop_gradient(ops.max(ops.abs(error))) / tolerance
        if excess <= 1:
            time, y, steps = time + size, new, steps + 1
        size = size * ops.clip(0.9 * excess ** (-1 / 3), 0.2, 5)
    return y, steps


class NeuralODE(keras.Layer):
    def __init__(self, checkpoints):
        super().__init__()
        self.solve = ku.autograph(solve, checkpoints=checkpoints)
        self.kernel = self.add_weight((2, 2), keras.initializers.Constant(KERNEL))
        self.steps = self.add_weight((), "zeros", "int32", trainable=False)

    def call(self, y):
        y, steps = self.solve(lambda y: ops.tanh(ops.matmul(y, self.kernel)), y, END, 2e-6)
        self.steps.assign(steps)
        return y

    def compute_output_shape(self, shape):
        return shape


def reference_gradient(starts):
    integrate = pytest.importorskip("scipy.integrate")

    def loss(kernel):
        def field(_, y):
            return np.tanh(y.reshape(-1, 2) @ kernel).ravel()

        path = integrate.solve_ivp(
            field, (0, END), starts.ravel(), "DOP853", rtol=1e-11, atol=1e-11
        )
        return np.mean(path.y[:, -1] ** 2)

    nudges = 1e-5 * np.eye(4).reshape(4, 2, 2)
    slopes = [(loss(KERNEL + nudge) - loss(KERNEL - nudge)) / 2e-5 for nudge in nudges]
    return np.float32(slopes).reshape(2, 2)


@pytest.mark.slow_on("tensorflow")
@pytest.mark.parametrize("checkpoints", [None, pytest.param(8, marks=pytest.mark.slow)])
def test_its_gradient_matches_a_tight_reference(checkpoints):
    model = keras.Sequential([keras.Input((2,)), ode := NeuralODE(checkpoints)])
    model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=BACKEND != "torch")
    for rows in (3, 2):  # With another size, TensorFlow traces again with an unknown one.
        ode.kernel.assign(KERNEL)
        model.train_on_batch(starts := randn(rows, 2, seed=rows), np.zeros((rows, 2)))
        assert ode.steps.numpy() > 100
        assert_close(KERNEL - ode.kernel.numpy(), reference_gradient(starts), 5e-4)
