"""Keras's own image models, exported with a dynamic height and width."""

import keras
import numpy as np
import pytest

from tests.helpers import randn, to_numpy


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
    heights, widths = list(serve.report.sizes.values())[1:]
    for height, width in ((64, 64), (97, 150), (112, 47)):
        assert height not in heights
        assert width not in widths
        x = randn(2, height, width, 3, seed=1) * 50 + 128
        expected = to_numpy(model(x))
        assert np.abs(serve(x) - expected).max() < 1e-3 * np.abs(expected).max()
