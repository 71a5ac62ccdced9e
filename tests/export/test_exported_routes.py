"""Routing exports at any batch size and length, and the artifact still skips the work."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from kerasutils import layers
from tests.export.runtimes import ALL_FORMATS, every_format_onnx_first
from tests.helpers import assert_close, randn


def mixture():
    experts = [L.Dense(3, "tanh") for _ in range(3)]
    return keras.Sequential([keras.Input((None, 3)), L.Masking(), layers.MixtureOfExperts(experts)])


@pytest.mark.slow_on("jax", "torch")
@every_format_onnx_first
def test_a_mixture_serves_other_sizes_with_masked_tokens(export):
    model = mixture()
    serve = export(model, randn(2, 6, 3))
    assert not serve.report.evaluates_both_branches
    for x in (randn(1, 1, 3), randn(5, 300, 3), randn(2, 4, 3) * np.float32([[1], [0], [1], [0]])):
        assert_close(serve(x), model(x), 1e-4)


@pytest.mark.parametrize(
    "format", [pytest.param(x, marks=() if x == "onnx" else pytest.mark.slow) for x in ALL_FORMATS]
)
def test_examples_are_routed_at_any_length_and_a_branch_may_be_idle(export):
    inputs = keras.Input((None, 3))
    route = layers.Route([L.Conv1D(3, 3, padding="same"), None, L.Dense(3)])
    level = inputs[:, 0, 0]
    model = keras.Model(
        inputs, route(inputs, index=ops.cast(level > 0, "int32") + ops.cast(level > 0.5, "int32"))
    )
    serve = export(model, randn(8, 6, 3))
    for x in (randn(40, 9, 3), randn(3, 2, 3) + 9, randn(1, 30, 3) - 9):
        assert_close(serve(x), model(x), 1e-4)


@pytest.mark.slow_on("jax", "torch")
@pytest.mark.parametrize("format", ["onnx"])
def test_onnxruntime_gives_the_experts_few_more_rows_than_chose_them(export, tmp_path):
    import json

    import onnxruntime

    experts = [L.Dense(7, "tanh") for _ in range(8)]
    model = keras.Sequential([keras.Input((3,)), layers.MixtureOfExperts(experts, 1)])
    report = export(model, randn(200, 3)).report
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(report.path, options)
    session.run(None, {report.inputs[0]: randn(4000, 3)})
    events = json.loads((tmp_path / session.end_profiling()).read_text())
    tanhs = [event["args"] for event in events if event["args"].get("op_name") == "Tanh"]
    assert 4000 <= sum(event["output_type_shape"][0]["float"][0] for event in tanhs) < 5400
