"""`compress` beside each framework's own padded `nonzero`, and its growth with the input."""

import numpy as np
from keras import ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, compiled, race, wait


def native(x, mask, size):
    if BACKEND == "jax":
        import jax.numpy as jnp

        return jnp.take(x, jnp.nonzero(mask, size=size, fill_value=len(x))[0], 0, fill_value=0)
    import torch

    return x.index_select(0, torch.nonzero_static(mask, size=size, fill_value=0)[:, 0])


def timed(function, count, width):
    generator = np.random.default_rng(0)
    x = ops.array(generator.normal(size=(count, width)).astype("float32"))
    mask, run = (
        ops.array(generator.random(count) < 0.25),
        compiled(lambda *a: function(*a, count // 2)),
    )
    return lambda: wait(run(x, mask))


def measure():
    for count, width in (
        () if BACKEND == "tensorflow" else ((10_000, 64), (1_000_000, 1), (1_000_000, 16))
    ):
        ours, theirs = race(timed(ku.compress, count, width), timed(native, count, width))
        yield Row(
            f"compress, {count:,} items of width {width}", "padded nonzero, take", ours, theirs, 1.1
        )
    large, small = race(timed(ku.compress, 1_000_000, 4), timed(ku.compress, 100_000, 4))
    yield Row("compress, a million items", "a tenth of them", large, small, 20)
