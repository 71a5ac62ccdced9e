"""The shape helpers, compiled, beside the same steps written by hand."""

from keras import ops

import kerasutils as ku
from benchmarks.timing import Row, compiled, race, wait


def with_helpers(x):
    windows = ku.split_dim(ku.pad_to_multiple(x, 1, 16), 1, (-1, 16))
    return ku.crop_like(ku.merge_dims(ops.flip(windows, 2), 1, 2), 1, x)


def by_hand(x):
    batch, length, width = ops.shape(x)
    padded = ops.pad(x, [(0, 0), (0, -length % 16), (0, 0)])
    windows = ops.reshape(padded, (batch, -1, 16, width))
    return ops.reshape(ops.flip(windows, 2), (batch, -1, width))[:, :length]


def measure():
    x = ops.ones((32, 250, 64))
    steps = [lambda f=f: wait(f(x)) for f in map(compiled, (with_helpers, by_hand))]
    yield Row("pad, split, merge and crop", "written by hand", *race(*steps, rounds=61), 1.03)
