"""One fault gives one failure, with a cause only on evidence. A correct layer gives none."""

import cProfile
import sys

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils import testing
from kerasutils.testing import Arguments, check_layer, layer_report
from tests.helpers import BACKEND, is_older, randn, run_python
from tests.testing.test_defects import (
    TRACED,
    Subject,
    X,
    also_in_build,
    late_dense,
    noise,
    same_shape,
    variant,
    with_dense,
)

PAIR = [randn(2, 4, 3), randn(2, 4, 3, seed=1)]


class Typo(keras.Layer):
    def call(self, x, training=False):
        return x * ops.random.uniform(ops.shape(x)) if training else x


TYPO_LINE = Typo.call.__code__.co_firstlineno + 1


class NoKwargs(keras.Layer):
    def __init__(self, units):
        super().__init__()
        self.scale = self.add_weight(shape=(units,), initializer="ones")

    def call(self, x):
        return x * self.scale


class NoneMasks(keras.Layer):
    def call(self, inputs, mask=None):
        y = inputs[0] + inputs[1]
        return y if mask is None else y * ops.cast(mask[0][..., None], y.dtype)


class Lazy(keras.Model):
    def build(self, shape):
        self.dense = L.Dense(2)

    def call(self, x):
        return self.dense(x)


class LeakyPool(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.pool, self.supports_masking = L.GlobalAveragePooling1D(), True

    def call(self, x):
        return self.pool(x * 2)

    def compute_mask(self, x, mask=None):
        return None


def stock_while(self, y, training):
    return ops.while_loop(lambda y, i: i < 3, lambda y, i: (y * y / 9, i + 1), (y, 0))[0]


def draws_in_a_stock_loop(self, y, training):
    return ops.fori_loop(0, 2, lambda _, y: y + noise(self, y), y) if training else y


def root_in_half_precision(self, y, training):
    return ops.sqrt(ops.square(y * 0) + 1e-12) + y


def stock_cond(self, y, training):
    return ops.cond(ops.sum(y[:, 0]) > -99, lambda: y + self.dense(y), lambda: y)


def half_loss(self, y, training):
    self.add_loss(ops.mean(y * y))
    return y


build_dense = also_in_build(lambda self, shape: self.dense.build(shape))


def through_python(self, y, training):
    import tensorflow as tf

    return y + tf.ensure_shape(tf.numpy_function(np.sign, [ops.stop_gradient(y)], y.dtype), y.shape)


def determinant(self, y, training):
    import tensorflow as tf

    return y * tf.linalg.det(y[:, :3])[:, None, None]


def config_with(**entries):
    return variant(get_config=lambda self: Subject.get_config(self) | entries)


# name: (layer, example, the one check that fails, words of its message, backends)
FAULTS = {
    "typo": (Typo, X, "outputs", f"test_causes.py:{TYPO_LINE}: return x * ops.random.uniform"),
    "no kwargs": (lambda: NoKwargs(3), X, "config", "unexpected keyword argument"),
    "derived entry": (config_with(width=3), X, "config", "an entry that `__init__` does not take"),
    "wrong entry": (config_with(factor=7.0), X, "config", "does have an entry"),
    "none masks": (NoneMasks, PAIR, "outputs", "[None, None]"),
    "lazy model": (Lazy, X[:, 0], "saving", "call each sublayer's `build`"),
    "leaky pool": (LeakyPool, X, "masks", "Values under the mask"),
    "random inference": (variant(lambda s, y, t: y + noise(s, y)), X, "outputs", "random draw"),
    "layer made in call": (variant(lambda s, y, t: L.Dense(3)(y)), X, "outputs", "inside `call`"),
    "late sublayer": (variant(late_dense, __init__=with_dense), X, "build", "building skips"),
    "python if": (
        variant(lambda s, y, t: y if ops.sum(y[:, 0]) > 0 else -y),
        X,
        "shapes",
        "autograph",
        TRACED,
    ),
    "stock while on JAX": (variant(stock_while), X, "gradients", "smart_while", ("jax",)),
    "stock while": (variant(stock_while), X, "training", "smart_while", ("tensorflow",)),
    "half loss": (variant(half_loss), X, "mixed_precision", "loss in half", ("tensorflow",)),
    "draw in a stock loop": (variant(draws_in_a_stock_loop), X, "outputs", "smart_scan", ("jax",)),
    "no kernel": (variant(through_python), X, "compiled", "no XLA kernel", ("tensorflow",)),
    "no half precision": (
        variant(determinant),
        X,
        "mixed_precision",
        "not take half",
        ("tensorflow",),
    ),
    "steep in float16": (variant(root_in_half_precision), X, "mixed_precision", "training step"),
    "short last batch": (
        variant(stock_cond, __init__=with_dense, build=build_dense),
        X,
        "training",
        "no gradient once sizes vary",
        ("tensorflow",),
    ),
    "wrong shape": (
        variant(lambda s, y, t: y[..., :2], compute_output_shape=same_shape),
        X,
        "shapes",
        "`compute_output_shape` disagrees",
    ),
}


# A fault that names no backend is found in the same way on each, and most cheaply on torch.
alike = pytest.mark.slow_on("tensorflow", "jax")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if FAULTS[name][4:] else alike) for name in FAULTS]
)
def test_one_fault_gives_one_failure(name):
    make, example, check, words, *backends = FAULTS[name]
    if backends and BACKEND not in backends[0]:
        pytest.skip("it does no harm on this backend")
    if name in ("no half precision", "short last batch") and is_older("tensorflow", "2.21"):
        pytest.skip("XLA fails in other ways there")
    axes = [1] if name == "short last batch" else None
    (failure,) = layer_report(make, example, dynamic_axes=axes).failures
    assert (failure.name, words in failure.message) == (check, True), failure.message


def test_no_cause_is_given_without_evidence_and_a_skip_names_its_prerequisite():
    report = layer_report(Typo, X)
    assert "Likely cause" not in report["outputs"].message
    assert report["training"].message == 'it needs "outputs" to pass first'
    assert not layer_report(Typo, X, checks=["training"]).ok


class Explicit(keras.Layer):
    def call(self, x, padding_mask=None):
        return x * 2 if padding_mask is None else x * ops.cast(padding_mask, x.dtype)[..., None]


class SecondIsTheSequence(keras.Layer):
    def call(self, inputs, mask=None):
        image, tokens = inputs
        weights = (
            ops.ones_like(tokens) if mask[1] is None else ops.cast(mask[1], tokens.dtype)[..., None]
        )
        return ops.mean(image, (1, 2)) + ops.sum(tokens * weights, 1)


class OwnBuildConfig(Subject):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.width = None

    def get_build_config(self):
        return {"width": 3}

    def build_from_config(self, config):
        self.width = config["width"]
        self.build((None, None, self.width))


class Unsorted(keras.Layer):
    def call(self, x):
        return ops.top_k(x, 7, sorted=False)[0]


class KeyedByObjects(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seen = {object(): 1, object(): 2}

    def call(self, x):
        return x * 2


def attention(self, y, training):
    return ops.dot_product_attention(*[y[:, :, None]] * 3)[:, :, 0]


def routed_dropout():
    return ku.layers.MixtureOfExperts([L.Dropout(0.3), L.Dropout(0.3)], 1)


@pytest.mark.parametrize(
    ("make", "example", "check"),
    [
        (Explicit, X, "masks"),
        (SecondIsTheSequence, [randn(2, 5, 5, 3), randn(2, 4, 3)], "masks"),
        (OwnBuildConfig, X, "config"),
        (KeyedByObjects, X, "config"),
        (variant(lambda s, y, t: ops.argmax(y, -1)), X, "gradients"),
        (variant(attention), X, "mixed_precision"),  # JAX has no float16 kernel for it on a CPU.
        (Unsorted, randn(4, 40), "compiled"),
        pytest.param(routed_dropout, X, "compiled", marks=pytest.mark.slow_on("tensorflow")),
    ],
)
def test_no_false_alarm(make, example, check):
    assert check_layer(make, example, checks=[check]).ok


def test_the_masked_input_can_be_named():
    example, options = [randn(2, 5, 5, 3), randn(2, 4, 3)], {"checks": ["masks"]}
    report = check_layer(SecondIsTheSequence, example, masked_input=1, **options)
    assert report["masks"].status == "passed"
    assert not layer_report(SecondIsTheSequence, example, masked_input=0, **options).ok
    with pytest.raises(ValueError, match="`masked_input` is 'nothing'"):
        layer_report(SecondIsTheSequence, example, masked_input="nothing")


@pytest.mark.backends("torch")
@pytest.mark.parametrize("off", ["no_grad", "inference_mode"])
def test_autograd_switched_off_by_the_caller(torch, off):
    with getattr(torch, off)():
        assert check_layer(lambda: L.Dense(2), X)["gradients"].status == "passed"


@pytest.mark.backends("jax")
def test_a_backend_without_gradients_skips_what_needs_them():
    code = "import keras, numpy as np; from kerasutils.testing import check_layer; "
    code += "print(check_layer(lambda: keras.layers.Dense(2), np.ones((2, 3)))['training'].message)"
    run = run_python("-c", code, backend="numpy")
    assert "has no gradients" in run.stdout, run.stderr


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="cProfile then hides nothing")
def test_what_a_profiler_hides_is_skipped():
    fixed = variant(lambda s, y, t: keras.random.dropout(y, 0.5, seed=3) if t else y)
    with cProfile.Profile():
        report = layer_report(fixed, X, checks=["outputs", "build"])
    assert [(r.status, "profiler" in r.message) for r in report] == [("skipped", True)] * 2


def test_expected_failures_by_backend_and_skips():
    other = "jax" if BACKEND == "torch" else "torch"
    options = {"checks": ["outputs", "config"], "skip": ["config"]}
    report = check_layer(Typo, X, expected_failures={"outputs": {BACKEND: "known"}}, **options)
    assert [result.status for result in report] == ["xfailed", "skipped"]
    assert not layer_report(Typo, X, expected_failures={"outputs": {other: "known"}}, **options).ok


def test_a_tolerance():
    drifts = variant(lambda s, y, t: y * (1 + 1e-3 * s.drift), __init__=drifting)
    assert not layer_report(drifts, X, checks=["saving"]).ok
    assert layer_report(drifts, X, checks=["saving"], tolerance=0.01).ok


def drifting(self, **kwargs):
    Subject.__init__(self, **kwargs)
    self.drift = float(np.random.choice([-1, 1]) * np.random.uniform(1, 2))


def test_dynamic_axes_by_parameter_for_examples_of_different_layouts():
    class Shift(keras.Layer):
        def call(self, x, by=None):
            return x + ops.ones((5, 1)) if by is None else x + by

    options = {"more_examples": [X, Arguments(x=X)], "checks": ["dynamic_sizes"]}
    example = Arguments(X, by=randn(3))
    assert layer_report(Shift, example, dynamic_axes={"by": {0: None}}, **options).ok
    assert not layer_report(Shift, example, dynamic_axes={"x": [1], "by": {0: None}}, **options).ok
    with pytest.raises(ValueError, match="names 'y'"):
        layer_report(Shift, example, dynamic_axes={"y": [1]})


def test_a_factory_that_raises_fails_its_own_case_only():
    mark = testing.parametrize_with_checks(
        [(lambda: 1 / 0, X), (L.ReLU, X, {"checks": ["outputs"]})]
    )
    broken, fine = (parameter.values[0] for parameter in mark.args[1])
    fine()
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        broken()
