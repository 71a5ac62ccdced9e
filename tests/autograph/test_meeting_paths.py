"""Values keep Python's meaning where two paths meet, and so do numbers and built-in functions."""

import collections  # noqa: F401
import dataclasses
import functools
import heapq  # noqa: F401  (The programs use it.)
import math
import sys  # noqa: F401

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import kerasutils as ku
from kerasutils.backends.trace import targeting
from tests.autograph.tracing import assert_fails, assert_same_numbers, eager, function_from, traced
from tests.helpers import BACKEND, Fn, assert_close

INPUTS = [np.float32([-1, -2, -3]), np.float32([3, 1, 2])]
VARIABLES = [keras.Variable(0.0), keras.Variable(1.0)]


@dataclasses.dataclass
class State:
    value: object


class Doubled:
    def __init__(self, value):
        self.value = ops.multiply(value, 2.0)


class Stack:
    def __init__(self, items=(), count=0):
        self.items, self.start, self.is_int = list(items), len(items), isinstance(count, int)

    def push(self, x):
        self.items.append(x)

    def __len__(self):
        return len(self.items)

    @property
    def size(self):
        return len(self.items)

    @property
    def is_one(self):
        return self.size == 1

    @functools.cached_property
    def first_size(self):
        return len(self.items)


@functools.cache
def cached_ones(size):
    return ops.ones(size) * ops.ones(size)


def program(*lines):
    """Make a function of `x`, in which `c` is true for the second input alone."""
    source = "def program(x):\n    c = x[0] > 0\n" + "".join(f"    {line}\n" for line in lines)
    return function_from(source, globals())


RIGHT = [
    ["extra = x if c else 0", "return x + -abs(extra * 2) / 4"],
    ["total = 0", "if c: total += x", "if x[1] < 2: total = ops.maximum(total, x)", "return total"],
    ["found = np.True_ if c else np.False_", "return x * 2 if ~found else x"],
    ["found = (np.float64(2) if c else np.float64(0)) > 1", "return ~found, found is True"],
    ["found = True if c else False", "return ~(found + 0), found + found"],
    ["small = np.uint8(250) if c else np.uint8(3)", "return small * small"],
    ["y = x + 1 if c else x - 1", "return x * (y is x)"],
    ["a = State(x) if c else State(-x)", "a.value = a.value * 2", "return a.value"],
    ["n = 2**31 - 1 if c else 0", "n += 1", "return n > 0, n // 2**20, x * (n / 2**31)"],
    ["n = 2**31 - 1 if c else 0", "return ops.cast(n + 1, 'float32') / 2.0**31"],
    ["d = collections.Counter(a=5) if c else collections.Counter(a=1)", "return d['a'], max(x)"],
    ["best = sys.maxsize if c else 5", "return best > 2**40, min(best, 7), best % 1000"],
    ["t = 0.1 if c else 0.2", "return t + 0.2 > 0.3, int(t * 30), 1.0 // t, round(t * 25)"],
    [
        "t = x[0] if c else 0.1",
        "return t + 0.2 > 0.3, float(t) == 0.1 or c, x * t, isinstance(t, list)",
    ],
    ["t = x[0] if c else 1e-60", "return 1 if t else 0, max(t, 1e-70) > 1e-65, 6 / (t - 1)"],
    ["t = x[0] if c else 0", "n = 2 if x[1] > 0 else 3", "return (t + 1) / n, n / (t - 2), -t"],
    ["i = 1 if c else 0", "return np.array([0.1, 0.2])[i] + 0.2 > 0.3, [x[0], 0.5][i]"],
    ["i = 1 if c else 0", "return np.array([[0.1, 0.5], [0.2, 0.5]])[i, 0] + 0.2 > 0.3"],
    ["t = x[0] if c else 0.5", "return Doubled(t).value, State(t).value + 0.1"],
    ["n = 0", "for i, _ in zip(range(2**31 - 2, 2**32), x): n += i > 2**30", "return n"],
    ["row = np.array([[0.1, 0.5], [0.2, 0.5]])[1 if c else 0]", "return row[0] + 0.2 > 0.3, row"],
    ["return np.full((2, 2), 0.1)[1 if c else 0] > 0.1 - 1e-12"],
    [
        "row = np.array([[0.1, 0.5], [0.2, 0.5]])[1 if c else 0] + 0.2",
        "return row > 0.3, row[:1][0] > 0.3",
    ],
    ["t = 0.1 if c else 0.2", "return np.linspace(0, 1, 11) <= t + 0.2, np.arange(4) * t == 0.3"],
    [
        "n = 2 if c else 3",
        "return np.arange(4) / n, np.arange(4) * n < 5, (n - np.arange(4))[1] * 2**31 > 0",
    ],
    ["return np.full(2, 0.1) if c else np.zeros(2)"],
    [
        "s = Stack()",
        "if c: s.push(x)",
        "return s.size, Stack(items=s.items).start, s.is_one is True",
    ],
    ["return Stack([], 1 if c else 2).is_int"],
    ["a, b, d = x", "return a + b * d, max(*x)"],
    ["t = 1e-60 if c else math.inf", "return t > 0, t * 1e60 == 1"],
    ["return x if (x[0] + x[1]).item() < 0 else -x, (x[1] > 0).item() + 1"],
    ["return any(x[i] > 2 for i in range(3)), all(v < 0 for v in x), any(()), all([c, True])"],
    ["return any(x > 2), all(map(lambda v: v > 0, [x[0], x[1]])), any(v > 2 for v in x if v < 3)"],
    ["n = 0 if c else 2", "return any(6 // k > 1 for k in (n + 1, n))"],
    ["return [v * 2 for v in x], sum(v for i, v in enumerate([x[0], x[1]]) if i)"],
]
REFUSED = [
    (["extra = x if c else 0", "return ops.sum(ops.exp(extra * 1.0))"], "Start it as"),
    (["extra = {'a': x if c else 0.0}", "return ops.size(extra['a'])"], "Start it as"),
    (["a, b = State(x), State(-x)", "p = a if c else b", "p.value = x * 0; return a.value"], "`a`"),
    (["a, b = State(x), State(-x)", "p = a if c else b", "b.value = x * 0; return p.value"], "`p`"),
    (["a, b = [1], [1]", "p = a if c else b", "heapq.heappush(p, 0); return len(a)"], "`a`"),
    (
        ["a, b = np.ones(1, 'f'), np.zeros(1, 'f')", "p = a if c else b", "a.fill(5); return p"],
        "`p`",
    ),
    (["y = x + 1 if c else x", "return y * 2 if y is x else y"], "Set a flag"),
    (["y = x + 1 if c else x", "return id(y) == id(x)"], "Set a flag"),
    (["a = State(x)", "p = a if c else State(x)", "vars(p)['value'] = -x; return a.value"], "`a`"),
    (["a = State(x)", "p = a if c else State(x)", "return p is a"], "Set a flag"),
    (["if c: return {'a': x, 'b': -x}", "return {'b': x, 'a': x}"], "one order of keys"),
    (["s = Stack(); s.push(x)", "if c: s.push(x)", "return len(s)"], "not converted"),
    (["s = Stack()", "if c: s.push(x)", "return 1 if s else 0"], "not converted"),
    (["a = []", "if c: a.append(x)", "return len(list(filter(None, [a])))"], "not converted"),
    (["a, d = [], collections.deque()", "if c: a.append(x)", "d += a"], "item by item"),
    (["a, s = [], set()", "if c: a.append(1)", "s.update(a)"], "not converted"),
    (["a = []", "if c: a.append((x, x))", "return list(zip(*a))"], "item by item"),
    (["a = []", "if c: a.append(x)", "return [a] == [[]]"], "not converted"),
    (["s = Stack()", "if c: x = x * s.first_size"], "first_size"),
    (["done = x[1] > 0 if c else False", "return ~done"], "means two things"),
    (["done = x[1] > 0 if c else True", "return done is True"], "Set a flag"),
    (["t = x[1] if c else 0.5", "return isinstance(t, float)"], "asks the type"),
    (["n = ops.argmax(x) if c else 300", "return n * ops.cast(x, 'uint8')"], "tensor of uint8"),
    (["return x[True if c else False]"], "a bool adds an axis"),
    (["return (4 if c else 9).bit_length()"], "for its `bit_length`"),
    (["v = VARIABLES[0] if c else VARIABLES[1]", "v.assign_add(1.0)"], "one that `VARIABLES"),
    (["return isinstance([x] if c else (x,), list)"], "list .* and tuple"),
    (["return ops.cast(x[0], 'float16') if c else 1e5"], "float16 .* on one path"),
    (["return ops.cast(x[0], 'uint8') if c else 300"], "uint8 .* on one path"),
    (["return collections.deque([x], 1) if c else collections.deque([x])"], "maxlen"),
    (["found = np.True_ if c else False", "return ~found"], "NumPy's bools"),
    (["found = np.True_ if c else np.False_", "return found + found"], "NumPy's"),
    (["return [v for v in (x[0], x[1]) if v > 0]"], "compress"),
    (["return sorted([x[0], x[1]])"], "needs the value"),
    (["return max([1, 2], key=lambda i: x[i])"], "needs the value"),
    (["return x.tolist()"], "needs the value"),
    (["return np.asarray(x)"], "needs the value"),
    (["return math.sqrt(x[0])"], "needs the value"),
    (["try: return math.sqrt(x[0])", "except Exception: return 0"], "needs the value"),
]


@pytest.mark.parametrize("lines", RIGHT, ids=lambda lines: lines[0])
def test_it_gives_python_s_answer(lines):
    function = program(*lines)
    for run in (way(ku.autograph(function)) for way in (eager, traced)):
        for x in INPUTS:
            with np.errstate(over="ignore"):
                assert_same_numbers(
                    run(x), keras.tree.map_structure(ops.convert_to_numpy, function(x))
                )


@pytest.mark.parametrize(("lines", "cure"), REFUSED, ids=lambda x: x[-1] if type(x) is list else "")
def test_it_is_refused_with_the_line_and_the_cure(lines, cure):
    with pytest.raises(ValueError, match=cure) as caught:
        traced(ku.autograph(program(*lines)))(INPUTS[0])
    assert f">:{len(lines) + 2 - ('except' in lines[-1] or 'if c:' in lines[0])}" in str(
        caught.value
    )


@pytest.mark.backends("jax", reason="the others can compile some sizes that depend on values")
@pytest.mark.parametrize("value", ["x[x > 0]", "x[:n]", "ops.nonzero(x)", "ops.repeat(x, n)"])
def test_a_size_that_depends_on_values_names_the_cure(value):
    with pytest.raises(ValueError, match=r">:4 .*kerasutils.compress.*kerasutils.repeat_each"):
        traced(ku.autograph(program("n = ops.argmax(x)", f"return {value}")))(INPUTS[0])


def test_a_sum_that_is_still_zero_is_not_returned_as_a_tensor():
    run = traced(ku.autograph(program("total = 0", "if c: total += x", "return total")))
    assert_close(run(INPUTS[1]), INPUTS[1])
    with pytest.raises(Exception, match=r"<program \d+>:1 is still the 0"):
        run(INPUTS[0])


@pytest.mark.backends("tensorflow", "jax", reason="torch traces a constant only in an export")
def test_a_cache_keeps_no_tensor_of_a_branch():
    with pytest.raises(ValueError, match=r">:3 calls `cached_ones`, whose cache"):
        traced(ku.autograph(program("return x * cached_ones(3) if c else x")))(INPUTS[0])
    assert cached_ones.cache_info().currsize == 0


def test_a_message_may_format_a_tensor_as_a_float():
    run = traced(ku.autograph(program("if c: raise ValueError('%.2f is high' % x[0])", "return x")))
    assert_close(run(INPUTS[0]), INPUTS[0])
    assert_fails(lambda: run(INPUTS[1]), "is high")


def test_zero_to_a_negative_power_fails():
    with pytest.raises(Exception, match="divided by zero"):
        traced(ku.autograph(program("return (2 if c else 0) ** -1")))(INPUTS[0])


def test_a_write_into_a_chosen_argument_is_not_lost():
    @ku.autograph
    def clears(x, a, b):
        chosen = a if x[0] > 0 else b
        chosen["value"] = x * 0

    with pytest.raises(ValueError, match="may or may not be the one that `a`"):
        traced(lambda x: clears(x, {"value": x}, {"value": x}))(INPUTS[0])


def counts_in_tenths(x):
    t, epsilon, steps = 0.0, 1.0, 0
    while t < 1.0 and ops.max(x) < 1e6:
        x, t = x + 1, t + 0.1
    while 1 + epsilon > 1 and ops.max(x) < 1e6:
        epsilon, steps = epsilon / 2, steps + 2**26
    return x + steps // 2**26 * 100


def counts_past_32_bits(x):
    count, total = 2**30 - 2, 0.0
    while ops.max(x) < 8:
        x, count = x + 1, count + 1
        if ops.max(x) > 99:
            total = ops.sum(x)
        total += 0.1
    return (
        x
        * (1 if count + (2**30 - 1) > 0 else 0)
        * (2 if total == 0.1 + 0.1 + 0.1 + 0.1 + 0.1 else 3)
    )


def test_a_counter_and_a_sum_that_may_be_a_tensor_stay_python_s(mode):
    assert_close(mode(Fn(ku.autograph(counts_past_32_bits)))(INPUTS[1]), (INPUTS[1] + 5) * 2)


def squares_its_length(x):
    n = ops.shape(x)[0]
    y = ops.reshape(ops.concatenate([x, x]), (n * 2, 1))[:n]
    return y * (n * n / 2**31) if -(n * n) < -(2**31) and math.prod([n, n]) % 7 == 1 else -y


def sums_its_positions(x):
    total = 0
    for i in range(len(x) * 2):
        total = total * 3 + i
    return ops.maximum(x, total)


def test_a_loop_over_a_size_may_carry_nothing_but_an_int(mode):
    assert_close(mode(Fn(ku.autograph(sums_its_positions)))(INPUTS[1]), np.float32([179] * 3))


def test_a_loop_of_python_s_numbers_takes_python_s_steps(mode):
    assert_close(mode(Fn(ku.autograph(counts_in_tenths)))(INPUTS[1]), INPUTS[1] + 11 + 5300)


@pytest.mark.backends("tensorflow", reason="only its graphs have open sizes outside an export")
def test_a_product_of_open_sizes_does_not_wrap(tf):
    x = np.ones((50_000, 1), "float32")
    run = tf.function(ku.autograph(squares_its_length), [tf.TensorSpec([None, 1])])
    assert_close(run(x), squares_its_length(ops.array(x)))
    run = tf.function(
        ku.autograph(lambda x: ops.maximum(len(x) ** 2, 1)), [tf.TensorSpec([None, 1])]
    )
    assert float(run(x[:9])) == 81
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large for int32"):
        run(x)


@pytest.mark.backends("tensorflow", reason="only its graphs have open sizes outside an export")
@pytest.mark.parametrize("xla", [False, True])
def test_a_size_may_come_of_a_product_that_has_no_room_in_32_bits(xla, tf):
    function = program(
        "n = len(x)",
        "sizes = len(x[: n * n // 10**8]), len(ops.zeros((pow(n, 2) % 1000 + 1,)))",
        "return *sizes, n * (n - 1) // 2000, divmod(n * n, 10**9)[0], abs(-(n * n)) > 2**32",
    )
    run = tf.function(ku.autograph(function), [tf.TensorSpec([None])], jit_compile=xla)
    x = np.ones(70_001, "float32")
    assert [int(y) for y in run(x)] == list(function(x))


@pytest.mark.backends("tensorflow", reason="only its graphs have open sizes outside an export")
def test_a_sum_of_open_sizes_does_not_wrap(tf):
    function = function_from("def program(x): n = len(x); return n + n > 0, (n + n + n) // 3 == n")
    run = tf.function(ku.autograph(function), [tf.TensorSpec([None, None])])
    assert all(run(np.ones((2**30 + 1, 0), "float32")))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "torch" if BACKEND == "torch" else "tf_saved_model"])
@pytest.mark.parametrize("function", [counts_in_tenths, squares_its_length])
def test_an_export_keeps_python_s_numbers(function, format, tmp_path):
    model = keras.Sequential([keras.Input((1,)), Fn(ku.autograph(function))])
    path = tmp_path / {"onnx": "m.onnx", "torch": "m.pt2"}.get(format, "m")
    ku.export_model(model, path, np.ones((2, 1), "float32"), format=format)
    x = np.ones((50_000, 1), "float32")
    assert_close(ku.load_export(path)(x), function(ops.array(x)))


@pytest.mark.backends("tensorflow", "jax", reason="torch traces a loop only in an export")
def test_a_format_without_float64_refuses_to_decide_by_a_rounded_float():
    with targeting(has_64_bits=False), pytest.raises(ValueError, match="no float64"):
        traced(ku.autograph(counts_in_tenths))(INPUTS[1])


NUMBERS = st.sampled_from([True, 0, -7, 3, 2**31 - 1, -(2**31), 2**40 + 1, 0.1, -2.5, 1e-9, 3e9])
FORMS = ["a + b", "a - b", "a * b", "a / b", "a // b", "a % b", "-a", "abs(a)", "a < b", "a == b"]
FORMS += ["round(a)", "math.floor(a)", "math.ceil(a)", "int(a)", "float(a)", "max(a, b)"]


@settings(max_examples=25 if BACKEND == "torch" else 8)
@given(NUMBERS, NUMBERS.filter(bool), NUMBERS.filter(bool), st.sampled_from(FORMS))
def test_arithmetic_is_exactly_python_s(a, b, other, form):
    expected = eval(form)
    if abs(expected) < 2**62:
        lines = f"a, b = ({a}, {b}) if c else ({other}, {b})", f"return ({form}) == {expected}"
        assert traced(ku.autograph(program(*lines)))(INPUTS[1])


def test_a_failed_assert_is_not_lost_and_nothing_is_written_after_it(compiled_mode):
    largest = keras.Variable(0.0, trainable=False)

    @ku.autograph
    def validate(x):
        assert ops.min(x) > 0, "negative"
        largest.assign(ops.max(x))

    run = compiled_mode(Fn(lambda x: validate(x) or x * 2, largest))
    assert_close(run(INPUTS[1]), INPUTS[1] * 2)
    assert_fails(lambda: run(INPUTS[0]), "negative")
    assert float(largest.value) == 3
