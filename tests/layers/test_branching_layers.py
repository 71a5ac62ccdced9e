"""What `Cond`, `StochasticDepth` and `WarmupGate` each promise, against plain layers."""

import keras
import numpy as np
import pytest
from keras import ops
from keras.layers import Dense, Rescaling

import kerasutils as ku
from kerasutils import layers
from tests.helpers import Fn, HideZeros, assert_close, counter, randn

X = np.abs(randn(4, 3)) + 1


class Spy(keras.Layer):
    """Doubles its input, counts its calls in training, and adds a loss of 10."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.runs = counter()
        self.supports_masking = True

    def call(self, x, training=False):
        if training:
            self.runs.assign_add(1)
        self.add_loss(ops.sum(x) * 0 + 10)
        return x * 2


def on_sign(cond):
    return Fn(lambda x: cond(x, pred=ops.sum(x) > 0), cond)


def on_flag(cond, flag):
    return Fn(lambda x: cond(x, pred=flag), cond)


def test_cond_runs_the_chosen_layer(mode):
    a, b = Dense(2), keras.Sequential([Dense(5), Dense(2)])
    run = mode(on_sign(layers.Cond(a, b)))
    assert_close(run(X), a(X))
    assert_close(run(-X), b(-X))


def test_cond_with_a_python_predicate_builds_both_and_allows_any_shapes():
    inputs, cond = keras.Input((3,)), layers.Cond(Dense(2), Dense(5))
    assert [cond(inputs, pred=p).shape for p in (True, False)] == [(None, 2), (None, 5)]
    assert len(cond.weights) == 4


@pytest.mark.parametrize("make", [keras.KerasTensor, lambda shape, dtype: ops.ones(shape, dtype)])
def test_cond_with_a_tensor_predicate_refuses_branches_that_differ(make):
    with pytest.raises(ValueError, match=r"shape \(4, 2\) from `true_layer` .* \(4, 3\) from"):
        layers.Cond(Dense(2))(make((4, 3), "float32"), pred=make((), "bool"))


def test_cond_checks_its_predicate_when_the_model_is_built():
    inputs = keras.Input((3,))
    with pytest.raises(TypeError, match="`pred` must be a bool"):
        layers.Cond(Dense(3))(inputs, pred=ops.sum(inputs))
    with pytest.raises(ValueError, match="exactly one element"):
        layers.Cond(Dense(3))(inputs, pred=inputs > 0)


def test_cond_takes_nested_and_integer_inputs(tmp_path):
    def branch():
        ids, scale = keras.Input((2,), dtype="int32"), keras.Input((1,))
        return keras.Model([ids, scale], keras.layers.Embedding(4, 1)(ids)[..., 0] * scale)

    inputs = [keras.Input((2,), dtype="int32"), keras.Input((1,))]
    cond = layers.Cond(branch(), branch())
    keras.Model(inputs, cond(inputs, pred=ops.sum(inputs[1]) > 0)).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    for sign, layer in ((1, cond.true_layer), (-1, cond.false_layer)):
        x = [np.int32([[1, 3]]), np.float32([[sign]])]
        assert_close(model.predict_on_batch(x), layer(x))


def test_stochastic_depth_skips_or_scales_the_whole_batch(mode):
    spy = Spy()
    run = mode(layers.StochasticDepth(spy, 0.25, seed=0), training=True)
    factors = [np.unique((run(X) / X).round(3)).item() for _ in range(60)]
    ran = sum(factor != 1 for factor in factors)
    np.testing.assert_allclose(sorted(set(factors)), [1, 1 + 2 / 0.75], atol=1e-3)
    assert 35 <= ran == spy.runs.numpy() <= 55


@pytest.mark.parametrize(
    ("rate", "training", "factor"), [(0.9, False, 3), (0, True, 3), (1, True, 1)]
)
def test_stochastic_depth_without_chance(rate, training, factor):
    assert_close(layers.StochasticDepth(Spy(), rate)(X, training=training), X * factor)


def test_warmup_gate_counts_only_training_steps(mode):
    gate = layers.WarmupGate(Rescaling(2.0), steps=2)
    train, infer = mode(gate, training=True), mode(gate, training=False)
    factors = [(run(X) / X).mean() for run in (infer, train, infer, infer, train, infer, train)]
    assert factors == [1, 1, 1, 1, 1, 2, 2]
    assert gate.step.numpy() == 3


def test_warmup_gate_saves_its_counter(tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.WarmupGate(Rescaling(2.0), steps=1)])
    model(X, training=True)
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(X), X * 2)


# Each wraps `inner` so that it runs, or is skipped, in training on positive inputs.
WRAPPERS = {
    "Cond": lambda inner, runs: on_sign(layers.Cond(*((inner, None) if runs else (None, inner)))),
    "Cond, Python": lambda inner, runs: on_flag(layers.Cond(inner), runs),
    "StochasticDepth": lambda inner, runs: layers.StochasticDepth(
        inner, 1e-9 if runs else 1 - 1e-6
    ),
    "WarmupGate": lambda inner, runs: layers.WarmupGate(inner, 0 if runs else 100),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def no_loss(y, prediction):
    return ops.sum(prediction) * 0


@each_wrapper
@pytest.mark.parametrize("runs", [True, False])
def test_added_losses_count_when_run_and_regularizers_always(wrap, runs, jit):
    spy = Spy()
    dense = Dense(3, bias_initializer="ones", bias_regularizer=keras.regularizers.L1(1.0))
    model = keras.Sequential([keras.Input((3,)), wrap(keras.Sequential([spy, dense]), runs)])
    model.compile("sgd", no_loss, jit_compile=jit)
    assert model.train_on_batch(X, X) == pytest.approx(13 if runs else 3)
    assert spy.runs.numpy() == runs


def test_losses_of_nested_wrappers_count_once(jit):
    inner = keras.Sequential([Spy(), layers.WarmupGate(Spy(), 0), layers.WarmupGate(Spy(), 9)])
    model = keras.Sequential([keras.Input((3,)), layers.WarmupGate(inner, 0), Dense(3)])
    model.compile("sgd", no_loss, jit_compile=jit)
    assert model.train_on_batch(X, X) == pytest.approx(20)


@each_wrapper
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_skipped_weights_get_a_zero_gradient(wrap, run_eagerly):
    # AdamW decays a weight whose gradient is zero, and passes over one that has none.
    dense = Dense(3, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((3,)), wrap(dense, False)])
    model.compile(keras.optimizers.AdamW(0.5, weight_decay=1.0), "mse", run_eagerly=run_eagerly)
    model.train_on_batch(X, X * 2)
    assert_close(dense.kernel.numpy(), np.full((3, 3), 0.5, "float32"))


@pytest.mark.parametrize(
    "make", [lambda spy: layers.StochasticDepth(spy, 1e-9), lambda spy: layers.WarmupGate(spy, 0)]
)
def test_training_may_be_a_tensor(make, mode):
    spy = Spy()
    layer = make(keras.Sequential([keras.layers.Dropout(1e-9), spy]))
    run = mode(Fn(lambda x: layer(x, training=ops.sum(x) > 0), layer))
    for x in (X, -X, X):
        run(x)
    assert spy.runs.numpy() == 2


class MaskedMean(keras.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x, mask=None):
        mask = ops.cast(mask, x.dtype)[..., None]
        return x * 0 + ops.sum(x * mask, 1, keepdims=True) / ops.sum(mask, 1, keepdims=True)

    def compute_output_shape(self, shape):
        return shape


PADDED = np.float32([[[2], [4], [0]]])


@pytest.mark.parametrize(
    ("apply", "mean"),
    [
        (lambda x: layers.Cond(MaskedMean())(x, pred=ops.sum(x) > 0), 3),
        (lambda x: layers.Cond(MaskedMean())(x, pred=ops.sum(x) < 0), 3),
        (lambda x: layers.StochasticDepth(MaskedMean(), 0.5)(x), 6),
        (lambda x: layers.WarmupGate(MaskedMean(), 0)(x), 3),
        (lambda x: layers.WarmupGate(MaskedMean(), 1)(x), 3),
    ],
)
def test_masks_reach_the_inner_layer_and_the_output(apply, mean):
    inputs = keras.Input((None, 1))
    outputs = keras.layers.GlobalAveragePooling1D()(apply(keras.layers.Masking()(inputs)))
    assert keras.Model(inputs, outputs).predict_on_batch(PADDED).item() == mean


def test_a_mask_argument_is_used_and_not_left_on_the_input():
    x = ops.convert_to_tensor(PADDED)
    outputs = layers.Cond(MaskedMean())(x, pred=True, mask=np.array([[True, False, False]]))
    assert_close(outputs, np.full((1, 3, 1), 2, "float32"))
    assert_close(keras.layers.GlobalAveragePooling1D()(x), np.float32([[2]]))


def test_a_mask_made_by_one_branch_reaches_the_next_layer():
    inputs = keras.Input((None, 1))
    x = layers.Cond(keras.layers.Masking())(inputs, pred=ops.sum(inputs) > 0)
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(x))
    assert [model.predict_on_batch(x).item() for x in (PADDED, -PADDED)] == [3, -2]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: layers.Cond(lambda x: x), TypeError, "`true_layer` must be a Keras layer"),
        (lambda: layers.StochasticDepth(Dense(3), 1.5), ValueError, "from 0 to 1"),
        (lambda: layers.StochasticDepth(Dense(3), "0.5"), TypeError, "`rate` must be a float"),
        (lambda: layers.StochasticDepth(Dense(1), 0.5)(X), ValueError, r"\(4, 1\) from `block`"),
        (lambda: layers.WarmupGate(Dense(3), -1), ValueError, "at least 0"),
        (lambda: layers.WarmupGate(Dense(3), 1.5), TypeError, "`steps` must be an int"),
        (lambda: layers.WarmupGate(Dense(1), 1)(X), ValueError, r"\(4, 1\) from `layer`"),
    ],
)
def test_bad_arguments_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.gpu
@each_wrapper
def test_layers_train_on_a_gpu_with_no_setting(wrap):
    model = keras.Sequential([keras.Input((3,)), wrap(Dense(3), True)])
    model.compile("sgd", "mse")
    model.fit(X, X, verbose=0)
    assert {ku.device_of(x) for x in (model(X), *model.weights)} == {ku.default_device()}


WRAP = {
    "Cond": lambda layer: lambda x: layers.Cond(layer)(x, pred=ops.sum(x**2) >= 0),
    "StochasticDepth": lambda layer: layers.StochasticDepth(layer, 0.5),
    "WarmupGate": lambda layer: layers.WarmupGate(layer, 0),
    "Windowed": lambda layer: layers.Windowed(layer, 2),
    "Repeat": lambda layer: layers.Repeat(layer, 2, tolerance=1e-9),
}


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


@pytest.mark.parametrize("name", WRAP)
def test_a_wrapped_layer_may_be_used_outside_too(name, tmp_path):
    dense, inputs, x = Dense(3), keras.Input((2, 3)), randn(4, 2, 3)
    model = keras.Model(inputs, WRAP[name](dense)(dense(inputs)))
    assert_close(reloaded(model, tmp_path)(x), model(x))


@keras.saving.register_keras_serializable(package="tests")
class AddsItsMask(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, x, mask=None):
        return x + ops.cast(mask, x.dtype)[..., None]


@pytest.mark.parametrize("name", ["Cond", "StochasticDepth", "WarmupGate"])
def test_a_wrapped_layer_may_need_its_mask(name, tmp_path):
    inputs, x = keras.Input((2, 1)), np.float32([[[5], [0]]])
    model = keras.Model(inputs, WRAP[name](AddsItsMask())(keras.layers.Masking()(inputs)))
    expected = np.float32([[[6], [0]]]) + x * (name == "StochasticDepth")
    assert_close(reloaded(model, tmp_path)(x), expected)


def test_a_variable_predicate_stays_live_in_a_functional_model_and_is_saved(tmp_path):
    flag, inputs = keras.Variable(False, dtype="bool", trainable=False), keras.Input((3,))
    model = keras.Model(inputs, layers.Cond(Rescaling(2))(inputs, pred=flag))
    assert_close(model.predict_on_batch(X), X)
    flag.assign(True)
    assert_close(model.predict_on_batch(X), X * 2)
    assert_close(reloaded(model, tmp_path)(X), X * 2)


def test_a_numpy_bool_counts_as_a_python_one():
    assert layers.Cond(Dense(2), Dense(5))(X, np.prod(X.shape) > 4).shape[1] == 2


def test_a_skipped_float8_layer_keeps_its_scales():
    dense, inputs = Dense(3), keras.Input((3,))
    model = keras.Model(inputs, layers.Cond(dense)(inputs, pred=ops.sum(inputs) > 0))
    dense.quantize("float8")
    model.compile("sgd", "mse")
    before = dense.get_weights()
    model.train_on_batch(-X, X)
    assert_close(dense.get_weights(), before)


@pytest.mark.parametrize("seed", [-1, 2**31])
def test_a_seed_that_some_backend_would_refuse_is_refused_at_once(seed):
    with pytest.raises(ValueError, match="`seed` must be"):
        layers.StochasticDepth(Dense(3), 0.5, seed=seed)


class Phase(keras.Layer):
    def call(self, x, training=None):
        return ku.in_train_phase(ops.ones_like(x), ops.zeros_like(x), training)


@pytest.mark.parametrize("name", WRAP)
def test_a_tensor_training_flag_still_reaches_the_next_layer(name, mode):
    inputs = keras.Input((2, 3))
    first, second = keras.Model(inputs, WRAP[name](Dense(3))(inputs)), Phase()

    class Both(keras.Layer):
        def call(self, x, training=None):
            return second(first(x))

    both = Both()
    run = mode(Fn(lambda x: both(x, training=ops.sum(x) > 0), both, first))
    assert [run(np.full((1, 2, 3), sign, "float32")).mean() for sign in (1, -1)] == [1, 0]


@pytest.mark.parametrize("name", WRAP)
def test_a_wrapper_leaves_its_layers_default_for_training_alone(name):
    class TrainsByDefault(keras.Layer):
        def call(self, x, training=True):
            return x * 0 + (10 if training else 0)

    assert_close(
        WRAP[name](TrainsByDefault())(ops.zeros((1, 2, 3))), np.full((1, 2, 3), 10, "float32")
    )


def test_a_mask_that_a_layer_puts_on_its_input_stays_in_its_branch():
    inputs = keras.Input((2, 1))
    hidden = layers.Cond(HideZeros())(Rescaling(1.0)(inputs), pred=ops.sum(inputs) > 0)
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(hidden))
    x = np.float32([[[2], [0]]])
    assert [model.predict_on_batch(each).item() for each in (x, -x)] == [2, -1]
