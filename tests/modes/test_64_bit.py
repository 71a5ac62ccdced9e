"""A 64-bit value keeps its dtype, and every digit, in each mode that has such values."""

import contextlib

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.export.runtimes import NATIVE, SUFFIXES, open_artifact, skip_without_runtime
from tests.helpers import BACKEND, KERAS, Fn, assert_close, fails_loudly, gradients, staged

IDS = 2**40 + np.int64([[5, 6, 7], [8, 9, 10]])
FLOATS = 1 + np.float64([[5, 6, 7], [8, 9, 10]]) / 2**40
MODES = {
    "tensorflow": ["default"],
    "jax": ["explicit_x64", "jax_enable_x64"],
    "torch": ["explicit_x64", "default"],  # By default it has such tensors, but Keras makes none.
}


@pytest.fixture(params=MODES[BACKEND])
def x64(request):
    with contextlib.ExitStack() as stack:
        if request.param == "jax_enable_x64":
            stack.enter_context(request.getfixturevalue("jax").enable_x64())
        elif request.param == "explicit_x64":
            if not hasattr(keras.config, "set_x64_mode"):
                pytest.skip("needs Keras 3.16")
            stack.callback(keras.config.set_x64_mode, "off")
            if BACKEND == "jax":  # Keras turns JAX's flag on, and never off again.
                config = request.getfixturevalue("jax").config
                stack.callback(config.update, "jax_explicit_x64_dtypes", "warn")
            keras.config.set_x64_mode("explicit_x64")
        yield request.param


@pytest.fixture
def keras_x64(x64):
    """The modes in which Keras itself reads an array of 64 bits whole."""
    if (BACKEND, x64) == ("torch", "default"):
        pytest.skip("Keras narrows every array in this mode")


both_dtypes = pytest.mark.parametrize("x", [IDS, FLOATS], ids=lambda x: x.dtype.name)


def tensor(array):
    return ops.convert_to_tensor(array, array.dtype.name)


def through_everything(x):
    first, rows = x[0, 0] < x[0, 1], x[:, 0] > x[0, 0]
    return {
        "cond": ku.smart_cond(first, lambda: x + x, lambda: x),
        "switch": ku.smart_switch(ops.cast(first, "int32"), [lambda: -x, lambda: x]),
        "while": ku.smart_while(lambda y: y[0, 0] < 3 * x[0, 0], lambda y: y + y, x, max_steps=5),
        "scan": ku.smart_scan(lambda total, row: (total + row,) * 2, x[0], x, reverse=True)[1],
        "route": ku.smart_route(rows, [None, lambda y: y + y], x),
        "error_if": ku.error_if(x, ~first, "never"),
        "shapes": ku.crop_like(ku.rearrange(ku.pad_to_multiple(x, 1, 2), "a b -> b a"), 0, x),
    }


def expected_of(x):
    return {
        "cond": 2 * x,
        "switch": x,
        "while": 4 * x,
        "scan": x[0] + x[::-1].cumsum(0)[::-1],
        "route": np.stack([x[0], 2 * x[1]]),
        "error_if": x,
        "shapes": x.T[:2],
    }


@both_dtypes
@pytest.mark.parametrize("wrap", [pytest.param(lambda f: f, id="eager"), staged])
def test_values_pass_through_control_flow_and_shape_helpers(x64, x, wrap):
    assert_close(wrap(through_everything)(tensor(x)), expected_of(x), 1e-15)


@both_dtypes
def test_a_numpy_array_is_read_whole(keras_x64, x):
    assert_close(ku.rearrange(x, "a b -> b a"), x.T, 0)
    assert_close(staged(lambda p: ku.smart_cond(p, lambda: x, lambda: -x))(ops.array(True)), x, 0)


@pytest.mark.backends("jax", "torch", reason="TensorFlow always has 64 bits")
@pytest.mark.skipif(KERAS < (3, 16) and BACKEND == "torch", reason="it has 64 bits")
def test_without_such_a_mode_an_array_is_narrowed_only_if_nothing_is_lost():
    assert_close(ku.rearrange(IDS - 2**40, "a b -> b a"), np.int32(IDS.T - 2**40))
    with pytest.raises(ValueError, match=f"{2**40 + 5} needs 64 bits"):
        ku.rearrange(IDS, "a b -> b a")


def test_a_large_number_is_read_whole(x64):
    assert_close(ku.smart_scan(lambda *_: (2**40, None), tensor(IDS)[0, 0], length=2)[0], 2**40)
    assert_close(ku.pad_to_multiple(tensor(IDS), 1, 2, 2**41)[0, -1], np.int64(2**41))


def test_a_large_index_does_not_wrap_around(x64):
    def switch(index):
        return ku.smart_switch(index, [lambda: ops.zeros(1), lambda: ops.ones(1)])

    assert fails_loudly(lambda: staged(switch)(tensor(np.array(2**32 + 1))), "out of range")


def test_a_gradient_keeps_its_digits(x64):
    def function(x):
        y = ku.smart_while(lambda y: y[0, 0] < 2, lambda y: y + y, x, max_steps=3)
        return ku.smart_route(x[:, 0] > x[0, 0], [None, lambda y: y + y], y) * x

    (found,) = gradients(function, tensor(FLOATS), compiled=True)
    assert_close(found, FLOATS * [[4], [8]], 1e-15)


def test_a_variable_written_in_a_branch_and_a_loop_keeps_its_digits(x64):
    total = keras.Variable(tensor(IDS), dtype="int64", trainable=False)

    def function(old, x):
        def add(y):
            total.assign(total.value + y)
            return y + y

        with keras.StatelessScope([(total, old)]) as scope:
            ku.smart_cond(x[0, 0] > 0, lambda: add(x), lambda: x)
            ku.smart_while(lambda y: y[0, 0] < 3 * x[0, 0], add, x)
        return scope.get_current_value(total)

    assert_close(staged(function)(tensor(IDS), tensor(IDS)), 5 * IDS)


def test_a_pipeline_computes_with_large_ids(keras_x64, tf):
    if keras.backend.result_type("int64", "int64") != "int64":
        pytest.skip("Keras's ops have 32 bits in this mode")
    bucket = ku.for_tf_data(Fn(lambda ids: (ops.mod(ids, 1000), ops.add(ids, ids))))
    (found,) = tf.data.Dataset.from_tensors(IDS).map(bucket).as_numpy_iterator()
    assert_close(found, (IDS % 1000, 2 * IDS))


class Doubles(keras.Layer):
    def call(self, ids):
        return ku.smart_cond(ids[0, 0] > 0, lambda: ids + ids, lambda: ids)

    def compute_output_spec(self, ids):
        return keras.KerasTensor(ids.shape, ids.dtype)


@pytest.mark.parametrize(
    "format", [pytest.param("onnx", marks=pytest.mark.slow_on("torch")), NATIVE]
)
def test_an_export_serves_large_ids(keras_x64, x64, format, tmp_path):
    skip_without_runtime(format)
    inputs = keras.Input((3,), dtype="int64")
    model = keras.Model(inputs, Doubles()(inputs))
    path = tmp_path / f"model{SUFFIXES[format]}"
    report = ku.export_model(model, path, IDS, format=format, more_examples=[-IDS])
    assert_close(open_artifact(path, format, report.inputs)(IDS), 2 * IDS)
