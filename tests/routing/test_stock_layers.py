"""Each of Keras's layers that treats its rows independently is proved to do so."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from kerasutils._core.structures import Layout
from kerasutils._routing.rows import Key, RowBranch
from kerasutils._trace.listening import NO_VISIT
from tests.helpers import BACKEND

# Keras's layers give these warnings outside a route too.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Layer .* with a mask attached", "ignore:Tensor.T is", "ignore:Explicitly requested"
)

VECTOR, SEQUENCE, IMAGE = (6,), (4, 6), (8, 8, 3)
BY_RANK = {1: SEQUENCE, 2: IMAGE, 3: (4, 4, 4, 3)}
CASES = {}


def training(layer, x):
    return layer(x, training=True)


def inferring(layer, x):
    return layer(x)


def on_a_pair(layer, x):
    return layer([x, x * 2], training=True)


def on_integers(layer, x):
    return layer(ops.cast(x, "int32"))


def masked(layer, x):
    return layer(L.Masking()(x), training=True)


def attending(layer, x):
    return layer(L.Masking()(x), x, use_causal_mask=True, training=True)


def add(names, shape, *arguments, call=training, **options):
    for name in names.split():
        key = name + "'" * sum(key.rstrip("'") == name for key in CASES)
        if kind := getattr(L, name, None):  # An older Keras lacks some.
            CASES[key] = (lambda kind=kind: kind(*_made(arguments), **options)), shape, call


def _made(arguments):
    return [x() if callable(x) else x for x in arguments]


add("ELU LeakyReLU PReLU ReLU Softmax Identity Masking Flatten", SEQUENCE)
add("LayerNormalization RMSNormalization UnitNormalization", SEQUENCE)
add("AlphaDropout Dropout GaussianDropout GaussianNoise Rescaling", SEQUENCE, 0.2)
for activation in sorted(
    {getattr(keras.activations, n).__name__ for n in dir(keras.activations) if n[0] != "_"}
):
    if activation not in ("deserialize", "get", "serialize", "threshold"):
        add("Activation", SEQUENCE, activation)
add("Add Average Concatenate Maximum Minimum Multiply Subtract", SEQUENCE, call=on_a_pair)
add("Dot", SEQUENCE, -1, normalize=True, call=on_a_pair)
add("Attention AdditiveAttention", SEQUENCE, dropout=0.1, call=on_a_pair)
add("MultiHeadAttention", SEQUENCE, 2, 3, call=attending)
add("MultiHeadAttention", SEQUENCE, 2, 3, dropout=0.1, call=attending)
add("GroupQueryAttention", SEQUENCE, 3, 4, 2, call=attending)
for rank, shape in BY_RANK.items():
    d = f"{rank}D"
    add(f"Conv{d} Conv{d}Transpose SeparableConv{d}", shape, 2, 2, strides=2, padding="same")
    add(f"Conv{d}", shape, 3, 2, dilation_rate=2, groups=3)
    add(f"DepthwiseConv{d}", shape, 2, dilation_rate=2)
    add(f"AveragePooling{d} MaxPooling{d}", shape, 3, padding="same")
    add(f"AdaptiveAveragePooling{d} AdaptiveMaxPooling{d} UpSampling{d}", shape, 3)
    add(f"GlobalAveragePooling{d} GlobalMaxPooling{d} ZeroPadding{d}", shape)
    add(f"Cropping{d}", shape, 1)
    add(f"SpatialDropout{d}", shape, 0.2)
    add(f"ConvLSTM{d}", (2, *shape), 2, 2)
add("UpSampling2D", IMAGE, interpolation="bilinear")
add("Dense TernaryDense", SEQUENCE, 3)
add("EinsumDense", SEQUENCE, "abc,cde->abde", (None, 2, 3), bias_axes="e")
add("Embedding ReversibleEmbedding", VECTOR, 7, 3, mask_zero=True, call=on_integers)
for output_mode in ("one_hot", "multi_hot", "count"):
    add("CategoryEncoding", VECTOR, 7, output_mode, call=on_integers)
add("Discretization", VECTOR, [0.0, 1.0], output_mode="one_hot")
add("BatchNormalization", IMAGE, call=inferring)
add("GroupNormalization", SEQUENCE, 2)
add("Normalization", SEQUENCE, mean=1.0, variance=2.0)
add("SpectralNormalization", VECTOR, lambda: L.Dense(3), call=inferring)
add("Permute", SEQUENCE, (2, 1))
add("RepeatVector", VECTOR, 2)
add("Reshape", SEQUENCE, (-1, 3))
add("SimpleRNN GRU LSTM", SEQUENCE, 3, return_sequences=True)
add("SimpleRNN GRU LSTM", SEQUENCE, 3, recurrent_dropout=0.1, go_backwards=True, call=masked)
add("RNN", SEQUENCE, lambda: [L.SimpleRNNCell(2), L.GRUCell(2), L.LSTMCell(2)], unroll=True)
add("Bidirectional", SEQUENCE, lambda: L.GRU(3, return_sequences=True), call=masked)
add("TimeDistributed", (2, *SEQUENCE), lambda: L.Conv1D(3, 2))
add("Pipeline", IMAGE, lambda: [L.Rescaling(2.0)])
add("MelSpectrogram", (64,), 16, 8, num_mel_bins=4, power_to_db=False, call=inferring)
add("STFTSpectrogram", (64, 1), frame_length=16, frame_step=8, call=inferring)
add("AutoContrast ContrastLimitedAdaptiveHistogramEqualization Solarization", IMAGE)
add("RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomInvert", IMAGE)
add("RandomElasticTransform RandomPerspective", IMAGE)
add("RandomBrightness RandomColorDegeneration RandomContrast RandomHue", IMAGE, 0.2)
add("RandomRotation RandomSaturation RandomSharpness RandomShear RandomZoom", IMAGE, 0.2)
add("RandomColorJitter", IMAGE, brightness_factor=0.1, hue_factor=0.1)
add("RandomPosterization", IMAGE, 4)
add("RandomTranslation", IMAGE, 0.1, 0.1)
add("CenterCrop Resizing", IMAGE, 4, 5)
if BACKEND != "jax":  # There it cannot be traced at all.
    add("RandomCrop", IMAGE, 4, 5)
add("Resizing", IMAGE, 4, 5, "bicubic", pad_to_aspect_ratio=True, antialias=True)
QUICK = ("Dense", "Conv1D'", "LayerNormalization", "Dropout", "GRU", "MultiHeadAttention")


def prove(layer, shape, call):
    """Run the proof alone, since compiling a route through each layer would take minutes."""
    call(layer, keras.KerasTensor((None, *shape)))
    branch, found = RowBranch("it", lambda x: call(layer, x), Layout(0), NO_VISIT), []

    def run(x):
        found.append(branch.needs_all_its_rows({Key(()): x}))

    if BACKEND == "tensorflow":
        import tensorflow as tf

        compiled = tf.function(run, jit_compile=True, autograph=False)
        compiled.get_concrete_function(tf.TensorSpec((None, *shape)))
    elif BACKEND == "jax":
        import jax

        jax.eval_shape(run, np.zeros((9, *shape), "float32"))
    else:
        run(ops.zeros((9, *shape)))
    return found[0]


# These draw once for the whole batch, which a draw for each chunk would change.
SHARING_A_DRAW = ("RandomCrop", "RandomGaussianBlur") if BACKEND != "torch" else ()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES]
)
def test_it_passes_and_runs_in_chunks(name):
    make, shape, call = CASES[name]
    # TensorFlow's `bincount` looks for the largest number of all.
    takes_a_maximum = BACKEND == "tensorflow" and name.startswith("CategoryEncoding'")
    assert prove(make(), shape, call) == (takes_a_maximum or name in SHARING_A_DRAW)


@pytest.mark.slow
@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("name", [*QUICK, "Reshape", "Bidirectional"])
def test_it_passes_with_a_length_that_is_unknown(name):
    make, shape, call = CASES[name]
    assert not prove(make(), (None, *shape[1:]), call)


@pytest.mark.slow
@pytest.mark.parametrize("make", [L.MixUp, L.CutMix, lambda: L.Equalization(bins=2)])
def test_one_that_works_across_the_batch_is_refused(make):
    with pytest.raises(ValueError, match="the op `"):
        prove(make(), IMAGE, training)
