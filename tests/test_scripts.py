"""The scripts that choose what is tested."""

import subprocess

import pytest

from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.backends("torch", reason="the scripts load no backend")


def test_shards_run_every_test_and_resume_only_on_the_same_files(tmp_path):
    def run():
        options = ("--backends", "any", "--shards", 2, 3)
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        done = run_python(ROOT / "scripts" / "shards.py", *options, cwd=tmp_path, **environment)
        return done.returncode, done.stdout.count("(earlier)"), done.stdout.count("FAILED")

    files = {
        ".gitignore": ".cache\n__pycache__\nready\n",
        "pytest.ini": "[pytest]\nmarkers = slow\naddopts = -m 'not slow'\n",
        "tests/test_a.py": "def test_a(): pass\n",
        "tests/test_b.py": "import os, pytest\n@pytest.mark.slow\ndef test_b(): os.stat('ready')\n",
    }
    (tmp_path / "tests").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    assert run() == (1, 0, 1)
    (tmp_path / "ready").touch()
    assert run() == (0, 1, 0)
    (tmp_path / "tests" / "test_a.py").write_text("def test_a(): assert False\n")
    assert run() == (1, 0, 1)


def test_each_framework_has_a_floor_and_the_manual_lists_a_run_on_it():
    floors = dict(x.split("==") for x in run_python(ROOT / "scripts" / "floors.py").stdout.split())
    manual = (ROOT / "docs" / "testing.md").read_text()
    (row,) = (line for line in manual.splitlines() if line.startswith("| `oldest`"))
    found = [cell.strip() for cell in row.split("|")[3:7]]
    wanted = [floors[name] for name in ("keras", "tensorflow", "jax", "torch")]
    assert [x.removesuffix(".0") for x in found] == [x.removesuffix(".0") for x in wanted]
