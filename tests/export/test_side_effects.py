"""An export leaves nothing behind, sends nothing out, and does not mind other threads."""

import concurrent.futures
import io
import itertools
import os
import sys
import types

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._compat import upstream
from kerasutils.export.portable import Export
from tests.export.runtimes import NATIVE, SUFFIXES, only_onnx, quick_on, skip_without_runtime
from tests.helpers import ROOT, Fn, assert_close, randn, run_python

SWITCHES = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT")


@pytest.mark.slow_on("jax", "torch")
def test_the_process_is_as_it_was_after_an_export_and_after_a_failure(tmp_path):
    skip_without_runtime("onnx")
    done = run_python(ROOT / "tests/export/process_state.py", tmp_path, "onnx", NATIVE)
    assert (done.returncode, done.stdout.strip()) == (0, "[]"), done.stderr[-2000:]


@pytest.mark.parametrize("chosen", [None, "0"])
@pytest.mark.parametrize("extra", ["onnx", "openvino"])
def test_usage_data_is_off_before_an_import_unless_the_user_chose(monkeypatch, extra, chosen):
    # On copies, and with no real import, so that no runtime ever sees the switches off.
    monkeypatch.setattr(os, "environ", dict.fromkeys(SWITCHES, chosen) if chosen else {})
    monkeypatch.setattr(upstream.importlib, "import_module", lambda name: dict(os.environ))
    seen = upstream.require("runtime", extra)
    monkeypatch.undo()
    assert seen == dict.fromkeys(SWITCHES, chosen or "1")


@pytest.mark.slow
@pytest.mark.parametrize(("format", "package"), [("onnx", "onnxruntime"), ("openvino", "openvino")])
def test_no_runtime_is_imported_before_that(tmp_path, format, package):
    skip_without_runtime(format)
    # The process ends as the import begins, so the runtime never starts.
    code = f"""
import os, sys
for switch in {SWITCHES}:
    os.environ.pop(switch, None)
def at_import(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] in ("onnxruntime", "openvino"):
        print(*map(os.environ.get, {SWITCHES}), flush=True)
        os._exit(0)
sys.addaudithook(at_import)
import keras, numpy as np, kerasutils as ku
ku.export_model(keras.layers.Dense(1), {str(tmp_path / "m")!r}, np.ones((2, 1)), format={format!r})
"""
    assert run_python("-c", code).stdout.strip() == "1 1"


@quick_on("tensorflow")
def test_eight_threads_each_get_their_own_export(tmp_path):
    skip_without_runtime("onnx")

    def served(number):
        format = ("onnx", NATIVE)[number % 2]
        model = Fn(lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: x * number, lambda: x))
        path, x = tmp_path / f"{number}{SUFFIXES[format]}", np.ones((1, 1), "float32")
        ku.export_model(model, path, x, format=format, dynamic_axes={0: None})
        return ku.load_export(path)(x).item()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(served, range(8))) == list(range(8))


@quick_on("tensorflow")
@only_onnx
@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_on_a_terminal_only(export, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    export(L.Rescaling(2), randn(2, 3))
    shown = [step in screen.getvalue() for step in ("Exporting: converting", "checking the file")]
    assert shown == [is_terminal] * 2


@quick_on("tensorflow")
@only_onnx
def test_external_weights_move_with_their_file_and_go_with_it(export, monkeypatch, tmp_path):
    import onnx

    from kerasutils.backends import backend

    writer = backend.part(Export).onnx[0]

    def write_with_external_data(job):
        tests = writer.write(job)
        location = f"{job.path.name}.data"
        onnx.save(onnx.load(job.path), job.path, save_as_external_data=True, location=location)
        return tests

    model, x = keras.Sequential([keras.Input((40,)), L.Dense(40)]), randn(2, 40)
    with monkeypatch.context() as patch:
        writers = [writer._replace(write=write_with_external_data)]
        patch.setattr(backend.part(Export), "onnx", writers)
        for _ in range(2):
            model.set_weights([weight * 2 for weight in model.get_weights()])
            assert_close(export(model, x)(x), model(x), 1e-4)
            assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"]
    export(model, x)
    assert os.listdir(tmp_path) == ["model.onnx"]
    (tmp_path / "model.onnx.data").write_text("another model's")
    export(model, x)
    assert (tmp_path / "model.onnx.data").exists()


@only_onnx
@quick_on("jax")
def test_what_a_layer_keeps_on_itself_is_left_as_it_was(export):
    class Keeping(keras.Layer):
        def call(self, x):
            self.scores = x * 2
            self.history.append(self.scores)
            self.totals.calls += 1
            return self.scores + 1

    layer = Keeping()
    layer.history, layer.totals = [], types.SimpleNamespace(calls=0)
    layer(randn(1, 3))
    before = layer.scores
    export(layer, randn(2, 3))
    assert layer.scores is before
    assert len(layer.history) == layer.totals.calls
    assert layer.history[-1] is before


class Warming(keras.Layer):
    calls = 0

    def __init__(self, is_warm):
        super().__init__(name="warming")
        self.is_warm, self.array, self.seen, self.ticks = (
            is_warm,
            np.zeros(1),
            [],
            itertools.count(),
        )
        self.build(None)

    def call(self, x):
        self.calls += 1
        self.array += 1
        self.seen.append(None)
        return x * 2 if self.is_warm(self) else x


@only_onnx
@pytest.mark.parametrize(
    ("name", "is_warm"),
    [
        ("calls", lambda own: own.calls > 10_000),
        ("calls", lambda own: own.calls % 10_000 == 9_999),
        ("array", lambda own: own.array[0] > 10_000),
        ("seen", lambda own: len(own.seen) > 10_000),
        ("ticks", lambda own: next(own.ticks) > 10_000),
    ],
)
def test_python_state_that_the_model_reads_is_refused(export, name, is_warm):
    with pytest.raises(ValueError, match=rf"reads and changes `warming\.{name}`"):
        export(layer := Warming(is_warm), randn(2, 3))
    assert (layer.calls, layer.array[0], layer.seen) == (0, 0, [])


@only_onnx
def test_a_first_call_that_differs_from_the_rest_is_refused(export):
    class First(keras.Layer):
        def call(self, x):
            is_first, self.is_first = self.is_first, False
            return x * 0 if is_first else x

    (layer := First()).is_first = True
    layer.build(None)
    with pytest.raises(ValueError, match="Call the model once before"):
        export(layer, randn(2, 3))


@only_onnx
@quick_on("torch")
def test_a_counter_for_a_log_and_a_table_that_is_filled_late_are_no_fault(export):
    class Logging(Warming):
        def call(self, x):
            self.table = ops.arange(9.0) if self.table is None else self.table
            return super().call(x) + self.table[: ops.shape(x)[1]]

    (layer := Logging(lambda own: own.calls % 1000 == 0 and print(own.calls / 2))).table = None
    export(layer, randn(2, 3), dynamic_axes={1: "n"}, sizes={"n": range(1, 10)})
    assert layer.table is None


@only_onnx
@pytest.mark.backends("tensorflow", "torch", reason="what JAX has read never changes")
def test_a_model_that_reads_its_own_later_write_is_refused(export):
    position = keras.Variable(0.0, trainable=False)

    def call(x):
        old = position.value
        position.assign_add(1)
        return x + old

    with pytest.raises(ValueError, match="sees each later `assign`"):
        export(Fn(call, position), randn(2, 3))
    assert float(position) == 0


@only_onnx
def test_an_onnx_file_from_elsewhere_is_not_overwritten(export, tmp_path):
    content = np.int32([8, 1, 2]).tobytes() + b"kerasutils.layers.Cond"
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match="no earlier export"):
        export(Fn(ops.sin), randn(2, 3))
    assert (tmp_path / "model.onnx").read_bytes() == content
