import math
import random as python_random
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasutils._core.arguments import as_int, as_probability, to_numpy
from kerasutils.sparse._tensor import SparseTensor, read_shape
from kerasutils.sparse.entries import merge_positions

_MAX_ENTRIES = 10**9


def random(shape: Sequence[int], density: float, seed: Any = None) -> SparseTensor:
    """Return a canonical tensor with `round(density * size)` entries, uniform in (0, 1].

    >>> sparse.random((10**6, 10**6), density=1e-10, seed=0).values.shape[0]
    100

    It is drawn on the host, with memory for its entries only, so inside compiled code it is a
    constant.

    Args:
        shape: The dense shape.
        density: The share of positions that hold an entry, from 0 to 1. At most 10^9 may.
        seed: An int or a `keras.random.SeedGenerator`. None follows `keras.utils.set_random_seed`.
    """
    sizes = tuple(as_int(size, "shape") for size in read_shape(shape))
    total = math.prod(sizes)
    count = round(as_probability(density, "density") * total)
    if count > _MAX_ENTRIES:
        raise ValueError(
            f"That is {count:,} entries, and the limit is {_MAX_ENTRIES:,}. Lower `density`."
        )
    if isinstance(seed, keras.random.SeedGenerator):
        rng = np.random.default_rng(to_numpy(seed.next()).astype("uint32"))
    else:
        rng = np.random.default_rng(
            python_random.getrandbits(64) if seed is None else as_int(seed, "seed", 0)
        )

    if 0 < total < 2**63:
        flat = np.sort(rng.choice(total, count, replace=False, shuffle=False))
        indices = np.stack(np.unravel_index(flat, sizes), 1)
    else:  # Too many positions to number, and so too many for draws to collide often.
        indices = np.zeros((0, len(sizes)), "int64")
        while len(indices) < count:
            drawn = rng.integers(0, sizes, (count - len(indices), len(sizes)))
            indices, _ = merge_positions(np.concatenate([indices, drawn]))
    return SparseTensor(indices, (1 - rng.random(count)).astype(keras.config.floatx()), sizes)
