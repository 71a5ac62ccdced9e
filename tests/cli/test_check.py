import importlib.util
import re

import pytest

from kerasutils.cli import main
from tests.helpers import BACKEND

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
def test_a_correct_layer_exits_with_0(check):
    status, table, _ = check("--arg", "units=2", "--backend", BACKEND, layer="keras.layers:Dense")
    assert (status, table["gradients"], table["cross_backend"]) == (0, ["passed"], ["skipped"])


@pytest.mark.backends("torch")
def test_a_crash_is_reported_and_the_other_checks_still_run(check):
    status, table, printed = check(
        "--arg", "factor=2", "--arg", "fault=crash", "--backend", BACKEND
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
        ["keras.layers:Dense", "--shape", "4,x"],
        ["keras.layers:Dense", "--shape", "99999,99999"],
        ["keras.layers:Dense", "--shape", "4", "--arg", "units"],
    ],
)
def test_a_malformed_call_exits_with_2(argv):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *argv])
