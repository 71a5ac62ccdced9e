"""What is inside an artifact: its branches, its names, and no trace of a device."""

import re

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils import layers
from kerasutils.export.portable import Export
from tests.export.runtimes import every_format, quick_on, skip_without_runtime
from tests.helpers import BACKEND, Fn, assert_close, randn

X = np.abs(randn(2, 3)) + 1


def by_sign(true, false, *parts):
    return Fn(lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: true(x), lambda: false(x)), *parts)


@pytest.mark.parametrize("format", ["onnx"])
def test_a_branchs_work_lies_inside_an_if(export):
    import onnx

    dense = L.Dense(3)
    report = export(by_sign(dense, ops.negative, dense), X).report
    kinds = {node.op_type for node in onnx.load(report.path).graph.node}
    assert "If" in kinds
    assert kinds.isdisjoint(["MatMul", "Gemm"])
    assert not report.evaluates_both_branches


@quick_on("tensorflow")
@every_format
def test_the_untaken_branch_cannot_fail(export):
    table = L.Embedding(4, 1)
    model = Fn(
        lambda ids: ku.smart_cond(
            ops.max(ids) < 4, lambda: table(ids)[..., 0], lambda: ops.cast(ids, "float32")
        ),
        table,
    )
    ids = np.int32([[1, 2], [3, 0]])
    serve = export(model, ids, more_examples=[ids + 9])
    assert_close(serve(ids + 100), (ids + 100).astype("float32"))


@quick_on("tensorflow", "torch")
@pytest.mark.parametrize("example", [5, pytest.param(9, marks=pytest.mark.slow)])
@every_format
def test_a_size_guard_protects_its_branch(export, example, format, request):
    if format == "litert":
        reason = "LiteRT prepares both branches of an `If` for the real sizes"
        request.applymarker(pytest.mark.xfail(raises=(ValueError, UserWarning), reason=reason))
    inputs, pool = keras.Input((None, 3)), L.GlobalAveragePooling1D
    guard = layers.Cond(keras.Sequential([L.Conv1D(3, 7), pool()]), pool())
    model = keras.Model(inputs, guard(inputs, pred=ku.dim_size(inputs, 1) >= 7))
    serve = export(model, randn(2, example, 3))
    for length in (2, 6, 7, 30):
        assert_close(serve(randn(3, length, 3)), model(randn(3, length, 3)), 1e-4)


@quick_on("tensorflow", "torch")
@pytest.mark.parametrize("through_a_view", [False, True])
def test_an_in_place_op_stays_in_its_branch(export, through_a_view):
    def call(x):
        def up(h):
            part = h[:, :1] if through_a_view else h
            part += 10.0
            return part[:, :1]

        h = x * 1.0
        return ku.smart_cond(ops.sum(x) > 0, lambda: up(h), lambda: h[:, :1] * 1) + h

    model = Fn(call)
    serve = export(model, X)
    for x in (X, -X):
        assert_close(serve(x), model(x))


@pytest.mark.backends("jax", "torch", reason="tf2onnx has no writer that selects")
def test_a_file_that_has_lost_its_branches_says_which_and_why(tmp_path, monkeypatch):
    from kerasutils.backends import backend

    skip_without_runtime("onnx")

    def refuse(job):
        raise NotImplementedError("no `If` today")

    writers = [
        w._replace(write=refuse) if w.keeps_branches else w for w in backend.part(Export).onnx
    ]
    monkeypatch.setattr(backend.part(Export), "onnx", writers)
    model, options = by_sign(ops.sin, ops.cos), {"format": "onnx", "dynamic_axes": {0: None}}
    with pytest.warns(
        UserWarning, match=r"`true_fn` of the layer .*artifacts.py:\d+.*no `If` today"
    ):
        report = ku.export_model(model, tmp_path / "m.onnx", X, **options)
    assert report.evaluates_both_branches
    assert "evaluates both branches" in str(report)


@quick_on("tensorflow")
@pytest.mark.parametrize("format", ["onnx"])
@pytest.mark.parametrize(
    ("arrange", "names"),
    [
        (lambda a, b, x: {"score": a, "label": b}, ["label", "score"]),
        (lambda a, b, x: [b, a], ["second", "first"]),
        (lambda a, b, x: {"x": x, "twice": [a, a]}, ["twice_0", "twice_1", "x_2"]),
    ],
)
def test_onnx_outputs_carry_the_models_names(export, arrange, names):
    import onnxruntime

    x = keras.Input((3,), name="x")
    model = keras.Model(x, arrange(L.Dense(1, name="first")(x), L.Dense(2, name="second")(x), x))
    session = onnxruntime.InferenceSession(export(model, X).report.path)
    assert [port.name for port in session.get_outputs()] == names
    assert_close(session.run(names, {"x": X}), keras.tree.flatten(model(X)))


@quick_on("tensorflow")
@every_format
def test_numpys_default_integers_export(export):
    model, ids = keras.Sequential([L.Embedding(5, 2)]), np.array([[1, 2], [3, 4]])
    assert_close(export(model, ids)(ids[::-1].copy()), model(ids[::-1].copy()))


@quick_on("tensorflow")
@every_format
def test_cropping_to_a_longer_reference_fails_when_served(export):
    x, reference = keras.Input((None, 3)), keras.Input((None,))
    model = keras.Model([x, reference], ku.crop_like(x, 1, reference))
    serve = export(model, [randn(2, 40, 3), randn(2, 4)])
    assert_close(serve([randn(1, 6, 3), randn(1, 2)]), randn(1, 6, 3)[:, :2])
    with pytest.raises(Exception, match=r"(?i)shape|crop|bounds|range|size"):
        serve([randn(1, 3, 3), randn(1, 5)])


@pytest.mark.backends("tensorflow")
def test_litert_names_the_op_that_it_lacks(tf, tmp_path):
    skip_without_runtime("litert")
    with pytest.raises(ValueError, match="no built-in op for BesselI0e"):
        ku.export_model(Fn(tf.math.bessel_i0e), tmp_path / "m.tflite", X, format="litert")


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("format", ["onnx"])
def test_an_op_that_fails_after_tracing_is_laid_to_its_layer(tf, export):
    with pytest.raises(ValueError, match="`BesselI0e` of the layer `odd`"):
        export(keras.Sequential([L.Dense(2), Fn(tf.math.bessel_i0e, name="odd")]), X)


@pytest.mark.backends("jax")
@pytest.mark.parametrize("format", ["litert"])
def test_litert_from_jax_keeps_a_branch_and_the_batch_size(export):
    dense = L.Dense(3)
    model = by_sign(dense, ops.negative, dense)
    serve = export(model, X)
    for x in (randn(50, 3) + 1, randn(1, 3) - 5):
        assert_close(serve(x), model(x))


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.parametrize("format", ["tf_saved_model"])
def test_a_saved_model_is_traced_without_cudnn_and_for_both_platforms(export):
    class LikeCudnn(L.GRU):
        def inner_loop(self, sequences, *args, **kwargs):
            assert not (self.use_cudnn and is_exporting[0] and type(sequences.shape[0]) is not int)
            return super().inner_loop(sequences, *args, **kwargs)

    is_exporting, gru = [False], LikeCudnn(2)
    model = keras.Sequential([keras.Input((2, 3)), gru])
    is_exporting[0] = True
    graph = (export(model, randn(2, 2, 3)).report.path / "saved_model.pb").read_bytes()
    assert gru.use_cudnn == "auto"
    assert BACKEND != "jax" or (b"CUDA" in graph and b"CPU" in graph)


@pytest.mark.gpu
def test_an_artifact_made_on_a_gpu_serves_on_the_cpu(export):
    inputs, x = keras.Input((4, 3)), randn(3, 4, 3)
    model = keras.Model(inputs, layers.Cond(L.Dense(3))(L.GRU(3)(inputs), pred=ops.sum(inputs) > 0))
    assert_close(export(model, x)(x), model(x), 1e-2)


@quick_on("tensorflow")
@pytest.mark.parametrize("format", ["onnx"])
def test_strides_and_padding_follow_each_other_over_a_dynamic_size(export):
    strided = [L.Conv1D(3, 3, 2, "same"), L.ZeroPadding1D((1, 2)), L.Conv1D(3, 3, 2, "same")]
    model = keras.Sequential([keras.Input((None, 3)), *strided])
    serve = export(model, randn(1, 9, 3))
    assert_close(serve(randn(2, 42, 3)), model(randn(2, 42, 3)), 1e-4)


@quick_on("tensorflow")
@pytest.mark.parametrize("format", ["openvino"])
def test_openvino_is_told_to_lower_the_precision_of_no_op(export, tmp_path):
    import openvino

    def half_precision_weights(path):
        openvino.save_model(openvino.Core().read_model(path), tmp_path / "half.xml", True)
        return (tmp_path / "half.xml").read_text().count('element_type="f16"')

    dense = L.Dense(3, kernel_initializer="ones")
    path = export(
        keras.Sequential([L.Dense(3), by_sign(dense, ops.negative, dense)]), X
    ).report.path
    ops_of = openvino.Core().read_model(path).get_ops()
    assert all(any("recis" in key for key in op.get_rt_info()) for op in ops_of)
    # The same mark keeps OpenVINO from compressing a weight, which shows on any processor.
    assert half_precision_weights(path) == 0
    path.write_text(re.sub(r'<attribute name="precise"[^>]*>', "", path.read_text()))
    assert half_precision_weights(path) > 0
