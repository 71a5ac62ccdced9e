"""`compress` and `repeat_each` in an export, and the two models of their page in the manual."""

import re

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.export.runtimes import ALL_FORMATS, every_format_onnx_first, formats, quick_on
from tests.helpers import BACKEND, ROOT, Fn, assert_close, fails_loudly, randn
from tests.indexing.test_repeating import oracle, stretch, stretched


@every_format_onnx_first
@quick_on("tensorflow", "torch")
def test_any_batch_and_length_is_served(export):
    model = keras.Sequential([keras.Input((None, 2)), Fn(lambda x: stretch(x)[0])])
    serve = export(model, randn(2, 4, 2))
    for x in (randn(1, 7, 2, seed=2), randn(3, 1, 2)):
        assert_close(serve(x), stretched(x)[0])


@pytest.mark.slow
@formats(*ALL_FORMATS)
def test_too_many_items_fail_when_served(export):
    model = keras.Sequential([keras.Input((None,)), Fn(lambda x: ku.compress(x, x > 50, 2)[0])])
    serve = export(model, np.float32([[1, 60, 2], [70, 3, 4]]))
    x = np.float32([[0, 99, 0, 98, 0]])
    assert_close(serve(x), oracle(x, x > 50, 2)[0])
    assert fails_loudly(lambda: serve(x + 99), "")


@pytest.fixture(scope="module")
def manual():
    names = {}
    exec(
        "\n".join(
            re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/data-sizes.md").read_text())
        ),
        names,
    )
    return names


def suppressed(found, most):
    """Greedy suppression for one image, in plain Python."""
    kept = []
    for score, left, top, width, height in sorted(found.tolist(), reverse=True)[:most]:
        box = [left, top, left + width, top + height]

        def overlap(other, box=box, area=width * height):
            sides = np.maximum(np.minimum(box, other)[2:] - np.maximum(box, other)[:2], 0)
            return sides.prod() / (area + np.subtract(other[2:], other[:2]).prod() - sides.prod())

        if score > 0.5 and all(overlap(other) <= 0.5 for other in kept):
            kept.append(box)
    return np.float32(kept).reshape(-1, 4)


def trained(layer, length, shape):
    inputs = keras.Input((length, 3))
    outputs = layer(keras.layers.Dense(3)(inputs))
    floats = (y for y in outputs.values() if y.dtype == "float32")
    model = keras.Model(inputs, sum(ku.reduce(y * 1, "b ... -> b", "mean") for y in floats))
    model.compile("adam", lambda _, y: ops.mean((y - 0.5) ** 2), jit_compile=BACKEND != "torch")
    x = 3 * randn(*shape)
    before = model.get_weights()
    model.fit(x, x, batch_size=4, verbose=0)
    assert all(0 < abs(a - b).max() < 1 for a, b in zip(before, model.get_weights(), strict=True))
    return keras.Model(inputs, outputs)


@quick_on("torch")
def test_a_detector_trains_and_exports(manual, tmp_path):
    model = trained(head := manual["Detections"](), 9, (6, 9, 3))
    report = ku.export_model(model, tmp_path / "m.onnx", 3 * randn(2, 9, 3), format="onnx")
    x = 3 * randn(12, 9, 3, seed=1)
    served = ku.load_export(report.path)(x)
    found = ops.convert_to_numpy(ops.sigmoid(head.head(model.layers[1](x))))
    for boxes, valid, own in zip(served["boxes"], served["valid"], found, strict=True):
        assert_close(boxes[valid], suppressed(own, 4))
    assert len(set(served["valid"].sum(1))) > 1


@quick_on("tensorflow")
def test_a_length_regulator_trains_and_exports(manual, tmp_path):
    model = trained(manual["LengthRegulator"](), None, (6, 5, 3))
    report = ku.export_model(model, tmp_path / "m.onnx", randn(2, 5, 3), format="onnx")
    x = randn(3, 8, 3, seed=1)
    served = ku.load_export(report.path)(x)
    expected = oracle(ops.convert_to_numpy(model.layers[1](x)), served["durations"].round(), 24)
    assert_close((served["frames"], served["valid"]), expected)
