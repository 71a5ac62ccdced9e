"""Each public function beside the same work on plain `keras.ops`, small and large."""

import numpy as np
from keras import ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, compiled, race, wait

SHAPES = {"small": (6, 12, 10), "large": (48, 300, 200)}


def masked_mean(x, mask):
    mask = ops.expand_dims(ops.cast(mask, x.dtype), -1)
    return ops.sum(x * mask, 1) / ops.maximum(ops.sum(mask, 1), 1)


def compressed(x, mask):
    order = ops.argsort(ops.cast(ops.logical_not(mask), "int32"), 1)
    valid = ops.take_along_axis(mask, order, 1)
    return ops.where(valid[..., None], ops.take_along_axis(x, order[..., None], 1), 0.0), valid


def pairs(b, n, d):
    """Give ours and the plain form, as functions of `x`, its mask, and a row for each example."""
    rows = np.int32([[0], [2], [3]])
    return {
        "at, a column": (
            lambda x, m, v: ku.at(x)[:, 3].set(v),
            lambda x, m, v: ops.slice_update(x, (0, 3, 0), ops.expand_dims(v, 1)),
        ),
        "at, adding to a slice": (
            lambda x, m, v: ku.at(x)[1:3].add(1.0),
            lambda x, m, v: ops.slice_update(x, (1, 0, 0), ops.add(x[1:3], 1.0)),
        ),
        "at, some rows": (
            lambda x, m, v: ku.at(x)[rows[:, 0]].set(x[:3]),
            lambda x, m, v: ops.scatter_update(x, rows, x[:3]),
        ),
        "at, a mask": (
            lambda x, m, v: ku.at(x)[m].set(0.0),
            lambda x, m, v: ops.where(ops.expand_dims(m, -1), 0.0, x),
        ),
        "compress": (lambda x, m, v: ku.compress(x, m), lambda x, m, v: compressed(x, m)),
        "a masked mean": (
            lambda x, m, v: ku.reduce(x, "b n d -> b d", "mean", mask=m),
            lambda x, m, v: masked_mean(x, m),
        ),
        "rearrange": (
            lambda x, m, v: ku.rearrange(x, "b n (h k) -> b h n k", h=2),
            lambda x, m, v: ops.transpose(ops.reshape(x, (b, n, 2, d // 2)), (0, 2, 1, 3)),
        ),
        "repeat": (
            lambda x, m, v: ku.repeat(v, "b d -> b n d", n=n) + x,
            lambda x, m, v: ops.broadcast_to(ops.expand_dims(v, 1), (b, n, d)) + x,
        ),
        "pack": (
            lambda x, m, v: ku.pack([v, x], "b * d")[0],
            lambda x, m, v: ops.concatenate([ops.expand_dims(v, 1), x], 1),
        ),
        "split_dim": (
            lambda x, m, v: ku.split_dim(x, 2, (2, -1)),
            lambda x, m, v: ops.reshape(x, (*ops.shape(x)[:2], 2, -1)),
        ),
        "merge_dims": (
            lambda x, m, v: ku.merge_dims(x, 0, 1),
            lambda x, m, v: ops.reshape(x, (-1, ops.shape(x)[2])),
        ),
        "pad_to_multiple": (
            lambda x, m, v: ku.pad_to_multiple(x, 1, 7),
            lambda x, m, v: ops.pad(x, ((0, 0), (0, -ops.shape(x)[1] % 7), (0, 0))),
        ),
        "crop_like": (
            lambda x, m, v: ku.crop_like(x, 1, v),
            lambda x, m, v: ops.slice(x, (0, 0, 0), (b, ops.shape(v)[1], d)),
        ),
        "sequence_mask": (
            lambda x, m, v: ku.sequence_mask(v[:, 0], n),
            lambda x, m, v: ops.less(ops.arange(n), ops.expand_dims(ops.cast(v[:, 0], "int32"), 1)),
        ),
    }


def measure():
    generator = np.random.default_rng(0)
    for size, shape in SHAPES.items():
        x = ops.array(generator.normal(size=shape).astype("float32"))
        arguments = x, x[..., 0] > 0, x[:, 0]
        for name, forms in pairs(*shape).items():
            for way in ("eager",) if BACKEND == "torch" else ("eager", "compiled"):
                functions = forms if way == "eager" else map(compiled, forms)
                ours, plain = race(
                    *(lambda f=f, a=arguments: wait(f(*a)) for f in functions), rounds=7
                )
                yield Row(f"{name}, {size}, {way}", "keras.ops", ours, plain, 2)
