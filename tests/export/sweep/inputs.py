"""The inputs of the sweep: an ordinary example, and others of every awkward kind."""

import dataclasses

import numpy as np

EXAMPLE_SIZES = {"batch": 2, "length": 8, "width": 6}
SIZES = {"batch": 3, "length": 13, "width": 7}
EMPTY = {"no rows": SIZES | {"batch": 0}, "no length": SIZES | {"length": 0}}
SHORT = {"one step": SIZES | {"length": 1}}


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple[int | str, ...]  # A name stands for a dynamic size.
    dtype: str = "float32"
    below: int | None = None  # Indices lie in `range(below)`.

    def draw(self, kind: str, seed: int) -> np.ndarray:
        sizes = EXAMPLE_SIZES if kind == "example" else (EMPTY | SHORT).get(kind, SIZES)
        shape, rng = [sizes.get(n, n) for n in self.shape], np.random.default_rng(seed)
        if self.below:
            return rng.integers(self.below, size=shape).astype(self.dtype)
        values = (_INTEGERS if self.dtype == "int32" else _FLOATS).get(kind)
        if values is None:
            x = rng.normal(size=shape)
            x = x if self.dtype == "float32" else np.ceil(abs(x) * 4) * np.sign(x)
            return x.astype(self.dtype)
        return values(rng, shape).astype(self.dtype)


def _spread(low, high):
    return lambda rng, shape: 10 ** rng.uniform(low, high, shape) * rng.choice([-1, 1], shape)


def _among(*values):
    return lambda rng, shape: rng.choice(values, shape)


def _a_few(*values):
    """Leave the first row ordinary, and put `values` into a few places of the rest."""

    def draw(rng, shape):
        x = rng.normal(size=shape)
        rest = x[1:].reshape(-1)
        count = min(max(len(rest) // 12, 1), 8)
        rest[rng.choice(len(rest), count, replace=False)] = rng.choice(values, count)
        return x

    return draw


def _one(value):
    def draw(rng, shape):
        x = rng.normal(size=shape)
        x.flat[x.size // 2] = value
        return x

    return draw


_FLOATS = {
    "large": _spread(1, 2.2),
    "very negative": lambda rng, shape: rng.uniform(-125, -115, shape),
    "huge": _spread(3, 8),
    "vast": _spread(9, 30),
    "nearly infinite": _one(3e38),
    "overflowing": _spread(37, 38.5),
    "tiny": _spread(-12, -3),
    "tied": _among(-2.5, -1, -0.5, -0.0, 0, 0.5, 1, 1.5, 2),
    "zero": _among(0),
    "NaN": _a_few(np.nan, -np.nan),
    "infinite": _a_few(np.inf, -np.inf),
}
_INTEGERS = {
    "large": _spread(2, 4),
    "huge": _spread(7, 9.3),
    "extreme": _among(-(2**31), -1, 1, 2**31 - 1),
    "zero": _among(0, 1),
}
KINDS = ["ordinary", *dict.fromkeys([*_FLOATS, *_INTEGERS]), *EMPTY]
NOT_FINITE = ["NaN", "infinite"]
MAY_BE_REFUSED = ["vast", "nearly infinite"]  # A file may give NaN for these.
FAR_OUT = ["large", "very negative", "huge", *MAY_BE_REFUSED, "overflowing"]
