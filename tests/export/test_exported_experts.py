"""Stacked weights export at any number of rows, and choose their experts as the model does."""

import keras
import numpy as np
import pytest

import kerasutils as ku
from tests.export.runtimes import ALL_FORMATS, NATIVE
from tests.helpers import Fn, assert_close, randn, to_tensors

OTHERS = [pytest.param(f, marks=pytest.mark.slow) for f in ALL_FORMATS if f not in (NATIVE, "onnx")]


@pytest.mark.parametrize("format", [NATIVE, "onnx", *OTHERS])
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
def test_ragged_dot_takes_its_sizes_as_data_and_checks_them(export):
    weights = keras.Variable(randn(3, 4, 5))
    inputs = [keras.Input((4,)), keras.Input(batch_shape=(3,), dtype="int32")]
    model = keras.Model(
        inputs, Fn(lambda two: ku.ragged_dot(two[0], weights, two[1]), weights)(inputs)
    )
    serve = export(model, [randn(7, 4), np.int32([1, 0, 0])], dynamic_axes=[[0], []])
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
