"""Each of our layers after, and inside, each other one, in training with sizes that vary."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from kerasutils import layers
from tests.helpers import BACKEND, assert_close, randn


class Deciding(keras.Layer):
    """Gives a `Cond` its predicate, or a `Route` its index."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def build(self, shape):
        self.layer.build(*[shape, shape[:1]][: 1 + isinstance(self.layer, layers.Route)])

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=None):
        if isinstance(self.layer, layers.Cond):
            return self.layer(x, pred=ops.max(x) > -9, training=training)
        return self.layer(x, index=x[:, 0, 0] > 0, training=training)


def dense():
    return L.Dense(3, "tanh")


# Each takes the layer to wrap, and whether it stands in a routed branch. There it may not write,
# as a `WarmupGate` does in counting its steps.
LAYERS = {
    "Cond": lambda inner, _: layers.Cond(inner),
    "StochasticDepth": lambda inner, routed: layers.StochasticDepth(
        inner, 0.0 if routed else 0.3, seed=1
    ),
    "WarmupGate": lambda inner, routed: inner if routed else layers.WarmupGate(inner, 0),
    "Repeat": lambda inner, _: layers.Repeat(inner, 2, tolerance=1e-9),
    "Windowed": lambda inner, _: layers.Windowed(inner, 4),
    "Route": lambda inner, _: layers.Route([inner, None]),
    "MixtureOfExperts": lambda inner, routed: layers.MixtureOfExperts(
        [inner, dense()], 1, **accounting(routed)
    ),
    "StackedExperts": lambda _, routed: layers.StackedExperts(2, 4, 1, **accounting(routed)),
}
NAMES = list(LAYERS)


def accounting(routed):
    return {"balance_weight": 0.0 if routed else 0.1, "track_load": not routed}


def blocks(case, scope):
    def made(name, inner=None, routed=False):
        with scope():  # Keras's own remat, around a `Sequential`, would leak any write or loss.
            layer = LAYERS[name](inner or dense(), routed)
        return Deciding(layer) if name in ("Cond", "Route") else layer

    if case == "twice":
        return [made(name) for name in NAMES for _ in range(2)]
    # A row of a Williams design, over whose eight rows each layer directly follows each other one.
    order = [NAMES[(NAMES.index(case) + step) % 8] for step in (0, 1, 7, 2, 6, 3, 5, 4)]
    inner = [made(name, routed=case in ("Route", "MixtureOfExperts")) for name in order]
    if case == "StackedExperts":  # It wraps no layer.
        return inner
    if case == "MixtureOfExperts":  # An expert gets single tokens.
        inner = [L.Reshape((1, 3)), *inner, L.Reshape((3,))]
    return [made(case, keras.Sequential(inner))]


def trained(case, scope=contextlib.nullcontext, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((None, 3)), L.Dense(3), *blocks(case, scope)])
    model.compile(keras.optimizers.SGD(0.05), lambda _, y: ops.mean(ops.sin(y + 1)), **options)
    batches = [(x, x) for x in (randn(3, 5, 3), randn(2, 6, 3, seed=1))]
    history = model.fit((batch for batch in batches), steps_per_epoch=2, shuffle=False, verbose=0)
    return np.float32(history.history["loss"]), model.get_weights()


pytestmark = [
    pytest.mark.slow_on("tensorflow", "jax"),
    pytest.mark.parametrize("case", [*NAMES, "twice"]),
    pytest.mark.filterwarnings("ignore:Layer .* with a mask attached"),
]


def test_compiled_under_remat_it_trains_as_it_does_eagerly(case):
    found = trained(case, lambda: keras.RematScope("full"), jit_compile=BACKEND != "torch")
    assert_close(found, trained(case, jit_compile=False, run_eagerly=True), 1e-3)


def test_compiled_under_mixed_precision_it_trains(case, mixed_precision):
    loss, (kernel, bias, *others) = trained(case, jit_compile=BACKEND != "torch")
    assert all(np.isfinite(x).all() for x in (loss, kernel, *others))
    assert bias.all()  # It starts at zero, so a gradient has come back through every layer.
