"""Which inputs the check tries, and what it makes of each answer."""

import re

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.backends import backend
from tests.export.runtimes import every_format, formats, only_onnx, quick_on, traced_as
from tests.helpers import BACKEND, Fn, assert_close, randn

cheaply = quick_on("tensorflow")


def identity(x):
    return x


def outcome(serve, x):
    try:
        return serve(x)
    except Exception as error:
        return error


@cheaply
@only_onnx
def test_masked_logits_hide_no_error_and_the_layer_is_named(export):
    wrong = traced_as(lambda x: x * 1.01, identity, name="logits")
    mask = Fn(lambda x: ops.where(np.arange(20) < 1, x, -1e9))
    with pytest.raises(ValueError, match=r"off by .* first layer that differs is `\w+/logits`"):
        export(keras.Sequential([L.Dense(20), wrong, mask]), randn(4, 3))


@cheaply
@only_onnx
@pytest.mark.parametrize("fault", [ops.relu, lambda x: x * x], ids=["for negatives", "but for 1"])
def test_an_example_of_ones_hides_no_error(export, fault):
    with pytest.raises(ValueError, match=r"differs from the live one on the example \w"):
        export(traced_as(fault, identity), np.ones((2, 3)))


@cheaply
@only_onnx
def test_large_outputs_that_cancel_raise_no_false_alarm(export):
    centred = keras.Sequential([L.Dense(3), Fn(lambda x: x - ops.mean(x, 1, keepdims=True))])
    centred.build((None, 256))
    centred.set_weights([randn(256, 3), np.full(3, 1e3)])
    assert export(centred, randn(4, 256)).report.probes > 10


def differences(x):
    return x[:, 1:] - x[:, :-1]


@cheaply
@only_onnx
@pytest.mark.parametrize(
    ("traced", "eager", "message"),
    [
        (
            lambda x: ops.concatenate([x[:, 1:], x[:, :1][:, ops.shape(x)[1] - 1 :]], 1) * 0,
            lambda x: differences(x) * 0,
            "has shape",
        ),
        (
            lambda x: ops.nan_to_num(ops.mean(differences(x), 1)),
            lambda x: ops.mean(differences(x), 1),
            "not nan",
        ),
    ],
    ids=["empty", "nan"],
)
def test_an_empty_or_nan_answer_has_to_be_matched(export, traced, eager, message):
    with pytest.raises(ValueError, match=rf"has size 1: output 0 .*{message}"):
        export(traced_as(traced, eager), randn(2, 4), dynamic_axes=[1])


@pytest.mark.slow_on("torch")
@only_onnx
def test_a_scan_of_no_steps_serves_its_empty_answer(export):
    model = Fn(lambda x: ku.smart_scan(lambda last, x: (x, x - last), x[:, 0], x[:, 1:], axis=1)[1])
    serve = export(
        model, randn(2, 4, 3), dynamic_axes={1: "n"}, sizes={"n": range(1, 5), "batch": [2]}
    )
    assert serve(randn(2, 1, 3)).shape == (2, 0, 3)
    assert serve.report.sizes == {"axis 1 of `input_0`": (1, 2, 3, 4)}


@cheaply
@only_onnx
def test_the_report_names_the_sizes_that_the_model_refuses(export):
    # JAX would take the nearest index, so Python's `range` does the refusing.
    model = traced_as(lambda x: x[:, 2], lambda x: x[:, range(x.shape[1])[2]])
    report = export(model, randn(2, 5), dynamic_axes=[1]).report
    (reason,) = report.left_out
    assert reason.startswith("The model itself fails when axis 1 of `input_0` has size 1 to 2 (")
    assert reason in str(report)


@cheaply
@only_onnx
@pytest.mark.parametrize(
    ("dtype", "fault", "value"),
    [
        ("int32", ops.abs, -1),
        ("int32", lambda n: ops.minimum(n, 3), 4),
        ("int32", lambda n: ops.cast(ops.cast(n, "float32"), "int32"), 123456789),
        ("uint8", lambda n: ops.cast(ops.minimum(ops.cast(n, "int32"), 127), "uint8"), 255),
    ],
)
def test_integers_are_probed_beyond_the_example_unless_their_range_is_declared(
    export, dtype, fault, value
):
    model, example = traced_as(fault, identity), np.array([[1, 3], [2, 0]], dtype)
    with pytest.raises(ValueError, match=f"when `input_0` holds {value}: .* in `values`"):
        export(model, example)
    assert not export(model, example, values=range(4)).report.left_out


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([0, 9], TypeError, "must be a range, or a dict"),
        ({"ids": range(9)}, ValueError, r"integer inputs are \['input_0'\]"),
        ({"input_0": (0, 9)}, TypeError, "must be a range"),
        (range(2), ValueError, "holds 2 in `input_0`"),
    ],
)
@only_onnx
def test_wrong_values_are_refused(export, values, error, message):
    with pytest.raises(error, match=message):
        export(Fn(identity), np.int32([[1], [2]]), values=values)


@formats("onnx", "openvino")
@pytest.mark.slow_on("torch")
@pytest.mark.parametrize("has_a_gpu", [False, pytest.param(True, marks=cheaply)])
def test_an_id_out_of_range_is_no_obstacle_and_gets_no_answer(export, monkeypatch, has_a_gpu):
    monkeypatch.setattr(backend.runtime, "is_gpu_available", lambda: has_a_gpu)
    serve = export(L.Embedding(50, 2), np.int32([[1, 2]]), dynamic_axes={0: None})
    for wrong in (50, -101):
        answer = outcome(serve, np.int32([[wrong, wrong]]))
        assert isinstance(answer, Exception) or np.isnan(answer).all()
    assert BACKEND == "jax" or "holds 301" in serve.report.left_out[0]


@cheaply
@only_onnx
@pytest.mark.parametrize(
    "loop",
    [
        ku.smart_while,
        pytest.param(
            lambda *args: ops.while_loop(*args),
            marks=pytest.mark.backends("tensorflow", "jax", reason="torch does not export it"),
        ),
    ],
)
def test_made_up_input_cannot_keep_a_loop_going_for_ever(export, loop):
    model = Fn(lambda x: loop(lambda x: ops.sum(x) < 9, lambda x: x * 2, x))
    report = export(model, np.ones((1, 1)), dynamic_axes={0: None}).report
    assert re.search("negated .*its loops were stopped after", report.left_out[0])


@cheaply
@only_onnx
@pytest.mark.backends("tensorflow", reason="the others export no `arange` up to a value")
def test_an_integer_that_sets_the_amount_of_work_is_not_raised_without_end(export):
    model = Fn(lambda n: ops.max(ops.arange(ops.max(n), dtype="int32")) + n)
    assert "make more work" in export(model, np.int32([[2], [3]])).report.left_out[0]


@cheaply
@only_onnx
def test_rounding_that_grows_with_a_position_is_no_mismatch(export):
    def wave(frequency):
        return lambda n: ops.sin(ops.cast(n, "float32") * frequency)

    report = export(traced_as(wave(0.7000001), wave(0.7)), np.int32([[2], [3]])).report
    assert "rounding grows" in report.left_out[0]


@cheaply
@formats("openvino")
def test_openvinos_integer_arithmetic_is_refused_where_it_rounds(export):
    model, example = Fn(lambda n: ops.max(n, 1) % 1000), np.int32([[5, 1], [1234, 2]])
    with pytest.raises(ValueError, match="holds 123456789"):
        export(model, example)
    assert export(model, example, values=range(10**6))(np.int32([[999_789, 3]])) == 789


@cheaply
@formats("openvino")
@pytest.mark.parametrize("function", [lambda n: n % 1000, lambda n: n // 1000], ids=["%", "//"])
def test_openvino_divides_large_integers_exactly(export, function):
    serve = export(Fn(function), np.int32([[5], [1234]]))
    multiples = np.arange(-2 * 10**9, 2 * 10**9, 97_000, "int32")[:, None]
    for n in (multiples - 1, multiples, multiples + 1):
        assert_close(serve(n), function(n))


@pytest.mark.backends("torch", reason="only its exporter lets Python compare a dynamic size")
@pytest.mark.parametrize("format", ["torch", pytest.param("onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("is_special", "message"),
    [
        (lambda n: n > 1000, "has size 1001"),
        pytest.param(lambda n: n == 777, "has size 777", marks=pytest.mark.slow),
        pytest.param(
            lambda n: n * n >= 90_000,
            "has size 300",
            marks=pytest.mark.slow,
        ),
        (lambda n: n > 10**6, r"test_probing.py:\d+ compares a dynamic size .* too large"),
    ],
)
def test_a_python_if_on_a_size_beyond_the_usual_probes_is_not_frozen(export, is_special, message):
    model = Fn(lambda x: -x if is_special(x.shape[1]) else x)
    with pytest.raises(ValueError, match=message):
        export(model, randn(2, 4), dynamic_axes=[1])


def is_a_long_int(size, limit=600):
    return isinstance(size, int) and size > limit


@cheaply
@only_onnx
@pytest.mark.backends("tensorflow", "jax", reason="their exporters record no test of a size")
@pytest.mark.parametrize(
    ("is_special", "size"),
    [
        (lambda x: x.shape[1] == 1000, 1000),
        (lambda x: is_a_long_int(x.shape[1]), 601),
        pytest.param(lambda x: x.shape[0] in [77, 78], 77, marks=pytest.mark.slow),
    ],
)
def test_a_python_if_that_no_exporter_records_is_not_frozen(export, is_special, size):
    with pytest.raises(ValueError, match=f"has size {size}"):
        export(Fn(lambda x: -x if is_special(x) else x), randn(2, 4), dynamic_axes=[1])


@pytest.mark.backends("torch", reason="only its exporter lets Python compare a dynamic size")
@formats("torch")
def test_a_limit_outside_the_declared_sizes_is_no_obstacle(export):
    model = Fn(lambda x: -x if x.shape[1] > 10**6 else x)
    serve = export(model, randn(2, 4), dynamic_axes={1: "n"}, sizes={"n": range(2, 999)})
    assert_close(serve(randn(1, 998)), randn(1, 998))


def checked(x):
    ku.error_if(x, ops.min(x) < 0, "negative input")  # No output depends on it.
    return x * 2


@every_format
def test_a_check_that_no_output_depends_on_stays_in_the_file(export, format):
    serve = export(Fn(checked), np.ones((2, 3)), dynamic_axes={0: None})
    assert "negative input" in serve.report.left_out[0]
    answer = outcome(serve, -np.ones((2, 3), "float32"))
    cannot_raise = (BACKEND, format) == ("jax", "tf_saved_model")
    assert np.isnan(answer).all() if cannot_raise else isinstance(answer, Exception)


@cheaply
@only_onnx
def test_a_file_that_has_lost_a_check_is_refused(export):
    with pytest.raises(ValueError, match=r"lost a run-time check.*negative input"):
        export(traced_as(lambda x: x * 2, checked), np.ones((2, 3)))


@cheaply
@only_onnx
@pytest.mark.backends("tensorflow", "torch", reason="JAX has no float64 by default")
def test_a_float64_model_is_held_to_float64(export):
    rounds = traced_as(
        lambda x: ops.cast(ops.cast(x, "float32"), "float64"), identity, dtype="float64"
    )
    inputs = keras.Input((3,), dtype="float64")
    with pytest.raises(ValueError, match="is off by"):
        export(keras.Model(inputs, rounds(inputs)), np.ones((2, 3)))
    triple = Fn(lambda x: x + x + x, dtype="float64")
    serve = export(keras.Model(inputs, triple(inputs)), np.ones((2, 3)))
    assert_close(serve(np.full((1, 3), 0.1)), np.full((1, 3), 0.3), 1e-14)


@cheaply
@only_onnx
def test_an_output_may_not_lose_bits_even_if_every_answer_fits(export):
    model = traced_as(lambda x: ops.cast(x > 0, "int8"), lambda x: ops.cast(x > 0, "int32"))
    with pytest.raises(ValueError, match="output 0 is int8, not int32"):
        export(model, randn(2, 3))


@cheaply
@only_onnx
def test_a_model_with_a_mask_is_tried_on_a_row_of_padding_alone(export):
    embed = L.Embedding(9, 2, mask_zero=True)

    def mean(least):
        def call(ids):
            counts = ops.sum(ops.cast(ids != 0, "float32"), 1, keepdims=True)
            return ops.sum(embed(ids), 1) / ops.maximum(counts, least)

        return call

    model = traced_as(mean(0.0), mean(1.0))
    model.embed = embed
    with pytest.raises(ValueError, match="with a first row of padding alone"):
        export(model, np.int32([[1, 2], [3, 4]]))
