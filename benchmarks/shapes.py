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


def with_pattern(x):
    return ku.rearrange(x, "b (n w) (h d) -> (b n) h w d", w=10, h=4)


def with_reshapes(x):
    batch, length, width = ops.shape(x)
    parts = ops.reshape(x, (batch, length // 10, 10, 4, width // 4))
    return ops.reshape(ops.transpose(parts, (0, 1, 3, 2, 4)), (-1, 4, 10, width // 4))


def measure():
    x = ops.ones((32, 250, 64))
    for work, functions in {
        "pad, split, merge and crop": (with_helpers, by_hand),
        "rearrange": (with_pattern, with_reshapes),
    }.items():
        steps = [lambda f=f: wait(f(x)) for f in map(compiled, functions)]
        yield Row(work, "written by hand", *race(*steps, rounds=61), 1.03)
