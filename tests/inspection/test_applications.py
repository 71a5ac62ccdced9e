"""`inspect_run` on stock models, against a functional model that is cut at the same layers."""

import keras
import numpy as np
import pytest

import kerasutils as ku
from tests.helpers import assert_close, randn, to_numpy

pytestmark = pytest.mark.slow

APPLICATIONS = {
    "ConvNeXtTiny": 32,
    "DenseNet121": 32,
    "EfficientNetB0": 32,
    "EfficientNetV2B0": 32,
    "InceptionV3": 75,
    "MobileNetV2": 32,
    "MobileNetV3Small": 32,
    "NASNetMobile": 32,
    "ResNet50": 32,
    "Xception": 71,
}

TEXT = {"vocabulary_size": 20, "num_layers": 2, "hidden_dim": 8, "intermediate_dim": 16}
HEADS = {"num_query_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"num_experts": 4, "top_k": 2, "sliding_window": 4}
BACKBONES = {
    "Albert": {**TEXT, "num_heads": 2, "embedding_dim": 4},
    "Bert": {**TEXT, "num_heads": 2},
    "DebertaV3": {**TEXT, "num_heads": 2},
    "DistilBert": {**TEXT, "num_heads": 2},
    "FNet": TEXT,
    "GPT2": {**TEXT, "num_heads": 2},
    "Gemma": {**TEXT, **HEADS, "head_dim": 4},
    "Llama": {**TEXT, **HEADS},
    "Mixtral": {**TEXT, **HEADS, **EXPERTS},
    "T5": {**TEXT, "num_heads": 2},
}


def assert_agrees_with_a_cut_model(model, x):
    layers = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
    report = ku.inspect_run(model, x, keep=[f"{model.name}/{layer.name}" for layer in layers])
    calls = [call for call in report.calls if call.depth == 1]
    assert {call.name for call in calls} == {layer.name for layer in layers}
    assert report.first_nonfinite is None

    cut = keras.Model(model.input, {layer.name: layer.output for layer in layers})
    for name, expected in to_numpy(cut(x)).items():
        call = next(call for call in calls if call.name == name)
        if len(kept := report.outputs[call.path]) > 1:
            continue  # A shared layer's `output` may be that of any of its calls.
        for found, summary, y in zip(
            keras.tree.flatten(kept[0]), call.outputs, keras.tree.flatten(expected), strict=True
        ):
            scale = float(np.abs(y).max()) or 1
            assert_close(found / scale, y / scale, 1e-4)
            assert (summary.shape, summary.dtype) == (y.shape, y.dtype.name)
            numbers = y.min(), y.max(), y.mean(dtype=float)
            assert summary[2:5] == pytest.approx(numbers, abs=1e-4 * scale)
    assert len(report.to_text().splitlines()) < 90


@pytest.mark.parametrize("name", APPLICATIONS)
def test_an_application(name):
    shape = (APPLICATIONS[name], APPLICATIONS[name], 3)
    model = getattr(keras.applications, name)(weights=None, include_top=False, input_shape=shape)
    assert_agrees_with_a_cut_model(model, randn(2, *shape))


@pytest.mark.filterwarnings("ignore")  # keras-hub's own, about masks that its layers drop.
@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone(name):
    hub = pytest.importorskip("keras_hub")
    model = getattr(hub.models, f"{name}Backbone")(**BACKBONES[name])
    ids = np.int32([[3, 7, 2, 9, 0], [5, 1, 0, 0, 0]])
    x = {key: ids if "token" in key else np.int32(ids > 0) for key in model.input}
    assert_agrees_with_a_cut_model(model, x)
