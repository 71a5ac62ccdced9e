"""Run-time checks in exported files raise, or give NaN where the runtime cannot raise."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.export.runtimes import open_artifact, skip_without_runtime
from tests.helpers import BACKEND, Fn, assert_close, randn

NATIVE = "torch" if BACKEND == "torch" else "tf_saved_model"
SUFFIXES = {"onnx": ".onnx", "torch": ".pt2", "tf_saved_model": "", "openvino": ".xml"}
FORMATS = ["onnx", NATIVE, pytest.param("openvino", marks=pytest.mark.slow_on("jax", "torch"))]


def checked(pair):
    x, y = pair
    ku.assert_shapes([(x, "batch length 2"), (y, "batch length 2")])
    total = ops.sum(x, 1) + ops.sum(y, 1)

    def guarded():
        return ku.error_if(total, total > 1000, "a total is too large")

    return ku.smart_cond(ops.min(total) > -1000, guarded, lambda: total)


@pytest.mark.parametrize("format", FORMATS)
def test_values_and_sizes_are_checked_in_the_file(format, tmp_path):
    skip_without_runtime(format)
    inputs = [keras.Input((None, 2)), keras.Input((None, 2))]
    model, path = keras.Model(inputs, Fn(checked)(inputs)), tmp_path / f"m{SUFFIXES[format]}"
    axes = [{1: "length"}, {1: "length"}]
    ku.export_model(model, path, [randn(2, 3, 2)] * 2, format=format, dynamic_axes=axes)
    served, x = ku.load_export(path), randn(3, 7, 2)
    assert_close(served(x, x), 2 * x.sum(1), 1e-4)
    x[0, 0] = 5000, -5000
    assert_close(served(x, x), 2 * x.sum(1), 1e-4)  # The branch with the check is not taken.
    if (BACKEND, format) == ("jax", "tf_saved_model"):
        assert np.isnan(served(np.abs(x), np.abs(x))).all()
    else:
        with pytest.raises(Exception, match="total is too large"):
            served(np.abs(x), np.abs(x))
    try:
        uneven = served(x, x[:, :4])
    except Exception:  # Each runtime has its own words for inputs that do not fit each other.
        return
    assert format == "openvino"
    assert np.isnan(uneven).all()


def positive_model():
    inputs = keras.Input((2,))
    return keras.Model(inputs, ku.error_if(inputs, inputs < -50, "a value is negative"))


def test_an_onnx_check_fails_on_sizes_which_every_provider_compares_on_the_host(tmp_path):
    skip_without_runtime("onnx")
    ku.export_model(positive_model(), tmp_path / "m.onnx", randn(3, 2), format="onnx")
    nodes = pytest.importorskip("onnx").load(tmp_path / "m.onnx").graph.node
    assert [node.op_type for node in nodes if "is negative" in node.name] == ["Add"]


@pytest.mark.backends("torch")
def test_a_torch_program_asserts_on_the_host_wherever_it_is_moved(torch, tmp_path):
    from torch.export.passes import move_to_device_pass

    ku.export_model(positive_model(), tmp_path / "m.pt2", randn(3, 2), format="torch")
    program = move_to_device_pass(torch.export.load(tmp_path / "m.pt2"), "meta")
    (assertion,) = (node for node in program.graph.nodes if "a value is negative" in node.args)
    source = assertion.args[0]
    assert source.target(1, **source.kwargs).device.type == "cpu"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Keras's calls of the converters.
@pytest.mark.parametrize("format", ["onnx", NATIVE])
def test_keras_own_export_keeps_a_check_whose_result_is_unused(format, tmp_path):
    def unused(x):
        ku.error_if(x, x < -50, "a value is negative")
        return 2 * x

    model, x = keras.Sequential([keras.Input((2,)), Fn(unused)]), np.ones((1, 2), "float32")
    model(x)
    model.export(path := str(tmp_path / f"m{SUFFIXES[format]}"), format, verbose=False)
    assert "call" not in vars(model)
    names = [pytest.importorskip("onnx").load(path).graph.input[0].name] if format == "onnx" else []
    run = open_artifact(path, format, names)
    assert_close(run(x), 2 * x)
    if format == "onnx" or BACKEND == "jax":
        assert np.isnan(run(-99 * x)).all()
    else:
        with pytest.raises(Exception, match="a value is negative"):
            run(-99 * x)
