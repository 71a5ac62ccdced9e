"""Opening any export as a function of NumPy arrays."""

import shutil
from collections import OrderedDict

import keras
import numpy as np
import pytest
from keras import layers as L

import kerasutils as ku
from kerasutils.export import formats
from tests.export.runtimes import every_format, only_onnx, quick_on, skip_without_runtime
from tests.helpers import Fn, assert_close, counter, randn, run_python

pytestmark = quick_on("tensorflow")


def two_ways(inputs):
    return {"sum": inputs["z"] + inputs["a"], "same": inputs["z"]}


@every_format
def test_it_takes_and_gives_the_models_structures_whatever_the_file_is_called(tmp_path, format):
    skip_without_runtime(format)
    x = {"z": randn(2, 3), "a": randn(2, 3, seed=1)}
    ku.export_model(Fn(two_ways), tmp_path / "some.thing", x, format=format)
    served = ku.load_export(str(tmp_path / "some.thing"))
    assert served.inputs == ("a", "z")
    for answer in (served(x), served(**x), served(x["a"], x["z"]), served(x["a"], z=x["z"])):
        assert_close(answer, two_ways(x))
    with pytest.raises(TypeError, match=r"the keys \['z', 'zz'\]"):
        served({"zz": x["a"], "z": x["z"]})


@only_onnx
def test_nested_inputs_are_taken_nested(export):
    x = {"pair": [randn(2, 3), randn(2, 3, seed=1)], "a b": randn(2, 3, seed=2)}
    model = Fn(lambda x: x["pair"][0] - x["pair"][1] * x["a b"])
    assert_close(ku.load_export(export(model, x).report.path)(x), model(x))


@only_onnx
def test_nested_outputs_come_back_nested(export):
    def nest(x):
        return [{"b": x + 1, "a": None}, (x * 2,), OrderedDict(z=x - 1, y=-x)]

    answer = ku.load_export(export(Fn(nest), randn(2, 3)).report.path)(randn(2, 3))
    expected = nest(randn(2, 3))
    assert_close(answer, [*expected[:2], dict(expected[2])])


@every_format
def test_a_file_without_our_metadata_opens_too(export, monkeypatch):
    monkeypatch.setattr(
        formats,
        "FORMATS",
        [f._replace(attach=lambda path, metadata: None) for f in formats.FORMATS],
    )
    served = ku.load_export(export(L.Rescaling(2), randn(2, 3)).report.path)
    assert_close(served(randn(5, 3)), randn(5, 3) * 2)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """An export that adds the number of calls so far to its integers."""
    skip_without_runtime("onnx")
    calls, path = counter(), tmp_path_factory.mktemp("export") / "m.onnx"
    model = Fn(lambda ids: ids + calls.assign_add(1), calls)
    return ku.export_model(model, path, np.int32([[1], [2]]), format="onnx").path


@pytest.mark.parametrize("read", [list, np.int64, np.float32, keras.ops.convert_to_tensor])
def test_input_as_people_hand_it_over(path, read):
    assert_close(ku.load_export(path)(read([[4], [5]])), np.int32([[5], [6]]))


@pytest.mark.parametrize(
    ("arrays", "named", "error", "message"),
    [
        ([], {}, TypeError, r"takes the inputs \['input_0'\]"),
        ([np.int32([[1]])] * 2, {}, TypeError, "2 by position"),
        ([], {"ids": [[1]]}, TypeError, r"\['ids'\] by name"),
        ([[["one"]]], {}, TypeError, "must be int32"),
        ([[[1.5]]], {}, ValueError, "cannot hold 1.5"),
        ([[[2**40]]], {}, ValueError, f"cannot hold {2**40}"),
        ([[1]], {}, ValueError, r"must have shape \(None, 1\)"),
    ],
)
def test_a_wrong_call_is_refused_and_leaves_the_state_alone(path, arrays, named, error, message):
    served = ku.load_export(path)
    with pytest.raises(error, match=message):
        served(*arrays, **named)
    assert served([[0]]) == 1


def test_a_state_can_be_put_aside_and_taken_up_again(path):
    served = ku.load_export(path)
    served([[0]])
    kept = served.state
    assert [served([[0]]), served([[0]])] == [2, 3]
    served.state = kept
    assert served([[0]]) == 2


def test_what_is_no_export_is_refused(tmp_path):
    skip_without_runtime("onnx")
    (tmp_path / "notes.txt").write_text("no model")
    with pytest.raises(ValueError, match="in no known format"):
        ku.load_export(tmp_path / "notes.txt")
    with pytest.raises(ValueError, match="holds no SavedModel"):
        ku.load_export(tmp_path)
    with pytest.raises(FileNotFoundError):
        ku.load_export(tmp_path / "missing.onnx")
    with pytest.raises(TypeError, match="must be a path"):
        ku.load_export(L.Dense(1))


def test_a_fresh_process_on_another_backend_needs_the_file_and_its_runtime_alone(path, tmp_path):
    pytest.importorskip("jax")
    code = f"""
import sys, kerasutils as ku
before = set(sys.modules)
served = ku.load_export({str(shutil.copy(path, tmp_path / "moved"))!r})
new = {{name.partition(".")[0] for name in set(sys.modules) - before}}
heavy = {{"onnx", "onnxruntime", "openvino", "tensorflow", "torch", "jax2onnx", "ai_edge_litert"}}
print(served([[0]]).item(), served([[0]]).item(), sorted(new & heavy))
"""
    done = run_python("-c", code, backend="numpy")
    assert done.stdout.strip() == "1 2 ['onnxruntime']", done.stderr
