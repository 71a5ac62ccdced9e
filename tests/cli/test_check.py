import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time

import keras
import numpy as np
import pytest

from kerasutils.cli import main
from tests.helpers import BACKEND, PYTHONPATH

SOURCE = """
import os
import time

import keras


class Scale(keras.Layer):
    def __init__(self, factor, fault=None, **kwargs):
        super().__init__(**kwargs)
        self.factor, self.fault = factor, fault

    def call(self, x):
        print("noise on stdout")
        if self.fault == "backend" and keras.backend.backend() == "torch":
            x = -x
        if self.fault == "crash" and self.compute_dtype == "bfloat16":
            os._exit(3)
        return x * self.factor

    def get_config(self):
        if self.fault == "hang":
            time.sleep(600)
        return {**super().get_config(), "factor": self.factor, "fault": self.fault}
"""


@pytest.fixture
def check(tmp_path, capsys):
    (tmp_path / "scale.py").write_text(SOURCE)

    def run(*options, layer=f"{tmp_path / 'scale.py'}:Scale"):
        status = main(["check", layer, "--shape", "4,3", *options])
        printed = capsys.readouterr()
        rows = [re.findall(r"\w+", line) for line in printed.out.splitlines() if "│" in line]
        return status, {name: cells for name, *cells in rows}, printed.out + printed.err

    return run


# The command starts its own processes, so each test needs to run under only one backend.
# JAX starts soonest.
@pytest.mark.slow
@pytest.mark.backends("tensorflow")
@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["jax", "torch"])), reason="needs all")
def test_one_table_for_all_backends_with_the_check_between_them(check):
    status, table, printed = check("--arg", "factor=2", "--arg", "fault=backend")
    assert status == 1
    assert table.pop("cross_backend") == ["failed"] * 3
    assert table["saving"] == ["passed"] * 3
    assert not any("failed" in cells for cells in table.values())
    assert "The model saved on torch answers differently" in printed


@pytest.mark.backends("torch")
@pytest.mark.slow
def test_a_correct_layer_exits_with_0(check):
    status, table, _ = check("--arg", "units=2", "--backend", BACKEND, layer="keras.layers:Dense")
    assert (status, table["gradients"], table["cross_backend"]) == (0, ["passed"], ["skipped"])


@pytest.mark.backends("jax")
def test_a_crash_is_reported_and_the_other_checks_still_run(check):
    status, table, printed = check(
        "--arg",
        "factor=2",
        "--arg",
        "fault=crash",
        "--backend",
        BACKEND,
        "--check",
        "mixed_precision",
        "--check",
        "masks",
    )
    assert (status, table["mixed_precision"], table["masks"]) == (1, ["failed"], ["skipped"])
    assert "crashed with exit status 3" in printed


@pytest.mark.slow
@pytest.mark.backends("torch")
def test_a_hang_is_reported(check):
    options = ["--arg", "factor=2", "--arg", "fault=hang", "--timeout", "8", "--backend", BACKEND]
    status, table, printed = check(*options)
    assert (status, table["outputs"], table["config"]) == (1, ["passed"], ["failed"])
    assert "hung: no answer in 8 s" in printed


@pytest.mark.backends("jax")
def test_a_layer_that_cannot_be_made_is_a_wrong_call(check):
    status, table, printed = check("--backend", BACKEND)
    assert (status, table, "'factor'" in printed) == (2, {}, True)


@pytest.mark.parametrize(
    "argv",
    [
        ["Dense", "--shape", "4"],
        ["keras.layers:Dense"],
        ["model.keras"],
        ["missing.keras", "--example", "missing.npy"],
        ["cases", "--skip", "nothing"],
        ["keras.layers:Dense", "--shape", "4,x"],
        ["keras.layers:Dense", "--shape", "99999,99999"],
        ["keras.layers:Dense", "--shape", "4", "--arg", "units"],
    ],
)
def test_a_malformed_call_exits_with_2(argv):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *argv])


CASES = """
import keras
import numpy as np
from scale import Scale

X = np.ones((4, 3))
CASES = [(lambda: Scale(2), X), (Scale, X), (lambda: Scale(1e999), X)]
"""


@pytest.mark.backends("jax")
def test_a_list_of_cases_as_json_with_the_layers_that_have_none(tmp_path, capsys):
    (tmp_path / "scale.py").write_text(
        SOURCE + "class Forgotten(Scale): pass\nclass _Own(Scale): pass"
    )
    (tmp_path / "cases.py").write_text(CASES)
    options = [
        "--backend",
        BACKEND,
        "--json",
        "--check",
        "outputs",
        "--check",
        "config",
        "--skip",
        "config",
    ]
    assert main(["check", str(tmp_path / "cases.py"), *options]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [(r["layer"], r["check"], r["status"]) for r in found["results"]] == [
        ("Scale", "outputs", "passed"),
        ("Scale", "config", "skipped"),
        ("Scale (2)", "outputs", "failed"),
        ("Scale (3)", "outputs", "failed"),
        ("Scale (3)", "config", "skipped"),
    ]
    assert (found["ok"], found["without_case"]) == (False, ["scale.Forgotten"])


@pytest.mark.backends("jax")
def test_an_infinite_argument_reaches_the_layer(check):
    status, _, printed = check("--arg", "factor=1e999", "--backend", BACKEND, "--check", "outputs")
    assert (status, "NaN or infinity" in printed) == (1, True)


@pytest.mark.backends("jax")
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_a_saved_model_names_the_first_layer_where_backends_disagree(tmp_path, capsys):
    (tmp_path / "scale.py").write_text(SOURCE)
    exec(SOURCE, names := {"__name__": "scale"})
    scales = [
        names["Scale"](2, fault, name=name) for name, fault in (("fine", None), ("odd", "backend"))
    ]
    keras.Sequential([keras.Input((3,)), *scales, keras.layers.Dense(2)]).save(tmp_path / "m.keras")
    np.savez(tmp_path / "x.npz", np.ones((4, 3)))
    files = [
        tmp_path / "m.keras",
        "--example",
        tmp_path / "x.npz",
        "--import",
        tmp_path / "scale.py",
    ]
    options = ["--backend", "jax", "--backend", "torch", "--check", "cross_backend"]
    assert main(["check", *map(str, files), *options]) == 1
    assert "The first layer that differs is `odd`" in capsys.readouterr().out


@pytest.mark.backends("jax")
@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_ending_the_command_ends_its_workers_and_removes_their_folders(tmp_path, number):
    note, temporary = tmp_path / "worker", tmp_path / "temporary"
    temporary.mkdir()
    source = f"import os, time; print(os.getpid(), file=open({str(note)!r}, 'w'), flush=True)"
    (tmp_path / "slow.py").write_text(f"{source}; time.sleep(600)")
    command = [
        sys.executable,
        "-m",
        "kerasutils",
        "check",
        tmp_path / "slow.py",
        "--backend",
        BACKEND,
    ]
    environment = os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": PYTHONPATH}

    def wait_until(is_done):
        deadline = time.monotonic() + 120
        while not is_done():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def has_ended():
        state = subprocess.run(
            ["ps", "-o", "stat=", "-p", note.read_text().strip()], capture_output=True, check=False
        )
        return not state.stdout.strip() or state.stdout.startswith(b"Z")

    with subprocess.Popen(command, env=environment) as process:
        wait_until(lambda: note.exists() and note.read_text())
        process.send_signal(number)
    wait_until(has_ended)
    assert not list(temporary.glob("kerasutils-*"))
