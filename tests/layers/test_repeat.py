import keras
import numpy as np
import pytest
from keras import ops
from keras.layers import Dense, Rescaling

from kerasutils import layers
from tests.helpers import Fn, assert_close, counter, randn


@pytest.mark.parametrize(("tolerance", "expected"), [(None, [1 / 16, 4]), (0.6, [0.5, 4])])
def test_it_stops_below_the_tolerance_or_at_max_steps(mode, tolerance, expected):
    run = mode(layers.Repeat(Rescaling(0.5), 4, tolerance))
    assert [run(np.float32([[x]])).item() for x in (1, 64)] == expected


def test_what_a_mask_hides_does_not_keep_it_going(mode):
    masking, repeat = (
        keras.layers.Masking(64.0),
        layers.Repeat(keras.layers.Activation(lambda x: x / 2), 9, 0.6),
    )
    pool = keras.layers.GlobalAveragePooling1D()
    layer = Fn(lambda x: pool(repeat(x, mask=masking.compute_mask(x))), repeat)
    assert mode(layer)(np.float32([[[2], [64]]])).item() == 0.5


@pytest.mark.parametrize("tolerance", [None, 0.6])
def test_losses_and_writes_count_once_for_each_step(jit, tolerance):
    runs = counter()

    def halve(x):
        runs.assign_add(1)
        inner.add_loss(ops.sum(x))
        return x / 2

    inner = Fn(halve, runs)
    model = keras.Sequential([keras.Input((1,)), layers.Repeat(inner, 3, tolerance), Dense(1)])
    model.compile("sgd", lambda _, y: ops.sum(y) * 0, jit_compile=jit)
    loss = model.train_on_batch(np.float32([[2]]), np.float32([[0]]))
    assert (float(loss), runs.numpy()) == ((3.5, 3) if tolerance is None else (3, 2))


def test_it_takes_nested_inputs_and_reloads(tmp_path):
    a, b = inputs = [keras.Input((2,)), keras.Input((3,))]
    step = keras.Model(inputs, [Dense(2)(b), Dense(3)(a)])
    outer = [keras.Input((2,)), keras.Input((3,))]
    keras.Model(outer, layers.Repeat(step, 2)(outer)).save(tmp_path / "m.keras")
    x = [randn(4, 2), randn(4, 3)]
    assert_close(keras.saving.load_model(tmp_path / "m.keras").predict_on_batch(x), step(step(x)))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: layers.Repeat(abs, 2), TypeError, "`layer` must be a Keras layer"),
        (lambda: layers.Repeat(Dense(3), 0), ValueError, "at least 1"),
        (lambda: layers.Repeat(Dense(3), 2, "small"), TypeError, "`tolerance` must be a float"),
        (lambda: layers.Repeat(Dense(3), 2, -1.0), ValueError, "not negative"),
        (lambda: layers.Repeat(Dense(1), 2)(randn(4, 3)), ValueError, r"\(4, 1\) from `layer`"),
    ],
)
def test_bad_arguments_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_with_no_max_steps_it_runs_until_it_settles_or_meets_nan(mode):
    run = mode(layers.Repeat(Rescaling(0.5), tolerance=0.6))
    assert run(np.float32([[2**20]])).item() == 0.5
    assert np.isnan(run(np.float32([[np.nan]])))


def test_it_needs_a_reason_to_stop():
    with pytest.raises(ValueError, match="`max_steps`, or a `tolerance`"):
        layers.Repeat(Rescaling(0.5))


@pytest.mark.parametrize("checkpoints", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_with_a_tolerance_it_trains_in_a_remat_scope(checkpoints):
    def trained(remat):
        keras.utils.set_random_seed(0)
        with keras.RematScope(remat):
            block = keras.Sequential([Dense(2, "tanh"), Rescaling(0.5)])
            repeat = layers.Repeat(block, 9, 1e-3, checkpoints=checkpoints)
        model = keras.Sequential([keras.Input((2,)), Dense(2), repeat])
        model.compile(keras.optimizers.SGD(1.0), "mse")
        model.train_on_batch(randn(3, 2), randn(3, 2, seed=1))
        return model.get_weights()

    assert_close(trained("full"), trained(None))
