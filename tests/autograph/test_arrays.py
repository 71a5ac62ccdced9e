"""NumPy's arrays keep their meaning when a run-time number indexes, meets or chooses them."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.autograph.tracing import assert_fails, assert_same_numbers, eager, function_from, traced
from tests.helpers import BACKEND, Fn, assert_close

INPUTS = [np.float32([-1, -2, -3]), np.float32([3, 1, 2])]
TIMES = 1.7e9 + np.array([0.25, 1.5, 4.0])
SHAPES = np.array([[2**20, 2**20], [3, 2**30]])
FLAGS = np.array([[True, False, True], [False, False, True]])
BYTES, INTS = np.uint8([[200, 100], [1, 2]]), np.int32([[2**30, 1], [5, 2]])
SMALL = np.float32([0.25, 0.5, 2])


def program(lines):
    """Make a function of `x`, in which `i` is 0 for the first input and 1 for the second."""
    body = "".join(f"    {line}\n" for line in lines)
    return function_from(f"def program(x):\n    i = 1 if x[0] > 0 else 0\n{body}", globals())


RIGHT = [
    ["return x * (np.arange(3) <= i), x * FLAGS[i], x * (FLAGS[0] if i else FLAGS[1])"],
    ["return TIMES - TIMES[i]"],
    ["return 1 / (1 - np.array([[1 - 1e-9], [0.5]])[i]), (TIMES + i) // 1 % 7"],
    [
        "h, w = SHAPES[i]",
        "return h * w / 2**30, SHAPES[i].prod() % 1000, np.sum(SHAPES[i]) > 2**30",
    ],
    ["row = SHAPES[i]", "first = row[0]", "return first, len(row), max(row), row.size, row.ndim"],
    ["return (np.array([1, 3]) << (40 + i)) >> 39, -SHAPES[i] // 7, abs(-SHAPES[i]), ~FLAGS[i]"],
    ["row = TIMES + i", "return row.mean() - 1.7e9, row.max() - row.min(), row.argmax()"],
    ["a = (TIMES + i).reshape(1, 3)", "return a.cumsum(1) - 1.7e9 * np.arange(1, 4), a.argmin(1)"],
    ["return FLAGS[i].sum(), FLAGS[i].any(), FLAGS[i].all(), FLAGS[i] + FLAGS[0], FLAGS[i] & True"],
    ["a = (np.arange(6) + i).reshape(2, 3)", "return a.T, a.sum(axis=1), a @ a.T, a[..., 1]"],
    ["a = TIMES if i else TIMES + 0.125", "return a - 1.7e9, isinstance(a, np.ndarray)"],
    ["if x[1] > 0: a = TIMES - i", "else: a = TIMES * (i + 1)", "return a - 1.7e9"],
    ["a, n = TIMES, 0", "while n < 3 + i: a, n = a + 0.1, n + 1", "return a - TIMES"],
    ["total = 0.0", "for t in TIMES + i: total += t - 1.7e9", "return total"],
    ["return TIMES[np.arange(2) + i] - 1.7e9, 3 in SHAPES[i], i in np.arange(1, 4)"],
    ["a = np.zeros(3, 'f') if i else np.ones(3, 'f')", "return x * a if x[1] > 0 else a"],
    ["return np.uint8([250, 3]) + i * 9, np.uint8([250, 3]) < 300 * i"],
    ["return (TIMES + i).astype(int) % 9, (TIMES + i).flatten()[::2] - 1.7e9"],
    ["return ops.stack([SHAPES[i], SHAPES[1 - i]]), ops.sqrt((np.arange(3) + i) * 1.0)"],
    ["return BYTES[i, 0] + BYTES[i, 1], INTS[i, 0] * np.int64(2**20) / 2**20"],
    ["return x / SMALL[i], SMALL[i] * x, (w := SMALL + i) / w.sum(), max(SMALL[i], 0.3)"],
    [
        "total = SMALL[0]",
        "for t in SMALL * i: total += t",
        "return total, float(total), int(total)",
    ],
    ["total = 0.0", "for k in range(INTS[i, 1]): total += SMALL[k]", "return total"],
    ["return TIMES[INTS[i, 1] - 1] - 1.7e9, [4, 5, 6][INTS[i, 1]], 7 if INTS[i, 1] - 1 else 9"],
    ["return np.isscalar(i), np.isscalar(SMALL[i]), ops.is_tensor(i), ops.is_tensor(SMALL * i)"],
    ["return isinstance(INTS[i, 0], np.integer), hasattr(TIMES[i], 'shape'), hasattr(i, 'shape')"],
    ["t = TIMES[i] - 1.7e9", "return t.astype('f'), t.reshape(1), t.ndim, t[None], np.shape(t)"],
    ["a = SHAPES * i % 7", "return a.cumsum(), np.amax(a), np.argmax(a), a[np.arange(2) * i, :]"],
    ["a = np.arange(6.0).reshape(2, 3) + i", "return a[0] @ a.T, a @ a[1], a[0] @ a[1], a @ a.T"],
]
REFUSED = [
    (["a = np.ones(3)", "a *= i"], "Bind a new one"),
    (["row = SHAPES[i]", "row += 1"], "Bind a new one"),
    (["row = SHAPES[i]", "row[0] = 1"], "to change it"),
    (["row = SHAPES[i]", "row.sort()"], "for its `sort`"),
    (["table = np.ones((2, 2))", "row = table[i]", "table[0, 0] = 5; return row"], "`row`"),
    (["table = np.ones((2, 4))", "a = table[i].reshape(2, 2).T", "table[0] = 5; return a"], "`a`"),
    (["return np.array_equal(SHAPES[i], SHAPES[0])"], "np.array_equal"),
    (["return np.array_equal(x, x * i)"], "np.array_equal"),
    (["return np.round(TIMES[i])"], "np.round"),
    (["return TIMES if i else x"], "NumPy array of float64"),
]


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("lines", RIGHT, ids=lambda lines: lines[0])
def test_it_gives_numpy_s_answer(lines):
    function = program(lines)
    run = traced(ku.autograph(function))
    for x in INPUTS:
        assert_same_numbers(run(x), keras.tree.map_structure(ops.convert_to_numpy, function(x)))


@pytest.mark.parametrize(("lines", "cure"), REFUSED, ids=lambda x: x[-1] if type(x) is list else "")
def test_it_is_refused_with_the_line_and_the_cure(lines, cure):
    with pytest.raises(ValueError, match=cure) as caught:
        traced(ku.autograph(program(lines)))(INPUTS[0])
    assert f">:{len(lines) + 2}" in str(caught.value)


@pytest.mark.parametrize("line", ["BYTES[i].sum()", "BYTES.astype('uint32')[i] - 2"])
def test_a_wide_unsigned_int_is_right_or_on_torch_refused(line):
    function = program([f"return ({line}) / 2**20"])
    if BACKEND == "torch":
        with pytest.raises(ValueError, match=r"program \d+>:3 .*uint"):
            traced(ku.autograph(function))(INPUTS[1])
    else:
        assert_same_numbers(traced(ku.autograph(function))(INPUTS[1]), function(INPUTS[1]))


def test_a_division_of_ints_by_zero_fails():
    run = traced(ku.autograph(program(["return np.arange(3) // i * 1.0"])))
    assert run(INPUTS[1]).tolist() == [0, 1, 2]
    assert_fails(lambda: run(INPUTS[0]), "divided by zero")


@pytest.mark.backends("jax", "torch", reason="TensorFlow's tensors keep the array's 64 bits")
def test_an_array_that_outgrows_its_tensor_fails():
    run = traced(ku.autograph(program(["return ops.cast(np.array([2**31, 1]) * i, 'float32')"])))
    assert run(INPUTS[0]).tolist() == [0, 0]
    assert_fails(lambda: run(INPUTS[1]), "too large for int32")


def scales_by_age(x):
    i = 1 if ops.mean(x) > 0 else 0
    ages = TIMES - TIMES[i] if ops.max(x) > 1 else TIMES - 1.7e9 + i
    return x * ops.cast(ages, "float32") + ops.cast(SHAPES[i].prod() % 1000, "float32")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "torch" if BACKEND == "torch" else "tf_saved_model"])
def test_an_export_keeps_numpy_s_values(format, tmp_path):
    layer = keras.Sequential([keras.Input((3,)), Fn(ku.autograph(scales_by_age))])
    path = tmp_path / {"onnx": "m.onnx", "torch": "m.pt2"}.get(format, "m")
    ku.export_model(layer, path, np.stack(INPUTS), format=format)
    for x in (np.stack(INPUTS), INPUTS[1][None], INPUTS[1][None] / 9):
        assert_close(ku.load_export(path)(x), eager(scales_by_age)(x))
