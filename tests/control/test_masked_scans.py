"""Scans over padded sequences, against Keras's own recurrent layers and unpadded calls."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._compat.keras_internals import get_mask
from tests.helpers import Fn, assert_close, gradients, randn, to_numpy

X = randn(3, 4, 2)
MASK = np.array([[1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0]], bool)


@pytest.mark.parametrize(("axis", "reverse"), [(1, False), (-2, True), (0, False)])
def test_each_step_gets_the_mask_of_its_slice_and_outputs_keep_theirs(mode, axis, reverse):
    masking, same = L.Masking(), L.Identity()

    def call(x):
        def body(state, step):
            return state, {"kept": same(step), "seen": get_mask(step), "lost": step * 2}

        found = ku.smart_scan(body, 0, masking(x), axis=axis % 3, reverse=reverse)[1]
        assert get_mask(found["lost"]) is None
        return [found["seen"], get_mask(found["kept"])]

    assert_close(mode(Fn(call))(X * MASK[..., None]), [MASK, MASK])


def test_a_mask_that_ends_before_the_axis_holds_for_every_step(mode):
    masking = L.Masking()

    def call(x):
        return get_mask(ku.smart_scan(lambda state, y: (state, y), 0, masking(x), axis=2)[1])

    assert_close(mode(Fn(call))(X * MASK[..., None]), np.stack([MASK] * 2, -1))


@pytest.mark.parametrize("reverse", [False, True])
def test_masked_rows_stand_still_as_in_an_rnn(mode, reverse):
    cell = L.SimpleRNNCell(3)
    rnn = L.RNN(cell, return_sequences=True, return_state=True, go_backwards=reverse)
    first = randn(3, 3, seed=1)
    rnn.supports_masking = True
    outputs, state = to_numpy(rnn(X, initial_state=first, mask=MASK))

    def call(inputs):
        def body(state, x):
            y, _ = cell(x, [state[0]])
            return (y, state[1] + 1), y

        x, first, mask = inputs
        (last, steps), ys = ku.smart_scan(body, (first, 0), x, axis=1, reverse=reverse, mask=mask)
        return [last, steps, ys, get_mask(ys)]

    # Before a row's first real step, Keras gives zeros on some backends and the state on others.
    has_begun = MASK[:, :: -1 if reverse else 1].cumsum(1) > 0
    outputs = outputs * has_begun[..., None]
    expected = [state, 4, outputs[:, ::-1] if reverse else outputs, MASK]
    assert_close(mode(Fn(call, cell))([X, first, MASK]), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_masked_steps_get_no_gradient(compiled):
    def total(x):
        def body(total, step):
            total += step
            return total, None

        return ku.smart_scan(body, ops.zeros((3, 2)), x, axis=1, mask=MASK.tolist())[0]

    assert_close(
        gradients(total, X, compiled=compiled), [np.stack([MASK] * 2, -1)], dtype="float32"
    )


@pytest.mark.parametrize(
    ("init", "mask", "message"),
    [
        (np.zeros(3), MASK[0], r"shape \(batch, length\)"),
        (np.zeros(3), MASK[:, :3], "4 for `xs`, 3 for `mask`"),
        (np.zeros(2), MASK, "`state` must have the batch as its first axis"),
        (np.zeros(3), keras.Input((4,)), "KerasTensor"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(init, mask, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ku.smart_scan(lambda state, x: (state, None), init, X, axis=1, mask=mask)


STEPS = {
    "a logarithm": lambda state, x, w: state + ops.log(x * w),
    "a root of the state": lambda state, x, w: ops.sqrt(state * x * w) + x,
    "a division": lambda state, x, w: state + w / ops.sum(x, -1, keepdims=True),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("step", "padding"), list(zip(STEPS, [0, 0, np.nan], strict=True)))
def test_padding_puts_no_nan_in_any_gradient(step, padding, compiled):
    mask = np.array([[0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]], bool)
    x, w = np.where(mask[..., None], abs(X) + 1, padding).astype("float32"), np.float32([2, 3])

    def scanned(x, w):
        def body(state, x):
            total, count = state
            count += 1  # In place, on torch.
            return (STEPS[step](total, x, w), count), None

        (total, count), _ = ku.smart_scan(body, (ops.ones((3, 2)), 0), x, axis=1, mask=mask)
        return total * ops.cast(count, "float32") / 4

    def row_by_row(x, w):
        states = [ops.ones(2)] * 3
        for row, time in np.argwhere(mask).tolist():
            states[row] = STEPS[step](states[row], x[row, time], w)
        return ops.stack(states)

    assert_close(gradients(scanned, x, w, compiled=compiled), gradients(row_by_row, x, w))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_body_that_mixes_rows_sees_the_padding_as_it_is(compiled):
    """The table has as many columns as there are rows, but it is not laid out by rows."""
    x, table = (X[..., 0] * MASK).T, randn(4, 3, seed=1)

    def update(state, x, weights):
        return ops.sin(state) + x * ops.sum(weights**2) + ops.sum(x)

    def scanned(x, table):
        body = lambda state, slices: (update(state, *slices), None)  # noqa: E731
        return ku.smart_scan(body, ops.zeros(3), [x, table], mask=MASK)[0]

    def plain(x, table):
        state = ops.zeros(3)
        for time in range(4):
            state = ops.where(MASK[:, time], update(state, x[time], table[time]), state)
        return state

    assert_close(gradients(scanned, x, table, compiled=compiled), gradients(plain, x, table), 1e-4)


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_regularizer_on_the_state_lets_no_padding_into_the_gradient(jit):
    mask = np.array([[True, True, False], [True, False, False]])

    def scanned(step, state, x):
        return ku.smart_scan(lambda *both: (step(*both), None), state, x, axis=1, mask=mask)[0]

    def unrolled(step, state, x):
        for t in range(3):
            state = ops.where(mask[:, t, None], step(state, x[:, t]), state)
        return state

    def trained(loop, padding):
        dense = keras.layers.Dense(2, kernel_initializer="identity", activity_regularizer="l2")
        scale = keras.layers.Dense(2, use_bias=False, kernel_initializer="identity")
        dense.build((2, 2)), scale.build((2, 2))

        def step(state, x):
            return dense(state) + ops.sqrt(scale(x))

        layer = Fn(lambda x: loop(step, ops.ones_like(x[:, 0]), x), dense, scale)
        model = keras.Sequential([keras.Input((3, 2), batch_size=2), layer])
        model.compile("sgd", "mse", jit_compile=jit)
        model.train_on_batch(np.where(mask[..., None], [1.0, 2.0], padding), np.ones((2, 2)))
        return model.get_weights()

    assert_close(trained(scanned, 0.0), trained(unrolled, 1.0), 1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_and_a_weighted_sum_let_no_padding_into_the_gradient(compiled):
    x, weights = (abs(X) + 1) * MASK[..., None], MASK * np.float32([1, 2, 3, 4])
    (dropout := L.Dropout(0.5)).build(None)

    def scanned(x, scale):
        def body(state, slices):
            h, total = state
            h = ops.tanh(h + ops.log(slices[0] * scale))
            weight = slices[1][:, None]
            return (h, total + ops.sum(ops.where(weight > 0, h, 0) * weight)), dropout(
                h, training=True
            )

        with keras.StatelessScope():
            return ku.smart_scan(body, (ops.zeros((3, 2)), 0.0), (x, weights), axis=1, mask=MASK)[
                0
            ][1]

    def row_by_row(x, scale):
        states, total = [0.0] * 3, 0.0
        for row, time in np.argwhere(MASK).tolist():
            states[row] = ops.tanh(states[row] + ops.log(x[row, time] * scale))
            total += ops.sum(states[row]) * weights[row, time]
        return total

    arguments = x.astype("float32"), np.float32([2, 3])
    assert_close(
        gradients(scanned, *arguments, compiled=compiled), gradients(row_by_row, *arguments)
    )
