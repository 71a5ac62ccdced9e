"""Which call is blamed for a value or a gradient that is not finite."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.helpers import BACKEND, Fn, randn, to_numpy

X = np.float32([[1, -2, 3], [-1, 2, 4]])
NAN = np.float32([[1, np.nan, 3], [1, 2, 4]])


def parent(function, **children):
    """Make a layer that runs `function(x, **layers)`, with a named layer for each child."""
    layers = {name: Fn(child, name=name) for name, child in children.items()}
    model = Fn(lambda x: function(x, **layers), *layers.values(), name="net")
    model.built = True
    return model


def chain(**steps):
    return keras.Sequential([Fn(step, name=name) for name, step in steps.items()], name="net")


def hide(x):
    return ops.where(x > 0, x, -np.inf)


def impute(x):
    return ops.where(ops.isnan(x), 1.0, x)


def same(x):
    return x * 1


CASES = {
    "a leaf": (lambda: chain(a=same, log=ops.log, b=same), X, "log"),
    "an overflow": (lambda: chain(exp=lambda x: ops.exp(x * 99), b=lambda x: x - x), X, "exp"),
    "a parent, before": (lambda: parent(lambda x, a: a(ops.log(x)), a=same), X, "net"),
    "a parent, after": (lambda: parent(lambda x, a: ops.log(a(x)), a=same), X, "net"),
    "the earlier of two": (
        lambda: parent(lambda x, a, b, c: a(x) + b(x) + c(x), a=same, b=ops.log, c=ops.sqrt),
        X,
        "b",
    ),
    "after a softmax layer": (lambda: chain(a=hide, b=ops.softmax, c=lambda x: x / x), X, "c"),
    "after the parent's softmax": (
        lambda: parent(lambda x, a: ops.log(ops.softmax(a(x)) - 1), a=hide),
        X,
        "net",
    ),
    "beside a softmax, in one layer": (
        lambda: chain(a=hide, b=lambda x: ops.sqrt(ops.softmax(x) - 1)),
        X,
        "b",
    ),
    "an absorbed mask alone": (lambda: chain(a=hide, b=ops.softmax), X, None),
    "a row that is all masked": (lambda: chain(a=hide, b=ops.softmax), -np.abs(X), "a"),
    "minus infinity that is not absorbed": (lambda: chain(a=hide, b=same, c=same), X, "a"),
    "the harmful one of two minus infinities": (
        lambda: parent(
            lambda x, a, b, c: ops.softmax(a(x)) * b(x) * ops.softmax(c(x)),
            a=hide,
            b=lambda x: ops.log(ops.relu(x)),
            c=hide,
        ),
        X,
        "b",
    ),
    "a NaN that does not last": (lambda: chain(log=ops.log, b=impute), X, "log"),
    "the NaN that lasts": (
        lambda: parent(lambda x, a, b, c: c(b(a(x)) - 9) + 1, a=ops.log, b=impute, c=ops.log),
        X,
        "c",
    ),
    "after missing inputs were filled": (
        lambda: parent(lambda x, log: log(-impute(x)) + 1, log=ops.log),
        NAN,
        "log",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_call_that_made_it(case):
    make, x, name = CASES[case]
    report = ku.inspect_run(make(), x)
    assert getattr(report.first_nonfinite, "name", None) == name
    assert report.cause == (name and "layer")


def test_the_inputs_or_a_weight_are_named():
    dense = L.Dense(2, name="dense")
    model = keras.Sequential([keras.Input((3,)), L.ReLU(), dense, L.Dense(1, name="b")], name="net")
    report = ku.inspect_run(chain(a=same), NAN)
    assert (report.first_nonfinite.name, report.cause) == ("net", "inputs")
    assert report.findings == ["The inputs hold NaN."]
    dense.bias.assign(np.float32([0, np.inf]))
    report = ku.inspect_run(model, X)
    assert (report.first_nonfinite.name, report.cause) == ("dense", "weight")
    assert f"The weight `{dense.bias.path}` is not finite" in str(report)


def test_a_fixed_mask_of_minus_infinities_is_no_faulty_weight():
    mask = keras.Variable(np.float32([0, -np.inf, 0]), trainable=False)
    report = ku.inspect_run(Fn(lambda x: ops.log(ops.softmax(x + mask) - 1), mask), X)
    assert report.cause == "layer"


def compiled(*layers, loss="mse"):
    model = keras.Sequential([keras.Input((3,)), *layers], name="net")
    model.compile(keras.optimizers.SGD(1.0), loss, run_eagerly=True)
    return model


def zeros(name="zeros"):
    return L.Dense(2, kernel_initializer="zeros", name=name)


class Penalty(keras.Layer):
    def call(self, x):
        self.add_loss(ops.sum(ops.log(x - 9)))
        return x


def test_the_loss_the_targets_or_an_added_loss_are_named():
    model = compiled(zeros(), loss=lambda y, guess: ops.log(guess - y))
    report = ku.inspect_run(model, X, targets=np.ones((2, 2)))
    assert (report.cause, report.first_nonfinite_gradient) == ("loss", None)
    assert ku.inspect_run(model, X, targets=NAN[:, :2]).findings[0] == "The targets hold NaN."
    report = ku.inspect_run(compiled(zeros(), Penalty(name="penalty")), X, targets=X[:, :2])
    assert report.findings == [
        "`net/penalty` makes NaN from finite values, in a loss that it adds."
    ]


def test_dicts_of_inputs_and_targets():
    inputs = {name: keras.Input((1,), name=name) for name in "ba"}
    dense = L.Dense(1, kernel_initializer="ones")
    model = keras.Model(inputs, {"z": dense(inputs["a"]), "y": dense(inputs["b"])})
    model.compile("sgd", {"z": "mse", "y": "mae"})
    report = ku.inspect_run(model, {"a": [[3.0]], "b": X[:1, :1]}, targets={"y": [[5]], "z": [[1]]})
    assert report.loss == (3 - 1) ** 2 + (5 - 1)
    assert not any(to_numpy(model.metrics_variables))


def test_a_compute_loss_that_takes_no_training():
    class Own(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return ops.sum(y_pred) + ops.sum(x)

    model = Own([L.Dense(1, kernel_initializer="ones")])
    model.compile("sgd")
    assert ku.inspect_run(model, X, gradients=True).loss == 2 * X.sum()


class Root(keras.Layer):
    def build(self, shape):
        self.square = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        return x + ops.sqrt(self.square)


def around(function):
    inner = zeros("inner")
    inner.build((None, 3))
    return Fn(lambda x: function(inner, x), inner, name="outer")


@pytest.mark.parametrize(
    ("layers", "name"),
    [
        (lambda: [zeros(), L.Activation(ops.sqrt, name="root"), L.Dense(2)], "root"),
        (lambda: [zeros(), Root(name="root"), L.Dense(2)], "root"),
        (lambda: [around(lambda inner, x: ops.sqrt(inner(x)))], "outer"),
        (lambda: [Fn(lambda x: ops.sqrt(x * 0)), zeros()], None),  # No weight lies before it.
    ],
    ids=["activation", "weight", "parent", "harmless"],
)
def test_the_backward_pass_that_made_it(layers, name):
    report = ku.inspect_run(compiled(*layers()), X, targets=np.ones((2, 2)))
    assert report.first_nonfinite is None
    assert getattr(report.first_nonfinite_gradient, "name", None) == name


def test_the_backward_pass_of_the_loss():
    model = compiled(zeros(), loss=lambda y, guess: ops.sqrt(guess))
    assert ku.inspect_run(model, X, targets=np.ones((2, 2))).findings == [
        "The backward pass of the loss of `net` makes the first non-finite gradient."
    ]


@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")  # Keras 3.16, of its RNNs.
def test_gradient_norms_are_those_of_a_training_step():
    embed, idle = L.Embedding(5, 3, mask_zero=True, name="embed"), L.Dense(3, name="idle")
    idle.build((None, 3))
    skip = Fn(lambda x: ku.smart_cond(ops.sum(x) > 1e9, lambda: idle(x), lambda: x * 2), idle)
    skip.supports_masking = True
    options = {"kernel_regularizer": "l2", "activity_regularizer": "l1", "name": "head"}
    # On TensorFlow the loss finds the softmax's logits, without which it would clip this much.
    bias = keras.initializers.Constant([30 if BACKEND == "tensorflow" else 1, 0])
    head = L.Dense(2, "softmax", bias_initializer=bias, **options)
    model = keras.Sequential([embed, skip, L.SimpleRNN(2, name="rnn"), head])
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy", run_eagerly=True)
    ids, labels, weights = np.int32([[1, 2, 0], [3, 0, 0]]), np.int32([0, 1]), np.float32([1, 3])

    report = ku.inspect_run(model, ids, training=True, targets=labels, sample_weight=weights)
    assert report.weights_without_gradient == [weight.path for weight in idle.weights]
    idle.trainable, before = False, {id(w): to_numpy(w).copy() for w in model.weights}
    assert report.loss == pytest.approx(model.train_on_batch(ids, labels, weights), rel=1e-5)
    for call, layer in [
        (report.calls[0], model),
        (report.calls[1], embed),
        (report.calls[-1], head),
    ]:
        steps = np.concatenate([(to_numpy(w) - before[id(w)]).ravel() for w in layer.weights])
        assert call.gradient_norm == pytest.approx(np.linalg.norm(steps), rel=1e-3)
    assert report.calls[2].gradient_norm == 0


@pytest.mark.usefixtures("mixed_precision")
@pytest.mark.slow_on("jax")
def test_a_mixture_in_mixed_precision():
    mixture = ku.layers.MixtureOfExperts([L.Dense(3) for _ in range(3)], top_k=1, name="mixture")
    report = ku.inspect_run(compiled(mixture), x := randn(6, 3), training=True, targets=x)
    (route,) = [choice for choice in report.control if choice.kind == "route"]
    chosen = to_numpy(mixture.choose(x)[1])
    assert list(route.value) == np.bincount(chosen.ravel(), minlength=3).tolist()
    assert report.calls[1].outputs[0].dtype == "bfloat16"
    assert report.calls[1].gradient_norm > 0
