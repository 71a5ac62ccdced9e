"""Eight threads that call, trace and export at once get what one thread gets."""

import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils import layers
from kerasutils.backends.trace import Trace, current_trace
from tests.export.runtimes import NATIVE, SUFFIXES, open_artifact, skip_without_runtime
from tests.helpers import assert_close, never, staged, to_numpy
from tests.modes.models import Custom, X, dense, route, set_weights

THREADS = range(8)


def at_once(work):
    """Give `work(number)` from each thread. None may leave a trace or a warning filter behind."""
    start, filters = threading.Barrier(len(THREADS)), list(warnings.filters)

    def run(number):
        start.wait()
        result = work(number)
        assert current_trace() == Trace()
        return result

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # So that they interleave within one call.
    try:
        with ThreadPoolExecutor(len(THREADS)) as pool:
            results = list(pool.map(run, THREADS))
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == filters
    return results


def halvings(x, limit):
    def step(state):
        return state[0] / 2, state[1] + 1

    return ku.smart_while(lambda state: ops.max(state[0]) > limit, step, (x, 0))[1]


def test_each_traces_its_own_branches_loops_and_writes():
    totals = [keras.Variable(0, dtype="int32", trainable=False) for _ in THREADS]

    def work(number):
        def function(x):
            def count():
                totals[number].assign_add(halvings(x, 2.0**-number))
                return x

            with keras.StatelessScope() as scope:
                ku.smart_cond(ku.error_if(x, x < 0, "negative") > 0, count, lambda: x)
            assert len(scope.state_mapping) == 1
            return scope.get_current_value(totals[number])

        return int(staged(function)(ops.convert_to_tensor(1.0)))

    assert at_once(work) == list(THREADS)


def test_all_call_one_converted_function():
    @ku.autograph
    def steps_down(x, limit):
        steps = 0
        while x > limit:
            x, steps = x / 2, steps + 1
        return steps if x > 0 else -1

    def work(number):
        return int(staged(lambda x: steps_down(x, 2.0**-number))(ops.convert_to_tensor(1.0)))

    assert at_once(work) == list(THREADS)


class UsesMask(keras.Layer):
    """Keras warns that this loses its mask, and `Windowed` has to silence that."""

    def call(self, x, mask=None):
        return x * ops.cast(mask, x.dtype)[..., None]


@pytest.mark.slow_on("jax")  # It compiles each eager op, at each number of rows.
def test_all_call_one_model_eagerly_each_with_its_own_mask():
    windowed, routed = layers.Windowed(UsesMask(), 4), Custom(route)
    mixture = layers.MixtureOfExperts([dense(), dense(), dense()])

    def work(number):
        mask = np.broadcast_to(np.arange(6) <= number % 6, (8, 6)).copy()
        return [to_numpy(routed(mixture(windowed(X + number, mask=mask))) * 1) for _ in range(3)]

    routed.supports_masking = True
    expected = [work(number) for number in THREADS]
    assert_close(at_once(work), expected)
    assert not windowed.layer.supports_masking


@pytest.mark.parametrize(
    "format",
    [
        pytest.param(NATIVE, marks=pytest.mark.slow_on("tensorflow", "jax")),
        pytest.param("onnx", marks=pytest.mark.slow_on("torch", "jax")),
    ],
)
def test_half_export_while_the_others_call(format, tmp_path):
    skip_without_runtime(format)

    def make(number):
        inputs = keras.Input((4,))
        cond = layers.Cond(dense(), keras.layers.Rescaling(number))
        model = keras.Model(inputs, cond(inputs, pred=ops.mean(inputs, (0, 1)) > 0))
        set_weights(model)
        return model

    def serving(number, name):
        path = tmp_path / f"{name}{SUFFIXES[format]}"
        report = ku.export_model(models[number], path, x, format=format, more_examples=[-x])
        return lambda x: open_artifact(path, format, report.inputs)(x)

    def work(number):
        if number % 2:
            try:
                return serving(number, number)
            finally:
                exported.append(number)
        while len(exported) < len(THREADS) // 2:
            assert_close([models[number](x), models[number](-x)], expected[number])
            assert ku.smart_cond(ops.array(True), lambda: 1, never) == 1
            time.sleep(0.2)
        return None

    models, x, exported = list(map(make, THREADS)), X[4:, 0], []
    expected = [[to_numpy(model(x)), to_numpy(model(-x))] for model in models]
    serving(0, "first")  # A converter adds warning filters of its own when it is imported.
    for serve, pair in list(zip(at_once(work), expected, strict=True))[1::2]:
        assert_close([serve(x), serve(-x)], pair, 1e-4)
