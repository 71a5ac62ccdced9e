"""Every op and stock layer of Keras, exported and then judged by its runtime alone."""

import re
from pathlib import Path

import pytest
from keras import ops

import kerasutils as ku
from tests.export.runtimes import ALL_FORMATS, skip_without_runtime
from tests.export.sweep import cases, judging
from tests.helpers import BACKEND, Fn

LIMITS = Path(__file__).parents[2] / "docs" / "export-limits.md"
# Refused, though Keras's own export is right. That page names them.
KNOWN_MISSES = {("torch", "logdet"), ("jax", "segment_prod"), ("jax", "image.map_coordinates")}


def test_every_op_and_layer_has_a_case():
    pytest.importorskip("tensorflow", reason="some stock layers need it on every backend")
    assert len(cases.OPS) > 250
    assert len(cases.LAYERS) > 100
    for name in [*cases.OPS, *cases.LAYERS]:
        assert cases.make(name).arguments, f"`{name}` is given no tensor."


@pytest.mark.slow
@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("name", cases.NAMES)
def test_a_file_is_right_or_refused(name, format, tmp_path):
    skip_without_runtime(format)
    verdict, detail = judging.judge(name, format, tmp_path)
    if verdict == judging.MISSED and (BACKEND, name) in KNOWN_MISSES:
        pytest.xfail(detail)
    assert verdict not in (judging.WRONG, judging.MISSED), detail
    if verdict == judging.REFUSED and format == "onnx":
        listed = LIMITS.read_text().partition("## What is refused")[2]
        assert re.split("[, ]", name)[0] in re.findall(r"`([\w.]+)`", listed), detail


@pytest.mark.slow
def test_the_sweep_finds_a_wrong_file_that_was_approved(tmp_path, monkeypatch):
    def export_another(model, path, example, **options):
        return export(Fn(clipped), path, example[0], format="onnx", dynamic_axes=[1])

    def clipped(x):
        return ops.clip(x, -1e6, 1e6)

    skip_without_runtime("onnx")
    export = ku.export_model
    monkeypatch.setattr(ku, "export_model", export_another)
    verdict, detail = judging.judge("copy", "onnx", tmp_path)
    assert (verdict, detail[:14]) == (judging.WRONG, "On huge inputs")
