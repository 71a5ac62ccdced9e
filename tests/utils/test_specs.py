import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku

KINDS = {
    "array": lambda: np.zeros((2, 3), "int32"),
    "tensor": lambda: ops.zeros((2, 3), "int32"),
    "variable": lambda: keras.Variable(np.zeros((2, 3)), dtype="int32", trainable=False),
    "keras tensor": lambda: keras.KerasTensor((2, 3), "int32"),
    "input spec": lambda: keras.InputSpec("int32", (2, 3)),
    "input spec by axes": lambda: keras.InputSpec("int32", ndim=2, axes={0: 2, -1: 3}),
    "spec": lambda: ku.get_tensor_spec(np.zeros((2, 3), "int32")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_same_spec_and_is_left_alone(kind):
    x = KINDS[kind]()
    spec = ku.get_tensor_spec(x, dynamic_batch=True)
    assert (tuple(spec.shape), spec.dtype, spec.name) == ((None, 3), "int32", None)
    assert {spec} == {ku.get_tensor_spec(np.zeros((9, 3), "int32"), True)}
    assert tuple(ku.get_tensor_spec(x).shape) == (2, 3)
    assert spec != ku.get_tensor_spec(x)


def test_other_frameworks_tensors_give_the_same_spec(tf, jax, torch):
    tensors = [tf.ones((2, 3)), tf.TensorSpec((2, 3)), jax.numpy.ones((2, 3)), torch.ones(2, 3)]
    assert set(ku.get_tensor_spec(tensors)) == {ku.get_tensor_spec(np.ones((2, 3), "float32"))}


def test_rank_0_and_unknown_rank_have_no_batch():
    assert tuple(ku.get_tensor_spec(np.float32(1), True).shape) == ()
    unknown = keras.InputSpec("float32")
    assert ku.get_tensor_spec(unknown, True) == ku.get_tensor_spec(unknown)


def test_an_explicit_name_wins():
    named = ku.get_tensor_spec(keras.InputSpec("float32", (2,), name="old"))
    assert ku.get_tensor_spec(named, True).name == "old"
    assert ku.get_tensor_spec(named, name="new").name == "new"
    assert named.name == "old"


def test_structure_is_kept_and_other_leaves_give_none():
    spec = ku.get_tensor_spec(np.ones(2))
    assert ku.get_tensor_spec({"a": (np.ones(2), 3), "b": "x"}) == {"a": (spec, None), "b": None}


def test_sparseness_is_kept():
    sparse, dense = (keras.KerasTensor((2, 3), sparse=flag) for flag in (True, False))
    assert ku.get_tensor_spec(sparse, True) != ku.get_tensor_spec(dense, True)


@pytest.mark.backends("tensorflow")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamic_batch", [False, True])
def test_specs_equal_keras_2s_and_are_input_signatures(tf, dynamic_batch):
    keras_2 = pytest.importorskip("tf_keras.src.utils.tf_utils")
    ragged = tf.ragged.constant([[[1, 2]], []], ragged_rank=1, row_splits_dtype=tf.int32)
    for x in (tf.ones((2, 3)), tf.constant("a"), tf.sparse.eye(2), ragged):
        spec = ku.get_tensor_spec(x, dynamic_batch)
        assert spec == keras_2.get_tensor_spec(x, dynamic_batch)
        assert tf.function(lambda x: 1, input_signature=[spec])(x) == 1


def test_inputs_like_keeps_structure_and_dtypes():
    inputs = ku.inputs_like({"x": ops.ones((2, 3)), "more": [np.ones(2, "int32"), np.True_]})
    found = [(x.shape, x.dtype) for x in (inputs["x"], *inputs["more"])]
    assert found == [((None, 3), "float32"), ((None,), "int32"), ((), "bool")]
    assert inputs["x"].name == "x"


def test_inputs_like_refuses_what_is_no_tensor():
    with pytest.raises(TypeError, match=r"`example\['a'\]\[0\]` must be an array"):
        ku.inputs_like({"a": [1.0]})
