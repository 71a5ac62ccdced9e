"""What the check catches, what it reports, and what it leaves alone."""

import os
import stat

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.backends import backend
from kerasutils.export import formats
from kerasutils.export.portable import Export
from tests.export.runtimes import (
    NATIVE,
    RELEASED,
    every_format,
    only_onnx,
    onnx_first,
    quick_on,
    skip_without_runtime,
    traced_as,
)
from tests.helpers import BACKEND, Fn, assert_close, randn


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
    assert 0.1 < export(model, randn(2, 9, 3), rtol=1.5).report.largest_error < 1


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
    def load(path):
        def run(arrays, outputs):
            (x,) = arrays.values()
            return real.run(arrays, outputs) if x.shape[1] > 1 else 1 / 0

        real = onnx.load(path)
        return real._replace(run=run)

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


@quick_on("tensorflow")
@only_onnx
def test_a_branch_that_the_example_misses_is_reached_and_compared(export):
    def remainder_or_same(remainder):
        return lambda x: ku.smart_cond(ops.min(x) < 0, lambda: remainder(x), lambda: x)

    x, right = np.int32([[1], [2]]), remainder_or_same(lambda x: x % 3)
    assert_close(export(Fn(right), x)(-x), np.int32([[2], [1]]))
    as_in_c = remainder_or_same(lambda x: -(-x % 3))
    with pytest.raises(ValueError, match=r"on the example negated: output 0 is off by up to 3 "):
        export(traced_as(as_in_c, right), x)


@quick_on("tensorflow")
@every_format
def test_augmentation_is_off_in_the_artifact(export):
    model = keras.Sequential([keras.Input((1, 2, 1)), L.RandomFlip("horizontal", seed=0)])
    assert_close(export(model, np.ones((2, 1, 2, 1)))(randn(32, 1, 2, 1)), randn(32, 1, 2, 1))


@pytest.mark.backends("tensorflow", "jax")
@quick_on("tensorflow")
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


@quick_on("tensorflow")
def test_a_replaced_file_keeps_its_permissions(export, format):
    path = export(L.Rescaling(2), randn(2, 3)).report.path
    file = path / "saved_model.pb" if path.is_dir() else path
    file.chmod(0o640)
    export(L.Rescaling(3), randn(2, 3))
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


@quick_on("tensorflow")
def test_a_failure_half_way_brings_the_old_files_back(tmp_path, monkeypatch):
    skip_without_runtime("openvino")
    old = {tmp_path / f"m{x}": (RELEASED / f"model{x}").read_bytes() for x in (".xml", ".bin")}
    for path, content in old.items():
        path.write_bytes(content)

    def replace(source, target, real=os.replace):
        if target == tmp_path / "m.xml":
            raise OSError("the disk is full")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match="disk is full"):
        ku.export_model(L.Dense(2), tmp_path / "m.xml", randn(2, 3), format="openvino")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == old


@quick_on("tensorflow")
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


@quick_on("tensorflow")
@only_onnx
def test_the_error_is_that_of_the_attempt_that_got_furthest_with_the_users_line(
    export, monkeypatch
):
    lacks = []

    def call(x):
        if "arange" in lacks:
            raise NotImplementedError("an innocent arange")
        if "frobnicate" in lacks:
            raise NotImplementedError("no kernel for frobnicate")
        return x

    def without(op):
        def write(job):
            lacks[:] = [op]
            real.write(job)

        return real._replace(write=write)

    real = backend.part(Export).onnx[0]
    monkeypatch.setattr(
        backend.part(Export), "onnx", list(map(without, ["arange", "frobnicate", "arange"]))
    )
    with pytest.raises(ValueError, match="no kernel for frobnicate") as caught:
        export(keras.Sequential([L.Dense(2), Fn(call, name="odd")]), randn(2, 3))
    assert "arange" not in str(caught.value)
    assert "the layer `odd`" in str(caught.value)
    assert f"{__file__}:{call.__code__.co_firstlineno + 4}: raise" in str(caught.value)


@quick_on("tensorflow")
@only_onnx
def test_a_file_that_differs_outranks_a_conversion_that_failed(export, monkeypatch):
    real = backend.part(Export).onnx[0]
    monkeypatch.setattr(
        backend.part(Export), "onnx", [real._replace(write=lambda job: 1 / 0), real]
    )
    with pytest.raises(ValueError, match="differs from the live one on the example"):
        export(traced_as(ops.cos, ops.sin), randn(2, 3))


@quick_on("tensorflow")
@only_onnx
def test_a_file_that_rounds_by_its_runtimes_defaults_is_warned_of(export, monkeypatch):
    def load(path):
        def run(arrays, outputs):
            return [y.astype("float16").astype("float32") for y in real.run(arrays, outputs)]

        real = onnx.load(path)
        return real._replace(with_defaults=lambda: real._replace(run=run))

    onnx = formats.find_format("onnx")
    monkeypatch.setattr(formats, "FORMATS", [onnx._replace(load=load)])
    with pytest.warns(UserWarning, match="precision that the runtime chooses"):
        export(L.Dense(9), randn(2, 3))
