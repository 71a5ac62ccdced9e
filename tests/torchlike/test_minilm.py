"""all-MiniLM-L6-v2, ported from torch line for line, with its real weights and an early exit.

The model is by the sentence-transformers project, under the Apache 2.0 licence. It is downloaded
from the Hugging Face hub.
"""

import keras
import numpy as np
import pytest

import kerasutils as ku
from kerasutils import torchlike
from kerasutils.torchlike.nn import functional
from tests.export.runtimes import NATIVE, SUFFIXES, open_artifact
from tests.helpers import assert_close

pytestmark = pytest.mark.slow

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    ["A cat sleeps.", "The committee will publish its report on the harbour next spring."],
    ["Rain.", "Two dogs run across a field.", "Prices rose by a tenth."],
    ["the " * 40],
]


def forward_pass(torch, F, shape):
    """Give the parts of the model, written once for torch and for torchlike."""

    def dense(w, name, x):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(w, name, x):
        return F.layer_norm(x, (384,), w[f"{name}.weight"], w[f"{name}.bias"], eps=1e-12)

    def embed(w, ids):
        positions = torch.unsqueeze(torch.arange(shape(ids)[1]), 0)
        x = F.embedding(ids, w["embeddings.word_embeddings.weight"])
        x = x + F.embedding(torch.zeros_like(ids), w["embeddings.token_type_embeddings.weight"])
        x = x + F.embedding(positions, w["embeddings.position_embeddings.weight"])
        return norm(w, "embeddings.LayerNorm", x)

    def block(w, number, x, mask):
        name, (batch, length, _) = f"encoder.layer.{number}", shape(x)
        q, k, v = (
            torch.transpose(
                torch.reshape(
                    dense(w, f"{name}.attention.self.{part}", x), (batch, length, 12, 32)
                ),
                1,
                2,
            )
            for part in ("query", "key", "value")
        )
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask[:, None, None, :] > 0)
        y = torch.reshape(torch.transpose(y, 1, 2), (batch, length, 384))
        x = norm(
            w,
            f"{name}.attention.output.LayerNorm",
            dense(w, f"{name}.attention.output.dense", y) + x,
        )
        y = F.gelu(dense(w, f"{name}.intermediate.dense", x))
        return norm(w, f"{name}.output.LayerNorm", dense(w, f"{name}.output.dense", y) + x)

    def pool(x, mask):
        weights = torch.unsqueeze(mask, -1)
        total = torch.sum(torch.mul(x, weights), 1)
        return F.normalize(
            torch.div(total, torch.clamp(torch.sum(weights, 1), min=1e-9)), p=2, dim=1
        )

    return embed, block, pool


def encoder(torch, F, shape):
    embed, block, pool = forward_pass(torch, F, shape)

    def encode(w, ids, mask, enough):
        x = embed(w, ids)
        for number in range(6):
            before, x = pool(x, mask), block(w, number, x, mask)
            if torch.min(torch.sum(before * pool(x, mask), 1)) > enough:
                break
        return pool(x, mask)

    return encode


class MiniLM(keras.Layer):
    def __init__(self, state, enough):
        super().__init__()
        self.enough, self.names = enough, tuple(state)
        self.values = [keras.Variable(value.numpy()) for value in state.values()]
        self.encode = ku.autograph(encoder(torchlike, functional, ku.shape_list))

    def call(self, inputs):
        return self.encode(dict(zip(self.names, self.values, strict=True)), *inputs, self.enough)


@pytest.fixture(scope="module")
def pretrained():
    transformers = pytest.importorskip("transformers")
    tokenize = transformers.AutoTokenizer.from_pretrained(NAME)
    encoded = (tokenize(texts, padding=True, return_tensors="np") for texts in SENTENCES)
    batches = [[x[key].astype("int32") for key in ("input_ids", "attention_mask")] for x in encoded]
    return transformers.AutoModel.from_pretrained(NAME).eval(), batches


def ported(reference, enough):
    inputs = [keras.Input((None,), dtype="int32", name=name) for name in ("ids", "mask")]
    return keras.Model(inputs, MiniLM(reference.state_dict(), enough)(inputs))


def test_the_port_matches_the_published_model(pretrained, torch):
    reference, batches = pretrained
    model = ported(reference, enough=2.0)
    for ids, mask in batches:
        with torch.no_grad():
            hidden = reference(torch.tensor(ids), torch.tensor(mask)).last_hidden_state.numpy()
        total = (hidden * mask[..., None]).sum(1)
        expected = total / np.linalg.norm(total, axis=1, keepdims=True)
        assert_close(model.predict_on_batch([ids, mask]), expected, 1e-4, dtype="float32")


@pytest.mark.parametrize("format", [NATIVE, "onnx"])
def test_it_exports_with_an_early_exit(pretrained, torch, format, tmp_path):
    reference, batches = pretrained
    plain, state = encoder(torch, torch.nn.functional, np.shape), reference.state_dict()
    expected, full = (
        [plain(state, *map(torch.tensor, batch), enough).numpy() for batch in batches]
        for enough in (0.86, 2.0)
    )
    assert {np.allclose(a, b) for a, b in zip(expected, full, strict=True)} == {True, False}

    path = tmp_path / f"minilm{SUFFIXES[format]}"
    report = ku.export_model(
        ported(reference, 0.86),
        path,
        batches[0],
        format=format,
        dynamic_axes=[{1: "length"}] * 2,
        sizes={"length": range(2, 513)},
        more_examples=batches[1:],
    )
    assert not report.evaluates_both_branches
    assert_close(list(map(open_artifact(path, format, report.inputs), batches)), expected, 1e-4)
