"""Each of our operators, lowered to ONNX, against NumPy or SciPy over its whole domain."""

import itertools

import numpy as np
import pytest

from kerasutils.backends import onnx_ops
from kerasutils.export._onnx import repairs
from kerasutils.export._onnx.graphs import onnx_ir
from tests.helpers import assert_close

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
special = pytest.importorskip("scipy.special")

pytestmark = pytest.mark.slow_on("tensorflow", "jax")  # No backend takes part.
each_float = pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])


def run(name, *arrays, outputs=1, **options):
    helper, arrays = onnx.helper, list(map(np.asarray, arrays))
    inputs = [
        helper.make_tensor_value_info(f"x{i}", helper.np_dtype_to_tensor_dtype(x.dtype), None)
        for i, x in enumerate(arrays)
    ]
    feed, names = {f"x{i}": x for i, x in enumerate(arrays)}, [f"y{i}" for i in range(outputs)]
    options |= {"domain": onnx_ops.DOMAIN, "dtype": arrays[0].dtype.name}
    node = helper.make_node(name, list(feed), names, **options)
    graph = helper.make_graph([node], "one", inputs, [onnx.ValueInfoProto(name=y) for y in names])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    repairs.lower(model := onnx_ir().from_proto(model))
    model = onnx_ir().to_proto(model)
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    return results[0] if outputs == 1 else results


def every_size(dtype, count=4000):
    limits = np.finfo(dtype)
    sizes = np.exp(np.linspace(np.log(float(limits.tiny)), np.log(float(limits.max) / 2), count))
    sizes = np.concatenate([sizes, np.linspace(0, 30, count), [1, limits.max, np.inf, np.nan]])
    return np.concatenate([sizes, -sizes]).astype(dtype)


@each_float
@pytest.mark.parametrize(
    ("name", "oracle"), [("Erfc", special.erfc), ("Expm1", np.expm1), ("Log1p", np.log1p)]
)
def test_a_function_keeps_its_digits_everywhere(name, oracle, dtype):
    x, limits = every_size(dtype), np.finfo(dtype)
    with np.errstate(all="ignore"):
        expected = oracle(x.astype("float64")).astype(dtype)
    rtol = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}[dtype]
    np.testing.assert_allclose(run(name, x), expected, rtol, atol=limits.tiny)


@each_float
def test_the_sign_bit_of_every_number(dtype):
    x = every_size(dtype)
    x = np.append(x[~np.isnan(x)], np.finfo(dtype).smallest_subnormal * np.array([1, -1], dtype))
    assert_close(run("SignBit", x), np.signbit(x))


@each_float
@pytest.mark.parametrize(("name", "oracle"), [("FloorMod", np.mod), ("Remainder", np.fmod)])
def test_a_remainder_of_floats_is_exact(name, oracle, dtype):
    x, divisors = every_size(dtype, 30)[:, None], every_size(dtype, 17)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(name, x, divisors), oracle(x, divisors))


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
@pytest.mark.parametrize(
    ("name", "oracle"),
    [("FloorDiv", np.floor_divide), ("FloorMod", np.mod), ("Remainder", np.fmod)],
)
def test_integers_divide_exactly_up_to_their_limits(name, oracle, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([low, low + 1, *range(-7, 8), high - 1, high], dtype)
    # Dividing by zero has no answer, and the lowest by -1 none that fits.
    for x, divisors in ((x, x[(x != 0) & (x != -1)]), (x[1:], np.array([-1], dtype))):  # noqa: B020
        assert_close(run(name, x[:, None], divisors), oracle(x[:, None], divisors))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "bool"])
@pytest.mark.parametrize("length", [0, 1, 300])
def test_a_sort_is_stable_and_puts_nan_last(dtype, length):
    values = [np.nan, np.inf, -np.inf, 0, 1, -2] if "float" in dtype else [0, 1, -2, 100]
    x = np.random.default_rng(0).choice(values, (2, length)).astype(dtype)
    positions = np.indices(x.shape)[1]
    expected = [np.sort(x, 1), np.argsort(x, 1, stable=True)]
    assert_close(run("Sort", x, positions, outputs=2, axis=1), expected, equal_nan=True)


@pytest.mark.parametrize("shape", [(3, 4), (1, 0)])
@pytest.mark.parametrize("shifts", [(0, 0), (1, -1), (-7, 9)])
def test_a_roll_takes_any_shift(shape, shifts):
    x = np.random.default_rng(0).normal(size=shape)
    assert_close(run("Roll", x, np.int32(shifts), axes=[0, -1]), np.roll(x, shifts, (0, -1)))


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8", "bool"])
def test_a_window_is_moved_until_it_fits(dtype):
    x, update = (np.arange(20).reshape(4, 5) % 3).astype(dtype), np.ones((2, 3), dtype)
    for row, column in itertools.product((-1, 1, 9), (0, 2, 3)):
        top, left = np.clip(row, 0, 2), np.clip(column, 0, 2)
        window, expected = np.s_[top : top + 2, left : left + 3], x.copy()
        expected[window] = update
        assert_close(run("Window", x, row, column, 2, 3), x[window])
        assert_close(run("UpdateWindow", x, update, row, column, depth=2), expected)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("ids_shape", [(0,), (9,), (3, 4)])
@pytest.mark.parametrize(
    ("reduction", "function"),
    [("add", np.add), ("mul", np.multiply), ("max", np.maximum), ("min", np.minimum)],
)
def test_segments_drop_negative_ids_and_may_be_empty(reduction, function, ids_shape, dtype):
    random, limits = np.random.default_rng(0), (np.finfo if "f" in dtype else np.iinfo)(dtype)
    ids = random.choice([-(2**31), -5, -1, 0, 1, 3], ids_shape).astype("int32")
    data = random.integers(-3, 4, (*ids_shape, 2)).astype(dtype)
    start = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction]
    expected = np.full((4, 2), start, dtype)
    function.at(expected, ids[ids >= 0], data[ids >= 0])
    assert_close(run("Segments", data, ids, 4, reduction=reduction), expected)


def test_a_segment_id_that_is_too_large_fails():
    with pytest.raises(Exception, match="out of data bounds"):
        run("Segments", np.ones(2, "float32"), [0, 4], 4, reduction="add")


def test_tiles_the_largest_and_a_reshape_take_sizes_of_zero():
    x = np.float32([[1, 3, 3, 2]])
    for count in (0, 2):
        assert_close(run("Tiles", x, 2, count), np.tile(x, (2, count)))
        expected = [np.float32([[3, 3]])[:, :count], np.int32([[1, 2]])[:, :count]]
        assert_close(run("Largest", x, count, outputs=2, axis=1), expected)
    assert run("ExactReshape", x[:0], 3, 0, 2).shape == (3, 0, 2)
