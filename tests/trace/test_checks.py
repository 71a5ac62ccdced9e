"""`error_if` fails on the paths that are taken, and nowhere else."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, assert_close, gradients, randn
from tests.trace.failing import assert_fails

GOOD, BAD = np.float32([[1, 2], [3, 4]]), np.float32([[1, 2], [3, -4]])


def positive(x):
    return ku.error_if(x, x < 0, "a value is negative")


PLACES = {
    "bare": positive,
    "branch": lambda x: ku.smart_cond(ops.max(x) > 0, lambda: positive(x), lambda: x),
    "while": lambda x: ku.smart_while(
        lambda s: s[1] < 2, lambda s: (positive(s[0]), s[1] + 1), (x, 0), 3
    )[0],
    "scan": lambda x: ku.smart_scan(lambda state, row: (state, positive(row)), 0, x)[1],
    "route": lambda x: ku.smart_route(x[:, 0] > 2, [ops.abs, positive], x),
    "unused in a branch": lambda x: ku.smart_cond(
        ops.max(x) > 0, lambda: [positive(x), x][1], lambda: x
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_it_passes_values_on_and_fails_with_its_message(mode, place, request):
    run = mode(Fn(PLACES[place]))
    assert_close(run(GOOD), GOOD)
    assert_fails(request, lambda: run(BAD), "a value is negative")


def test_it_is_silent_where_the_code_does_not_run(mode):
    def always(x):
        return ku.error_if(x, True, "unreachable")

    def nonzero(x):  # It would fail on the zeros that stand in for rows and steps.
        return ku.error_if(x, ops.equal(x, 0), "zero")

    def call(x):
        x = ku.smart_cond(ops.min(x) > 0, lambda: positive(always(x)), lambda: x)
        x = ku.smart_while(lambda x: ops.min(x) > 0, always, x, 3)
        x = ku.smart_scan(lambda x, _: (always(x), None), x, length=0)[0]
        x = ku.smart_scan(lambda state, row: (state, nonzero(row)), 0, x)[1]
        return ku.smart_route(ops.cast(x[:, 1] < 0, "int32"), [positive, nonzero, always], x)

    assert_close(mode(Fn(call))(BAD), BAD)


def test_a_failure_ends_a_loop_that_would_go_on_for_ever(mode, request):
    def body(x):
        return ku.error_if(x + 1, x > 5, "it diverged")

    run = mode(Fn(lambda x: ku.smart_while(lambda x: ops.logical_not(ops.min(x) < 0), body, x)))
    assert_fails(request, lambda: run(GOOD), "it diverged")


@ku.autograph
def halvings(x):
    assert ops.min(x) > 0, "a value is negative"
    while ops.min(x) != 1:
        x = x / 2
    return x


def until_one(x):
    return ku.smart_while(lambda x: ops.min(x) != 1, lambda x: x / 2, positive(x))


@pytest.mark.parametrize("function", [halvings, until_one])
def test_a_later_loop_does_not_start_on_what_a_check_has_refused(mode, function, request):
    run = mode(Fn(function))
    assert_close(run(4 * GOOD), GOOD)
    assert_fails(request, lambda: run(BAD), "a value is negative")


def test_it_works_in_a_loop_of_the_frameworks_own_inside_a_branch(mode, request):
    def inner(x):
        return ops.fori_loop(0, 2, lambda i, x: positive(x), x)

    run = mode(Fn(lambda x: ku.smart_cond(ops.max(x) > 0, lambda: inner(x), lambda: x)))
    assert_close(run(GOOD), GOOD)
    assert_fails(request, lambda: run(BAD), "a value is negative")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("place", ["bare", "branch", "while", "scan", "route"])
def test_the_gradient_is_the_identitys(compiled, place):
    assert_close(gradients(lambda x: PLACES[place](x) ** 2, GOOD, compiled=compiled), [2 * GOOD])


def test_nesting_dtypes_and_masks_are_kept(mode):
    masking, pool = L.Masking(), L.GlobalAveragePooling1D()

    def call(x):
        given = {
            "z": masking(x),
            "a": [ops.cast(x, "int32"), None, x > 1],
            "h": ops.cast(x, "float16"),
        }
        found = ku.error_if(given, x > 9, "too large")
        assert list(found) == ["z", "a", "h"]
        return [pool(found["z"]), found["a"][0], found["a"][2], found["h"]]

    x = np.float32([[[2], [0]]])
    expected = [np.float32([[2]]), x.astype("int32"), x > 1, x.astype("float16")]
    assert_close(mode(Fn(call))(x), expected)


@pytest.mark.backends("tensorflow")
def test_under_xla_integers_and_bools_are_spoiled_too(tf):
    @tf.function(jit_compile=True, autograph=False)
    def run(x):
        return ku.error_if([tf.cast(x, t) for t in ("int32", "uint8", "bool")], x > 0, "")

    assert [y.numpy().item() for y in run(tf.ones(1))] == [-(2**31), 255, False]


@pytest.mark.backends("tensorflow", "jax")
def test_a_predicate_that_is_known_early_adds_nothing(compiled_mode):
    def call(x):
        for pred in (False, np.zeros(3, bool), ops.greater(x.shape[-1], 5)):
            assert ku.error_if(x, pred, "never") is x
        return x

    compiled_mode(Fn(call))(GOOD)


@pytest.mark.backends("jax", "torch")
def test_it_can_be_vectorized():
    def guarded(row):
        return ku.smart_cond(ops.min(row) > -9, lambda: positive(row), lambda: -row)

    x = np.float32([[1, 2], [-10, 3]])
    assert_close(ops.vectorized_map(guarded, ops.array(x)), np.float32([[1, 2], [10, -3]]))
    with pytest.raises(Exception, match="a value is negative"):
        ops.convert_to_numpy(ops.vectorized_map(guarded, ops.array(BAD)))


def test_in_a_functional_model_it_is_saved_and_keeps_the_mask(tmp_path, jit, request):
    inputs = keras.Input((None, 1))
    checked = ku.error_if({"x": L.Masking()(inputs)}, inputs > 5, "too large")
    keras.Model(inputs, L.GlobalAveragePooling1D()(checked["x"])).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    model.compile(jit_compile=jit)
    x = np.float32([[[2], [0]]])
    assert_close(model.predict_on_batch(x), [[2.0]])
    assert_fails(request, lambda: model.predict_on_batch(9 * x), "too large")


def test_in_tf_data_it_raises_on_any_backend(tf):
    def step(x):
        return ku.smart_cond(x != 0, lambda: ku.error_if(x, x > 1, "too large"), lambda: x)

    numbers = iter(tf.data.Dataset.range(3).map(step))
    assert [int(next(numbers)), int(next(numbers))] == [0, 1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        next(numbers)


@pytest.mark.parametrize("index", [-1, 2])
def test_a_switch_out_of_range_fails(mode, index, request):
    def call(x):
        return ku.smart_switch(ops.cast(ops.max(x), "int32"), [lambda: x * 0, lambda: x * 0 + 1])

    run = mode(Fn(call))
    assert run(np.float32([[1]])).item() == 1
    assert_fails(request, lambda: run(np.float32([[index]])), "out of range for 2 branches")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((GOOD, GOOD, "m"), r"tensor of bools. Received: float32\[2, 2\]"),
        ((GOOD, None, "m"), "Received: None"),
        ((GOOD, False, 3), "`message` must be a string"),
        ((randn(2), keras.Input((), dtype="bool"), "m"), "must be made of those too"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(TypeError, match=message):
        ku.error_if(*arguments)


@pytest.mark.parametrize("pred", [True, np.True_, [False, True], np.eye(2, dtype=bool)])
def test_a_predicate_in_any_form_raises_a_value_error(pred):
    with pytest.raises(ValueError, match=r"^stop$"):
        ku.error_if(GOOD, pred, "stop")
