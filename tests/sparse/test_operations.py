"""Values and gradients against dense NumPy."""

import keras
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

from kerasutils import smart_cond, sparse
from kerasutils.sparse import SparseTensor
from tests.helpers import (
    BACKEND,
    Fn,
    assert_close,
    fails_loudly,
    gradients,
    randn,
    slow_modes,
    staged,
    to_numpy,
)

few = settings(max_examples=max(settings().max_examples // 3, 1))
# JAX compiles each eager op, and the other modes of TensorFlow include these two.
repeats = slow_modes("jax:eager", "tensorflow:xla", "tensorflow:stateless")


@st.composite
def matrices(draw, square=False):
    """Distinct entries in any order, perhaps none, and the dense matrix."""
    rows = draw(st.integers(1, 5))
    shape = (rows, rows if square else draw(st.integers(1, 5)))
    positions = st.tuples(*(st.integers(0, size - 1) for size in shape))
    indices = np.int32(draw(st.lists(positions, unique=True, max_size=12))).reshape(-1, 2)
    values = np.abs(randn(len(indices))) + 0.5
    dense = np.zeros(shape, "float32")
    dense[tuple(indices.T)] = values
    return indices, values, dense


@pytest.fixture
def _native_at_any_size(monkeypatch):
    if BACKEND != "torch":
        monkeypatch.setattr(f"kerasutils.sparse._{BACKEND}.MIN_NATIVE_ENTRIES", 4)
    if BACKEND == "tensorflow":
        monkeypatch.setattr("kerasutils.sparse._tensorflow.BLOCK", 3)


native = pytest.mark.usefixtures("_native_at_any_size")


def check_products(indices, values, dense, compiled):
    at = tuple(indices.T)
    x, y, weights = (
        randn(len(dense), 3),
        randn(dense.shape[1], 3, seed=1),
        randn(len(values), seed=2),
    )

    def product(v, y):
        return sparse.spmm(SparseTensor(indices, v, dense.shape), y)

    def sampled(v, x, y):
        return sparse.sampling_dot(x, y, SparseTensor(indices, v, dense.shape)).values

    assert_close(product(values, y), dense @ y)
    got = gradients(lambda v, y: ops.multiply(product(v, y), x), values, y, compiled=compiled)
    assert_close(got, [(x @ y.T)[at], dense.T @ x])

    assert_close(sampled(values, x, y), (dense * (x @ y.T))[at])
    scaled = np.zeros_like(dense)
    scaled[at] = values * weights
    got = gradients(lambda *a: ops.multiply(sampled(*a), weights), values, x, y, compiled=compiled)
    assert_close(got, [(x @ y.T)[at] * weights, scaled @ y, scaled.T @ x])


@pytest.mark.slow_on("tensorflow", "jax")  # The next test runs their kernels.
@native
@few
@given(matrices(), st.booleans())
def test_products(matrix, compiled):
    check_products(*matrix, compiled)


INDICES = np.int32([[2, 1], [0, 3], [2, 0], [0, 0], [2, 1]])
VALUES = np.float32([1, 2, 3, 4, 5])
DENSE = np.float32([[4, 0, 0, 2], [0, 0, 0, 0], [3, 6, 0, 0], [0, 0, 0, 0]])


@native
@pytest.mark.parametrize("compiled", [pytest.param(False, marks=pytest.mark.slow_on("jax")), True])
def test_products_of_entries_in_no_order(compiled):
    indices = np.int32([[2, 1], [0, 3], [2, 0], [0, 0], [3, 2]])
    dense = np.zeros((4, 5), "float32")
    dense[tuple(indices.T)] = VALUES
    check_products(indices, VALUES, dense, compiled)


@native
@repeats
@pytest.mark.parametrize(
    "order", [slice(None), [3, 1, 2, 0, 4], slice(0)], ids=["any", "sorted", "none"]
)
def test_indices_may_be_inputs_of_a_compiled_layer(mode, order):
    def call(inputs):
        indices, values, x = inputs
        a = SparseTensor(indices, values, (ops.shape(x)[0],) * 2)
        matrices = sparse.transpose(a), sparse.normalize_adjacency(a), sparse.sampling_dot(x, x, a)
        return [sparse.spmm(a, x), *map(sparse.to_dense, matrices)]

    x, dense = randn(4, 2), DENSE * bool(len(VALUES[order]))
    got = mode(Fn(call))([INDICES[order], VALUES[order], x])
    assert_close(got, [dense @ x, dense.T, normalized(dense), dense * (x @ x.T)])


def normalized(dense):
    looped = dense + np.eye(len(dense))
    scale = looped.sum(1) ** -0.5
    return (scale[:, None] * looped * scale).astype(dense.dtype)


@pytest.mark.slow_on("jax")
@few
@given(matrices(square=True))
def test_softmax_transpose_and_normalization(matrix):
    indices, values, dense = matrix
    a = SparseTensor(indices, values * 100, dense.shape)
    expected = scipy.special.softmax(np.where(dense != 0, dense * 100, -1e30), 1) * (dense != 0)
    assert_close(sparse.to_dense(sparse.softmax(a)), expected, 1e-4)
    assert_close(sparse.transpose(a).indices, np.argwhere(dense.T), dtype="int32")
    assert_close(sparse.transpose(a).values, dense.T[dense.T != 0] * 100)
    got = sparse.normalize_adjacency(SparseTensor(indices, values, dense.shape))
    assert_close(got.values, normalized(dense)[normalized(dense) != 0])


COLUMNS = np.float32([1.5, 0.5, 2, 3.5])
ON_VALUES = {
    "exp": (lambda a, b: sparse.structured_exp(a), lambda v, b: np.exp(v)),
    "log": (lambda a, b: sparse.structured_log(a), lambda v, b: np.log(v)),
    "sigmoid": (lambda a, b: sparse.structured_sigmoid(a), lambda v, b: scipy.special.expit(v)),
    "add": (sparse.structured_add, np.add),
    "multiply": (sparse.structured_multiply, np.multiply),
    "pow": (sparse.structured_pow, np.power),
    "minimum": (sparse.structured_minimum, np.minimum),
    "maximum": (sparse.structured_maximum, np.maximum),
    "softmax": (
        lambda a, b: sparse.softmax(a),
        lambda v, b: np.exp(v) / np.bincount(INDICES[:, 0], np.exp(v))[INDICES[:, 0]],
    ),
}


def numeric_gradient(function, x):
    steps = np.eye(len(x)) * 1e-6
    return np.array([(function(x + step) - function(x - step)).sum() / 2e-6 for step in steps])


@pytest.mark.parametrize("name", ON_VALUES)
def test_functions_of_the_stored_entries(name):
    ours, oracle = ON_VALUES[name]
    a, columns = SparseTensor(INDICES, VALUES, (4, 4)), INDICES[:, 1]
    assert ours(a, 2).indices is a.indices
    assert_close(ours(a, np.float64(2.5)).values, oracle(VALUES, 2.5), dtype="float32")
    assert_close(
        ours(a, COLUMNS.tolist()).values, oracle(VALUES, COLUMNS[columns]), dtype="float32"
    )

    def weighted(v, b):
        return ops.multiply(ours(SparseTensor(INDICES, v, (4, 4)), b).values, VALUES)

    expected = [
        numeric_gradient(lambda v: oracle(v, COLUMNS[columns]) * VALUES, VALUES),
        numeric_gradient(lambda b: oracle(VALUES.astype(float), b[columns]) * VALUES, COLUMNS),
    ]
    assert_close(
        gradients(weighted, VALUES, COLUMNS, compiled=True), expected, 1e-3, dtype="float32"
    )


def test_normalization_is_differentiable():
    def dense_of(v):
        dense = np.zeros((4, 4))
        np.add.at(dense, tuple(INDICES.T), v)
        return dense

    def ours(v):
        return sparse.normalize_adjacency(SparseTensor(INDICES, v, (4, 4))).values

    expected = numeric_gradient(lambda v: normalized(dense_of(v)), VALUES)
    assert_close(gradients(ours, VALUES, compiled=True), [expected], 1e-4, dtype="float32")


@native
def test_one_tensor_serves_several_traces():
    a, x = SparseTensor(INDICES, VALUES, (4, 4)), randn(4)
    for compiled in (True, True, False):
        assert_close(gradients(lambda x: sparse.spmm(a, x), x, compiled=compiled), [DENSE.sum(0)])


@native
@repeats
def test_a_tensor_kept_by_a_layer_survives_shape_inference(mode):
    a, x = SparseTensor(INDICES, VALUES, (4, 4)), randn(4, 2)

    def call(x):
        matrices = sparse.transpose(a), sparse.normalize_adjacency(a), sparse.convert_to_sparse(a)
        return [sparse.spmm(matrix, x) for matrix in (a, *matrices)]

    layer = Fn(call)
    layer(keras.KerasTensor((4, 2)))
    layer.compute_output_shape = lambda shape: [shape] * 4
    assert_close(mode(layer)(x), [DENSE @ x, DENSE.T @ x, normalized(DENSE) @ x, DENSE @ x], 1e-4)


@pytest.mark.parametrize(
    "is_sorted", [pytest.param(True, marks=pytest.mark.slow_on("tensorflow", "jax")), False]
)
def test_a_large_matrix_trains_inside_a_branch(jit, is_sorted):
    dense = randn(300, 300) * (randn(300, 300, seed=1) > 0.4) / 10
    indices = np.argwhere(dense).astype("int32")
    if not is_sorted:
        indices = np.random.default_rng(0).permutation(indices)
    graph, project = [randn(300, 2), indices, dense[tuple(indices.T)]], keras.layers.Dense(2)
    project.build((None, 2))
    kernel = to_numpy(project.kernel)

    def call(inputs):
        x, a = project(inputs[0]), SparseTensor(*inputs[1:], dense.shape)
        return smart_cond(ops.max(x) > 0, lambda: sparse.spmm(a, x), lambda: x)

    inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype.name) for x in graph]
    model = keras.Model(inputs, Fn(call, project)(inputs))
    model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=jit)
    model.train_on_batch(graph, np.zeros((300, 2), "float32"))
    mixed = dense @ graph[0]
    assert_close(project.kernel, kernel - mixed.T @ mixed @ kernel / 300, 1e-4)


@native
@pytest.mark.parametrize("compiled", [False, True])
def test_a_kept_tensor_is_differentiable_in_a_branch(compiled):
    a, x = SparseTensor(INDICES, VALUES, (4, 4)), np.abs(randn(4, 2))

    def function(x):
        def both():
            return ops.sum(sparse.spmm(a, x)) + ops.sum(sparse.sampling_dot(x, x, a).values)

        return smart_cond(ops.sum(x) > 0, both, lambda: ops.sum(x))

    expected = DENSE.sum(0)[:, None] + (DENSE + DENSE.T) @ x
    assert_close(gradients(function, x, compiled=compiled), [expected])


@pytest.mark.backends("tensorflow")
@native
def test_a_kept_tensor_is_differentiable_in_a_loop_of_a_plain_graph(tf):
    a, x = SparseTensor(INDICES, VALUES, (4, 4)), tf.ones((4, 1))

    @tf.function(autograph=False)
    def gradient(x):
        return tf.gradients(ops.fori_loop(0, 2, lambda _, h: sparse.spmm(a, h), x), x)[0]

    assert_close(gradient(x), (DENSE @ DENSE).sum(0)[:, None])


@native
def test_products_work_in_a_vectorized_map():
    a, x = SparseTensor(INDICES, VALUES, (4, 4)), randn(3, 4, 2)
    got = ops.vectorized_map(lambda x: sparse.spmm(a, x), ops.convert_to_tensor(x))
    assert_close(got, DENSE @ x)


def test_a_kept_tensor_follows_its_weight():
    layer = Fn(lambda x: sparse.spmm(a, x))
    weight = layer.add_weight(shape=(2,), initializer="ones")
    a, inputs = SparseTensor([[0, 1], [1, 0]], weight, (2, 2)), keras.Input(batch_shape=(2, 1))
    model = keras.Model(inputs, layer(inputs))
    model.compile(keras.optimizers.SGD(0.125), "mse")
    model.train_on_batch(np.float32([[1], [2]]), np.zeros((2, 1), "float32"))
    assert_close(a.values, np.float32([0.5, 0.875]))


@pytest.mark.backends("torch")
def test_gradients_reach_a_converted_variable_and_outlive_inference_mode(torch):
    weight, a = keras.Variable(np.float32([[0, 2]])), SparseTensor(INDICES, VALUES, (4, 4))
    with torch.inference_mode():
        sparse.softmax(a)
    scale = sparse.convert_to_sparse(weight).values
    sparse.softmax(sparse.map_values(lambda v: v * scale, a)).values[1].backward()
    share = scipy.special.expit(-4)
    assert_close(weight.value.grad, np.float32([[0, -2 * share * (1 - share)]]))


def test_sums_do_not_saturate_in_bfloat16_and_integers_stay_exact():
    indices = np.stack([np.zeros(1024, int), np.arange(1024)], 1)
    a = SparseTensor(indices, ops.ones(1024, "bfloat16"), (1, 1024))
    product = to_numpy(sparse.spmm(a, ops.ones((1024, 1), "bfloat16")))
    assert (product.item(), product.dtype.name) == (1024, "bfloat16")
    big = SparseTensor([[0, 0]], np.int32([2**24 + 1]), (1, 1))
    assert to_numpy(sparse.spmm(big, np.int32([1]))).item() == 2**24 + 1


@pytest.mark.slow_on("tensorflow", "jax")
def test_nothing_builds_the_dense_matrix():
    a = sparse.normalize_adjacency(sparse.random((10**6, 10**6), 1e-10, seed=0))
    x = ops.ones((10**6, 1))
    rows = sparse.spmm(sparse.softmax(sparse.sampling_dot(x, x, sparse.transpose(a))), x)
    assert_close(rows, x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: sparse.spmm(DENSE, randn(4, 2)), TypeError, "convert_to_sparse"),
        (lambda a: sparse.spmm(a, randn(3, 2)), ValueError, r"shape \(4, k\)"),
        (lambda a: sparse.spmm(a, a), TypeError, "`x` must be a tensor"),
        (lambda a: sparse.sampling_dot(randn(4, 2), randn(4, 3), a), ValueError, r"\(4, k\) and"),
        (lambda a: sparse.structured_add(a, randn(5)), ValueError, "each of the 4 columns"),
        (lambda a: sparse.map_values(ops.sum, a), ValueError, r"shape \(5,\)"),
        (lambda a: sparse.structured_pow(sparse.convert_to_sparse([2]), -1), ValueError, "Cast"),
        (lambda a: sparse.softmax(sparse.random((2, 2, 2), 1)), ValueError, "rank 2"),
        (lambda a: sparse.normalize_adjacency(sparse.random((2, 3), 1)), ValueError, "square"),
    ],
)
def test_bad_operands_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(SparseTensor(INDICES, VALUES, (4, 4)))


USES = {
    "spmm": lambda a: sparse.spmm(a, ops.ones((2, 1))),
    "dense": sparse.to_dense,
    "softmax": lambda a: sparse.softmax(a).values,
}


@pytest.mark.parametrize("use", USES)
def test_an_index_out_of_range_fails_when_compiled(use):
    run = staged(lambda indices: USES[use](SparseTensor(indices, ops.ones(2), (3, 2))))
    assert np.isfinite(to_numpy(run(ops.array([[2, 1], [0, 0]])))).all()
    for index in ([0, 2], [3, 0], [-1, 0]):
        assert fails_loudly(lambda index=index: run(ops.array([[2, 1], index])), "out of range")


@pytest.mark.backends("tensorflow")
def test_a_dense_operand_with_too_few_rows_fails_when_its_size_is_open(tf):
    a = SparseTensor([[0, 2]], [1.0], (1, 3))
    run = tf.function(lambda x: sparse.spmm(a, x), [tf.TensorSpec([None, 1])], jit_compile=True)
    assert_close(run(ops.ones((3, 1))), [[1.0]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="does_not_fit"):
        run(ops.ones((2, 1)))
