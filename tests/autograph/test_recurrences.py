"""Lists that are appended to in a loop whose length is not known while it is traced."""

from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils._autograph.runtime import loops
from tests.autograph.tracing import assert_fails
from tests.helpers import BACKEND, Fn, assert_close, assert_trains_as_eagerly, gradients, randn


def by_last_output(x):
    outputs = [x[0] * 0]
    for t in range(ops.shape(x)[0]):
        outputs.append(ops.tanh(outputs[-1] + x[t]))
    return ops.stack(outputs[1:]) / len(outputs) + outputs[-1] + outputs[1]


def two_a_step(x):
    outputs = []
    for row in x:
        outputs += [row[None] + (outputs[-2] if outputs else 0), -row[None]]
    joined = ops.concatenate(outputs[::-1], axis=1) + sum(outputs)[0, 0]
    return ops.reshape(joined, (-1, 2))


def every_pair(x):
    products = []
    for i in range(len(x)):
        for j in range(len(x)):
            products.append(x[i] * x[j] * 0.5**j)
    return ops.stack(products)


def by_values(x):
    large, halves = [x[0] * 0], []
    for row in x:
        if row[0] > 0:
            large.append(row + large[-1])
    while ops.max(ops.abs(x)) > 0.01:
        halves.append(x := x / 2)
    return halves[-1] * len(halves) + large[-1] * len(large)


PROGRAMS = [by_last_output, two_a_step, every_pair, by_values]


@pytest.mark.parametrize("program", PROGRAMS)
def test_values(program, mode):
    run = mode(Fn(ku.autograph(program)))
    for x in (randn(rows, 2, seed=rows) for rows in (3, 1)):
        assert_close(run(x), program(ops.convert_to_tensor(x)), 1e-4)


def test_the_last_of_no_items_fails(mode):
    run = mode(Fn(ku.autograph(by_values)))
    assert_fails(lambda: run(np.zeros((1, 2), "float32")), "list")


class Recurrence(keras.Layer):
    def build(self, shape):
        self.cell = keras.layers.GRUCell(shape[-1])
        self.cell.build((None, shape[-1]))

    @ku.autograph
    def call(self, x):
        state, outputs, steps = [ops.zeros_like(x[:, 0])], [], 0
        for t in range(ops.shape(x)[1]):
            output, state = self.cell(x[:, t], state)
            outputs.append(output)
        y = ops.stack(outputs, axis=1)
        while steps < ops.shape(x)[1]:
            y, steps = y * 0.9, steps + 1
        return y


@pytest.mark.slow_on("tensorflow", "torch")
def test_a_recurrence_trains_as_it_does_eagerly():
    assert_trains_as_eagerly(lambda x: Recurrence()(x), ((2, 3), (3, 4), (1, 2)))


@pytest.mark.backends("torch", reason="only it infers shapes by running on made-up sizes")
def test_building_takes_a_few_steps_of_nested_loops_and_not_thousands():
    @ku.autograph
    def pairs(x):
        total = x[:, 0]
        for i in range(x.shape[1]):
            for row in ops.transpose(x, (1, 0, 2)):
                total = step(total + row * x[:, i])
        return total

    step = mock.Mock(side_effect=ops.tanh)
    assert Fn(pairs)(keras.KerasTensor((None, None, 2))).shape == (None, 2)
    assert 0 < step.call_count < 200


def fills_a_cache(x):
    out = ops.zeros((6, 2))
    i = 0
    while ops.sum(ops.abs(x)) > 0.5:
        assert ops.max(x) < 100, "too large"
        out[i] = x[0] * x[1]
        out[i : i + 2, 0] += x[2]
        x, i = x / 2, i + 1
        if i > 3:
            break
    return out / i


def shrink(x):
    while ops.max(ops.abs(x)) > 0.3:
        x = x / 2
    return x


@pytest.mark.backends("tensorflow", "jax", reason="torch trains eagerly")
@pytest.mark.parametrize("program", [fills_a_cache, lambda x: shrink(x) * 2])
def test_writes_and_a_helper_s_loop_have_their_eager_gradients(program):
    converted, x = ku.autograph(program), randn(3, 2)
    assert_close(gradients(converted, x, compiled=True), gradients(converted, x), 1e-4)


def by_a_tensor(x):
    y, steps = x, 0
    while steps < 40 + 0 * ops.sum(y):
        y, steps = noted(y) * 0.9 + x, steps + 1
        if steps == 38:
            break
    return y / steps


def by_python(x):
    y, steps = x, 0
    while steps < 40:
        y, steps = noted(y) * 0.9 + x, steps + 1
    return y


def by_a_range(x):
    y = x
    for t in range(40):
        y = noted(y) * 0.9 + x / (t + 1)
    return y


def by_rows(x):
    y = x
    for row in ops.tile(x, (20, 1)):
        y = noted(y) * 0.9 + row
    return y


def by_a_list(x):
    y = x
    for t, function in enumerate([noted] * 12):
        y = function(y) * 0.9 + x / (t + 1)
    return y


def by_appending(x):
    ys = [x]
    for _ in range(9):
        ys.append(ops.tanh(ys[-1]) + x)
    return ops.stack(ys)


noted = mock.Mock(side_effect=ops.tanh)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "program",
    [
        by_a_tensor,
        *(
            pytest.param(x, marks=pytest.mark.slow_on("tensorflow", "jax"))
            for x in (by_python, by_a_range, by_rows, by_appending)
        ),
    ],
)
def test_with_checkpoints_the_gradient_runs_steps_again(program, compiled):
    expected = gradients(program, x := randn(2, 2))
    noted.reset_mock()
    found = gradients(
        ku.autograph(program, checkpoints=4), x, compiled=compiled and BACKEND != "torch"
    )
    assert_close(found, expected, 1e-4)
    if program is not by_appending:  # torch calls the body again, and the others replay its trace.
        assert noted.call_count > 70 if BACKEND == "torch" else noted.call_count < 15


@pytest.mark.backends("torch", reason="the others trace such a loop")
def test_a_step_that_may_run_again_changes_no_object():
    @ku.autograph(checkpoints=2)
    def program(x):
        for t in range(9):
            x = ops.tanh(x)
            if t == 5:
                log.append(t)
        return x

    log = []
    with pytest.raises(ValueError, match="changes `log` in some of its steps"):
        gradients(program, randn(2))


def test_with_checkpoints_a_loop_over_a_list_runs_its_steps_again(monkeypatch):
    expected = gradients(by_a_list, x := randn(2, 2))
    monkeypatch.setattr(loops, "run_while", run := mock.Mock(wraps=loops.run_while))
    assert_close(gradients(ku.autograph(by_a_list, checkpoints=3), x), expected, 1e-4)
    assert 3 in (*run.call_args.args[-1:], run.call_args.kwargs.get("checkpoints"))


@pytest.mark.backends("tensorflow", "jax", reason="torch needs no run-time loop for it")
def test_a_loop_over_a_list_that_cannot_keep_to_checkpoints_is_refused():
    @ku.autograph(checkpoints=2)
    def widens(x):
        for count in (1, 2, 3, 4):
            x = ops.tile(x, count)
        return x

    with pytest.raises(ValueError, match="more items than `checkpoints`"):
        gradients(widens, randn(2), compiled=True)
