"""Each private name that backends/ leans on still means what we take it to mean."""

import keras
import pytest
from keras import ops

import kerasutils as ku
from kerasutils.backends import keras_internals
from tests.helpers import Fn


def test_the_current_scope_is_found_and_can_be_left():
    variable = keras.Variable(1.0)
    with keras.StatelessScope() as scope:
        assert keras_internals.current_scope() is scope
        with keras_internals.no_scope():
            variable.assign(2.0)
        variable.assign(3.0)
    assert variable.numpy() == 2


def test_shape_inference_is_recognised():
    seen = []
    layer = Fn(lambda x: seen.append(keras_internals.in_shape_inference()) or x)
    layer(keras.KerasTensor((1,)))
    layer(ops.ones((1,)))
    assert seen == [True, False]


def test_masks_are_the_ones_that_layers_see():
    x = ops.convert_to_tensor([[[2.0], [4.0]]])
    keras_internals.set_mask(x, ops.convert_to_tensor([[True, False]]))
    assert ku.constant_value(keras.layers.GlobalAveragePooling1D()(x)).item() == 2
    mask = keras_internals.get_mask(keras.layers.Masking(2.0)(x))
    assert ku.constant_value(mask).tolist() == [[False, True]]


def test_a_deferred_variable_stores_nothing():
    with keras.StatelessScope():
        variable = keras.Variable(keras.initializers.Ones(), shape=())
        assert keras_internals.stored_value(variable) is None
    assert ops.convert_to_numpy(keras_internals.stored_value(variable)) == 1


@pytest.mark.backends("tensorflow")
def test_autograph_leaves_our_functions_alone(tf):
    import inspect

    names = []

    def branch():
        names.extend(frame.function for frame in inspect.stack(0))
        return 1

    tf.function(lambda: ku.smart_cond(True, branch, branch))()
    assert "smart_cond" in names
    assert not any("tf__smart_cond" in name for name in names)


def test_tensorflows_eager_class_and_eager_mode(tf):
    from kerasutils.backends.tensorflow import internals

    assert type(tf.constant(0)) is internals.EagerTensor
    with tf.Graph().as_default(), internals.eager_mode():
        assert tf.executing_eagerly()


@pytest.mark.parametrize("xla", [False, True])
def test_tracing_for_xla_is_recognised(tf, xla):
    from kerasutils.backends.tensorflow.internals import xla_context

    traced = tf.function(lambda: xla_context() is not None, autograph=False, jit_compile=xla)
    assert bool(traced()) is xla


def test_sublayers_are_listed():
    inner = keras.layers.Dense(1)
    outer = Fn(inner, inner)
    assert keras_internals.flatten_layers(outer) == [outer, inner]


@pytest.mark.backends("torch")
def test_the_placeholder_for_none_is_found():
    seen = set()
    Fn(lambda x: seen.add((keras_internals.placeholder_size(), len(x))) or x)(keras.Input((1,)))
    assert seen == {(83, 83), (89, 89)}
    assert keras_internals.placeholder_size() is None


def test_autocast_can_be_left(mixed_precision):
    def dtypes(x):
        with keras_internals.no_autocast():
            seen.append(weight.dtype)
        seen.append(weight.dtype)
        return x

    layer, seen = Fn(dtypes), []
    weight = layer.add_weight(shape=())
    layer(ops.ones(1))
    assert seen[-2:] == ["float32", "bfloat16"]


@pytest.mark.backends("torch")
def test_torchs_transforms_are_recognised(torch):
    from kerasutils.backends.torch.internals import in_transform, is_batched

    def look(x):
        seen.append((in_transform(), is_batched(x)))
        return x

    seen = []
    torch.vmap(look)(look(torch.ones(2)))
    assert seen == [(False, False), (True, True)]
