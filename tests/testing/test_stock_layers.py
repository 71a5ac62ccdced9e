"""No false alarms: Keras's own layers pass."""

import numpy as np
import pytest
from keras import layers as L

from kerasutils import is_gpu_available
from kerasutils.testing import Arguments, check_layer
from tests.helpers import BACKEND, is_older, randn

FLAT, SEQUENCE, IMAGE = randn(4, 6), randn(4, 5, 6), randn(2, 8, 8, 3)
PAIR = [SEQUENCE, randn(4, 5, 6, seed=1)]
IDS = np.random.default_rng(0).integers(0, 7, (4, 5))

USUAL = {
    "Dense": (lambda: L.Dense(3, "relu", activity_regularizer="l2"), SEQUENCE),
    "LSTM": (lambda: L.LSTM(3, return_sequences=True, return_state=True), SEQUENCE),
    "MultiHeadAttention": (
        lambda: L.MultiHeadAttention(2, 3, dropout=0.1),
        Arguments(*PAIR, use_causal_mask=True),
    ),
    "BatchNormalization": (L.BatchNormalization, SEQUENCE),
    "LayerNormalization": (L.LayerNormalization, SEQUENCE),
    "Dropout": (lambda: L.Dropout(0.5), SEQUENCE),
    "Embedding": (lambda: L.Embedding(7, 3, mask_zero=True), IDS),
    "Concatenate": (L.Concatenate, PAIR),
    "Conv2D": (lambda: L.Conv2D(2, 3), IMAGE),
    "GlobalAveragePooling1D": (L.GlobalAveragePooling1D, SEQUENCE),
}
OTHERS = {
    "GRU": (lambda: L.GRU(3, dropout=0.2, recurrent_dropout=0.2), SEQUENCE),
    "SimpleRNN": (lambda: L.SimpleRNN(3), SEQUENCE),
    "Bidirectional": (lambda: L.Bidirectional(L.GRU(3, return_sequences=True)), SEQUENCE),
    "TimeDistributed": (lambda: L.TimeDistributed(L.Dense(3)), SEQUENCE),
    "Attention": (lambda: L.Attention(use_scale=True), PAIR),
    "AdditiveAttention": (L.AdditiveAttention, PAIR),
    "GroupQueryAttention": (lambda: L.GroupQueryAttention(3, 4, 2), Arguments(*PAIR)),
    "GroupNormalization": (lambda: L.GroupNormalization(2), FLAT),
    "RMSNormalization": (L.RMSNormalization, SEQUENCE),
    "UnitNormalization": (L.UnitNormalization, SEQUENCE),
    "SpectralNormalization": (lambda: L.SpectralNormalization(L.Dense(3)), FLAT),
    "Normalization": (lambda: L.Normalization(mean=1.0, variance=2.0), FLAT),
    "GaussianNoise": (lambda: L.GaussianNoise(0.1), FLAT),
    "GaussianDropout": (lambda: L.GaussianDropout(0.1), FLAT),
    "AlphaDropout": (lambda: L.AlphaDropout(0.1), FLAT),
    "SpatialDropout1D": (lambda: L.SpatialDropout1D(0.3), SEQUENCE),
    "RandomFlip": (L.RandomFlip, IMAGE),
    "Rescaling": (lambda: L.Rescaling(0.5), IMAGE),
    "Add": (L.Add, PAIR),
    "Multiply": (L.Multiply, PAIR),
    "Average": (L.Average, PAIR),
    "Maximum": (L.Maximum, PAIR),
    "Subtract": (L.Subtract, PAIR),
    "Dot": (lambda: L.Dot(-1), PAIR),
    "EinsumDense": (lambda: L.EinsumDense("abc,cd->abd", (None, 3), bias_axes="d"), SEQUENCE),
    "Conv1D": (lambda: L.Conv1D(2, 3, padding="causal"), SEQUENCE),
    "Conv2DTranspose": (lambda: L.Conv2DTranspose(2, 3, 2), IMAGE),
    "DepthwiseConv2D": (lambda: L.DepthwiseConv2D(3), IMAGE),
    "SeparableConv1D": (lambda: L.SeparableConv1D(2, 3), SEQUENCE),
    "MaxPooling2D": (L.MaxPooling2D, IMAGE),
    "AveragePooling1D": (lambda: L.AveragePooling1D(2), SEQUENCE),
    "GlobalMaxPooling2D": (L.GlobalMaxPooling2D, IMAGE),
    "UpSampling2D": (L.UpSampling2D, IMAGE),
    "ZeroPadding1D": (L.ZeroPadding1D, SEQUENCE),
    "Cropping1D": (L.Cropping1D, SEQUENCE),
    "Flatten": (L.Flatten, IMAGE),
    "Reshape": (lambda: L.Reshape((-1, 3)), SEQUENCE),
    "Permute": (lambda: L.Permute((2, 1)), SEQUENCE),
    "RepeatVector": (lambda: L.RepeatVector(2), FLAT),
    "Masking": (L.Masking, SEQUENCE),
    "PReLU": (L.PReLU, SEQUENCE),
    "LeakyReLU": (L.LeakyReLU, SEQUENCE),
    "Softmax": (L.Softmax, FLAT),
    "Activation": (lambda: L.Activation("gelu"), FLAT),
    "Identity": (L.Identity, FLAT),
}
WITHOUT_MASKS = {
    *("Conv2D", "Conv1D", "Conv2DTranspose", "DepthwiseConv2D", "SeparableConv1D"),
    *("MaxPooling2D", "AveragePooling1D", "GlobalMaxPooling2D", "UpSampling2D", "ZeroPadding1D"),
    *("Cropping1D", "Flatten", "Reshape", "Permute", "RepeatVector", "RandomFlip"),
    *("EinsumDense", "SpectralNormalization", "RMSNormalization"),
    "Dot",  # Its second input's padding makes columns of the answer, which no mask can cover.
}


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.slow_on("tensorflow", "jax")) for name in USUAL),
        *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS),
    ],
)
def test_a_stock_layer_passes(name):
    if name == "UnitNormalization" and is_older("keras", "3.16"):
        pytest.skip("its gradient at zeros really is NaN there")
    report = check_layer(*(USUAL | OTHERS)[name])
    skipped = {"compiled"} if BACKEND == "torch" else set()
    skipped |= {"masks"} if name in WITHOUT_MASKS else set()
    # Without dropout it takes JAX's own attention, which has no float16 kernel on a CPU.
    if (name, BACKEND) == ("GroupQueryAttention", "jax") and not is_gpu_available():
        skipped.add("mixed_precision")
    assert {r.name: r.status for r in report if r.status != "passed"} == dict.fromkeys(
        skipped, "skipped"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "example", "check"),
    [
        (L.Softmax, SEQUENCE, "masks"),
        (lambda: L.GroupNormalization(2), SEQUENCE, "masks"),
        pytest.param(
            lambda: L.ConvLSTM1D(2, 3), IMAGE[:, :3], "masks", marks=pytest.mark.backends("jax")
        ),
        (lambda: L.CategoryEncoding(7), IDS, "mixed_precision"),
    ],
)
def test_the_documented_faults_of_stock_layers_are_still_there(make, example, check):
    check_layer(make, example, checks=[check], expected_failures={check: "see docs/checking.md"})
