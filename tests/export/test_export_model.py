import keras
import numpy as np
import pytest
from keras import ops
from keras.layers import GRU, Dense

import kerasutils as ku
from kerasutils import layers, torchlike
from tests.export.runtimes import ALL_FORMATS, NATIVE, RELEASED, onnx_first, quick_on
from tests.helpers import (
    BACKEND,
    Fn,
    SelfAttention,
    assert_close,
    needs_computed_slices,
    randn,
    to_numpy,
)


def sequence_model(function):
    inputs = keras.Input((None, 3))
    return keras.Model(inputs, function(inputs))


def branches(x):
    x = layers.Cond(Dense(3), Dense(3))(x, pred=ops.greater(ops.mean(x), 0))
    x = layers.Cond(Dense(3))(x, pred=ku.dim_size(x, 1) > 4)

    def by_batch(x):
        index = ops.minimum(ku.dim_size(x, 0) - 1, 2)
        return ku.smart_switch(index, [lambda: x, lambda: x * 2, lambda: x * 3])

    return Fn(by_batch)(x)


def all_layers(x):
    block = keras.Sequential(
        [Dense(3), keras.layers.Dropout(0.5), keras.layers.BatchNormalization()]
    )
    x = layers.WarmupGate(Dense(3), 0)(layers.StochasticDepth(block, 0.5)(x))
    return layers.Windowed(SelfAttention(), 4)(layers.WarmupGate(Dense(3), 5)(x))


def mask_from_a_branch(x):
    x = layers.Cond(keras.layers.Masking())(ops.relu(x), pred=ops.sum(x) > 0)
    return keras.layers.GlobalAveragePooling1D()(x)


@quick_on("tensorflow")
@pytest.mark.parametrize(
    ("function", "format"),
    [
        pytest.param(f, x, marks=[pytest.mark.slow] * (f is not branches and x != "onnx"))
        for f in (branches, all_layers, mask_from_a_branch)
        for x in ALL_FORMATS
    ],
)
def test_both_sides_answer_at_sizes_never_seen(export, function):
    model = sequence_model(function)
    serve = export(model, np.ones((1, 1, 3)))
    for shape in ((1, 1), (1, 9), (2, 4), (7, 5)):
        for x in (randn(*shape, 3) + 2, randn(*shape, 3) - 2):
            assert_close(serve(x), to_numpy(model(x)), 1e-4)


@quick_on("tensorflow", "torch")
def test_common_ops_that_converters_stumble_on(export):
    def call(x):
        route = ops.argmax(ops.mean(x, (0, 1)))
        y = ku.smart_switch(route, [lambda: ops.gelu(x, False), lambda: -x, lambda: x * 2])
        best = torchlike.max(y, dim=1, keepdim=True)
        places = ops.cast(best.indices, x.dtype) + ops.top_k(x, 1)[0]
        return y + best.values + places

    model = sequence_model(Fn(call))
    routed = [randn(3, 5, 3) + 2 * np.eye(3, dtype="float32")[route] for route in range(3)]
    serve = export(model, randn(2, 4, 3), more_examples=[x[:2] for x in routed])
    for x in routed:
        assert_close(serve(x), to_numpy(model(x)), 1e-4)


@quick_on("tensorflow", "torch")
def test_negative_integers_are_right_though_the_example_has_none(export):
    def call(n):
        parts = [n % 3, n % -3, n // 2, n // -2, ops.one_hot(n, 4)[..., 3]]
        parts += [ops.take(ops.arange(9), n), ops.take_along_axis(n, n, 1)]
        return ops.stack([ops.cast(part, "float32") for part in parts])

    n = np.int32([[-1, -4, 0, 3], [2, -3, -2, 1], [0, 0, 0, 0]])
    expected = [n % 3, n % -3, n // 2, n // -2, n == 3]
    expected += [np.arange(9)[n], np.take_along_axis(n, n, 1)]
    serve = export(Fn(call), np.int32([[0, 1, 2, 3], [3, 1, 1, 0]]))
    assert_close(serve(n), np.stack(expected), dtype="float32")


@pytest.mark.slow  # test_exported_sequences.py has the quick ones.
@pytest.mark.parametrize("format", ["onnx"])
def test_a_recurrent_layer_runs_backwards_over_any_length(export):
    model = sequence_model(keras.layers.Bidirectional(GRU(2, return_sequences=True)))
    assert_close(export(model, randn(2, 4, 3))(randn(3, 30, 3)), model(randn(3, 30, 3)), 1e-4)


@quick_on("tensorflow", "torch")
@onnx_first
@needs_computed_slices
def test_a_cache_is_written_at_a_position_that_comes_with_the_data(export):
    def call(x):
        positions = ops.cast(ops.arange(ops.shape(x)[1]), "float32")[:, None]
        at = ops.cast(ops.argmax(x[0, :, 0]), "int32")
        return ops.slice_update(x + positions, (0, at, 1), x[:, :1, :2])

    serve, x = export(sequence_model(Fn(call)), randn(2, 4, 3)), randn(3, 6, 3)
    expected = x + np.arange(6)[:, None]
    expected[:, x[0, :, 0].argmax(), 1:] = x[:, 0, :2]
    assert_close(serve(x), expected, dtype="float32")


@pytest.mark.backends("torch")
@pytest.mark.parametrize(("shape", "axis"), [((1, 2, 1), -2), ((2, 1, 1), 0), ((1, 1, 2), None)])
def test_indices_broadcast_against_dynamic_sizes(export, shape, axis):
    indices, x = np.int32([0, -1]).reshape(shape), randn(3, 5, 3)
    model = sequence_model(Fn(lambda x: ops.take_along_axis(x, indices, axis)))
    assert_close(export(model, randn(2, 4, 3))(x), to_numpy(model(x)))


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("format", ["onnx"])
@pytest.mark.parametrize("name", ["log1p", "expm1"])
def test_small_values_keep_their_digits(export, name):
    x = np.float32([[-0.999, -0.4, -1e-12, 0, 1e-20, 3e-4, 0.6, 80, np.inf]])
    served = export(Fn(getattr(ops, name)), np.ones_like(x))(x)
    np.testing.assert_allclose(served, getattr(np, name)(x), rtol=1e-5)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("format", ["onnx"])
def test_a_tf_function_may_be_compiled_or_be_called_twice(export):
    import tensorflow as tf

    # Keras compiles a grouped convolution with XLA.
    outer, inner = (keras.layers.Conv1D(3, 3, padding="same", groups=3) for _ in range(2))
    inner.build((None, None, 3))
    branch = tf.function(lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: inner(x), lambda: -x))
    model = sequence_model(lambda x: Fn(lambda x: branch(branch(x) - 1))(outer(x)))
    serve = export(model, randn(2, 4, 3))
    for x in (randn(3, 5, 3) + 9, randn(3, 5, 3) - 9):
        assert_close(serve(x), to_numpy(model(x)), 1e-4)


@pytest.mark.backends("tensorflow", "jax", reason="torch's converter takes -0.0 for positive")
@quick_on("tensorflow")
def test_the_sign_bit_is_exact(export):
    x = np.float32([[-0.0, 0.0, -np.inf, np.inf, -1e-30, 3e38]])
    assert_close(export(Fn(ops.signbit), np.ones_like(x))(x), np.signbit(x))


@quick_on("tensorflow")
def test_large_weights_stay_in_the_artifact(export):
    model, x = keras.Sequential([keras.Input((600,)), Dense(600)]), randn(2, 600)
    assert_close(export(model, x)(x), to_numpy(model(x)), 1e-4)


@quick_on("tensorflow", "torch")
def test_a_size_that_does_not_fit_fails_when_served(export):
    serve = export(sequence_model(lambda x: ku.split_dim(x, 1, (-1, 2))), randn(2, 4, 3))
    assert_close(serve(randn(1, 6, 3)), randn(1, 6, 3).reshape(1, 3, 2, 3))
    with pytest.raises(Exception, match=r"(?i)reshape|split|bounds|guard"):
        serve(randn(1, 5, 3))


@quick_on("tensorflow")
def test_inputs_may_have_sizes_of_their_own(export):
    table, ids = keras.Input((2,), name="table"), keras.Input((None,), dtype="int32", name="ids")
    model = keras.Model({"table": table, "ids": ids}, ops.take(table, ids, axis=0))
    example = {"table": randn(2, 2), "ids": np.int64([[0, 1], [1, 1]])}
    serve = export(model, example, dynamic_axes={"table": {0: "rows"}})
    ids = np.int32([[4, 0, 2]])
    assert_close(serve({"table": randn(5, 2), "ids": ids}), randn(5, 2)[ids])


@quick_on("tensorflow")
def test_lengths_are_tied_only_where_the_model_needs_it(export):
    a, b, c = (keras.Input((None, 3)) for _ in range(3))
    model = keras.Model([a, b, c], a * b + ops.sum(c, 1, keepdims=True))
    x = [randn(1, 2, 3), randn(1, 2, 3, seed=1), randn(1, 7, 3)]
    assert_close(export(model, [randn(2, 4, 3)] * 3)(x), to_numpy(model(x)))


@quick_on("tensorflow")
def test_dynamic_axes_opens_the_axes_of_a_subclassed_model(export):
    class Subclassed(keras.Model):
        def call(self, x):
            return ops.sum(x, axis=1)

    serve = export(Subclassed(), ops.ones((2, 4, 3)), dynamic_axes=[-2])
    assert_close(serve(randn(3, 6, 3)), randn(3, 6, 3).sum(1))


@quick_on("tensorflow")
def test_a_recurrent_layer_serves_a_batch_of_one(export, format, request):
    if format == "torch" and keras.__version__.startswith("3.12."):
        request.applymarker(
            pytest.mark.xfail(raises=ValueError, reason="Keras 3.12's loop fixes the batch size")
        )
    model = keras.Sequential([keras.Input((2, 3)), GRU(2)])
    assert_close(export(model, randn(2, 2, 3))(randn(1, 2, 3)), to_numpy(model(randn(1, 2, 3))))


@pytest.mark.backends("torch")
@pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
def test_upstream_exports_a_masked_recurrent_layer(torch, request):
    from kerasutils.export._torch.internals import fixed_size_error

    reason = "torch.export fixes the batch of a masked Keras RNN"
    request.applymarker(pytest.mark.xfail(raises=fixed_size_error(), reason=reason))

    class Masked(torch.nn.Module):
        def forward(self, x):
            return gru(x, mask=x[..., 0] > 0)

    gru = GRU(2)
    gru.build((None, 4, 3))
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    torch.export.export(Masked(), (keras.ops.ones((2, 4, 3)),), dynamic_shapes=dynamic)


@quick_on("tensorflow")
def test_a_mismatch_names_the_axis_and_leaves_the_old_file(format, tmp_path):
    def baked_in(x):
        return x / (x.shape[1] if type(x.shape[1]) is int else 4)

    path = tmp_path / "kept"
    path.write_bytes(before := (RELEASED / "model.onnx").read_bytes())
    with pytest.raises(ValueError, match=r"axis 1 of `\w+` has size \d+: output 0 is off by"):
        ku.export_model(sequence_model(Fn(baked_in)), path, randn(2, 4, 3), format=format)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [before]


@quick_on("tensorflow", "torch")
def test_a_python_if_on_a_tensor_is_never_frozen(format, tmp_path):
    class Plain(keras.Model):
        def call(self, x):
            return x if ops.sum(x) > 0 else -x

    with pytest.raises(ValueError, match="use `smart_cond`"):
        ku.export_model(Plain(), tmp_path / "m", np.ones((2, 3)), format=format)
    assert not any(tmp_path.iterdir())


@quick_on("tensorflow")
def test_an_export_replaces_an_earlier_one(export):
    for scale in (2.0, 3.0):
        serve = export(keras.layers.Rescaling(scale), randn(2, 3))
    assert_close(serve(randn(4, 3)), randn(4, 3) * 3)


def test_a_folder_of_other_files_is_not_replaced(format, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="would replace it whole"):
        ku.export_model(Dense(2), tmp_path, randn(2, 3), format=format)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"format": {"torch": "tf_saved_model"}.get(BACKEND, "torch")}, ValueError, "These work"),
        ({"model": abs}, TypeError, "`model` must be"),
        ({"example": [[1.0, 2.0]]}, TypeError, "np.array"),
        ({"example": randn(0, 3)}, ValueError, "empty on axis 0"),
        ({"dynamic_axes": [2]}, ValueError, "out of range"),
        ({"dynamic_axes": {0: "n", 1: "n"}}, ValueError, "must have one size"),
        ({"dynamic_axes": [1]}, ValueError, "itself fails when axis 1"),
        ({"example": [randn(2, 3)], "dynamic_axes": {"x": [0]}}, ValueError, "like the example"),
    ],
)
def test_a_wrong_call_is_refused(tmp_path, changes, error, message):
    arguments = {"model": Dense(2), "example": randn(2, 3), "format": NATIVE, **changes}
    with pytest.raises(error, match=message):
        ku.export_model(filepath=tmp_path / "m", **arguments)


@quick_on("tensorflow")
def test_a_layer_may_hold_a_large_sparse_matrix(export):
    dense, x = randn(300, 300) * (randn(300, 300, seed=1) > 0.4), randn(300, 2)
    a, inputs = ku.sparse.convert_to_sparse(dense), keras.Input(batch_shape=x.shape)
    model = keras.Model(inputs, Fn(lambda x: ku.sparse.spmm(a, x))(inputs))
    assert_close(export(model, x, dynamic_axes={0: None})(x), dense @ x, 1e-4)


@quick_on("tensorflow")
def test_an_image_model_with_pooling(export):
    inputs, x = keras.Input((None, None, 2)), randn(1, 9, 7, 2)
    pooled = keras.layers.MaxPooling2D()(keras.layers.Conv2D(2, 3)(inputs))
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling2D()(pooled))
    serve = export(model, randn(2, 6, 6, 2))
    assert_close(serve(x), model(x), 1e-4)
    assert serve.report.format != "onnx" or "has size 1" in " ".join(serve.report.left_out)


@quick_on("tensorflow")
def test_convolutions_in_nested_branches(export):
    def convolve(layer):
        return lambda x: layers.Cond(layer)(x, pred=ops.greater(ops.mean(x), 0))

    inner = sequence_model(convolve(keras.layers.Conv1D(3, 4, padding="causal")))
    outer = keras.Sequential([keras.layers.SeparableConv1D(3, 2, padding="same"), inner])
    model = sequence_model(convolve(outer))
    serve = export(model, randn(2, 5, 3))
    for seed in range(8):
        x = randn(1, 7, 3, seed=seed)
        assert_close(serve(x), model(x), 1e-4)


@pytest.mark.backends("tensorflow", reason="tf2onnx converts each branch alone")
@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.layers.LSTM(3, return_sequences=True),
        lambda: keras.layers.Conv1DTranspose(3, 1),
    ],
    ids=["needs constant weights", "needs the shapes of its inputs"],
)
@onnx_first
def test_a_branch_that_the_converter_must_see_into(export, make):
    inputs = keras.Input((6, 3))
    model = keras.Model(inputs, layers.Cond(make())(inputs, pred=ku.dim_size(inputs, 0) > 2))
    serve = export(model, randn(2, 6, 3))
    for x in (randn(1, 6, 3), randn(4, 6, 3)):
        assert_close(serve(x), model(x), 1e-4)


@quick_on("tensorflow")
def test_a_sequential_model_takes_the_ids_of_its_example(export):
    def add_positions(x):
        return x + ops.arange(ku.shape_list(x)[1], dtype="float32")[:, None]

    model = keras.Sequential([keras.layers.Embedding(9, 2), Fn(add_positions)])
    model.build((None, None))
    ids = np.int32([[3, 0, 8, 1, 1]])
    assert_close(export(model, np.int32([[1, 2], [3, 4]]))(ids), model(ids))


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_causal_attention_at_any_length(export, masked):
    inputs, ids = keras.Input((None,), dtype="int32"), np.int32([[3, 8, 1, 1, 0]])
    x = keras.layers.Embedding(9, 4, mask_zero=masked)(inputs)
    model = keras.Model(inputs, keras.layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True))
    assert_close(export(model, np.int32([[1, 2, 0], [3, 4, 5]]))(ids), model(ids), 1e-4)


@quick_on("tensorflow")
def test_pairs_of_inputs_are_tied_apart(export):
    inputs = [keras.Input((None,)) for _ in range(4)]
    a, b, c, d = inputs
    model = keras.Model(inputs, ops.sum(a * c, 1) + ops.sum(b * d, 1))
    x = [randn(2, length) for length in (4, 7, 4, 7)]
    assert_close(export(model, [randn(2, 3)] * 4)(x), model(x))
