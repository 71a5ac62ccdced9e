import re
import sys

import pytest

from kerasutils.cli import main
from tests.helpers import BACKEND


@pytest.mark.slow_on("jax", "torch")
def test_the_demo_learns_and_accounts_for_every_step(capsys):
    assert main(["demo", "--epochs", "10"]) == 0
    printed = capsys.readouterr().out
    assert f"Backend: {BACKEND}" in printed
    assert "WarmupGate(steps=20): ran 200, skipped 20 of 220 steps" in printed
    assert 80 < int(re.search(r"rate=0.5\): ran (\d+)", printed)[1]) < 140
    assert float(re.search(r"Test accuracy: ([\d.]+)%", printed)[1]) >= 95


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert main(["demo"]) == 1
    assert '".[demo]"' in capsys.readouterr().err


@pytest.mark.parametrize("argv", [[], ["demo", "--epochs", "0"]])
def test_a_wrong_call_exits_with_2(argv):
    with pytest.raises(SystemExit, match="2"):
        main(argv)


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.slow
def test_the_demo_passes_under_xla_with_a_short_last_batch(capsys):
    assert main(["demo", "--xla", "--epochs", "2"]) == 0
    printed = capsys.readouterr().out
    assert "Compiled with XLA: yes" in printed
    assert "ran 24, skipped 20 of 44 steps" in printed
