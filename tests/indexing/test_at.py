"""`at` gives what NumPy's indexed assignment and `ufunc.at` give."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from keras import ops

import kerasutils as ku
from tests.autograph.tracing import assert_fails
from tests.helpers import BACKEND, MODES, Fn, assert_close, gradients, randn, slow_modes

S = np.s_
UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
METHODS = ["set", *UFUNCS]


def oracle(x, index, values, method="set"):
    x = x.copy()
    if method == "set":
        x[index] = values
    else:
        UFUNCS[method].at(x, index, np.broadcast_to(values, x[index].shape))
    return x


def ours(x, index, values, method="set"):
    return getattr(ku.at(x)[index], method)(values)


@st.composite
def updates(draw):
    shape = draw(hnp.array_shapes(max_dims=3, max_side=3))
    if draw(st.booleans()):
        index = draw(hnp.basic_indices(shape, allow_newaxis=True))
    else:
        length, index = draw(st.integers(1, 3)), []
        for size in shape[: draw(st.integers(1, len(shape)))]:
            integers = st.integers(-size, size - 1)
            arrays = hnp.arrays("int32", st.sampled_from([(length,), (2, 1)]), elements=integers)
            index += [draw(integers | st.slices(size) | arrays)] + [None] * draw(st.integers(0, 1))
        index = tuple(index)
    x = randn(*shape)
    sizes = x[index].shape[draw(st.integers(0, x[index].ndim)) :]
    values = randn(*(draw(st.sampled_from([n, 1])) for n in sizes), seed=1)
    return x, index, values, draw(st.sampled_from(METHODS))


@settings(max_examples=15 if BACKEND == "jax" else 200, derandomize=True, deadline=None)
@given(updates())
def test_any_index_follows_numpy(update):
    x, index, values, method = update
    tensor = ops.convert_to_tensor(x.copy())
    assert_close(ours(tensor, index, values, method), oracle(x, index, values, method))
    assert_close(tensor, x)


@pytest.mark.parametrize("index", [[2, 0], [2, 2], [-1, 0], [-1, 2], 1, -3])
@pytest.mark.parametrize("form", [np.int32, ops.array])
def test_rows_that_are_known_now_follow_numpy_in_value_and_gradient(index, form):
    x, values = randn(3, 2), randn(*np.shape(index), 2, seed=1)
    assert_close(ours(x, form(index), values), oracle(x, index, values))
    found, _ = gradients(lambda x, values: ours(x, form(index), values), x, values)
    assert_close(found, oracle(np.ones_like(x), index, 0))


def by_data(update, x, t, rows):
    """Updates whose indices are all known only at run time. `x` has the shape (?, ?, 2)."""
    first, keep = x[0], x[:, 0, 0] > 0
    return [
        update(x, t, first * 2),
        update(x, S[:, -t], 7.0),
        update(x, S[::-2, 1:], first[0]),
        update(x, S[1:], x[:-1]),
        update(x, S[t : t + 2], x[:2] * 3, "add"),
        update(x, S[:, t : t + 1], x[:, :1], "multiply"),
        update(x, S[:t, ..., 1], 0.0),
        update(x, S[t::-1, 0], 0.5, "max"),
        update(x, x > 0, 0.5, "multiply"),
        update(x, S[keep, 1], first[0]),
        update(x, S[:, first > 0], 2.0, "add"),
        update(x, S[rows, :, rows % 2], first[:, 0]),
        *(update(x, S[rows, 0], x[:3, 1], method) for method in METHODS),
    ]


def inputs_for(*shape):
    return [randn(*shape, 2, seed=shape[0]), np.int32([shape[0] - 2]), np.int32([2, 0, 2])]


def run_by_data(update, inputs):
    return by_data(update, inputs[0], inputs[1][0], inputs[2])


@slow_modes("jax:eager")
def test_indices_that_are_known_only_at_run_time(mode):
    run = mode(Fn(lambda inputs: run_by_data(ours, inputs)))
    for inputs in (inputs_for(3, 3), inputs_for(4, 3))[: 1 if BACKEND == "jax" else 2]:
        assert_close(run(inputs), run_by_data(oracle, inputs))


@pytest.mark.parametrize("compiled", [False, True][BACKEND == "jax" : 1 + (BACKEND != "torch")])
def test_gradients_equal_finite_differences(compiled):
    x, t, rows = inputs_for(3, 3)
    x[2, 1, 0] = 0  # One of the factors at a repeated position.
    weights = randn(17, 3, 3, 2, seed=2)

    def total(update, library, x, t, rows):
        return library.multiply(library.stack(by_data(update, x, t, rows)), weights)

    expected = np.zeros(x.shape)
    for place in np.ndindex(x.shape):
        step = oracle(np.zeros(x.shape), place, 1e-6)
        # From below, so that the zero stays on its side of each mask.
        at_x, below = (total(oracle, np, x - step * k, t[0], rows).sum() for k in (0, 1))
        expected[place] = (at_x - below) / 1e-6

    def function(x, numbers):
        numbers = ops.cast(numbers, "int32")
        return total(ours, ops, x, numbers[0], numbers[1:])

    found = gradients(function, x, np.float32([*t, *rows]), compiled=compiled)[0]
    assert_close(found, expected, 1e-3, dtype="float32")


def test_a_mask_takes_one_value_for_each_true_element(mode):
    def function(update, x, values):
        return [update(x, x > 0, values), update(x, S[x[:, 0] > 0, np.int32([1, 0])], values[:2])]

    x, values = np.float32([[1, -1], [-2, 2], [3, -3]]), np.float32([7, 8, 9])
    run = mode(Fn(lambda inputs: function(ours, *inputs)))
    assert_close(run([x, values]), function(oracle, x, values))


def test_a_slice_from_a_tensor_has_the_length_of_the_values(mode):
    run = mode(Fn(lambda inputs: ku.at(inputs[0])[inputs[1][0] :].set([1.0, 2.0])))
    assert run([np.zeros(4, "float32"), np.int32([1])]).tolist() == [0, 1, 2, 0]
    assert run([np.zeros(4, "float32"), np.int32([-2])]).tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("update", "wrong"),
    [
        (lambda x, t: ku.at(x)[t].set(1.0), (4, -5)),
        (lambda x, t: ku.at(x)[t : t + 2].add(ops.ones(2)), (3,)),
        (lambda x, t: ku.at(x)[t:].set(ops.ones(1)), (4,)),
        (lambda x, t: ku.smart_scan(lambda x, i: (ku.at(x)[i].set(1), None), x, t[None])[0], (4,)),
    ],
)
def test_an_index_out_of_range_fails(update, wrong, mode):
    run = mode(Fn(lambda inputs: update(inputs[0], inputs[1][0])))
    x = np.zeros(4, "float32")
    assert run([x, np.int32([2])])[2] == 1
    for t in wrong:
        assert_fails(lambda t=t: run([x, np.int32([t])]), "out of range")


def test_an_index_out_of_range_fails_only_in_a_branch_that_is_taken():
    layer = Fn(lambda x: ku.smart_cond(x[0] > 0, lambda: ku.at(x)[5].set(1), lambda: x))
    run = MODES.get("xla", MODES["eager"])(layer)
    assert run(np.float32([-1])).tolist() == [-1]
    assert_fails(lambda: run(np.float32([1])), "out of range")


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
def test_the_dtype_stays(dtype):
    if BACKEND == "jax" and dtype.endswith("64"):
        pytest.skip("JAX has no 64-bit types by default")
    number = {"int64": 2**40 + 1, "float64": 1 + 1e-12}.get(dtype, 1)
    x = np.zeros(3, dtype)
    for index, method in ((1, "set"), ([0, 0], "set"), (x == 0, "max"), (S[1:], "add")):
        found = ours(ops.convert_to_tensor(x, dtype), index, x.dtype.type(number), method)
        assert_close(found, oracle(x, index, x.dtype.type(number), method), 0)


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda x: ku.at(x)[2].set(0), IndexError, "index 2 is out of range for axis 0, of size 2"),
        (lambda x: ku.at(x)[0, [0, -4]].set(0), ValueError, "index -4 is out of range for axis 1"),
        (lambda x: ku.at(x)[0, 0, 0].set(0), IndexError, "for 3 axes"),
        (lambda x: ku.at(x)[..., ...].set(0), IndexError, "only once"),
        (lambda x: ku.at(x)[0.5].set(0), TypeError, "made of integers"),
        (lambda x: ku.at(x)[::0].set(0), ValueError, "step"),
        (lambda x: ku.at(x)[[True] * 3].set(0), IndexError, "mask is bool"),
        (lambda x: ku.at(x)[[0, 1], [0, 1, 2]].set(0), IndexError, "broadcast together"),
        (lambda x: ku.at(x)[0].set([1, 2]), ValueError, r"to the selected shape, \(3,\)"),
        (lambda x: ku.at(x)[0].set(x), ValueError, "fewer axes"),
        (lambda x: ku.at(x)[0].add(0.5), TypeError, "cannot hold"),
        (lambda x: ku.at("x"), TypeError, "must be a tensor"),
    ],
)
def test_bad_input_is_named(update, error, message):
    with pytest.raises(error, match=message):
        update(ops.zeros((2, 3), "int32"))


def test_a_functional_model_keeps_masks_and_reloads(tmp_path):
    x, t = keras.Input((None, 2)), keras.Input(batch_shape=(), dtype="int32")
    y = ku.at(keras.layers.Masking()(x))[:, t : t + 1, ...].add(x[:, :1])
    pooled = keras.layers.GlobalAveragePooling1D()(ku.at(y)[..., [1]].min(-np.inf))
    y = ku.at(y)[..., [1]].min(-np.inf)  # Anew, since older Keras pools in place on torch.
    model = keras.Model([x, t], [y, pooled[:, 0]])
    assert y.shape == (None, None, 2)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    found = loaded([ops.array([[[1.0, 1], [4, 4], [0, 0]]]), ops.array(1, "int32")])
    assert_close(found, [np.float32([[[1, -np.inf], [5, -np.inf], [0, -np.inf]]]), np.float32([3])])


@pytest.mark.parametrize("method", ["min", "max"])
def test_an_extreme_keeps_a_nan(mode, method):
    x = np.float32([[np.nan, 1, 2, 3]])
    values = np.float32([0, np.nan, 5])
    indices = [np.s_[0, [0, 1, 1]], np.s_[0, :3]]
    run = mode(Fn(lambda x: [ours(x, index, values, method) for index in indices]))
    with np.errstate(invalid="ignore"):
        expected = [oracle(x, index, values, method) for index in indices]
    assert_close(run(x), expected, equal_nan=True)


def test_a_custom_object_does_not_replace_a_saved_update(tmp_path):
    inputs = keras.Input((2,))
    outputs = ku.error_if(ku.at(inputs)[:, 0].add(5.0), inputs > 9, "add")
    keras.Model(inputs, outputs).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras", custom_objects={"add": np.subtract})
    assert_close(model(np.ones((1, 2), "float32")), [[6.0, 1.0]])


@pytest.mark.backends("torch")
@pytest.mark.parametrize("kind", ["mask", "inner mask", "constants"])
def test_a_mask_or_a_constant_index_never_waits_for_the_device(torch, kind):
    reads, x = [], ops.array(randn(4, 3))
    index = {"mask": x < 0, "inner mask": np.s_[1:, x[0] < 0], "constants": np.s_[[0, 0], ::2]}[
        kind
    ]

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            reads.append(getattr(function, "__name__", ""))
            return function(*args, **(kwargs or {}))

    with Reads():
        y = ku.at(x)[index].add(2.0)
    assert {"numpy", "tolist", "cpu", "item", "__bool__", "nonzero"}.isdisjoint(reads)
    index = keras.tree.map_structure(lambda i: i.cpu().numpy() if torch.is_tensor(i) else i, index)
    assert_close(y, oracle(x.cpu().numpy(), index, 2.0, "add"))


@pytest.mark.parametrize(("dtype", "value"), [("int32", 2**40), ("uint8", 300), ("uint8", [1, -1])])
def test_a_python_int_that_does_not_fit_is_refused(dtype, value):
    with pytest.raises(ValueError, match=f"{dtype} cannot"):
        ku.at(ops.zeros(2, dtype))[:].set(value)
