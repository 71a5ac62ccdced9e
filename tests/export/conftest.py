import warnings

import pytest

import kerasutils as ku
from tests.export.runtimes import NATIVE, SUFFIXES, open_artifact, skip_without_runtime


@pytest.fixture(params=[NATIVE, "onnx"])
def format(request):
    skip_without_runtime(request.param)
    return request.param


@pytest.fixture
def export(format, tmp_path):
    """Exports a model, and serves it as its user would. The report is the server's `report`."""

    def export_and_load(model, example, **options):
        skip_without_runtime(format)
        path = tmp_path / f"model{SUFFIXES[format]}"
        with warnings.catch_warnings():
            if format == "openvino":  # It comes on processors with bfloat16, and has its own test.
                warnings.filterwarnings("ignore", "(?s).*precision that the runtime chooses")
            report = ku.export_model(model, path, example, format=format, **options)
        serve = open_artifact(path, format, report.inputs)
        serve.report = report
        return serve

    return export_and_load
