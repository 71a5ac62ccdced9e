"""Stacked weights export at any number of rows, and choose their experts as the model does."""

import keras
import numpy as np
import pytest

import kerasutils as ku
from tests.export.runtimes import ALL_FORMATS, NATIVE, skip_without_runtime
from tests.helpers import BACKEND, KERAS, Fn, assert_close, randn, to_tensors

OTHERS = [pytest.param(f, marks=pytest.mark.slow) for f in ALL_FORMATS if f not in (NATIVE, "onnx")]


@pytest.mark.slow_on("jax")
@pytest.mark.parametrize("format", [pytest.param(NATIVE, marks=pytest.mark.slow), "onnx", *OTHERS])
def test_stacked_experts_serve_other_sizes_with_masks_and_ties(export):
    layer = ku.layers.StackedExperts(6, 5)
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), layer])
    router = layer.router.numpy()
    router[0] = [0, 1, 1, 0, 1, 1]
    layer.router.assign(router)
    serve, tied = export(model, randn(2, 6, 3)), randn(2, 4, 3) * np.float32([1, 0, 0])
    tied[:, 1] = 0
    for x in (randn(1, 1, 3), randn(5, 300, 3), randn(1, 90, 3) + 9, tied):
        assert_close(serve(x), model(x), 1e-4)


@pytest.mark.slow_on("jax", "tensorflow")
@pytest.mark.parametrize("format", [pytest.param(NATIVE, marks=pytest.mark.slow), "onnx"])
def test_ragged_dot_takes_its_sizes_as_data_and_checks_them(export):
    weights = keras.Variable(randn(3, 4, 5))
    inputs = [keras.Input((4,)), keras.Input(batch_shape=(3,), dtype="int32")]
    model = keras.Model(
        inputs, Fn(lambda two: ku.ragged_dot(two[0], weights, two[1]), weights)(inputs)
    )
    serve = export(model, [randn(7, 4), np.int32([1, 0, 0])], dynamic_axes=[[0], {0: None}])
    for rows, sizes in ((300, [100, 1, 199]), (40, [0, 30, 0]), (1, [0, 0, 1]), (5, [0, 0, 0])):
        given = [randn(rows, 4), np.int32(sizes)]
        assert_close(serve(given), model(to_tensors(given)), 1e-4)
    try:
        served = serve([randn(3, 4), np.int32([2, 2, 0])])
    except Exception as error:
        served = error
    assert isinstance(served, Exception) or np.isnan(served).all()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx"])
def test_the_graph_does_not_grow_with_the_experts(export):
    import onnx

    def nodes(count):
        model = keras.Sequential([keras.Input((3,)), ku.layers.StackedExperts(count, 5)])
        return len(onnx.load(export(model, randn(9, 3)).report.path).graph.node)

    assert nodes(64) <= nodes(4) + 10


@pytest.mark.backends("jax")
def test_jaxs_own_export_takes_any_number_of_rows(jax):
    weights, sizes = randn(3, 4, 5), np.int32([2, 0, 30])
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), "float32")
    exported = jax.export.export(jax.jit(lambda x: ku.ragged_dot(x, weights, sizes)))(rows)
    x = randn(40, 4)
    expected = [x[:2] @ weights[0], x[2:32] @ weights[2], np.zeros((8, 5), "float32")]
    assert_close(exported.call(x), np.concatenate(expected))


@pytest.mark.backends("tensorflow", "torch", reason="jax2onnx sorts only a fixed length")
@pytest.mark.filterwarnings("ignore")  # Keras uses deprecated parts of both converters.
@pytest.mark.skipif(BACKEND == "torch" and KERAS < (3, 13), reason="it fixes every size")
def test_kerass_own_export_to_onnx(tmp_path):
    skip_without_runtime("onnx")
    model = keras.Sequential([keras.Input((None, 4)), ku.layers.StackedExperts(4, 6)])
    model(randn(2, 3, 4))
    model.export(tmp_path / "m.onnx", format="onnx", verbose=False)
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "m.onnx")
    x = randn(5, 9, 4)
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], model(x), 1e-4)
