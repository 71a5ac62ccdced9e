"""Three models as a user of Keras 2 writes them. Each trains, saves and exports."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.export.runtimes import NATIVE, SUFFIXES, open_artifact, skip_without_runtime
from tests.helpers import BACKEND, assert_close, randn

JIT = BACKEND != "torch"


def unet():
    """Denoises images of any size, odd ones too, by resizing to each skip connection."""
    x = images = keras.Input((None, None, 1))
    skips = []
    for _ in range(2):
        skips.append(L.Conv2D(4, 3, padding="same", activation="relu")(x))
        x = L.MaxPooling2D(2)(skips[-1])
    for skip in reversed(skips):
        x = ku.apply_op(ops.image.resize, x, size=(ku.dim_size(skip, 1), ku.dim_size(skip, 2)))
        x = L.Conv2D(4, 3, padding="same", activation="relu")(L.Concatenate()([x, skip]))
    model = keras.Model(images, L.Conv2D(1, 1)(x))
    model.compile(keras.optimizers.Adam(0.02), "mse", jit_compile=JIT)
    clean = [1 + 0 * randn(2, *size, 1) for size in ((9, 7), (8, 11))]
    losses = [model.train_on_batch(y + 0.3 * randn(*y.shape), y) for y in clean * 8]
    return model, losses, randn(2, 8, 12, 1), randn(1, 13, 6, 1)


@keras.saving.register_keras_serializable(package="tests")
class Sampling(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, inputs, training=False):
        mean, log_variance = inputs
        if not training:
            return mean
        return mean + ops.exp(log_variance / 2) * keras.random.normal(
            ops.shape(mean), seed=self.seeds
        )


def autoencoder():
    inputs = keras.Input((6,))
    hidden = L.Dense(8, activation="tanh")(inputs)
    mean, log_variance = L.Dense(2, name="mean")(hidden), L.Dense(2, name="spread")(hidden)
    divergence = -0.5 * ops.sum(1 + log_variance - ops.square(mean) - ops.exp(log_variance), -1)
    code = ku.layers.AddLoss(0.1)(Sampling()([mean, log_variance]), divergence)
    model = keras.Model(inputs, L.Dense(6)(code))
    model.compile(keras.optimizers.Adam(0.03), "mse", jit_compile=JIT)
    x = randn(32, 2) @ randn(2, 6, seed=1)
    losses = model.fit(x, x, epochs=30, verbose=0).history["loss"]

    mean, log_variance = keras.Model(inputs, [mean, log_variance]).predict_on_batch(x)
    divergence = 0.5 * (mean**2 + np.exp(log_variance) - 1 - log_variance).sum(1).mean()
    error = np.square(model.predict_on_batch(x) - x).mean()
    model.reset_metrics()
    assert_close(np.float32(model.test_on_batch(x, x)), error + 0.1 * divergence, 1e-4)
    return model, losses, x[:3], x[3:]


def text_classifier():
    """Tells whether a sentence holds the word 1."""
    ids = keras.Input((None,), dtype="int32")
    words = L.Dense(8, activation="relu")(L.Embedding(10, 8, mask_zero=True)(ids))
    pooled = [ku.reduce(words, "batch time width -> batch width", how) for how in ("mean", "max")]
    model = keras.Model(ids, L.Dense(1, activation="sigmoid")(L.Concatenate()(pooled)))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", jit_compile=JIT)
    generator = np.random.default_rng(0)
    sentences = [generator.integers(1, 10, n).tolist() for n in generator.integers(1, 12, 64)]
    labels = [float(1 in sentence) for sentence in sentences]
    data = ku.bucket_by_length(sentences, labels, batch_size=16, max_buckets=2, seed=0)
    losses = model.fit(data, epochs=16, verbose=0).history["loss"]

    answers = data.restore_order(model.predict(data, verbose=0))
    assert answers.round().ravel().tolist() == labels
    padded = keras.utils.pad_sequences(sentences, 15, padding="post")
    assert_close(model.predict_on_batch(padded), answers)
    return model, losses, padded[:3, :6], np.int32([[0] * 9, [3, 1] + [0] * 7])


MODELS = [
    *(pytest.param(m, marks=pytest.mark.slow_on("tensorflow")) for m in (unet, autoencoder)),
    text_classifier,
]


@pytest.fixture(scope="module", params=MODELS)
def trained(request):
    """Gives the model, its losses, an example to export with and another input."""
    keras.utils.set_random_seed(0)
    return request.param()


@pytest.mark.slow_on("jax")
def test_it_trains_and_saves(trained, tmp_path):
    model, losses, _, x = trained
    assert losses[-1] < 0.7 * losses[0]
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras", safe_mode=True)
    assert_close(loaded.predict_on_batch(x), model.predict_on_batch(x))


@pytest.mark.slow_on("jax", "torch")
@pytest.mark.parametrize("format", [pytest.param(NATIVE, marks=pytest.mark.slow), "onnx"])
def test_it_exports(trained, format, tmp_path):
    skip_without_runtime(format)
    model, _, example, x = trained
    path = tmp_path / f"model{SUFFIXES[format]}"
    report = ku.export_model(model, path, example, format=format)
    assert_close(open_artifact(path, format, report.inputs)(x), model.predict_on_batch(x), 1e-4)
