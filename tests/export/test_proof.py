"""What the check catches, what it reports, and what it leaves alone."""

import keras
import pytest
from keras import layers as L

import kerasutils as ku
from kerasutils.export._formats import runtimes
from tests.export.runtimes import (
    NATIVE,
    only_onnx,
    onnx_first,
    quick_on,
    skip_without_runtime,
)
from tests.helpers import assert_close, randn


def sequences(*layers):
    return keras.Sequential([keras.Input((None, 3)), *layers])


def wrong_where(is_wrong, scale=1.0):
    """A layer whose export is twice the live answer at some lengths, on every backend."""

    def call(x):
        return x * scale * (0.5 if type(x.shape[1]) is int and is_wrong(x.shape[1]) else 1)

    return sequences(L.Lambda(call, output_shape=lambda shape: shape))


@quick_on("tensorflow")
@only_onnx
@pytest.mark.parametrize(
    "is_wrong",
    [lambda n: n % 2 == 0, lambda n: n % 16 == 11, lambda n: n % 64 == 0, lambda n: n > 200],
    ids=["even", "one remainder", "round", "long"],
)
def test_a_fault_at_some_sizes_is_found(export, is_wrong):
    with pytest.raises(
        ValueError, match=r"differs from the live one when axis 1 of `\w+` has size \d+:"
    ):
        export(wrong_where(is_wrong), randn(2, 9, 3))


@quick_on("tensorflow")
@only_onnx
def test_a_small_output_is_compared_at_its_own_scale_unless_rtol_says_otherwise(export):
    model = wrong_where(lambda n: n > 12, scale=1e-9)
    with pytest.raises(ValueError, match="differs"):
        export(model, randn(2, 9, 3))
    assert 0.1 < export(model, randn(2, 9, 3), rtol=1.5).report.largest_error <= 1


@quick_on("tensorflow")
@only_onnx
def test_only_declared_sizes_are_probed(export):
    sizes = {"length": range(3, 400, 2)}
    model, axes = wrong_where(lambda n: n % 2 == 0), {1: "length"}
    report = export(model, randn(2, 9, 3), dynamic_axes=axes, sizes=sizes).report
    tried = report.sizes[
        "axis 1 of `input_0`" if "input_0" in report.inputs else list(report.sizes)[1]
    ]
    assert {3, 399} <= set(tried) <= set(sizes["length"])


def u_net():
    inputs = keras.Input((None, None, 2))
    top = L.Conv2D(2, 3, padding="same")(inputs)
    middle = L.MaxPooling2D()(top)
    joined = middle + L.UpSampling2D()(L.AveragePooling2D(2)(middle))
    return keras.Model(inputs, L.Concatenate()([top, L.UpSampling2D()(joined)]))


@quick_on("tensorflow", "jax")
@onnx_first
def test_declared_sizes_let_pooling_and_joining_export(export):
    model, sizes = u_net(), {"height": range(4, 129, 4), "width": [8, 16, 40]}
    serve = export(model, randn(2, 8, 8, 2), dynamic_axes={1: "height", 2: "width"}, sizes=sizes)
    for x in (randn(1, 100, 16, 2), randn(3, 4, 40, 2)):
        assert_close(serve(x), model(x), 1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sizes": [8]}, TypeError, "must be a dict"),
        ({"sizes": {"depth": [8]}}, ValueError, "none of that name"),
        ({"sizes": {"height": 8}}, TypeError, "a range or a list"),
        ({"sizes": {"height": range(0, 9, 4)}}, ValueError, "1 or more"),
        ({"sizes": {"height": [4, 12]}}, ValueError, "not among its `sizes`"),
        ({"sizes": {"height": [8, 10]}}, ValueError, "which `sizes` says must work"),
        ({"more_examples": randn(2, 8, 8, 2)}, TypeError, "must be a list"),
        ({"more_examples": [randn(2, 8, 8, 3)]}, ValueError, r"`more_examples.0.` has shape"),
        ({"more_examples": [[randn(2, 8, 8, 2)]]}, ValueError, "laid out like"),
        ({"rtol": -1}, ValueError, "not negative"),
    ],
)
def test_a_wrong_option_is_refused(tmp_path, options, error, message):
    skip_without_runtime(NATIVE)
    with pytest.raises(error, match=message):
        ku.export_model(
            u_net(),
            tmp_path / "m",
            randn(2, 8, 8, 2),
            format=NATIVE,
            dynamic_axes={1: "height"},
            **options,
        )


@quick_on("tensorflow", "torch")
@pytest.mark.parametrize("example", [9, pytest.param(16, marks=quick_on("tensorflow"))])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: L.Conv2D(4, 3, 2, "same"), marks=quick_on("tensorflow")),
        lambda: L.MaxPooling2D(3, 2, "same"),
    ],
    ids=["convolution", "pooling"],
)
@onnx_first
def test_strided_same_padding_is_right_at_odd_and_even_sizes(export, make, example):
    model = keras.Sequential([keras.Input((None, None, 3)), make()])
    serve = export(model, randn(2, example, example, 3))
    for x in (randn(1, 36, 41, 3), randn(1, 7, 6, 3)):
        assert_close(serve(x), model(x), 1e-4)


@quick_on("tensorflow")
@only_onnx
def test_a_loud_refusal_of_a_short_input_is_a_warning_unless_it_was_declared(export, monkeypatch):
    def load(_, path):
        def run(arrays, outputs):
            return [y.astype("float16").astype("float32") for y in real.run(arrays, outputs)]

        real = runtimes.load_onnx(path)
        return real._replace(run_by_default=run)

    monkeypatch.setattr(runtimes, "load_isolated", load)
    with pytest.warns(UserWarning, match="precision that the runtime chooses"):
        export(L.Dense(9), randn(2, 3))
