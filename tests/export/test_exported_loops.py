"""Loops export as loops, and serve other lengths and other numbers of steps."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.export.runtimes import (
    ALL_FORMATS,
    NATIVE,
    every_format,
    every_format_onnx_first,
    formats,
)
from tests.helpers import BACKEND, Fn, assert_close, randn


def sequences(layer):
    return keras.Sequential([keras.Input((None, 3)), layer])


@every_format
@pytest.mark.parametrize("max_steps", [None, pytest.param(9, marks=pytest.mark.slow)])
def test_a_while_takes_other_numbers_of_steps(export, max_steps):
    dense = L.Dense(3, "tanh")

    def call(x):
        def body(state):
            return state[0] / 2, state[1] + dense(state[0])

        init = x, ops.zeros_like(x)
        return ku.smart_while(lambda s: ops.max(s[0]) > 1, body, init, max_steps)[1]

    model = sequences(Fn(call, dense))
    serve = export(model, randn(2, 4, 3) * 3)
    for scale in (0.01, 40, 5000):
        assert_close(serve(randn(3, 7, 3) * scale), model(randn(3, 7, 3) * scale), 1e-4)


@formats(*ALL_FORMATS, slow=[NATIVE] * (BACKEND == "jax"))
@pytest.mark.parametrize("reverse", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_scan_serves_other_lengths(export, reverse):
    dense = L.Dense(3, "tanh")

    def call(x):
        def body(h, x):
            return (dense(h + x),) * 2

        return ku.smart_scan(body, x[:, 0], x, axis=1, reverse=reverse)[1]

    model = sequences(Fn(call, dense))
    serve = export(model, randn(2, 4, 3))
    for x in (randn(1, 1, 3), randn(3, 40, 3)):
        assert_close(serve(x), model(x), 1e-4)


@pytest.mark.slow
def test_a_scan_may_have_no_step_to_take(export):
    def call(x):
        last, sums = ku.smart_scan(lambda h, x: (h + x,) * 2, x[:, 0], x[:, 1:], axis=1)
        return ops.concatenate([last[:, None], sums], 1)

    serve = export(sequences(Fn(call)), randn(2, 4, 3), dynamic_axes={0: "batch", 1: "length"})
    for x in (randn(1, 1, 3), randn(3, 2, 3), randn(2, 7, 3)):
        assert_close(serve(x), np.concatenate([x.sum(1, keepdims=True), x.cumsum(1)[:, 1:]], 1))


@every_format_onnx_first
def test_loops_and_branches_nest_either_way_round_with_a_convolution_inside(export):
    conv = L.Conv1D(3, 3, padding="same")

    def call(x):
        def body(x, _):
            return ku.smart_cond(
                ops.mean(x) > 0, lambda: ops.tanh(conv(x)) - 1, lambda: x + 2
            ), None

        def loops():
            return ku.smart_while(
                lambda x: ops.max(x) < 30,
                lambda x: ku.smart_scan(body, x, length=2)[0] + x * x,
                x,
                3,
            )

        return ku.smart_cond(ku.dim_size(x, 1) > 2, loops, lambda: x)

    model = sequences(Fn(call, conv))
    serve = export(model, randn(2, 4, 3))
    for x in (randn(1, 2, 3), randn(3, 9, 3)):
        assert_close(serve(x), model(x), 1e-3)


@pytest.mark.slow_on("jax", "torch")
@pytest.mark.parametrize("format", ["onnx"])
def test_the_file_does_not_grow_with_the_steps(export):
    import onnx

    report = export(sequences(ku.layers.Repeat(L.Dense(3, "tanh"), 100)), randn(2, 4, 3)).report
    kinds = [node.op_type for node in onnx.load(report.path).graph.node]
    assert len(kinds) < 100
    assert {"Loop", "Scan"} & set(kinds)


@pytest.mark.slow_on("jax", "torch")
@pytest.mark.parametrize("format", ["onnx"])
def test_the_check_tries_other_numbers_of_steps_and_forces_a_body_that_never_ran(export):
    def halve(limit):
        def call(x):
            ends.append(len(steps))
            return ku.smart_while(
                lambda x: ops.max(x) > limit, lambda x: steps.append(1) or x / 2, x
            )

        return L.Lambda(call, output_shape=lambda shape: shape)

    steps, ends = [], []
    assert not export(halve(1), np.full((2, 3), 4, "float32")).report.warnings
    assert {0, 2, 9} <= set(np.diff([*ends, len(steps)]))
    report = export(halve(1e9), randn(2, 3)).report
    assert not [line for line in report.left_out if "No input took" in line]
