"""What the check catches, what it reports, and what it leaves alone."""

import contextlib
import os
import re
import stat

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.export.runtimes import NATIVE, every_format, skip_without_runtime
from tests.helpers import BACKEND, Fn, assert_close, counter, randn

only_onnx = pytest.mark.parametrize("format", ["onnx"])


def sequences(*layers):
    return keras.Sequential([keras.Input((None, 3)), *layers])


def wrong_where(is_wrong, scale=1.0):
    """A layer whose export is twice the live answer at some lengths, on every backend."""

    def call(x):
        return x * scale * (0.5 if type(x.shape[1]) is int and is_wrong(x.shape[1]) else 1)

    return sequences(L.Lambda(call, output_shape=lambda shape: shape))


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


@only_onnx
def test_a_small_output_is_compared_at_its_own_scale_unless_rtol_says_otherwise(export):
    model = wrong_where(lambda n: n > 12, scale=1e-9)
    with pytest.raises(ValueError, match="differs"):
        export(model, randn(2, 9, 3))
    assert export(model, randn(2, 9, 3), rtol=1.5).report.largest_error == pytest.approx(1)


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
    with pytest.raises(error, match=message):
        ku.export_model(
            u_net(),
            tmp_path / "m",
            randn(2, 8, 8, 2),
            format=NATIVE,
            dynamic_axes={1: "height"},
            **options,
        )


@pytest.mark.parametrize("example", [9, 16])
@pytest.mark.parametrize(
    "make",
    [lambda: L.Conv2D(4, 3, 2, "same"), lambda: L.MaxPooling2D(3, 2, "same")],
    ids=["convolution", "pooling"],
)
def test_strided_same_padding_is_right_at_odd_and_even_sizes(export, make, example):
    model = keras.Sequential([keras.Input((None, None, 3)), make()])
    serve = export(model, randn(2, example, example, 3))
    for x in (randn(1, 36, 41, 3), randn(1, 7, 6, 3)):
        assert_close(serve(x), model(x), 1e-4)


@only_onnx
def test_a_loud_refusal_of_a_short_input_is_a_warning_unless_it_was_declared(export, monkeypatch):
    from kerasutils.export import formats

    def load(path, inputs, outputs):
        serve = onnx.load(path, inputs, outputs)
        return lambda x: serve(x) if x.shape[1] > 1 else 1 / 0

    onnx = formats.find_format("onnx")
    monkeypatch.setattr(
        formats, "FORMATS", [onnx._replace(load=load, writers=lambda: onnx.writers()[:1])]
    )
    with pytest.warns(UserWarning, match="raises an error when axis 1 .* has size 1"):
        export(sequences(L.Dense(2)), randn(2, 4, 3))
    with pytest.raises(ValueError, match=r"fails when axis 1 .* has size 1"):
        export(
            sequences(L.Dense(2)), randn(2, 4, 3), dynamic_axes={1: "n"}, sizes={"n": range(1, 9)}
        )


class Rare(keras.Layer):
    def call(self, x):
        return ku.smart_cond(ops.max(x) == 77, lambda: x + 1, lambda: x)


def test_a_branch_that_no_input_took_is_named_with_its_line(export):
    line, x = Rare.call.__code__.co_firstlineno + 1, randn(2, 3)
    model = keras.Sequential(
        [keras.Input((3,)), Rare(name="first"), L.Rescaling(7), Rare(name="last")]
    )
    with pytest.warns(UserWarning, match="more_examples") as caught:
        report = export(model, x, more_examples=[x * 0 + 77]).report
    assert report.warnings == (str(caught[0].message),)
    assert f": `true_fn` of the layer `last` ({__file__}:{line})." in str(report)
    assert not export(model, x, more_examples=[x * 0 + 77, x * 0 + 11]).report.warnings


@only_onnx
@pytest.mark.parametrize("more", [0, 1])
def test_a_branch_that_the_example_misses_is_right_or_refused(export, more):
    x = np.int32([[1], [2]])
    remainder = Fn(lambda x: ku.smart_cond(ops.min(x) < 0, lambda: x % 3, lambda: x))
    try:
        served = export(remainder, x, more_examples=[-x] * more)(-x).tolist()
    except ValueError as refusal:
        served = re.sub(r"(?s).*(differs|could not be converted).*", "refused", str(refusal))
    assert served in ([[2], [1]], "refused")


@every_format
def test_augmentation_is_off_in_the_artifact(export):
    model = keras.Sequential([keras.Input((1, 2, 1)), L.RandomFlip("horizontal", seed=0)])
    assert_close(export(model, np.ones((2, 1, 2, 1)))(randn(32, 1, 2, 1)), randn(32, 1, 2, 1))


def test_state_lives_on_or_is_refused_and_the_live_model_keeps_its_own(export, format):
    rnn = L.SimpleRNN(1, stateful=True, activation=None, kernel_initializer="ones", name="memory")
    model, x = keras.Sequential([keras.Input(batch_shape=(1, 2, 1)), rnn]), randn(1, 2, 1)
    keeps_state = (format, BACKEND) == ("tf_saved_model", "tensorflow")
    refusal = pytest.raises(ValueError, match=r"memory/rnn_state`, and that state")
    with contextlib.nullcontext() if keeps_state else refusal:
        serve = export(model, x, dynamic_axes={0: None})
    assert not rnn.states[0].numpy().any()
    for _ in range(3 * keeps_state):
        assert_close(serve(x), model(x))


@only_onnx
def test_state_that_the_example_happens_to_leave_alone_is_still_refused(export):
    minus_one = keras.initializers.Constant(-1)
    rnn = L.SimpleRNN(1, None, stateful=True, recurrent_initializer=minus_one)
    model = keras.Sequential([keras.Input(batch_shape=(1, 2, 1)), rnn])
    with pytest.raises(ValueError, match="that state"):
        export(model, np.ones((1, 2, 1)), dynamic_axes={0: None})


@only_onnx
@pytest.mark.parametrize("threshold", [None, 1000])
def test_a_counter_is_state_only_if_it_can_change_an_answer(export, threshold):
    calls = counter()

    def call(x):
        calls.assign_add(1)
        return x if threshold is None else x + ops.cast(calls > threshold, x.dtype)

    with pytest.raises(ValueError, match="state") if threshold else contextlib.nullcontext():
        export(Fn(call, calls), randn(2, 3))
    assert calls.numpy() == 0


@pytest.mark.backends("tensorflow", "jax")
def test_exporting_again_replaces_only_what_an_export_writes(tmp_path):
    ku.export_model(L.Rescaling(2), tmp_path, randn(2, 3), format="tf_saved_model")
    kept = [tmp_path / "labels.txt", tmp_path / "assets" / "words.txt"]
    stale = tmp_path / "variables" / "variables.data-00001-of-00002"
    for path in (*kept, stale):
        path.parent.mkdir(exist_ok=True)
        path.write_text("cat")
    before = (tmp_path / "saved_model.pb").read_bytes()
    ku.export_model(L.Rescaling(3), tmp_path, randn(2, 3), format="tf_saved_model")
    assert [path.read_text() for path in kept] == ["cat", "cat"]
    assert not stale.exists()
    assert (tmp_path / "saved_model.pb").read_bytes() != before


def test_a_replaced_file_keeps_its_permissions(export, format):
    path = export(L.Rescaling(2), randn(2, 3)).report.path
    file = path / "saved_model.pb" if path.is_dir() else path
    file.chmod(0o640)
    export(L.Rescaling(3), randn(2, 3))
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


def test_a_failure_half_way_brings_the_old_files_back(tmp_path, monkeypatch):
    skip_without_runtime("openvino")
    for name in ("m.xml", "m.bin"):
        (tmp_path / name).write_text("old")

    def replace(source, target, real=os.replace):
        if target == tmp_path / "m.xml":
            raise OSError("the disk is full")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match="disk is full"):
        ku.export_model(L.Dense(2), tmp_path / "m.xml", randn(2, 3), format="openvino")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


@only_onnx
def test_a_failure_gives_the_converters_reason_and_no_stray_advice(export):
    def call(x):
        if ku.is_symbolic_tensor(x) and type(x.shape[0]) is not int:
            raise NotImplementedError("no kernel for frobnicate")
        return x

    with pytest.raises(ValueError, match="no kernel for frobnicate") as caught:
        export(L.Lambda(call), randn(2, 3))
    assert "smart_cond" not in str(caught.value)


def test_the_reference_runs_at_full_precision_and_the_setting_comes_back(export):
    def is_full():
        if BACKEND == "tensorflow":
            return not __import__(
                "tensorflow"
            ).config.experimental.tensor_float_32_execution_enabled()
        if BACKEND == "jax":
            return __import__("jax").config.jax_default_matmul_precision == "highest"
        return __import__("torch").backends.cudnn.conv.fp32_precision == "ieee"

    seen = []
    export(Fn(lambda x: seen.append(is_full()) or x + 1), randn(2, 3))
    assert (any(seen), is_full()) == (True, False)


@pytest.mark.backends("torch")
def test_an_error_in_an_inner_layer_is_not_blamed_on_torchs_own_bookkeeping(export, torch):
    def call(x):
        return ops.cast(x, "bogus") if torch.compiler.is_exporting() else x

    with pytest.raises(ValueError, match=r"The converter said:\nValueError: Invalid dtype: bogus"):
        export(keras.Sequential([keras.Input((3,)), Fn(call)]), randn(2, 3))
