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


def repeated(x, counts, size):
    ends, places = ops.cumsum(counts, 1), ops.arange(size)
    sources = ops.sum(ops.cast(ends[:, None] <= places[:, None], "int32"), -1)
    valid = sources < x.shape[1]
    found = ops.take_along_axis(x, ops.where(valid, sources, 0)[..., None], 1)
    return ops.where(valid[..., None], found, 0.0), valid


def checked(x):
    return ops.cond(ops.any(x > 1e9), lambda: x * np.nan, lambda: x)


def halve(count, x):
    return count + 1, ops.tanh(x) / 2


def accumulate(total, row):
    return ops.tanh(total + row), total


def pairs(b, n, d):
    """Give ours and the plain form, as functions of `x`, its mask, and a row for each example."""
    rows, step = np.int32([[0], [2], [3]]), ops.array(3)
    groups = np.int32([b // 3, 0, b - b // 3])
    kernel, group_sizes = ops.ones((3, d, d)), ops.array(groups)
    is_in_group = ops.array(np.repeat(np.eye(3, dtype="float32"), groups, 0))
    return {
        "at, a column": (
            lambda x, m, v: ku.at(x)[:, 3].set(v),
            lambda x, m, v: ops.slice_update(x, (0, 3, 0), ops.expand_dims(v, 1)),
        ),
        "at, a column by a tensor": (
            lambda x, m, v: ku.at(x)[:, step].set(v),
            lambda x, m, v: ops.slice_update(x, (0, step, 0), ops.expand_dims(v, 1)),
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
        "repeat_each": (
            lambda x, m, v: ku.repeat_each(x, 2 * ops.cast(m, "int32"), 2 * n),
            lambda x, m, v: repeated(x, 2 * ops.cast(m, "int32"), 2 * n),
        ),
        "error_if": (lambda x, m, v: ku.error_if(x, x > 1e9, "large"), lambda x, m, v: checked(x)),
        "smart_cond": (
            lambda x, m, v: ku.smart_cond(m[0, 0], lambda: x + 1, lambda: x - 1),
            lambda x, m, v: ops.cond(m[0, 0], lambda: x + 1, lambda: x - 1),
        ),
        "smart_switch": (
            lambda x, m, v: ku.smart_switch(step, [lambda: x + 1] * 5),
            lambda x, m, v: ops.switch(step, [lambda: x + 1] * 5),
        ),
        "smart_while": (
            lambda x, m, v: ku.smart_while(lambda s: s[0] < 9, lambda s: halve(*s), (step, x)),
            lambda x, m, v: ops.while_loop(lambda count, _: count < 9, halve, (step, x)),
        ),
        "smart_scan": (
            lambda x, m, v: ku.smart_scan(accumulate, x[0], x),
            lambda x, m, v: ops.scan(accumulate, x[0], x),
        ),
        "ragged_dot": (
            lambda x, m, v: ku.ragged_dot(v, kernel, group_sizes),
            lambda x, m, v: ops.einsum("gbe,bg->be", ops.matmul(v, kernel), is_in_group),
        ),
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
        "unpack": (
            lambda x, m, v: ku.unpack(x, [(), (n - 1,)], "b * d"),
            lambda x, m, v: (ops.squeeze((parts := ops.split(x, [1], 1))[0], 1), parts[1]),
        ),
        "apply_op": (
            lambda x, m, v: ku.apply_op(ops.reshape, x, (ku.dim_size(x, 0), -1)),
            lambda x, m, v: ops.reshape(x, (ops.shape(x)[0], -1)),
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
