import keras
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import kerasutils as ku
from kerasutils import sparse
from kerasutils.sparse import SparseTensor
from tests.helpers import BACKEND, assert_close, gradients, randn, to_numpy

# Out of order, with a duplicate and a stored zero.
INDICES, VALUES = np.array([[1, 2], [0, 1], [1, 2], [1, 0]]), np.float32([1, 2, 3, 0])
DENSE = np.float32([[0, 2, 0], [0, 0, 4]])


def entries(a):
    return to_numpy(a.indices).tolist(), to_numpy(a.values).tolist(), a.shape


CANONICAL = ([[0, 1], [1, 0], [1, 2]], [2, 0, 4], (2, 3))


@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
@pytest.mark.parametrize("kind", [scipy.sparse.coo_array, scipy.sparse.coo_matrix])
def test_scipy_input_becomes_canonical_and_is_left_alone(kind, format):
    x = kind((VALUES, tuple(INDICES.T)), (2, 3)).asformat(format)
    before = x.data.copy()
    assert entries(sparse.convert_to_sparse(x)) == CANONICAL
    assert np.array_equal(x.data, before)


@pytest.mark.parametrize("format", ["bsr", "dia", "dok", "lil"])
def test_every_other_scipy_format(format):
    a = sparse.convert_to_sparse(scipy.sparse.coo_array(DENSE).asformat(format))
    assert_close(sparse.to_dense(a), DENSE)


@pytest.mark.slow_on("tensorflow", "jax")  # Each reads its own type in the tests below.
@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_every_frameworks_type_becomes_canonical(tf, jax, torch):
    from jax.experimental.sparse import BCOO, BCSR

    coo = torch.sparse_coo_tensor(INDICES.T, VALUES, (2, 3), check_invariants=True)
    bcoo = BCOO((VALUES, INDICES.astype("int32")), shape=(2, 3))
    padded = bcoo.sum_duplicates(nse=6, remove_zeros=False)
    ours = SparseTensor(INDICES, VALUES, (2, 3))
    natives = [tf.SparseTensor(INDICES, VALUES, (2, 3)), bcoo, padded, BCSR.from_bcoo(bcoo), coo]
    for x in [*natives, coo.to_sparse_csr(), ours, sparse.to_native(ours)]:
        assert entries(sparse.convert_to_sparse(x)) == CANONICAL
    for x in (torch.tensor(DENSE).to_sparse(1), BCOO.fromdense(DENSE, n_batch=1)):
        assert_close(sparse.to_dense(sparse.convert_to_sparse(x)), DENSE)


@pytest.mark.slow_on("jax")
@given(st.lists(st.integers(0, 3), min_size=1, max_size=4), st.sampled_from([np.array, ops.array]))
def test_dense_round_trip_at_any_rank(shape, convert):
    dense = np.maximum(randn(*shape), 0)
    a = sparse.convert_to_sparse(convert(dense))
    assert_close(a.indices, np.argwhere(dense), dtype="int32")
    assert_close(sparse.to_dense(a), dense)


def test_gradients_pass_through_conversions():
    def round_trip(values):
        native = sparse.to_native(SparseTensor(INDICES, values, (2, 3)))
        return ops.multiply(sparse.to_dense(sparse.convert_to_sparse(native)), DENSE)

    assert_close(gradients(round_trip, VALUES), [np.float32([4, 2, 4, 0])])


def test_to_scipy_keeps_stored_zeros():
    matrix = sparse.to_scipy(SparseTensor(INDICES, ops.cast(VALUES, "bfloat16"), (2, 3)))
    assert (matrix.nnz, matrix.toarray().tolist()) == (3, DENSE.tolist())


def test_a_tensor_cannot_be_changed():
    indices = INDICES.astype("int32")
    a = SparseTensor(indices, VALUES, (2, 3))
    indices[0] = 0
    assert_close(sparse.to_dense(a), DENSE)
    with pytest.raises(AttributeError):
        a.values = VALUES


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[0, 3]], [1.0], (2, 3)), ValueError, "index 3 is out of range for axis 1"),
        (([[-1, 0]], [1.0], (2, 3)), ValueError, "index -1 is out of range for axis 0"),
        (([[2**32, 0]], [1.0], (2, 3)), ValueError, "out of range"),
        (([[0.0, 1.0]], [1.0], (2, 3)), TypeError, "must hold integers"),
        (([0, 1], [1.0], (2, 3)), ValueError, r"shape \(nnz, 2\)"),
        (([[0, 1]], [1.0, 2.0], (2, 3)), ValueError, r"shape \(1,\)"),
        (([[0, 1]], [1.0], (2, -3)), ValueError, "at least 0"),
        (([[0, 1]], [1.0], (None, 3)), TypeError, "must be an int"),
        (([[0, 1]], keras.KerasTensor((1,)), (2, 3)), TypeError, "inside a layer's `call`"),
    ],
)
def test_a_bad_tensor_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        SparseTensor(*arguments)


@pytest.mark.parametrize(
    ("shape", "density", "count"),
    [
        ((7, 3), 0.5, 10),
        ((4, 2, 2), 1, 16),
        ((0, 3), 1, 0),
        ((10**6,) * 2, 1e-9, 1000),
        ((10**9,) * 3, 1e-25, 100),
    ],
)
def test_random_is_canonical_and_seeded(shape, density, count):
    indices, values, _ = entries(sparse.random(shape, density, seed=1))
    assert len(indices) == count
    assert indices == sorted(map(list, set(map(tuple, indices))))
    assert all(values)
    assert entries(sparse.random(shape, density, seed=1))[:2] == (indices, values)


def test_what_is_too_large_is_refused_at_once():
    with pytest.raises(ValueError, match="Lower `density`"):
        sparse.random((10**6, 10**6), 0.5)
    with pytest.raises(ValueError, match="Keep it sparse"):
        sparse.to_dense(sparse.random((10**6, 10**6), 0))


WIDE = 2**40 + 5
WIDE_CALLS = {
    "dense": lambda: sparse.convert_to_sparse(np.array([[WIDE]])).values,
    "list": lambda: sparse.SparseTensor([[0]], [WIDE], (1,)).values,
    "sum": lambda: sparse.to_dense(sparse.SparseTensor([[0], [0]], np.array([WIDE - 1, 1]), (1,))),
    "operand": lambda: sparse.spmm(sparse.convert_to_sparse(np.array([[1]])), np.array([WIDE])),
    "index": lambda: sparse.transpose(sparse.SparseTensor([[0, WIDE]], [1.0], (1, 2**41))).indices,
    "merged": lambda: (
        sparse.convert_to_sparse(
            sparse.SparseTensor([[0]] * 1024, np.full(1024, 2**30) + (np.arange(1024) < 5), (1,))
        ).values
    ),
}


@pytest.mark.parametrize("name", WIDE_CALLS)
def test_a_64_bit_integer_is_kept_or_refused(name):
    if "32" in str(keras.ops.copy(np.int64([1])).dtype):
        with pytest.raises(ValueError, match="64-bit"):
            WIDE_CALLS[name]()
    elif name == "list" and BACKEND == "torch":  # Older Keras reads a list as int32 even so.
        with pytest.raises(RuntimeError, match="overflow"):
            WIDE_CALLS[name]()
    else:
        assert ku.constant_value(WIDE_CALLS[name]()).flat[0] == WIDE
