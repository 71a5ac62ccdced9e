"""Keras's own image models, exported with a dynamic height and width."""

import itertools

import keras
import numpy as np
import pytest

from tests.helpers import randn, to_numpy


def first_untried(least, tried):
    return next(size for size in itertools.count(least) if size not in tried)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx"])
@pytest.mark.parametrize(
    "name", ["MobileNetV2", "MobileNetV3Small", "ResNet50", "EfficientNetB0", "ConvNeXtTiny"]
)
def test_it_is_right_at_sizes_that_the_check_did_not_try(export, name):
    model = getattr(keras.applications, name)(
        weights=None, include_top=False, input_shape=(None, None, 3)
    )
    serve = export(model, randn(1, 65, 65, 3) * 50 + 128)
    tried = list(serve.report.sizes.values())[1:]
    for least in ((64, 64), (97, 150), (112, 47)):
        height, width = map(first_untried, least, tried)
        x = randn(2, height, width, 3, seed=1) * 50 + 128
        expected = to_numpy(model(x))
        assert np.abs(serve(x) - expected).max() < 1e-3 * np.abs(expected).max()
