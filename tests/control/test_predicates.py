"""What the conditionals take and refuse, when the predicate is known now."""

from functools import partial

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, never

FORMS = {
    "python": lambda value: value,
    "numpy scalar": np.int64,
    "numpy bool": lambda value: np.bool_(value),
    "array": lambda value: np.array([[value]], "uint8"),
    "bool tensor": lambda value: ops.convert_to_tensor(bool(value)),
    "int tensor": lambda value: ops.convert_to_tensor([value]),
    "variable": lambda value: keras.Variable(value, dtype="int32", trainable=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_known_predicate_calls_one_branch_and_returns_its_result_untouched(form):
    result = object()
    assert ku.smart_cond(FORMS[form](3), lambda: result, never) is result
    assert ku.smart_cond(FORMS[form](0), never, lambda: result) is result


def test_none_is_false():
    assert ku.smart_cond(None, never, lambda: 2) == 2
    assert ku.in_train_phase(never, 2) == 2


def test_an_int_is_true_however_large():
    assert ku.smart_cond(np.array(2**32), lambda: 1, never) == 1


def test_other_frameworks_tensors_are_predicates(tf, jax, torch):
    for pred in (tf.constant(True), jax.numpy.array([1]), torch.tensor(True)):
        assert ku.smart_cond(pred, lambda: 1, never) == 1


@pytest.mark.parametrize(
    "pred", [0.0, np.float32(1), np.array([1.0]), "True", [True], (1,), lambda: True, {}], ids=type
)
def test_non_predicates_are_refused(pred):
    with pytest.raises(TypeError, match="`pred` must be a bool or an int"):
        ku.smart_cond(pred, never, never)


def test_a_float_tensor_is_refused(mode):
    layer = Fn(lambda x: ku.smart_cond(ops.sum(x), lambda: x, lambda: x))
    with pytest.raises((TypeError, RuntimeError), match=r"Received: float32\[\]"):
        mode(layer)(np.ones((2, 3), "float32"))


@pytest.mark.parametrize("shape", [(0,), (2,), (1, 2)])
@pytest.mark.parametrize(
    "convert", [np.asarray, ops.convert_to_tensor, partial(keras.Variable, trainable=False)]
)
def test_a_predicate_has_exactly_one_element(shape, convert):
    with pytest.raises(ValueError, match="exactly one element"):
        ku.smart_cond(convert(np.ones(shape, bool), dtype="bool"), never, never)


@pytest.mark.parametrize("pred", [True, False, np.True_])
def test_a_branch_must_be_callable_taken_or_not(pred):
    with pytest.raises(TypeError, match="`true_fn` must be a function"):
        ku.smart_cond(pred, 1, lambda: 2)
    with pytest.raises(TypeError, match="`false_fn` must be a function"):
        ku.smart_cond(pred, lambda: 1, None)
    with pytest.raises(TypeError, match="`default` must be a function"):
        ku.smart_case([(pred, lambda: 1)], None)
    with pytest.raises(TypeError, match=r"`branches\[1\]` must be a function"):
        ku.smart_switch(0, [lambda: 1, 2])


@pytest.mark.parametrize(
    "conditional",
    [
        lambda p: ku.smart_cond(p, never, never),
        lambda p: ku.smart_case([(p, never)], never),
        lambda p: ku.smart_switch(p, [never]),
        lambda p: ku.in_train_phase(1, 2, p),
    ],
)
def test_a_keras_tensor_points_to_the_layer(conditional):
    with pytest.raises(TypeError, match=r"kerasutils\.layers\.Cond\("):
        conditional(keras.Input(batch_shape=(), dtype="bool"))


@given(st.lists(st.booleans(), max_size=5))
def test_case_is_a_chain_of_ifs(preds):
    expected = preds.index(True) if True in preds else -1
    pairs = [(p, (lambda i=i: i) if i == expected else never) for i, p in enumerate(preds)]
    assert ku.smart_case(pairs, lambda: -1) == expected


@pytest.mark.parametrize("pairs", [{True: never}, [True], [(True, never, never)], 3])
def test_case_takes_only_pairs(pairs):
    with pytest.raises(TypeError, match="pred_fn_pairs"):
        ku.smart_case(pairs, never)


@pytest.mark.parametrize("index", [-1, 2, np.array([2]), np.int64(2**32)], ids=repr)
def test_a_known_index_out_of_range_raises(index):
    with pytest.raises(ValueError, match="out of range for 2 branches"):
        ku.smart_switch(index, [never, never])


def test_a_variable_index_out_of_range_fails():
    index = keras.Variable(7, dtype="int32", trainable=False)
    with pytest.raises(Exception, match="out of range for 2 branches"):
        ku.smart_switch(index, [never, never])


def test_switch_needs_an_index_and_a_branch():
    with pytest.raises(TypeError, match="`index`"):
        ku.smart_switch(None, [never])
    with pytest.raises(ValueError, match="empty"):
        ku.smart_switch(0, [])


def test_in_train_phase_takes_values_or_functions():
    assert ku.in_train_phase(1, never, training=True) == 1
    assert ku.in_train_phase(never, lambda: 2, training=False) == 2
