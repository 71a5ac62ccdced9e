"""Serving from threads, files that are damaged or hold code, and what an export may overwrite."""

import concurrent.futures
import io
import json
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.export.runtimes import (
    ALL_FORMATS,
    RELEASED,
    formats,
    only_onnx,
    quick_on,
    skip_without_runtime,
)
from tests.helpers import ROOT, Fn, assert_close, randn

# Each is a Dense layer on (batch, length, 2), plus the number of calls so far.
FILES = {
    "model.onnx": "onnx",
    "model.xml": "openvino",
    "model.tflite": "litert",
    "model.pt2": "torch",
    "saved_model": "tf_saved_model",
    "saved_model_from_jax": "tf_saved_model",
}
on_torch, on_tensorflow = quick_on("torch"), quick_on("tensorflow")


@pytest.fixture(
    params=[pytest.param(x, marks=on_torch if "pt2" in x else on_tensorflow) for x in FILES]
)
def released(request):
    skip_without_runtime(FILES[request.param])
    return RELEASED / request.param


def answer_to(x, calls):
    return x @ np.arange(6, dtype="float32").reshape(2, 3) + 1 + calls


def test_a_released_file_opens_with_its_state(released):
    served, x = ku.load_export(released), randn(3, 5, 2)
    assert_close([served(x), served(x=x)], [{"y": answer_to(x, n)} for n in (1, 2)], 1e-5)


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 1), (6, 2)])
def test_input_of_another_shape_is_refused(released, shape):
    with pytest.raises(ValueError, match=r"`x` must have shape \(None, None, 2\)"):
        ku.load_export(released)(randn(*shape))


def test_threads_get_their_own_answers_and_lose_no_call(released):
    served = ku.load_export(released)

    def call_numbers(seed):
        x = randn(50 + seed, 20, 2, seed=seed)
        offsets = [served(x)["y"] - answer_to(x, 0) for _ in range(50)]
        assert all(np.ptp(offset) < 1e-2 for offset in offsets)
        return [round(offset.mean()) for offset in offsets]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        numbers = np.concatenate(list(pool.map(call_numbers, range(4))))
    assert sorted(numbers) == list(range(1, 201))


@pytest.mark.parametrize("share", [0.5, 0.99])
def test_a_cut_file_is_refused_in_words(released, tmp_path, share):
    copy = shutil.copytree(RELEASED, tmp_path / "copy") / released.name
    file = copy / "saved_model.pb" if copy.is_dir() else copy
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    with pytest.raises(ValueError, match="cut short or damaged"):
        ku.load_export(copy)


def zip_of(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"", "empty"),
        (zip_of("config.json", "model.weights.h5"), "a saved Keras model"),
        (zip_of("checkpoint/data.pkl"), "a checkpoint"),
        (zip_of("labels.txt"), "a zip archive of other files"),
        (pickle.dumps([1]), "a pickle"),
        (b'<?xml version="1.0"?><svg/>', "some other XML"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_foreign_file_is_named_and_is_not_overwritten(tmp_path, content, kind):
    (path := tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=f"It is {kind}"):
        ku.load_export(path)
    if content:
        with pytest.raises(ValueError, match="would overwrite"):
            ku.export_model(L.Dense(1), path, randn(2, 1), format="onnx")
        assert path.read_bytes() == content


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def with_pickled_inputs(members, mark):
    import torch

    torch.save((Touch(mark),), content := io.BytesIO())
    members["data/sample_inputs/model.pt"] = content.getvalue()


def with_a_pickled_weight(members, mark):
    index = json.loads(members[name := "data/constants/model_constants_config.json"])
    index["config"]["lifted_tensor_0"]["use_pickle"] = True
    members |= {name: json.dumps(index), "data/constants/tensor_0": pickle.dumps(Touch(mark))}


def with_a_library(members, mark):
    members["data/aotinductor/model/model.so"] = b""


def replacing(old, new):
    def change(members, mark):
        graph = members["models/model.json"].decode()
        assert old in graph
        members["models/model.json"] = graph.replace(old, new.replace("MARK", str(mark)))

    return change


CHANGES = {
    "inputs": with_pickled_inputs,
    "weight": with_a_pickled_weight,
    "library": with_a_library,
    "size": replacing("Integer(3)", "Integer(open('MARK', 'w').close() or 3)"),
    "guard": replacing('"guards_code": []', "\"guards_code\": [\"open('MARK', 'w')\"]"),
    "function": replacing("torch.ops.aten.matmul.default", "torch.save"),
    "argument": replacing('["inputs", ', "[\"inputs=open('MARK', 'w')\", "),
    "container": replacing("builtins.dict", "collections.defaultdict"),
}


def changed_program(folder, change):
    with zipfile.ZipFile(RELEASED / "model.pt2") as old:
        members = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
    change(members, folder / "mark")
    with zipfile.ZipFile(folder / "m.onnx", "w") as new:
        for name, content in members.items():
            new.writestr(f"model/{name}", content)
    return folder / "m.onnx"


@on_torch
@pytest.mark.parametrize("change", CHANGES)
def test_a_program_that_could_run_code_is_refused(tmp_path, change):
    skip_without_runtime("torch")
    with pytest.raises(ValueError, match="pass `safe_mode=False`"):
        ku.load_export(changed_program(tmp_path, CHANGES[change]))
    assert not (tmp_path / "mark").exists()


@on_torch
def test_a_trusted_program_may_run_code(tmp_path):
    skip_without_runtime("torch")
    ku.load_export(changed_program(tmp_path, CHANGES["size"]), safe_mode=False)
    assert (tmp_path / "mark").exists()


@pytest.mark.backends("tensorflow")
def test_a_saved_model_that_writes_a_file_is_refused_unless_it_is_trusted(tf, tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([None], name="x")])
    def serve(x):
        tf.cond(x[0] > 0, lambda: tf.io.write_file(str(tmp_path / "mark"), ""), tf.no_op)
        return x

    module = tf.Module()
    module.serve = serve
    tf.saved_model.save(module, str(tmp_path / "m"))
    with pytest.raises(ValueError, match=r"`WriteFile`.*pass `safe_mode=False`"):
        ku.load_export(tmp_path / "m")
    assert ku.load_export(tmp_path / "m", safe_mode=False)(np.float32([-1])) == -1


@on_tensorflow
@only_onnx
def test_axes_are_held_to_their_ties_and_their_declared_sizes(export):
    model, x = Fn(lambda pair: pair[0] + pair[1]), randn(2, 4)
    options = {"dynamic_axes": [{1: "n"}] * 2, "sizes": {"n": range(2, 9, 2)}}
    served = ku.load_export(export(model, [x, x], **options).report.path)
    assert_close(served(randn(3, 6), randn(3, 6)), 2 * randn(3, 6))
    with pytest.raises(ValueError, match=r"one size on axis 0 of .* and axis 0 .*\[2, 1\]"):
        served(x, x[:1])
    with pytest.raises(ValueError, match=r"one size in .*range\(2, 9, 2\)"):
        served(randn(2, 5), randn(2, 5))


@on_tensorflow
def test_openvinos_weights_replace_only_their_own_earlier_ones(tmp_path):
    skip_without_runtime("openvino")

    def export(name, scale):
        ku.export_model(L.Rescaling(scale), tmp_path / name, np.ones((1, 1)), format="openvino")

    for name, scale in (("m.v1", 2), ("m.v2", 3), ("m.v2", 4), ("m.xml", 5)):
        export(name, scale)
    assert [ku.load_export(tmp_path / name)([[1.0]]) for name in ("m.v1", "m.v2")] == [2, 4]
    for name in ("m", "other"):
        (tmp_path / f"{name}.bin").write_text("a checkpoint")
        with pytest.raises(ValueError, match=f"would overwrite .*{name}.bin"):
            export(f"{name}.xml", 6)
        assert (tmp_path / f"{name}.bin").read_text() == "a checkpoint"
    with pytest.raises(ValueError, match="does not hold the weights"):
        ku.load_export(tmp_path / "m.xml")


@formats(*ALL_FORMATS)
def test_a_file_holds_no_path_of_this_machine(export, tmp_path):
    dense = L.Dense(3)

    def call(x):
        return ku.smart_cond(ops.sum(x) > 0, lambda: dense(x), lambda: -x)

    export(Fn(call, dense), randn(1, 3), dynamic_axes={0: None})
    content = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    folders = (ROOT, tmp_path, sys.prefix, Path(keras.__file__).parent)
    assert not [folder for folder in folders if str(folder).encode() in content]
