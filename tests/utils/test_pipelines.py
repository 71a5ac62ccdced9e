"""Inside `tf.data`, on every backend."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, assert_close, counter, randn

tf = pytest.importorskip("tensorflow")
X = np.abs(randn(5, 3)) * np.float32([[1], [1], [-1], [-1], [1]])


def batches(data=X):
    return tf.data.Dataset.from_tensor_slices(data).batch(2)


def joined(dataset):
    return keras.tree.map_structure(lambda *xs: np.concatenate(xs), *dataset.as_numpy_iterator())


def test_the_shape_helpers_take_graph_tensors():
    def prepare(x):
        assert (ku.constant_value(ku.dim_size(x, 1) > 2), ku.constant_value(x)) == (True, None)
        padded = ku.split_dim(ku.pad_to_multiple(x, (0, 1), 2, 9), 0, (-1, 2))
        flat = ku.merge_dims(ku.rearrange(padded, "n w c -> w n c"), 0, 1)
        return ku.crop_like(flat, 0, x) * tf.cast(
            ku.dim_size(x, 0) + ku.shape_list(x)[1], "float32"
        )

    dataset = batches().map(prepare)
    assert dataset.element_spec.shape.as_list() == [None, 4]
    expected = np.pad(X, [(0, 0), (0, 1)], constant_values=9) * np.float32([[5]] * 4 + [[4]])
    assert_close(joined(dataset), expected)


def test_the_conditionals_take_graph_tensors():
    def prepare(x):
        is_positive, rows = tf.reduce_sum(x) > 0, ku.dim_size(x, 0)
        return (
            ku.smart_cond(is_positive, lambda: x, lambda: -x),
            ku.smart_case([(rows == 1, lambda: 0 * x), (is_positive, lambda: x)], lambda: -x),
            ku.smart_switch(is_positive, [lambda: -x, lambda: x]),
            ku.in_train_phase(x, -x, tf.cast(is_positive, "int32")),
        )

    y = np.abs(X)
    assert_close(joined(batches().map(prepare)), (y, y * np.float32([[1]] * 4 + [[0]]), y, y))


@pytest.mark.backends("jax", "torch")
def test_a_bare_branch_cannot_write_another_backends_variable():
    runs = counter()
    with pytest.raises(ValueError, match=r"`tf.data` cannot"):
        batches().map(
            lambda x: ku.smart_cond(x[0, 0] > 0, lambda: (runs.assign_add(1), x)[1], lambda: x)
        )
    assert runs.numpy() == 0


def test_a_layer_runs_on_nested_elements_and_keeps_its_static_sizes():
    dense, runs = keras.layers.Dense(4), counter()

    def call(element):
        x, extras = element
        runs.assign_add(1)
        y = ku.smart_cond(ops.sum(x) > 0, lambda: dense(x), lambda: dense(-x))
        return {"y": y, "id": extras["id"] + 1}

    ids = np.arange(5, dtype="int32")
    dataset = batches((X, {"id": ids})).map(ku.for_tf_data(Fn(call, dense, runs)))
    assert dataset.element_spec["y"].shape.as_list() == [None, 4]
    assert_close(joined(dataset), {"y": dense(np.abs(X)), "id": ids + 1})
    assert runs.numpy() == 3


def noisy():
    return keras.Sequential([keras.layers.GaussianNoise(1.0, seed=0)])


@pytest.mark.slow_on("jax")  # torch goes through Python in the same way.
def test_draws_are_fresh_with_parallel_calls_in_each_epoch_and_each_pipeline():
    layer, zeros = noisy(), batches(np.zeros((400, 3), "float32"))
    first, second = (zeros.map(ku.for_tf_data(layer, training=True), 8) for _ in range(2))
    drawn = np.concatenate([joined(first), joined(first), joined(second)])
    assert len(np.unique(drawn, axis=0)) == 1200
    assert not joined(zeros.map(ku.for_tf_data(layer, training=False))).any()


def test_draws_are_fresh_while_fit_runs_a_model_that_shares_the_layer():
    layer, seen = noisy(), []
    model = keras.Sequential([keras.Input((3,)), layer, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    noise = ku.for_tf_data(layer, training=True)

    def note(x):
        tf.numpy_function(lambda x: seen.append(x.tobytes()) or 0, [x], "int64")
        return x, x[:, :1]

    dataset = batches(np.zeros((20, 3), "float32")).map(noise, 2).map(note)
    model.fit(dataset, epochs=2, shuffle=False, verbose=0)
    assert len(set(seen)) == len(seen) >= 20


IDS = 2**40 + np.arange(5)


@pytest.mark.parametrize(
    "layer",
    [keras.layers.Identity, lambda: Fn(lambda e: (e[0] * np.float32(1), e[1] + e[1] - e[1]))],
    ids=["passed on", "computed with"],
)
def test_64_bit_ids_come_back_whole(layer):
    assert_close(joined(batches((X, IDS)).map(ku.for_tf_data(layer()))), (X, IDS))


@pytest.mark.backends("jax", reason="only there is a setting changed for them")
def test_64_bit_labels_change_no_other_dtype_and_no_draw():
    def call(element):
        return layer(element[0], training=True) * ops.convert_to_tensor(np.ones(3))

    found = []
    for labels in (np.int32(IDS % 2), IDS % 2):
        layer = noisy()
        found.append(joined(batches((X, labels)).map(ku.for_tf_data(Fn(call, layer)))))
    assert_close(*found)


@pytest.mark.backends("jax", "torch", reason="TensorFlow's ops have 64 bits")
@pytest.mark.parametrize("kept", [0, 1], ids=["alone", "beside the id"])
def test_an_id_that_keras_would_cut_to_32_bits_is_refused(kept):
    bucket = ku.for_tf_data(Fn(lambda ids: (ops.cast(ops.mod(ids, 1000), "int32"), *[ids] * kept)))
    assert_close(joined(batches(IDS - 2**40).map(bucket))[0], np.int32(range(5)))
    with pytest.raises(tf.errors.OpError, match=f"{2**40} needs 64 bits"):
        joined(batches(IDS).map(bucket))


@pytest.mark.backends("jax", "torch")
def test_strings_are_refused():
    with pytest.raises(TypeError, match="dense tensors of numbers"):
        batches(["a"]).map(ku.for_tf_data(keras.layers.Identity()))
