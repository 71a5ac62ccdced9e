"""Two whole models that remember: a keyword spotter, and a GPT with a cache."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.export.runtimes import only_onnx, onnx_first
from tests.helpers import assert_close, randn, to_numpy

pytestmark = pytest.mark.slow_on("jax", "torch")


class StreamingConv(keras.Layer):
    """A causal convolution that keeps the last frames of each chunk for the next one."""

    def __init__(self, filters, size, dilation):
        super().__init__()
        self.conv = L.Conv1D(filters, size, dilation_rate=dilation, activation="relu")
        self.context = (size - 1) * dilation

    def build(self, shape):
        self.conv.build((1, None, shape[-1]))
        self.past = self.add_weight((1, self.context, shape[-1]), "zeros", trainable=False)

    def compute_output_shape(self, shape):
        return (*shape[:-1], self.conv.filters)

    def call(self, chunk):
        frames = ops.concatenate([self.past, chunk], 1)
        self.past.assign(ops.reshape(frames[:, -self.context :], self.past.shape))
        return self.conv(frames)


def spotter(convolutions, **options):
    gru = L.GRU(8, return_sequences=True, **options)
    inputs = keras.Input(batch_shape=(1, None, 10))
    return keras.Sequential([inputs, *convolutions, gru, L.Dense(4, "softmax")])


@only_onnx
def test_a_keyword_spotter_gives_in_chunks_what_it_gives_at_once(export):
    streaming = spotter([StreamingConv(6, 3, 1), StreamingConv(6, 3, 2)], stateful=True)
    whole = spotter([L.Conv1D(6, 3, 1, "causal", None, rate, activation="relu") for rate in (1, 2)])
    for plain, weight in zip(whole.weights, streaming.trainable_weights, strict=True):
        plain.assign(weight)
    report = export(
        streaming, randn(1, 4, 10), dynamic_axes={1: "n"}, sizes={"n": range(1, 21)}
    ).report
    assert len(report.state) == 3

    served, audio = ku.load_export(report.path), randn(1, 50, 10, seed=1)
    chunks = np.split(audio, [1, 8, 28, 30, 45], axis=1)
    assert_close(np.concatenate([served(chunk) for chunk in chunks], axis=1), whole(audio))


class CachedAttention(keras.Layer):
    def __init__(self, width, heads, capacity):
        super().__init__()
        self.project, self.join = L.Dense(3 * width), L.Dense(width)
        shape = (2, 1, capacity, heads, width // heads)
        self.cache = self.add_weight(shape, "zeros", trainable=False)

    def call(self, x, position):
        heads, capacity = self.cache.shape[3], self.cache.shape[2]
        parts = ku.rearrange(self.project(x), "b n (part h d) -> part b n h d", part=3, h=heads)
        cache = self.cache.assign(
            ops.slice_update(self.cache.value, (0, 0, position, 0, 0), parts[1:])
        )
        scores = ops.einsum("bqhd,bkhd->bhqk", parts[0], cache[0]) / self.cache.shape[4] ** 0.5
        weights = ops.softmax(ops.where(ops.arange(capacity) <= position, scores, -1e9))
        mixed = ops.einsum("bhqk,bkhd->bqhd", weights, cache[1])
        return self.join(ku.merge_dims(mixed, 2, 3))


class Gpt(keras.Model):
    """Takes one token, and gives the logits of the next."""

    def __init__(self, vocabulary=50, width=16, capacity=40):
        super().__init__()
        self.words, self.places = (
            L.Embedding(n, width, "he_normal") for n in (vocabulary, capacity)
        )
        self.attentions = [CachedAttention(width, 2, capacity) for _ in range(2)]
        self.mlps = [keras.Sequential([L.Dense(32, "gelu"), L.Dense(width)]) for _ in range(2)]
        self.norms, self.head = [L.LayerNormalization() for _ in range(4)], L.Dense(vocabulary)
        self.position = self.add_weight((), "zeros", "int32", trainable=False)

    def call(self, token):
        position = ops.copy(self.position)
        x = self.words(token) + self.places(ops.reshape(position, (1, 1)))
        for i, (attention, mlp) in enumerate(zip(self.attentions, self.mlps, strict=True)):
            x = x + attention(self.norms[2 * i](x), position)
            x = x + mlp(self.norms[2 * i + 1](x))
        self.position.assign_add(1)
        return self.head(x[:, -1])


def decode(step, prompt=(3, 1, 4)):
    tokens = list(prompt)
    for position in range(len(prompt) + 31):
        logits = to_numpy(step(np.int32([[tokens[position]]])))
        if position >= len(prompt) - 1:
            tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


@onnx_first
def test_a_gpt_with_a_cache_decodes_the_same_32_tokens(export):
    model = Gpt()
    served = ku.load_export(export(model, np.int32([[7]]), dynamic_axes={0: None}).report.path)
    expected = decode(model)
    assert len(expected) == 32
    assert len(set(expected)) > 5
    assert decode(served) == expected
    served.reset()
    assert decode(served) == expected
