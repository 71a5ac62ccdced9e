"""Layers with an everyday bug fail just one check, and right layers that resemble them pass."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.testing import Arguments, check_layer, layer_report, model_report
from tests.helpers import BACKEND, randn

X = randn(4, 5, 6)
# These checks work alike on every backend, and a whole report costs least on torch.
alike = pytest.mark.slow_on("tensorflow", "jax")


def layer_of(function, *, passes_masks=False):
    """Make a layer that scales its input by a weight, and then applies `function`."""

    class Subject(keras.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.supports_masking = passes_masks

        def build(self, shape):
            self.scale = self.add_weight(name="scale", shape=shape[-1:], initializer="ones")

        def call(self, x):
            return function(x * self.scale)

    return Subject


def reshape_for_transpose(x):
    batch, time, width = ops.shape(x)
    return ops.transpose(ops.reshape(x, (time, batch, width)), (1, 0, 2))


def positions_along_the_batch(x):
    return x + ops.cumsum(ops.ones_like(x), axis=0)


def softmax_by_hand(x, shift=0.0):
    weights = ops.exp(x - shift)
    return weights / ops.sum(weights, -1, keepdims=True)


def length(x, epsilon=0.0):
    return ops.sqrt(ops.sum(x * x, -1, keepdims=True) + epsilon)


def entropy(x):
    p = ops.softmax(x)
    return -ops.sum(p * ops.log(p), -1)


def if_any_is_large(then):
    return lambda x: ku.smart_cond(ops.max(x) > 2.2, lambda: then(x), lambda: x)


def halve_until_small(x):
    return ku.smart_while(lambda x: ops.max(ops.abs(x)) > 1, lambda x: x / 2, x, 16)


def mask_the_last_two(x):
    return ops.where(ops.arange(6) < 4, x, -np.inf)


class Centering(keras.Layer):
    def __init__(self, trains_mean=False, always_updates=False, **kwargs):
        super().__init__(**kwargs)
        self.trains_mean, self.always_updates = trains_mean, always_updates

    def build(self, shape):
        options = {"initializer": "zeros", "trainable": self.trains_mean, "autocast": False}
        self.mean = self.add_weight(name="mean", shape=shape[-1:], **options)

    def call(self, x, training=False):
        if training or self.always_updates:
            self.mean.assign(0.9 * self.mean + 0.1 * ops.cast(ops.mean(x, (0, 1)), "float32"))
        return x - ops.cast(self.mean, x.dtype)


class ClipsItsWeight(keras.Layer):
    """At first the assignment changes nothing."""

    def build(self, shape):
        self.scale = self.add_weight(name="scale", shape=(), initializer="ones", autocast=False)

    def call(self, x, training=False):
        if training:
            self.scale.assign(ops.clip(self.scale, -5, 5))
        return x * ops.cast(self.scale, x.dtype)


class AlwaysTrains(keras.Layer):
    def build(self, shape):
        self.norm = L.BatchNormalization(dtype=self.dtype_policy)
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x, training=True)


class EntropyPenalty(keras.Layer):
    def call(self, x):
        self.add_loss(ops.mean(entropy(ops.cast(x, "float32"))))
        return x


class Scaled(keras.Layer):
    """Its branch starts almost closed, as in CaiT."""

    def build(self, shape):
        self.gate = self.add_weight(shape=shape[-1:], initializer=keras.initializers.Constant(1e-6))

    def call(self, x):
        return x + self.gate * ops.softmax(x, 0)


class RareReset(ClipsItsWeight):
    def call(self, x):
        ku.smart_cond(ops.max(x) > 1e6, lambda: self.scale.assign(1.0), lambda: self.scale * 1)
        return x * ops.cast(self.scale, x.dtype)


def pooling(pool):
    class Subject(keras.Layer):
        def call(self, x, mask=None):
            weights = ops.ones_like(x[..., 0]) if mask is None else ops.cast(mask, x.dtype)
            return ops.mean(x, 1) if mask is None else pool(x, weights[..., None])

        def compute_mask(self, x, mask=None):
            return None

    return Subject


ROWS = ("rows", "another answer")
# name: (the layer, the one check that fails, words of its message)
BUGS = {
    "softmax over the batch": (layer_of(lambda x: ops.softmax(x, axis=0)), *ROWS),
    "reshape for transpose": (layer_of(reshape_for_transpose, passes_masks=True), *ROWS),
    "batch statistics": (layer_of(lambda x: x - ops.mean(x, (0, 1)), passes_masks=True), *ROWS),
    "maximum with no axis": (layer_of(lambda x: x / (1 + ops.max(ops.abs(x)))), *ROWS),
    "clipping by the batch": (layer_of(lambda x: x / ops.maximum(ops.max(x) / 4, 1)), *ROWS),
    "roll along the batch": (layer_of(lambda x: x - ops.roll(x, 1, 0)), *ROWS),
    "first row for first step": (layer_of(lambda x: x - x[:1]), *ROWS),
    "positions along the batch": (layer_of(positions_along_the_batch), *ROWS),
    "mixing in a branch": (layer_of(if_any_is_large(lambda x: x - ops.mean(x, 0))), *ROWS),
    "mixing, time first": (layer_of(lambda x: ops.softmax(ops.swapaxes(x, 0, 1), 1)), *ROWS),
    "mixing, then merged": (layer_of(lambda x: ku.merge_dims(ops.softmax(x, 0), 0, 1)), *ROWS),
    "normalization that always trains": (AlwaysTrains, *ROWS),
    "mixing behind a tiny weight": (Scaled, *ROWS),
    "count with no axis": (pooling(lambda x, m: ops.sum(x * m, 1) / ops.sum(m)), "masks", "others"),
    "one mask for all": (pooling(lambda x, m: ops.sum(x * m[:1], 1)), "masks", "under the mask"),
    "zero times infinity": (pooling(lambda x, m: ops.max(x - (1 - m) * np.inf, 1)), "masks", "NaN"),
    "weight reset in a rare branch": (RareReset, "gradients", "which is trainable"),
    "norm with no epsilon": (layer_of(lambda x: x / length(x)), "outputs", "input of zeros"),
    "softmax by hand": (layer_of(softmax_by_hand), "outputs", "scaled to a size of 1,000"),
    "sharp softmax by hand": (layer_of(lambda x: softmax_by_hand(9 * x)), "outputs", "stable op"),
    "log of a softmax": (layer_of(entropy), "outputs", "holds NaN"),
    "NaN in a loss": (EntropyPenalty, "outputs", "Loss 0 of the layer"),
    "length with no epsilon": (layer_of(length), "gradients", "input of zeros"),
    "epsilon outside the root": (layer_of(lambda x: x / (length(x) + 1e-3)), "gradients", "zeros"),
    "sigmoid by hand": (layer_of(lambda x: 1 / (1 + ops.exp(-x))), "gradients", "overflows"),
    "softplus by hand": (layer_of(lambda x: ops.log(1 + ops.exp(x))), "gradients", "size of 1,000"),
    "elu by hand": (
        layer_of(lambda x: ops.where(x > 0, x, ops.exp(x) - 1)),
        "gradients",
        "smart_route",
    ),
    "root behind a where": (
        layer_of(lambda x: ops.where(x > 0, ops.sqrt(x), x)),
        "gradients",
        "smart_route",
    ),
    "trainable statistic": (lambda: Centering(True), "gradients", "mean`, which is trainable"),
    "trainable statistic in inference": (lambda: Centering(True, True), "outputs", "Two calls"),
    "weight clipped in call": (ClipsItsWeight, "gradients", "`constraint`"),
}
ON_EVERY_BACKEND = ("softmax over the batch", "epsilon outside the root", "trainable statistic")


@alike
@pytest.mark.parametrize("name", BUGS)
def test_one_bug_gives_one_failure(name):
    make, check, words = BUGS[name]
    (failure,) = layer_report(make, X).failures
    assert (failure.name, words in failure.message) == (check, True), failure.message


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.parametrize("name", ON_EVERY_BACKEND)
def test_a_backend_that_traces_finds_the_bug_too(name):
    make, check, words = BUGS[name]
    assert words in layer_report(make, X, checks=[check])[check].message


RIGHT = {
    "softmax over the features": layer_of(ops.softmax),
    "time first": layer_of(lambda x: ops.swapaxes(x, 0, 1)),
    "a summary beside the rows": layer_of(lambda x: [x, ops.mean(x, 0)[:4]]),
    "a choice for the batch": layer_of(if_any_is_large(ops.tanh)),
    "a loop for the batch": layer_of(halve_until_small),
    "shifted softmax": layer_of(lambda x: softmax_by_hand(x, ops.max(x, -1, keepdims=True))),
    "norm with an epsilon": layer_of(lambda x: x / length(x, 1e-3)),
    "exp": layer_of(ops.exp),
    "a difference of exps": layer_of(lambda x: ops.exp(x) - ops.exp(ops.flip(x, -1) / 2)),
    "an exp that nearly overflows": layer_of(lambda x: ops.exp(x / 45)),
    "minus infinity as a mask": layer_of(mask_the_last_two, passes_masks=True),
    "softmax of masked logits": layer_of(lambda x: ops.softmax(mask_the_last_two(x))),
    "routed root": layer_of(lambda x: ku.smart_route(x > 0, [None, ops.sqrt], x)),
    "large input refused": layer_of(lambda x: softmax_by_hand(ku.error_if(x, x > 9, "too large"))),
    "moving statistic": Centering,
    "masked mean": pooling(lambda x, m: ops.sum(x * m, 1) / ops.sum(m, 1)),
}


@alike
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_layer_that_resembles_a_bug_passes(name):
    report = check_layer(RIGHT[name], X)
    checks = ("outputs", "rows", "gradients", "training", "mixed_precision")
    assert [report[check].status for check in checks] == ["passed"] * 5, report


@alike
@pytest.mark.parametrize(
    "merge", [lambda x: x, lambda x: ops.swapaxes(x, 0, 1), if_any_is_large(abs)]
)
def test_an_output_that_merges_the_batch_is_no_fault(merge):
    make = layer_of(lambda x: ku.merge_dims(merge(x), 0, 1))
    result = layer_report(make, X, checks=["rows"])["rows"]
    assert result.status == "skipped"
    assert "not their order" in result.message or "another way" in result.message


@alike
@pytest.mark.parametrize("example", [np.ones((4, 6)), np.zeros((4, 6)), X[:1]])
def test_rows_that_are_all_alike_hide_no_mixing(example):
    make = layer_of(lambda x: x - ops.mean(x, 0))
    assert layer_report(make, example, checks=["rows"])["rows"].status == "failed"


@alike
def test_a_mask_in_the_example_hides_no_nan_at_large_values():
    class Attend(keras.Layer):
        def call(self, x, bias):
            return softmax_by_hand(x + bias)

    example = Arguments(X, np.where(np.arange(6) < 4, 0 * X, -np.inf))
    assert "holds NaN" in layer_report(Attend, example, checks=["outputs"])["outputs"].message


@alike
def test_a_pole_at_zero_is_no_fault():
    assert check_layer(layer_of(ops.log), np.abs(X) + 1, checks=["outputs", "gradients"]).ok


class Lookup(keras.Layer):
    def call(self, x, table):
        return ops.matmul(ops.softmax(ops.matmul(x, ops.transpose(table))), table)


class Scores(keras.Layer):
    def call(self, x):
        return ops.softmax(ops.matmul(x["query"], ops.transpose(x["keys"])), 0)


class Shifted(keras.Layer):
    def call(self, x, step):
        return ops.softmax(x, 0) + ops.cast(step, x.dtype)


class Brightest(keras.Layer):
    def call(self, x):
        return (x := ops.cast(x, "float32")) / ops.max(x)


IMAGES = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3))


@alike
@pytest.mark.parametrize(
    ("make", "example", "axes"),
    [
        (Scaled, X, [0, 1]),
        (Scaled, X, {0: "batch_size"}),
        (Shifted, Arguments(X, np.array(3, "int32")), None),
        (Brightest, IMAGES.astype("uint8"), None),
        (layer_of(lambda x: x - ops.min(x)), np.maximum(X, 0), None),
    ],
)
def test_no_way_to_describe_the_example_hides_mixing(make, example, axes):
    assert (
        layer_report(make, example, dynamic_axes=axes, checks=["rows"])["rows"].status == "failed"
    )


@alike
def test_an_exp_beside_a_softmax_by_hand_does_not_get_it_a_pass():
    make = layer_of(lambda x: [softmax_by_hand(x), ops.exp(x)])
    assert layer_report(make, X, checks=["outputs"])["outputs"].status == "skipped"


@alike
@pytest.mark.parametrize("example", [np.ones((2, 6)), np.zeros((2, 6)), X[0, :1]])
def test_a_constant_example_makes_no_weight_unused(example):
    def make():
        return keras.Sequential([L.Dense(6), L.BatchNormalization()])

    assert check_layer(make, example, checks=["gradients"])["gradients"].status == "passed"


class Neighbours(keras.Layer):
    def call(self, x, edges):
        return x + ops.segment_sum(ops.take(x, edges[0], 0), edges[1], ops.shape(x)[0])


@alike
@pytest.mark.parametrize(
    ("make", "example", "axes", "status"),
    [
        (Lookup, Arguments(X, randn(4, 6)), {"table": {0: None}}, "passed"),
        (Lookup, Arguments(X, randn(7, 6)), None, "passed"),
        (layer_of(lambda x: ops.softmax(x, 0)), X, {0: None}, "skipped"),
        (Neighbours, Arguments(X, np.int32([[0, 1, 2], [1, 2, 3]])), None, "skipped"),
        (layer_of(lambda x: ops.einsum("atd,btd->ab", x, x)), X, None, "skipped"),
        (layer_of(ops.mean), X, None, "skipped"),
        (layer_of(lambda x: ops.cumsum(x, 0)), X, {0: "time", 1: "batch"}, "passed"),
        (Scores, {"query": X[0], "keys": randn(7, 6)}, None, "skipped"),
    ],
)
def test_what_has_no_batch_axis_is_no_fault(make, example, axes, status):
    report = layer_report(make, example, dynamic_axes=axes, checks=["rows"])
    assert report["rows"].status == status


@pytest.mark.parametrize("loop", ["ours", "stock"])
def test_a_loop_that_never_ends_on_zeros_is_given_up(loop):
    is_small, double = (lambda x: ops.max(ops.abs(x)) < 9), (lambda x: x * 2)
    make = layer_of(
        lambda x: (ku.smart_while if loop == "ours" else ops.while_loop)(is_small, double, x)
    )
    result = layer_report(make, X, checks=["outputs"])["outputs"]
    assert (result.status, "may never end" in result.message) == ("skipped", True)


@alike
def test_a_stock_preprocessing_layer_is_not_blamed_for_its_gradient():
    def make():
        return keras.Sequential([L.AutoContrast(), L.Dense(2)])

    result = check_layer(make, randn(2, 4, 4, 3), checks=["gradients"])["gradients"]
    assert (result.status, "preprocessing" in result.message) == ("passed", True)


@alike
@pytest.mark.parametrize("name", ["softmax over the batch", "norm with no epsilon"])
def test_in_a_model_only_the_layer_with_the_bug_is_blamed(name):
    make, check, _ = BUGS[name]
    model = keras.Sequential([keras.Input((5, 6)), L.Dense(6), make(name="odd"), Centering()])
    assert [(f.layer, f.name) for f in model_report(model, X).failures] == [("odd", check)]


def by_autograd(energy, x, **options):
    import torch

    x = x.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(energy(x), x, **options)[0]


def by_backward(energy, x):
    x = x.detach().requires_grad_()
    energy(x).backward(inputs=[x])
    return x.grad


def by_keras(energy, x):
    if not hasattr(ops, "grad"):
        pytest.skip("this Keras has no `ops.grad`")
    return ops.grad(energy)(x)


# name: (the way to take the gradient, whether training loses it on torch)
SLOPES = {
    "keras": (by_keras, True),
    "autograd": (by_autograd, True),
    "backward": (by_backward, True),
    "jacobian": (lambda f, x: __import__("torch").autograd.functional.jacobian(f, x), True),
    "numpy": (lambda energy, x: ops.array(np.sign(by_autograd(energy, x).cpu().numpy())), False),
    "create_graph": (lambda energy, x: by_autograd(energy, x, create_graph=True), False),
    "func": (lambda energy, x: __import__("torch").func.grad(energy)(x), False),
    "stopped": (lambda energy, x: ops.stop_gradient(by_keras(energy, x)), False),
    "sign": (lambda energy, x: ops.sign(by_keras(energy, x)), False),
}


@pytest.mark.parametrize("name", SLOPES if BACKEND == "torch" else ["keras"])
def test_a_gradient_inside_a_layer_must_not_be_lost(name):
    slope, is_lost = SLOPES[name]

    class Force(keras.Layer):
        """Its weight gets a gradient by another way too, so only a part of it can be missing."""

        def build(self, shape):
            self.stiffness = self.add_weight(shape=shape[-1:], initializer="ones")

        def call(self, x):
            return x * self.stiffness - slope(lambda x: ops.sum(ops.sin(x * self.stiffness)), x)

    result = layer_report(Force, X, checks=["gradients"])["gradients"]
    if is_lost and BACKEND == "torch":
        assert all(words in result.message for words in ("create_graph", "test_everyday_bugs.py"))
    else:
        assert result.status == "passed", result.message


class Stateful(keras.Layer):
    """Calls `function` with itself, so that it can use a gate that starts at zero and a mean."""

    def __init__(self, function):
        super().__init__()
        self.function, self.is_first = function, True

    def build(self, *_):
        self.gate = self.add_weight(name="gate", shape=(), initializer="zeros")
        self.mean = self.add_weight(name="mean", shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        return keras.tree.map_structure(lambda y: y + self.gate, self.function(self, x, training))


def first_call_assigns(own, x, _):
    if own.is_first:
        own.is_first = False
        own.gate.assign(ops.mean(x))
    return x


def mean_of_directions(own, x, training):
    if training:
        own.mean.assign(ops.mean(x / ops.norm(x)))
    return x - own.mean


def standardized(_, x, __):
    x = ops.cast(x, "float32")
    return x / ops.max(x, -1, keepdims=True)


def within_capacity(_, x, __):
    return x * ops.cast(ops.cumsum(ops.ones_like(x[:, :1, :1]), 0) <= 8, x.dtype)


HIDDEN = {
    "first call": (first_call_assigns, X, "gradients"),
    "state": (mean_of_directions, X, "outputs"),
    "black image": (standardized, np.full((2, 3), 9, "uint8"), "outputs"),
    "capacity": (within_capacity, X, "rows"),
    "beside an overflow": (lambda _, x, __: [ops.exp(x), 1 / (1 + ops.exp(-x))], X, "gradients"),
    "beside a pole": (lambda _, x, __: [ops.log(x * x), ops.sqrt(ops.sum(x * x))], X, "gradients"),
}
if BACKEND == "torch":
    HIDDEN["gate"] = (
        lambda own, x, _: x + own.gate * by_autograd(lambda x: ops.sum(ops.sin(x)), x),
        X,
        "gradients",
    )


@alike
@pytest.mark.parametrize("name", HIDDEN)
def test_a_bug_that_the_plain_example_hides_is_found(name):
    function, example, check = HIDDEN[name]
    assert (
        layer_report(lambda: Stateful(function), example, checks=[check])[check].status == "failed"
    )


@alike
@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda xs: ops.softmax(ops.where(xs[1] > 0, xs[0], -np.inf)), [X[0, :2, :2], np.eye(2)]),
        (lambda p: ops.log(p + 1e-6) - ops.log(1 - p + 1e-6), np.float32([[0.2, 0.9], [0.5, 0.1]])),
    ],
)
def test_masks_and_probabilities_keep_their_range(function, example):
    report = check_layer(
        lambda: Stateful(lambda _, x, __: function(x)), example, checks=["outputs"]
    )
    assert report["outputs"].status == "passed"
