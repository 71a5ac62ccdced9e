"""The shape helpers beside the same steps written by hand, and beside einops. Then buckets."""

import keras
import numpy as np
from keras import ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, compiled, once, race, wait


def with_helpers(x):
    windows = ku.split_dim(ku.pad_to_multiple(x, 1, 16), 1, (-1, 16))
    return ku.crop_like(ku.merge_dims(ops.flip(windows, 2), 1, 2), 1, x)


def by_hand(x):
    batch, length, width = ops.shape(x)
    padded = ops.pad(x, [(0, 0), (0, -length % 16), (0, 0)])
    windows = ops.reshape(padded, (batch, -1, 16, width))
    return ops.reshape(ops.flip(windows, 2), (batch, -1, width))[:, :length]


def with_reshapes(x):
    batch, length, width = ops.shape(x)
    parts = ops.reshape(x, (batch, length // 10, 10, 4, width // 4))
    return ops.reshape(ops.transpose(parts, (0, 1, 3, 2, 4)), (-1, 4, 10, width // 4))


def pooled_by_hand(x):
    batch, length, width = ops.shape(x)
    return ops.max(ops.reshape(x, (batch, length // 2, 2, width)), 2)


def masked_mean(x):
    return ku.reduce(x, "b t d -> b d", "mean", mask=x[..., 0] > 0)


def masked_mean_by_hand(x):
    mask = x[..., :1] > 0
    return ops.sum(ops.where(mask, x, 0), 1) / ops.maximum(ops.sum(ops.cast(mask, x.dtype), 1), 1)


def packed_and_unpacked(x, library):
    packed, shapes = library.pack([x[:, 0], x], "b * d")
    return library.unpack(packed * 2, shapes, "b * d")


def joined_by_hand(x):
    packed = ops.concatenate([x[:, :1], x], 1) * 2
    return [packed[:, 0], packed[:, 1:]]


# Each takes a tensor and kerasutils or einops. Beside it are the same steps by hand.
PATTERNS = {
    "rearrange": (
        lambda x, library: library.rearrange(x, "b (n w) (h d) -> (b n) h w d", w=10, h=4),
        with_reshapes,
    ),
    "reduce": (lambda x, library: library.reduce(x, "b (n 2) d -> b n d", "max"), pooled_by_hand),
    "repeat": (
        lambda x, library: library.repeat(x, "b n d -> b (n k) d", k=2),
        lambda x: ops.repeat(x, 2, 1),
    ),
    "pack and unpack": (packed_and_unpacked, joined_by_hand),
}


def beside_hand_written_ops():
    x = keras.random.normal((32, 250, 64), seed=0)

    def with_ours(f):  # Not a default argument, which TensorFlow would compare in each call.
        return lambda x: f(x, ku)

    pairs = {name: (with_ours(f), other) for name, (f, other) in PATTERNS.items()}
    pairs["masked mean"] = (masked_mean, masked_mean_by_hand)
    pairs["pad, split, merge and crop"] = (with_helpers, by_hand)
    for work, functions in pairs.items():
        steps = [lambda f=f: wait(f(x)) for f in map(compiled, functions)]
        yield Row(work, "written by hand", *race(*steps, rounds=41), 1.03)


def beside_einops():
    import einops

    x = ops.ones((2, 20, 8))  # So small that the time is nearly all Python's.
    for work, (f, _) in PATTERNS.items():
        steps = [lambda f=f, library=library: f(x, library) for library in (ku, einops)]
        yield Row(f"{work}, eager", "einops", *race(*steps, rounds=31), 1)


def first_epoch(*data, **options):
    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(2000, 64, mask_zero=True)(ids)
    x = x + keras.layers.MultiHeadAttention(2, 32)(x, x)
    x = keras.layers.Dense(256, activation="relu")(ku.with_mask(x, ids > 0))
    model = keras.Model(ids, keras.layers.Dense(1)(ku.reduce(x, "b t d -> b d", "mean")))
    model.compile("adam", "mse", jit_compile=BACKEND != "torch")
    return once(lambda: model.fit(*data, verbose=0, **options))


def buckets():
    # Half of the sentences have at most 20 words, and one in a hundred has over 80.
    generator = np.random.default_rng(0)
    lengths = np.ceil(generator.lognormal(3, 0.6, 16_000)).astype(int).clip(max=160)
    sentences = [generator.integers(1, 2000, length, "int32") for length in lengths]
    labels = generator.random(len(sentences), "float32")
    ours = first_epoch(ku.bucket_by_length(sentences, labels, batch_size=32, seed=0))
    padded = keras.utils.pad_sequences(sentences, padding="post")
    theirs = first_epoch(padded, labels, batch_size=32)
    yield Row(
        "a first epoch in buckets, with compilation", "padded to the longest", ours, theirs, 0.5
    )


def measure():
    yield from beside_hand_written_ops()
    if BACKEND == "torch":
        yield from beside_einops()
    yield from buckets()
