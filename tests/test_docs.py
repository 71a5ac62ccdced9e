"""The Python in the manual and in the notebooks runs."""

import re
import runpy

import pytest

from tests.helpers import BACKEND, PYTHONPATH, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# Every page and notebook runs on any backend. The quick set runs each page on one: torch, which is
# the fastest, unless it is named here. A notebook starts a process, so only one of them is quick.
QUICK_ON = {
    "generating": None,
    "README": "tensorflow",
    "constants": "tensorflow",
    "exporting": "tensorflow",
    "shapes": "tensorflow",
    "tf-data": "jax",
    "conditionals": "jax",
    "loops": "jax",
    "autograph": "jax",
    "3_checking_a_layer": "tensorflow",
}
NEEDS = {
    "onnx": "onnxruntime",
    "openvino": "openvino",
    "import tensorflow": "tensorflow",
}


def is_for_this_backend(block):
    """A block may open with a comment such as "# On TensorFlow or JAX."."""
    return not block.startswith("# On ") or BACKEND in block.partition("\n")[0].lower()


def each_of(paths, usual):
    def marks(path):
        return [] if QUICK_ON.get(path.stem, usual) == BACKEND else [pytest.mark.slow]

    return [pytest.param(path, marks=marks(path), id=path.name) for path in paths]


@pytest.mark.parametrize(
    "page", each_of((p for p in PAGES if "```python" in p.read_text()), "torch")
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    code = "\n".join(filter(is_for_this_backend, blocks))
    for word, module in NEEDS.items():
        if word in code:
            pytest.importorskip(module)
    if BACKEND == "jax" and ("onnx" in code or '"export"' in code):
        pytest.importorskip("jax2onnx")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code)  # `autograph` reads the source.
    runpy.run_path(str(tmp_path / "page.py"), run_name=__name__ + "_page")


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    targets = {
        page: {
            (page.parent / link).resolve()
            for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
        }
        for page in PAGES
    }
    assert [path for paths in targets.values() for path in paths if not path.exists()] == []
    assert set(PAGES[1:]) <= targets[PAGES[0]]


@pytest.mark.parametrize("path", each_of(NOTEBOOKS, None))
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("KERAS_BACKEND", BACKEND)
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
