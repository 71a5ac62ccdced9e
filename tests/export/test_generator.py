"""A generation loop in plain Python, exported whole, with `transformers` as the judge."""

import inspect
import json

import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from benchmarks import gpt2
from benchmarks.generator import NEW_TOKENS, export, generate, pretrained
from tests.export.converting import operators
from tests.export.runtimes import quick_on, skip_without_runtime
from tests.helpers import ROOT, assert_close, to_numpy

PROMPTS = np.int32([[3, 1, 4], [1, 5, 9]])


@pytest.fixture(autouse=True)
def needs_onnx():
    skip_without_runtime("onnx")


def tiny(new_tokens, **sampling):
    model = gpt2.Generator(20, 8, 2, 1, new_tokens, **sampling)
    model(PROMPTS)
    rng = np.random.default_rng(0)
    for weight in (weight for weight in model.weights if weight.ndim == 2):
        weight.assign(rng.normal(0, 0.7, weight.shape).astype("float32"))
    return model


def logits_after(model, tokens):
    """Read a whole text at once, with no cache from an earlier step."""
    empty = ops.zeros((len(tokens), model.heads, tokens.shape[1], model.head_size))
    return to_numpy(model.decode(ops.array(tokens), [(empty, empty)], 0)[0])


@quick_on("tensorflow")
def test_a_tiny_generator_decodes_greedily_with_its_loop_and_weights_once(tmp_path):
    model = tiny(new_tokens=5)
    path = export(model, PROMPTS, tmp_path / "m.onnx", longest=7).path
    texts = np.random.default_rng(0).integers(19, size=(6, 7)).astype("int32")
    served = ku.load_export(path)(texts)
    for _ in range(5):
        chosen = np.where(
            texts[:, -1] == model.end, model.end, logits_after(model, texts).argmax(1)
        )
        texts = np.int32(np.c_[texts, chosen])
    assert_close(served, texts[:, 7:], 0)
    assert len(np.unique(served)) > 3

    kinds = operators(path)
    assert (kinds.count("Loop"), kinds.count("Softmax")) == (1, 2)  # The prompt's, and the loop's.
    for layer in (model.places, model.blocks[0].up):
        assert path.read_bytes().count(to_numpy(layer.weights[0]).tobytes()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{"top_k": 3}, {"top_p": 0.8}], ids=["top_k", "top_p"])
def test_each_sampled_token_has_its_chance(sampling, tmp_path):
    model, rows = tiny(new_tokens=2, **sampling), 20_000
    served = ku.load_export(export(model, PROMPTS, tmp_path / "m.onnx", longest=4).path)
    tokens, text = served(np.tile(PROMPTS[:1], (rows, 1))), PROMPTS[:1]
    for step in range(2):  # The second is drawn inside the loop.
        chances = np.exp(logits_after(model, text)[0].astype("float64"))
        order = np.argsort(-chances)
        count = (
            sampling.get("top_k")
            or np.searchsorted(chances[order].cumsum() / chances.sum(), 0.8) + 1
        )
        chances[order[count:]] = 0
        counts = np.bincount(tokens[:, step], minlength=20)
        assert_close(counts / len(tokens), chances / chances.sum(), 0.02)
        assert not counts[chances == 0].any()
        commonest = counts[: model.end].argmax()
        tokens, text = tokens[tokens[:, step] == commonest], np.int32(np.c_[text, [commonest]])


@pytest.mark.slow
def test_distilgpt2_gives_the_tokens_of_transformers(tmp_path):
    pytest.importorskip("transformers")
    source, prompts = pretrained()
    path = export(gpt2.from_hugging_face(source, NEW_TOKENS), prompts, tmp_path / "m.onnx").path
    assert path.stat().st_size < 1.02 * 4 * source.num_parameters()
    served = ku.load_export(path)
    for x in (prompts[:1], prompts, prompts[:3, :1]):
        assert_close(served(x), generate(source, x).astype("int32"), 0)


@quick_on("torch")
def test_the_notebook_holds_the_model_that_is_tested():
    cells = json.loads((ROOT / "notebooks/7_a_generator_in_one_file.ipynb").read_text())["cells"]
    code = "".join(line for cell in cells for line in cell["source"])
    for part in (gpt2.Block, gpt2.Generator, gpt2.from_hugging_face):
        assert inspect.getsource(part).strip() in code
