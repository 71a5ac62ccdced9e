"""The scripts that choose what is tested."""

import os
import re
import subprocess

import pytest

from tests.helpers import PYTHONPATH, ROOT, run_python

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


@pytest.mark.slow
def test_the_gpu_check_says_when_there_is_none():
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    run = run_python("scripts/gpu.py", "--backends", "torch", cwd=ROOT, **hidden)
    assert (run.returncode, run.stderr.splitlines()[-1]) == (
        1,
        "No GPU was found by the installed backends: torch.",
    )


def test_the_gpu_check_runs_each_stage_on_its_own_tests(tmp_path):
    files = {
        "pytest.ini": "[pytest]\nmarkers = gpu\n",
        "benchmarks.py": "print('measured')\n",
        "tests/test_a.py": "def test_a(): pass\n",
        "tests/test_b.py": "import pytest\n@pytest.mark.gpu\ndef test_b(): 1 / 0\n",
    }
    (tmp_path / "tests").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    options = ("--on-cpu", "--backends", "torch", "--shards", 2, 3)
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    paths = PYTHONPATH.split(os.pathsep)  # The checkout has benchmarks of its own.
    environment["PYTHONPATH"] = os.pathsep.join(x for x in paths if x != str(ROOT))
    run = run_python(ROOT / "scripts" / "gpu.py", *options, cwd=tmp_path, **environment)
    assert run.returncode == 1
    assert re.search(r"(?s)quick.*1 passed.*gpu.*1 failed.*benchmarks.*measured", run.stdout)


@pytest.mark.slow
def test_on_a_gpu_a_marked_test_gets_its_own_process(tmp_path):
    pretend = "\nku.is_gpu_available = lambda: True\n"
    (tmp_path / "conftest.py").write_text((ROOT / "conftest.py").read_text() + pretend)
    test = "@pytest.mark.own_process\ndef test_a(): os._exit(1)\ndef test_b(): pass\n"
    (tmp_path / "test_it.py").write_text(f"import os, pytest\n{test}")
    assert "1 failed, 1 passed" in run_python("-m", "pytest", "-q", cwd=tmp_path).stdout
