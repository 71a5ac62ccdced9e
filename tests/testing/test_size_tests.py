"""A Python test of a dynamic size is found wherever its limit lies, and only if it does harm."""

import gc
import sys
import warnings

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils._trace.python_paths import following
from kerasutils.testing import layer_report
from tests.helpers import BACKEND, KERAS, randn

X = randn(4, 5, 3)
LIMIT = 77


class Sized(keras.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function, self.special = function, 300
        self.dense = keras.layers.Dense(3)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return self.function(self, x)

    def compute_output_shape(self, shape):
        return shape


def result_of(function, check="dynamic_sizes", axes=(1,)):
    return layer_report(lambda: Sized(function), X, dynamic_axes=axes, checks=[check])[check]


def only_if_known(self, x):
    length = x.shape[1]
    if isinstance(length, int) and length > 40:
        return x * 2
    return x


def by_chunks(self, x):
    chunks = (x.shape[1] or 0) // 4096
    return x * 2 if chunks else x


HARMFUL = {
    "far limit": lambda self, x: x * 2 if x.shape[1] > 3_000_000 else x,
    "limit from ops.shape": lambda self, x: x * 2 if ops.shape(x)[1] > 100 else x,
    "only if known": only_if_known,
    "derived": by_chunks,
    "equal at its limit": lambda self, x: x * (x.shape[1] / 40) if (x.shape[1] or 0) >= 40 else x,
    "one": lambda self, x: x * 2 if x.shape[1] == 1 else x,
    "attribute": lambda self, x: x * 2 if x.shape[1] == self.special else x,
    "global": lambda self, x: x * 2 if x.shape[1] == LIMIT else x,
    "a half": lambda self, x: x * 2 if (x.shape[1] or 0) // 2 == 150 else x,
    "batch of one": lambda self, x: x * 2 if x.shape[0] == 1 else x,
    "beside NumPy": lambda self, x: x * float(np.sqrt(2)) if x.shape[1] == 2000 else x,
}


@pytest.mark.parametrize("name", HARMFUL)
def test_a_python_if_on_a_size_is_named_with_its_line(name):
    result = result_of(HARMFUL[name])
    assert result.status == "failed"
    assert "a Python `if` tests a dynamic size" in result.message
    assert " if " in result.message.partition("test_size_tests.py:")[2].splitlines()[0]


def as_a_number(limit):
    return lambda self, x: x * (1 + ((x.shape[1] or 0) > limit))


@pytest.mark.parametrize("limit", [512, 50_000])
def test_a_comparison_that_is_used_as_a_number_is_found(limit):
    result = result_of(as_a_number(limit))
    assert (result.status, f"another at size {limit + 1}" in result.message) == ("failed", True)


def test_a_far_limit_in_a_conditional_of_ours_is_no_fault():
    def function(self, x):
        return ku.smart_cond(ku.dim_size(x, 1) > 50_000, lambda: x * 2, lambda: x)

    assert result_of(function).status == "passed"


def test_the_export_check_names_it_too_but_not_a_second_time():
    assert "a Python `if` tests" in result_of(only_if_known, "export").message
    checks = ["dynamic_sizes", "training", "export"]
    report = layer_report(lambda: Sized(only_if_known), X, dynamic_axes=[1], checks=checks)
    assert [result.status for result in report] == ["failed", "skipped", "skipped"]


def test_a_fixed_axis_may_be_tested():
    assert result_of(HARMFUL["far limit"], axes=None).status == "passed"


def refuses_long_inputs(self, x):
    if isinstance(x.shape[1], int) and x.shape[1] > 512:
        raise ValueError("too long")
    return x * 2


def warns_of_long_inputs(self, x):
    if isinstance(x.shape[1], int) and x.shape[1] > 4096:
        warnings.warn(f"a length of {x.shape[1]} is slow", stacklevel=1)
    return x * 2


def shortcut(self, x):
    x = self.dense(x)
    return x if x.shape[1] == 1 else ops.flip(x, 1)


def smart(self, x):
    return ku.smart_cond(ku.dim_size(x, 1) > 40, lambda: x * 2 if x.ndim else x, lambda: x)


def converted(self, x):
    if ku.dim_size(x, 1) > 40:
        return x * 2
    return x


def by_features(self, x):
    return x * 2 if x.shape[-1] > 2 else x


@pytest.mark.parametrize(
    "function", [refuses_long_inputs, warns_of_long_inputs, shortcut, smart, converted, by_features]
)
def test_a_test_that_an_export_gets_right_passes(function):
    if function is shortcut and BACKEND == "torch" and KERAS < (3, 13):
        pytest.skip("its `Dense` fixes the sizes of a trace")
    if function is converted:
        function = ku.autograph(function)
    result = result_of(function)
    assert result.status == "passed", result.message


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize(("factor", "status"), [(2, "failed"), (1, "passed")])
def test_a_scan_does_not_hide_whether_a_test_does_harm(factor, status):
    def function(self, x):
        x = x * factor if x.shape[1] == LIMIT else x
        return ku.smart_scan(lambda total, x: (total / 2 + x,) * 2, x[:, 0], x, axis=1)[1]

    result = result_of(function)
    assert result.status == status, result.message


@pytest.mark.backends("tensorflow")
def test_a_stand_in_for_an_unknown_size_is_caught():
    result = result_of(lambda self, x: x / (x.shape[1] or 1))
    assert "Traced with unknown sizes, the layer differs" in result.message


@pytest.mark.backends("torch")
@pytest.mark.slow
def test_a_python_loop_over_a_size_is_not_followed_for_ever():
    def steps(self, x):
        return ops.stack([x[:, i] if i else -x[:, i] for i in range(x.shape[1])], 1)

    def recurrent(self, x):
        return rnn(x) if x.ndim else x

    rnn = keras.layers.SimpleRNN(3, return_sequences=True)
    assert result_of(steps).status == "failed"
    assert result_of(lambda self, x: sum(x for _ in range(x.shape[1]))).status == "failed"
    assert "not followed past size 5" in result_of(recurrent).message


@pytest.mark.backends("torch")
def test_torch_traces_weights_and_equal_sizes_for_any_size(torch):
    from kerasutils.testing._torch.internals import traced_without_guards

    weight = torch.tensor(2.0)
    traced = traced_without_guards(
        lambda xs: [xs[0].reshape(xs[0].shape[1], -1) * (weight if len(xs[0]) > 2 else 0)],
        [torch.ones(4, 4)],
    )
    assert traced([torch.ones(1, 3)])[0].tolist() == [[2], [2], [2]]


def test_a_callback_of_the_garbage_collector_is_no_fork():
    def path_of(count):
        with following() as path:
            ku.smart_cond(True, lambda: len(list(map(list, [()] * count))), list)
        return path

    gc.callbacks.append(callback := lambda phase, info: None)
    try:
        paths = path_of(1), path_of(3 * gc.get_threshold()[0])
    finally:
        gc.callbacks.remove(callback)
    assert paths[0].steps == paths[1].steps
    assert gc.isenabled()


def test_a_debugger_is_put_back():
    def debugger(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        assert result_of(only_if_known).status == "failed"
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
