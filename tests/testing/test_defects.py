"""Each check catches a layer that has just its defect, and passes the layer without it."""

import logging
import random
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils.testing import check_layer, layer_report
from tests.export.runtimes import NATIVE, skip_without_runtime
from tests.helpers import BACKEND, randn

X = randn(4, 5, 3)


class Subject(keras.Layer):
    """A correct, unregistered layer. Each subclass changes one thing."""

    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor
        self.seeds = keras.random.SeedGenerator(0)
        self.supports_masking = True

    def build(self, shape):
        self.scale = self.add_weight(name="scale", shape=(shape[-1],), initializer="ones")
        self.steps = self.add_weight(shape=(), initializer="zeros", trainable=False, autocast=False)

    def call(self, x, training=False):
        if training:
            self.steps.assign_add(1)
        return self.finish(x * self.scale * self.factor, training)

    def finish(self, y, training):
        return y

    def get_config(self):
        return {**super().get_config(), "factor": self.factor}


def variant(finish=Subject.finish, **members):
    return type("Variant", (Subject,), {"finish": finish, **members})


def also_in_build(extra):
    def build(self, shape):
        Subject.build(self, shape)
        extra(self, shape)

    return build


def same_shape(self, shape):
    return shape


def noise(self, y):
    return keras.random.normal(ops.shape(y), dtype=y.dtype, seed=self.seeds)


def count_in_python(self, y, training):
    self.calls = getattr(self, "calls", 0) + training
    return y * (self.calls < 1000)


def late_dense(self, y, training):
    return self.dense(y) if training else y


def with_dense(self, **kwargs):
    Subject.__init__(self, **kwargs)
    self.dense = keras.layers.Dense(3)


def keep_constant(self, shape):
    self.constant = np.random.normal(size=3).astype("float32")


def loss_in_stock_cond(self, y, training):
    penalty = ops.sum(y**2)
    return ops.cond(penalty < 0, lambda: self.add_loss(penalty) or y, lambda: y)


def masked_call(self, x, mask=None):
    return x * self.scale * (1 if mask is None else ops.cast(mask, x.dtype))


def count_in_a_dict(self, y, training):
    self.state["calls"][0] += training
    return y * (self.state["calls"][0] < 1000)


def count_far_inside(self, y, training):
    self.state.blocks[-1]["calls"][0][0] += training
    return y * (self.state.blocks[-1]["calls"][0][0] < 1000)


def count_by_length(self, y, training):
    self.state.extend([None] * training)
    return y * (len(self.state) < 1000)


def holding(make_state):
    return also_in_build(lambda s, _: setattr(s, "state", make_state()))


def flip_rarely(self, y, training):
    flips = keras.random.uniform((), seed=self.seeds) < 0.1
    return ops.where(flips, ops.flip(y, 1), y) if training else y


def keep_for_inspection(self, y, training):
    y = y + noise(self, y) if training else y
    self.state = {"label": f"{training and random.random()}", "last": [y]}
    return y


def cache_length(self, y, training):
    self.length = getattr(self, "length", y.shape[1])
    return y / self.length


def add_positions(self, y, training):
    return y + ops.ones((5, 1), y.dtype)[: ops.shape(y)[1]]


def in_groups_of_five(self, y, training):
    return ku.merge_dims(ops.flip(ku.split_dim(y, 1, (-1, 5)), 2), 1, 2)


def cut_to_five(self, shape):
    return (shape[0], shape[1] and min(shape[1], 5), shape[2])


def double_in_place(self, x):
    x *= 2
    return x * self.scale


def noise_unless_false(default):
    def call(self, x, training=default):
        return x * self.scale if training is False else x + noise(self, x)

    return call


def count_every_call(self, y, training):
    self.steps.assign_add(1)
    return y


def project(self, y, training):
    y = y * keras.random.normal((3,), dtype=y.dtype, seed=3)
    return y + noise(self, y) if training else y


def mask_of_ones(self, x, mask=None):
    return None if mask is None else ops.ones_like(mask)


def widened_mask(self, x, mask=None):
    return None if mask is None else ops.logical_or(mask, ops.roll(mask, 1, 1))


def fill_gaps(self, x, mask=None):
    return x if mask is None else ops.where(mask[..., None], x, 1.0)


class Forgetful(Subject):
    """Its config leaves out all three arguments, and no attribute has one of their names."""

    def __init__(self, init="ones", penalty=None, limit=None, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(3, kernel_initializer=init, kernel_regularizer=penalty)
        self.shift = self.add_weight(shape=(), initializer="zeros", constraint=limit)

    def finish(self, y, training):
        return self.dense(y) + self.shift


class KeepsWhatItGets(Subject):
    def __init__(self, init, **kwargs):
        super().__init__(**kwargs)
        self.init = init
        self.shift = self.add_weight(shape=(), initializer=init)

    def get_config(self):
        return {**super().get_config(), "init": keras.saving.serialize_keras_object(self.init)}


def without_super(self):
    return {"factor": self.factor}


def without_kwargs(self, factor=1.0):
    Subject.__init__(self, factor)


def drops_by_default(self, x, training=True):
    return keras.random.dropout(x, 0.5, seed=self.seeds) if training else x


def with_brightness(self, **kwargs):
    Subject.__init__(self, **kwargs)
    self.brightness = keras.layers.RandomBrightness(0.1)


def needs_a_bool(self, x, training=None):
    return x * float(training)


def mask_of_ones_always(self, x, mask=None):
    return ops.ones(ops.shape(x)[:2], "bool")


def halve_padding(self, x, mask=None):
    return x if mask is None else ops.where(mask[..., None], x, x / 2)


GENERATOR = np.random.default_rng(0)
TRACED = ("tensorflow", "jax")
# name: (layer, the check that must fail, words of its message, backends where it does harm)
DEFECTS = {
    "nan": (variant(lambda s, y, t: ops.log(y)), "outputs", "NaN or infinity in inference"),
    "nan in training": (variant(lambda s, y, t: ops.log(y) if t else y), "outputs", "in training"),
    "random inference": (variant(lambda s, y, t: y + noise(s, y)), "outputs", "Two calls"),
    "input overwritten": (variant(call=double_in_place), "outputs", "overwrites", ("torch",)),
    "training unless told": (variant(call=noise_unless_false(None)), "outputs", "no `training`"),
    "training on None": (variant(call=noise_unless_false(False)), "outputs", "`training=None`"),
    "int seed": (
        variant(lambda s, y, t: keras.random.dropout(y, 0.5, seed=3) if t else y),
        "outputs",
        "`keras.random.dropout` has `seed=3`",
    ),
    "update in inference": (
        variant(lambda s, y, t: count_every_call(s, y, t) * ops.cast(s.steps < 20, y.dtype)),
        "outputs",
        "by call 20",
    ),
    "update that shows late": (
        variant(lambda s, y, t: count_every_call(s, y, t) * ops.cast(s.steps < 50_000, y.dtype)),
        "outputs",
        "after 100,000 calls at this pace",
    ),
    "dropout by default": (variant(call=drops_by_default), "outputs", "defaults to True"),
    "int seed in both phases": (
        variant(lambda s, y, t: keras.random.dropout(y, 0.5, seed=3)),
        "outputs",
        "`seed=3`",
    ),
    "crash on a plain call": (variant(call=needs_a_bool), "outputs", "call with no `training`"),
    "input overwritten beside augmentation": (
        variant(call=double_in_place, __init__=with_brightness),
        "outputs",
        "overwrites",
        ("torch",),
    ),
    "wrong shape": (
        variant(lambda s, y, t: y[..., :2], compute_output_shape=same_shape),
        "shapes",
        "infers float32[4, 5, 3] for output 0, but it is float32[4, 5, 2]",
    ),
    "wrong dtype": (
        variant(lambda s, y, t: y > 0, compute_output_shape=same_shape),
        "shapes",
        "it is bool",
    ),
    "batch in a reshape": (
        variant(lambda s, y, t: ops.reshape(y, (4, 5, 3))),
        "dynamic_sizes",
        "raised an error",
    ),
    "batch beside a -1": (
        variant(
            lambda s, y, t: ops.reshape(y, (4, -1)), compute_output_shape=lambda s, _: (None, None)
        ),
        "dynamic_sizes",
        "size 9",
    ),
    "batch in a slice": (
        variant(lambda s, y, t: y[:4], compute_output_shape=same_shape),
        "dynamic_sizes",
        "keeps the example's",
    ),
    "batch from build": (
        variant(
            lambda s, y, t: y / s.n,
            build=also_in_build(lambda s, shape: setattr(s, "n", shape[0] or 1)),
        ),
        "dynamic_sizes",
        "built for size 4 answers differently",
    ),
    "length": (
        variant(lambda s, y, t: y + ops.ones((5, 1), y.dtype), compute_output_shape=same_shape),
        "dynamic_sizes",
        "axis 1 of `input_0` has size 11",
    ),
    "length beside a -1": (
        variant(lambda s, y, t: ops.reshape(y, (-1, 5, 3)), compute_output_shape=same_shape),
        "dynamic_sizes",
        "No other length",
    ),
    "length from the first call": (
        variant(cache_length, compute_output_shape=same_shape),
        "dynamic_sizes",
        "saw first",
    ),
    "length cut in secret": (
        variant(lambda s, y, t: y[:, :5], compute_output_shape=same_shape),
        "dynamic_sizes",
        "infers float32[4, 11, 3] for output 0, but it is float32[4, 5, 3]",
    ),
    "static batch": (
        variant(lambda s, y, t: y / y.shape[0], compute_output_shape=same_shape),
        "dynamic_sizes",
        "traced with unknown sizes",
        ("tensorflow",),
    ),
    "python if": (
        variant(lambda s, y, t: y if ops.sum(y) > 0 else -y),
        "compiled",
        "smart_cond",
        TRACED,
    ),
    "numpy noise": (
        variant(lambda s, y, t: y + np.random.normal() if t else y),
        "compiled",
        "NumPy",
    ),
    "numpy noise beside keras's": (
        variant(lambda s, y, t: y + noise(s, y) + np.random.normal() if t else y),
        "compiled",
        "NumPy",
    ),
    "python counter": (variant(count_in_python), "compiled", "`Variant.calls`", TRACED),
    "counter in a dict": (
        variant(count_in_a_dict, build=holding(lambda: {"calls": [0]})),
        "compiled",
        "`Variant.state['calls'][0]`",
        TRACED,
    ),
    "counter far inside an object": (
        variant(
            count_far_inside,
            build=holding(lambda: SimpleNamespace(blocks=[{"calls": [[0]]} for _ in range(200)])),
        ),
        "compiled",
        "`Variant.state.blocks[199]['calls'][0][0]`",
        TRACED,
    ),
    "growing list": (
        variant(count_by_length, build=holding(list)),
        "compiled",
        "`len(Variant.state)`",
        TRACED,
    ),
    "rare python draw": (
        variant(lambda s, y, t: -y if t and random.random() < 0.05 else y),
        "compiled",
        "made only once",
    ),
    "rare numpy draw": (
        variant(lambda s, y, t: -y if t and np.random.rand() < 0.05 else y),
        "compiled",
        "made only once",
    ),
    "very rare python draw": (
        variant(lambda s, y, t: -y if t and random.random() < 1e-6 else y),
        "compiled",
        "made only once",
    ),
    "very rare numpy draw": (
        variant(lambda s, y, t: -y if t and np.random.rand() > 1 - 1e-6 else y),
        "compiled",
        "made only once",
    ),
    "rare draw from a module's generator": (
        variant(lambda s, y, t: -y if t and GENERATOR.random() < 0.08 else y),
        "compiled",
        "NumPy",
    ),
    "loss in a stock cond": (variant(loss_in_stock_cond), "compiled", "losses sum to", TRACED),
    "late sublayer": (
        variant(late_dense, __init__=with_dense),
        "build",
        "in training added the weight",
    ),
    "layer made in call": (
        variant(lambda s, y, t: keras.layers.Dense(3)(y), compute_output_shape=same_shape),
        "build",
        "never trained, for a `Dense`",
    ),
    "unused weight": (
        variant(build=also_in_build(lambda s, _: s.add_weight(name="spare", shape=(2,)))),
        "gradients",
        "spare",
    ),
    "stopped gradient": (variant(lambda s, y, t: ops.stop_gradient(y)), "gradients", "No gradient"),
    "rounding": (variant(lambda s, y, t: ops.round(y)), "gradients", "No gradient reaches"),
    "root of zero": (variant(lambda s, y, t: ops.sqrt(y * 0)), "gradients", "NaN or infinity"),
    "crash in training": (
        variant(lambda s, y, t: y[9] if t and 1 / 0 else y),
        "training",
        "ZeroDivision",
    ),
    "unseeded draw": (
        variant(lambda s, y, t: keras.random.dropout(y, 0.5) if t else y),
        "training",
        "jit_compile=True",
        ("jax",),
    ),
    "dropped argument": (
        lambda: variant(get_config=lambda s: {"name": s.name})(factor=2.0),
        "config",
        "`factor` is 2.0, but 1.0",
    ),
    "dropped default": (
        variant(get_config=lambda s: {"name": s.name}),
        "config",
        "no entry for `factor`",
    ),
    "dropped initializer": (lambda: Forgetful(init="zeros"), "config", "is Zeros(), but Ones()"),
    "dropped regularizer": (lambda: Forgetful(penalty="l2"), "config", "is L2(l2=0.01), but None"),
    "dropped constraint": (
        lambda: Forgetful(limit=keras.constraints.NonNeg()),
        "config",
        ".constraint` is NonNeg()",
    ),
    "dropped dtype": (
        lambda: variant(get_config=without_super)(dtype="float16"),
        "config",
        "`dtype` is 'float16', but 'float32'",
    ),
    "dropped base defaults": (
        variant(get_config=without_super),
        "config",
        "`dtype` or `trainable`",
    ),
    "array outside the weights": (
        variant(lambda s, y, t: ops.add(y, s.constant), build=also_in_build(keep_constant)),
        "saving",
        "answers differently",
    ),
    "float32 leak": (
        variant(lambda s, y, t: ops.cast(y, "float32")),
        "mixed_precision",
        "is float32",
    ),
    "float32 constant": (
        variant(lambda s, y, t: y + ops.ones(3, "float32")),
        "mixed_precision",
        "under mixed_",
    ),
    "float16 overflow": (
        variant(lambda s, y, t: y * 3e4 * 1e2),
        "mixed_precision",
        "mixed_float16",
    ),
    "hidden float16 overflow": (
        variant(lambda s, y, t: y * 900 / ops.stop_gradient(ops.sqrt(ops.square(y * 900) + 1))),
        "mixed_precision",
        "far off under mixed_float16",
    ),
    "lost mask": (variant(compute_mask=lambda s, x, mask: None), "masks", "no mask"),
    "mask of ones": (variant(compute_mask=mask_of_ones), "masks", "all True"),
    "mask of ones on an identity": (
        variant(call=lambda s, x: x, compute_mask=mask_of_ones),
        "masks",
        "all True",
    ),
    "mask of ones from nothing": (variant(compute_mask=mask_of_ones_always), "masks", "all True"),
    "mask of ones after use": (
        variant(call=halve_padding, compute_mask=mask_of_ones),
        "masks",
        "all True",
    ),
    "stale mask": (variant(lambda s, y, t: y[:, 1:]), "masks", "its mask has shape (4, 5)"),
    "mask of the wrong rank": (variant(call=masked_call), "masks", "on a mask of shape (4, 5)"),
    "if on training": (Subject, "tensor_training", "in_train_phase", TRACED),
    "if in an export": (
        variant(lambda s, y, t: y if ops.sum(y) > 0 else -y, compute_output_shape=same_shape),
        "export",
        "when it was exported",
    ),
}


def cases_of(table):
    """Some checks work alike on every backend, and the quick run has those only on torch."""
    alike = ("outputs", "build", "config", "saving", "masks")
    slow = pytest.mark.slow_on("tensorflow", "jax")
    return [pytest.param(name, marks=slow if table[name][1] in alike else []) for name in table]


@pytest.mark.parametrize("defect", cases_of(DEFECTS))
def test_the_defect_is_caught(defect):
    make, check, words, *backends = DEFECTS[defect]
    if backends and BACKEND not in backends[0]:
        pytest.skip("it does no harm on this backend")
    if check == "export":
        skip_without_runtime(NATIVE)
    axes = [1] * defect.startswith("length")
    result = layer_report(make, X, checks=[check], dynamic_axes=axes)[check]
    assert result.status == "failed"
    assert words in result.message


# name: (a correct layer that resembles a defect, the check that must pass it)
LOOKALIKES = {
    "rare seeded draw": (variant(flip_rarely), "compiled"),
    "values kept for inspection": (variant(keep_for_inspection), "compiled"),
    "longest length": (variant(add_positions, compute_output_shape=same_shape), "dynamic_sizes"),
    "length with a divisor": (variant(in_groups_of_five), "dynamic_sizes"),
    "declared cut": (
        variant(lambda s, y, t: y[:, :5], compute_output_shape=cut_to_five),
        "dynamic_sizes",
    ),
    "augmentation": (variant(call=noise_unless_false(True)), "outputs"),
    "wrapped augmentation": (
        lambda: keras.Sequential([keras.layers.RandomBrightness(0.5)]),
        "outputs",
    ),
    "fixed projection": (variant(project), "outputs"),
    "statistics in inference": (variant(count_every_call), "outputs"),
    "weightless layer made in call": (variant(lambda s, y, t: keras.layers.ReLU()(y)), "build"),
    "widened mask": (variant(compute_mask=widened_mask), "masks"),
    "mask from the data": (variant(compute_mask=lambda s, x, mask: ops.any(x != -1, -1)), "masks"),
    "filled gaps": (variant(call=fill_gaps, compute_mask=mask_of_ones), "masks"),
    "a logger": (variant(build=holding(lambda: logging.getLogger("keras"))), "config"),
    "object kept as it came": (lambda: KeepsWhatItGets(keras.initializers.HeNormal()), "config"),
    "no base arguments": (variant(__init__=without_kwargs, get_config=without_super), "config"),
}


@pytest.mark.parametrize("name", cases_of(LOOKALIKES))
def test_a_correct_lookalike_passes(name):
    make, check = LOOKALIKES[name]
    result = check_layer(make, X, checks=[check], dynamic_axes=[1])[check]
    assert result.status == ("skipped" if (check, BACKEND) == ("compiled", "torch") else "passed")


def test_the_layer_without_a_defect_passes():
    make = variant(lambda s, y, t: y + noise(s, y) if t else y)
    report = check_layer(lambda: make(factor=2.0), X, dynamic_axes=[1])
    skipped = [result.name for result in report if result.status != "passed"]
    assert skipped == (["compiled"] if BACKEND == "torch" else [])


class Router(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.small, self.large = keras.layers.Dense(2), keras.layers.Dense(2)

    def build(self, shape):
        self.small.build(shape)
        self.large.build(shape)

    def call(self, x):
        return ku.smart_cond(ops.max(x) > 50, lambda: self.large(x), lambda: self.small(x))


@pytest.mark.slow_on("tensorflow")
def test_a_branch_that_no_example_takes_is_a_skip_until_one_does():
    result = layer_report(Router, X, checks=["gradients"])["gradients"]
    assert (result.status, "more_examples" in result.message) == ("skipped", True)
    assert check_layer(Router, X, more_examples=[X * 100])["gradients"].status == "passed"


@pytest.mark.slow
@pytest.mark.backends("torch")
def test_torch_compile_runs_on_request():
    assert check_layer(Router, X, checks=["torch_compile"])["torch_compile"].status == "passed"
    broken = variant(lambda s, y, t: y + __import__("torch").compiler.is_compiling())
    assert not layer_report(broken, X, checks=["torch_compile"]).ok


@pytest.mark.gpu
def test_the_gpu_is_compared_with_the_cpu():
    assert check_layer(Subject, X, checks=["gpu"])["gpu"].status == "passed"
    broken = variant(lambda s, y, t: y + ku.device_of(y).startswith("cpu"))
    assert not layer_report(broken, X, checks=["gpu"]).ok
