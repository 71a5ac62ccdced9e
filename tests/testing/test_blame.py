"""Faults that only watching a call can name, and layers that must not be blamed."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.testing import Arguments, check_layer, layer_report, model_report
from tests.helpers import randn

X = randn(4, 5, 3)
# Whole reports cost little on torch, and these faults are found in the same way everywhere.
whole = pytest.mark.slow_on("tensorflow", "jax")


class Cell(keras.Layer):
    state_size = 3

    def build(self, shape):
        self.scale = self.add_weight(shape=(3,), initializer="ones")

    def call(self, x, states):
        y = ops.tanh(x * self.scale + states[0])
        self.add_loss(ops.mean(ops.square(ops.cast(y, "float32"))))
        return y, [y]


class Scanning(keras.Layer):
    def __init__(self, is_stock=False, **kwargs):
        super().__init__(**kwargs)
        self.is_stock = is_stock

    def call(self, x):
        def step(total, x):
            self.add_loss(ops.mean(x))
            return total + x, total + x

        if self.is_stock:
            return ops.scan(step, x[:, 0], ops.swapaxes(x, 0, 1))[0]
        return ku.smart_scan(step, x[:, 0], x, axis=1)[0]


@pytest.mark.parametrize(
    ("make", "example", "words"),
    [
        (lambda: L.RNN(Cell()), X, "`Cell` calls `add_loss` inside an RNN cell"),
        (Cell, Arguments(X[:, 0], [X[:, 1]]), "`Cell` calls `add_loss` inside an RNN cell"),
        (lambda: Scanning(is_stock=True), X, "inside the body of `keras.ops.scan`"),
    ],
)
def test_a_loss_inside_a_stock_loop_is_named(make, example, words):
    (failure,) = layer_report(make, example, checks=["compiled", "gradients"]).failures
    assert words in failure.message
    assert "smart_scan" in failure.message


@whole
@pytest.mark.parametrize("make", [lambda: L.RNN(Cell(), unroll=True), Scanning])
def test_a_loss_in_an_unrolled_cell_or_in_our_scan_is_no_fault(make):
    assert layer_report(make, X, checks=["compiled"]).ok


@whole
@pytest.mark.parametrize("unroll", [False, True])
def test_in_a_model_the_cell_alone_is_blamed_and_only_if_it_is_in_a_loop(unroll):
    model = keras.Sequential([keras.Input((5, 3)), L.RNN(Cell(name="cell"), unroll=unroll)])
    failures = model_report(model, X).failures
    assert [(f.layer, f.name) for f in failures] == ([] if unroll else [("cell", "compiled")])


class Early(keras.Layer):
    def __init__(self, setting="supports_masking", value=True, again=False, **kwargs):
        setattr(self, setting, value)
        super().__init__(**kwargs)
        if again:
            setattr(self, setting, value)

    def call(self, x):
        return x * 2


class EarlyWithMask(Early):
    def call(self, x, mask=None):
        return x * 2


@pytest.mark.parametrize(
    ("make", "check", "name"),
    [
        (Early, "masks", "supports_masking"),
        (EarlyWithMask, "masks", "supports_masking"),
        (lambda: keras.Sequential([Early()]), "masks", "supports_masking"),
        (lambda: Early("supports_jit", False), "build", "supports_jit"),
        (lambda: Early("trainable", False), "build", "trainable"),
    ],
)
def test_a_setting_that_the_base_class_resets_is_named(make, check, name):
    (failure,) = layer_report(make, X, checks=["build", "masks"]).failures
    assert failure.name == check
    assert f"`self.{name}` is set before `super().__init__()`" in failure.message


def test_a_setting_that_is_made_again_afterwards_is_no_fault():
    assert check_layer(lambda: Early(again=True), X, checks=["masks"])["masks"].status == "passed"


class Log(keras.Layer):
    def call(self, x):
        return ops.log(x)


class Twice(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return x * 2 * self.scale


@whole
def test_only_the_layer_that_makes_a_nan_is_blamed():
    layers = [Twice(name="before"), Log(name="log"), Twice(name="after")]
    report = model_report(keras.Sequential([keras.Input((5, 3)), *layers]), X)
    assert [(f.layer, f.name) for f in report.failures] == [("log", "outputs")]
    assert report["before"]["gradients"].status == "passed"
    for name in ("outputs", "gradients", "saving"):
        result = report["after"][name]
        assert (result.status, "already holds NaN" in result.message) == ("skipped", True)


@whole
@pytest.mark.parametrize("make", [Twice, lambda: L.Activation("softmax")])
@pytest.mark.parametrize("value", [np.nan, -np.inf, -1e9])
def test_a_layer_is_not_blamed_for_its_example(make, value):
    x = X.copy()
    x[:, :, 0] = value
    skip = ["training"] * (make is Twice and value == -1e9)  # Its gradient really is that large.
    assert check_layer(make, x, skip=skip).ok


class Sampling(keras.Layer):
    def __init__(self, how, **kwargs):
        super().__init__(**kwargs)
        self.how, self.supports_masking = how, True
        self.seeds, self.dropout = keras.random.SeedGenerator(0), L.Dropout(0.5, **kwargs)

    def build(self, shape):
        self.gate = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        shape = ops.shape(x)
        if self.how == "dropout":
            return self.dropout(x, training=True) + self.gate
        if self.how == "numpy":
            return x + self.gate + float(np.random.normal())
        seed = None if self.how == "unseeded" else self.seeds
        noise = keras.random.normal(shape, dtype=x.dtype, seed=seed)
        if self.how == "rare":
            noise = ops.cast(noise[0, 0, 0] > 1.8, x.dtype)
        return x + noise * self.gate if self.how == "gated" else x + self.gate + noise


@pytest.mark.parametrize(
    "how",
    [
        pytest.param("unseeded", marks=pytest.mark.slow_on("tensorflow")),
        *(pytest.param(x, marks=whole) for x in ("seeded", "dropout", "numpy", "rare", "gated")),
    ],
)
def test_randomness_in_inference_fails_one_check(how):
    (failure,) = layer_report(lambda: Sampling(how), X, dynamic_axes=[1]).failures
    assert (failure.name, "random draw" in failure.message) == ("outputs", True)


class BuildsItsOwnWay(keras.Layer):
    """Its build config reads an attribute that only `build` sets."""

    def build(self, shape):
        self.width = shape[-1]
        self.scale = self.add_weight(shape=(self.width,), initializer="ones")

    def call(self, x):
        return x * self.scale

    def get_build_config(self):
        return {"width": self.width}

    def build_from_config(self, config):
        self.build((None, config["width"]))


class KeepsItsWidth(BuildsItsOwnWay):
    def __init__(self, width=None, **kwargs):
        super().__init__(**kwargs)
        self.width = width

    def get_config(self):
        return super().get_config() | {"width": self.width}


@whole
def test_a_layer_with_its_own_build_config_passes_alone_and_in_a_model():
    assert check_layer(BuildsItsOwnWay, X)["saving"].status == "passed"
    assert check_layer(lambda: keras.Sequential([BuildsItsOwnWay()]), X, checks=["config"]).ok
    assert check_layer(KeepsItsWidth, X, checks=["config"])["config"].status == "passed"
    model = keras.Sequential([keras.Input((5, 3)), BuildsItsOwnWay(name="own")])
    report = model_report(model, X)
    assert (report.failures, report["own"]["config"].status) == ([], "passed")


class Traced(keras.Layer):
    def call(self, x):
        return x * (2.0 if ku.is_symbolic_tensor(x) else 1.0)


@pytest.mark.backends("tensorflow", "jax")
def test_the_first_layer_that_differs_once_compiled_is_named():
    def make():
        return keras.Sequential([L.Dense(3), Traced(name="odd"), L.Dense(2)], name="net")

    message = layer_report(make, X, checks=["compiled"])["compiled"].message
    assert "The first layer that differs is `net/odd`" in message


class Limited(keras.Layer):
    def call(self, x):
        return x + ops.ones((8, 1))[: ops.shape(x)[1]]

    def compute_output_shape(self, shape):
        return shape


class Baked(keras.Layer):
    def call(self, x):
        return x[:, :5]

    def compute_output_shape(self, shape):
        return shape


@whole
def test_a_length_is_followed_past_a_layer_that_has_a_limit():
    model = keras.Sequential([keras.Input((None, 3)), Limited(), Baked(name="baked")])
    assert [f.layer for f in model_report(model, X, checks=["dynamic_sizes"]).failures] == ["baked"]
