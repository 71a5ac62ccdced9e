"""Conversion keeps Python's meaning. The oracle is the undecorated function, on NumPy's arrays."""

import ast
import contextlib
import dataclasses
import functools
import math
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.autograph.tracing import assert_fails, assert_same_numbers, eager, traced
from tests.helpers import BACKEND, Fn, assert_close

INPUTS = [np.float32(x) for x in ([1, 2, 3], [-1, 5, -3], [4, -2, 0.5])]


def bound_before_an_empty_loop(x):
    i = -1
    if x[0] > 0:
        i = 7
    for i in range(0):
        x = x + i
    return x * i


def read_only_by_a_closure(x):
    def scaled():
        return x * scale

    scale = 2
    if x[0] > 0:
        scale = 3
    return scaled()


def try_with_exits(x):
    for scale in (2, 3):
        try:
            if x[0] > 1:
                continue
            if x[1] > 20:
                return x
            x = x * {2: scale}[2]
        except KeyError:
            x = x * 0
        else:
            x = x - 1
        finally:
            x = x + 0.5
    return -x


def except_as(x):
    if x[0] > 0:
        try:
            {}["scale"]
        except KeyError as error:
            x = x * len(error.args[0])
    return x


def last_turn_returns(x):  # noqa: RET503
    for number, scale in enumerate([2, 3, 4]):
        x = x * scale
        if x[0] > 5 or number == 2:
            return x + number


def bound_after_a_return(x):
    if x[0] > 0:
        with contextlib.nullcontext(2) as scale:
            if x[1] > 0:
                return x[0]
        y = x[:2] * scale
    else:
        y = x[1:]
    return y[0] + y[1]


def other_statements(x):
    import operator as op

    class Box:
        size = 2

    def sizes():
        yield from (Box.size, scale)

    scale: int
    if x[0] > 0:
        scale, extra = 3, 1
        del extra
    else:
        scale = 4
    match [1, x]:
        case [1, first] if Box.size:
            if first[1] > 0:
                x = op.neg(first)
    if (total := x[0] + 1) > 0 and (total := total * 2) > 5:
        x = x + total
    if "total" in locals():
        x = x + eval("total")
    return x * list(sizes())[1]


def numbers(x):
    count, found, other, step = 0, False, False, 1.0
    for value in (x[0], x[1], x[2]):
        if value > 0:
            count, found, step = count + 1, True, step / 2
        other = other or not value < 3
    flags = [found + other, found is True, other is not False, -found, found & other, count == 2]
    whole = [7 // -count, -7 % count, 1 << count, count**2, abs(1 - count), *divmod(count, 2)]
    whole += [round(step * 10), int(-step * 10), math.ceil(step), [4, 5, 6, 7][count]]
    real = [2**-count, count / 2, x[0] / count, float(count), max(count, 1.5), sum([x[0], count])]
    return flags, whole, real, isinstance(count, int), x * (2 if x[0] > 0 else 3)


def discounted(x):
    total = 0.0
    for i, value in enumerate(x):
        total = total + value * 2**-i
    return total / (i + 1)


def halve_if_large(x, limit=1):
    if x[0] > limit:
        return x / 2, True
    return x, False


class Scaler:
    def __call__(self, x):
        return self.twice(x) if x[1] > 0 else x

    @staticmethod
    def twice(x):
        return x * 2 if x[2] > 0 else x


FLIP, KEEP = (lambda x: -x if x[0] > 0 else x), (lambda x: x if x[0] > 0 else x * 0)


def calls_helpers(x):
    x, first = halve_if_large(x)
    x, second = functools.partial(halve_if_large, limit=0.5)(x)
    return Scaler()(x) * (first + second), FLIP(x), *map(KEEP, [x])


@dataclasses.dataclass
class Totals:
    sum: float = 0.0
    count: int = 0


def changes_its_own_objects(x):
    totals, seen, kept, calls = Totals(), {"large": 0}, [x[0]], 0
    same = kept

    def note():
        nonlocal calls
        calls += 2

    for value in (x[0], x[1], x[2]):
        if value > 1:
            totals.sum += value
            totals.count += 1
            seen["large"] += 1
            kept.append(value * 2)
            note()
    return totals.sum / totals.count, seen, len(same), same[-1], same[-2], same[0], calls


def assigns_items(x):
    table, state = x[:, None] * x, {"row": x * 1}
    best = table[0, 0]
    for i in range(1, 3):
        before = table[i - 1]
        table[i] = before * 2
        if x[i] > 0:
            table[i][0] -= before[1]
            state["row"][i - 1 : i + 1] *= table[i, :2]
    table[0, 0], table[0, 1] = table[0, 1], table[0, 0]
    table[table > 9] = 9
    table[[0, 1]] = table[[-2, 0]]
    table[[0, 0, 2], 2] += 1
    for i, value in enumerate(x := x * 1):
        x[i] = value + best
    return table, state, x


PROGRAMS = [
    bound_before_an_empty_loop,
    read_only_by_a_closure,
    try_with_exits,
    except_as,
    last_turn_returns,
    bound_after_a_return,
    other_statements,
    numbers,
    discounted,
    calls_helpers,
    changes_its_own_objects,
    assigns_items,
]


@pytest.mark.parametrize("way", [eager, traced])
@pytest.mark.parametrize("program", PROGRAMS)
def test_it_gives_python_s_answer(program, way):
    run = way(ku.autograph(program))
    for x in INPUTS:
        assert_same_numbers(run(x), program(x.copy()))


def test_a_number_takes_the_dtype_of_the_tensor_that_it_meets():
    @ku.autograph
    def scaled(x):
        scale, half = 0.5 if x[0] > 0 else 2, ops.cast(x, "float16")
        return half * scale, ops.maximum(half, scale), ops.cast(x, "int32") * (scale > 1)

    dtypes = [y.dtype.name for y in traced(scaled)(INPUTS[0])]
    assert dtypes == ["float16", "float16", "int32"]


def divides(x):
    return x * (6 // (0 if x[0] < 0 else 2))


def reads_too_far(x):
    return x * 3 + 0 * x[7 if x[0] < 0 else -1]


def overflows(x):
    count = 10**6 if x[0] < 0 else 1
    return x * (count * count * count * count * 3)


def asserts(x):
    assert x[0] >= 0, f"the count {x[0]:.1f} is negative"
    return x * 3


def raises(x):
    for scale in (1, 3):
        if x[0] < 0:
            if x[1] > 0:
                raise ValueError("too low")
            raise KeyError("far too low")
        else:  # noqa: RET506
            y = x * scale
    return y


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (divides, "by zero"),
        (reads_too_far, "out of "),
        (asserts, "is negative"),
        (raises, "too low"),
    ],
)
def test_it_fails_only_where_python_does(program, message, compiled_mode):
    run = compiled_mode(Fn(ku.autograph(program)))
    assert_close(run(INPUTS[0]), INPUTS[0] * 3)
    assert_fails(lambda: run(INPUTS[1]), message)


def test_an_int_that_outgrows_its_dtype_fails():
    assert_fails(lambda: traced(ku.autograph(overflows))(INPUTS[1]), "too large")


def test_an_eager_failure_is_python_s_own():
    with pytest.raises(AssertionError, match=r"the count -1\.0 is negative"):
        ku.autograph(asserts)(INPUTS[1])
    with pytest.raises(ValueError, match=r"^too low$"):
        ku.autograph(raises)(ops.array(INPUTS[1]))


def second_name(x):
    y = x = x * 1
    x[0] = 9
    return y


def a_view(x):
    x = x[:, None] * x
    row = x[1]
    row[0] = 9
    return x


def a_view_that_the_write_reaches(x):
    x = x * 1
    rest = x[1:]
    x[2] = 9
    return rest


def a_reshape(x):
    x = x * 1
    column = ops.reshape(x, (3, 1))
    x[0] = 9
    return column


def clear_first(x):
    x[0] = 0


def a_helper_s_caller(x):
    x = x * 1
    clear_first(x)
    return x


def a_list(x):
    x, steps = x * 1, []
    for i in range(2):
        x[i] = 9
        steps.append(x)
    return steps[0]


def either_of_two(x):
    a, b = x * 1, x * 2
    chosen = a if x[0] > 0 else b
    chosen[0] = 9
    return a


def a_later_step(x):
    x, total = x * 1, 0
    for value in x:
        x[2] = total = total + value
    return total


def the_value_being_returned(x):
    try:
        return (x := x * 1)
    finally:
        x[0] = 9


def swapped_rows(x):
    x = x[:, None] * x
    x[0], x[1] = x[1], x[0]
    return x


ALIASES = [second_name, a_view, a_view_that_the_write_reaches, a_reshape, a_helper_s_caller]
ALIASES += [
    a_list,
    either_of_two,
    a_later_step,
    swapped_rows,
    clear_first,
    the_value_being_returned,
]


@pytest.mark.parametrize("way", [eager, traced])
@pytest.mark.parametrize("program", ALIASES)
def test_a_write_that_an_alias_would_see_is_an_error(program, way):
    with pytest.raises(Exception, match="writes into"):
        way(ku.autograph(program))(INPUTS[0])


def test_a_write_may_replace_an_argument_an_attribute_or_a_variable_s_value():
    class Holder:
        weight, table = keras.Variable(np.zeros(2, "float32")), None

        @ku.autograph
        def fill(self, x):
            self.weight[1] += 2
            self.table[0] = x[0] = 5
            return x

        @ku.autograph
        def fill_by_another_name(self):
            table = self.table
            table[1] = 1
            return table

    holder, x = Holder(), ops.zeros(2)
    holder.table = ops.zeros(2)
    found = [holder.fill(x), x, holder.table, holder.weight.value]
    assert_same_numbers(
        [ops.convert_to_numpy(y) for y in found], list(np.float32([[5, 0], [0, 0], [5, 0], [0, 2]]))
    )
    with pytest.raises(ValueError, match=r"would change `self\.table`"):
        holder.fill_by_another_name()


def not_cut(x):
    i, n = 0, 12 if x[0] > 0 else 10
    for _ in range(np.int64(10)):
        x = x + 1
    for _ in range(n):
        x = x + 1
    while i < len(x) + n:
        x, i = halve_if_large(x, 90)[0] + 1, i + 1
    return x


def is_large(x):
    if x[0] > 99:  # noqa: SIM103
        return True
    return False


def cut(x):
    a = b = c = x
    done = False
    while not done:
        a = a + 1
        done = is_large(a)
    else:
        a = -a
    while b[0] < 4:
        b = b + 1
    else:
        b = b * 10
    for _ in range(ops.cast(x[0] + 3, "int32")):
        c = c + 1
    else:
        c = -c
    return ops.stack([a, b, c])


def test_max_steps_cuts_the_loops_that_a_tensor_ends_and_skips_their_else(mode):
    whole, bounded = (
        mode(Fn(ku.autograph(f, max_steps=3 if f is cut else 13))) for f in (not_cut, cut)
    )
    for x in INPUTS[:2]:
        assert_close(whole(x), not_cut(x))
    assert bounded(np.float32([1])).tolist() == [[4], [40], [4]]
    assert bounded(np.float32([0])).tolist() == [[3], [3], [-3]]


@pytest.mark.backends("torch", reason="the others have loops wherever they trace")
def test_an_unrolled_loop_that_is_not_cut_takes_all_its_steps():
    def doubles(x):
        count = 4 if x[0] > 0 else 2
        while count > 0:
            x, count = x * 2, count - 1
        return x

    x = np.float32([1, 3])
    assert_close(traced(ku.autograph(doubles, max_steps=4))(x), x * 16)
    run = traced(ku.autograph(doubles, max_steps=3))
    assert_close(run(-x), x * -4)
    assert_close(run(x), x * 16)


@pytest.mark.backends("tensorflow", "jax", reason="torch needs a bound under `vmap`")
def test_max_steps_does_not_cut_a_loop_of_python_s_numbers():
    assert_close(traced(ku.autograph(not_cut, max_steps=2))(INPUTS[0]), not_cut(INPUTS[0]))


class Base(keras.Layer):
    def call(self, x):
        return -x if x[0] > 0 else x


def test_super_is_converted_but_a_sublayer_and_a_skipped_function_are_not():
    class Child(Base):
        @ku.autograph
        def call(self, x):
            return super().call(x) * 2

    assert_close(traced(Child().call)(INPUTS[0]), INPUTS[0] * -2)
    sublayer, skipped = Base(), ku.autograph.skip(lambda x: -x if x[0] > 0 else x)
    for program in (lambda x: sublayer.call(x), lambda x: skipped(x)):
        assert_close(eager(ku.autograph(program))(INPUTS[0]), -INPUTS[0])
        with pytest.raises(Exception, match=r"bool|data-dependent control flow"):
            traced(ku.autograph(program))(INPUTS[0])


def test_a_helper_is_converted_once_and_a_traceback_shows_its_lines():
    def own_code(fails):
        if fails:
            return {}["missing"]
        return sys._getframe().f_code

    caller = ku.autograph(lambda fails: own_code(fails))
    assert caller(False) is caller(False) is not own_code(False)
    with pytest.raises(KeyError) as caught:
        caller(True)
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.name, last.line) == ("own_code", 'return {}["missing"]')


def test_a_helper_whose_file_has_changed_is_left_as_it_was_imported(tmp_path, monkeypatch):
    ku.autograph(is_large)
    (path := tmp_path / "edited_helper.py").write_text("def scale():\n    return 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("edited_helper")
    time.sleep(0.02)
    path.write_text("def scale():\n    return 30\n")
    assert ku.autograph(lambda: module.scale())() == 2


def test_a_long_chain_of_elif_converts(tmp_path, monkeypatch):
    arms = "".join(f"    elif x == {i}:\n        return {i * i}\n" for i in range(1, 120))
    (tmp_path / "many_arms.py").write_text(f"def f(x):\n    if x == 0:\n        return 0\n{arms}")
    monkeypatch.syspath_prepend(tmp_path)
    converted = ku.autograph(__import__("many_arms").f)
    assert [converted(x) for x in (0, 119, 120)] == [0, 119**2, None]


def test_threads_share_nothing():
    converted = ku.autograph(cut, max_steps=3)
    starts = [np.float32([x % 2]) for x in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert_same_numbers(
            list(pool.map(eager(converted), starts)), [*map(eager(converted), starts)]
        )


@pytest.mark.skipif(BACKEND == "torch", reason="it unrolls every loop that it trains")
def test_a_caller_s_container_may_get_tensors_but_nothing_else():
    def writes(state):
        if state["x"][0] > 0:
            state["x"][1] = 9
        return state["x"]

    def counts(state):
        if state["x"][0] > 0:
            state["count"] += 1

    assert traced(lambda x: ku.autograph(writes)({"x": x}))(INPUTS[0]).tolist() == [1, 9, 3]
    with pytest.raises(ValueError, match="changes the Python object `state`"):
        traced(lambda x: ku.autograph(counts)({"x": x, "count": 0}))(INPUTS[0])


NEWER_SYNTAX = """
def program[T](x: T):
    type Pair[S] = tuple[S, S]
    if x[0] > 0:
        type Name = int
        def twice[U](value: U) -> U:
            return value * 2 if value[1] > 0 else value
        x = twice(x) + len(f"{"a" + Name.__name__}")
    return x
"""
JUMP_FROM_FINALLY = """
def program(x):
    if x[0] > 0:
        x = x + 1
    for _ in range(3):
        try:
            raise KeyError
        finally:
            break
    return x
"""


@pytest.mark.filterwarnings("ignore:.break. in a .finally. block")
@pytest.mark.parametrize("name", ["JUMP_FROM_FINALLY", "NEWER_SYNTAX"])
def test_syntax_that_not_every_python_takes(name, tmp_path, monkeypatch):
    if name == "NEWER_SYNTAX" and sys.version_info < (3, 12):
        pytest.skip("it needs Python 3.12")
    (tmp_path / f"{name}.py").write_text(globals()[name])
    monkeypatch.syspath_prepend(tmp_path)
    test_it_gives_python_s_answer(__import__(name).program, traced)


def test_items_of_a_keras_tensor_are_assigned_in_a_functional_model():
    @ku.autograph
    def step(x):
        y = x * 2
        y[:, 0] = 1.0
        y[:, 1] += x[:, 0]
        return y

    model = keras.Model(x := keras.Input((2,)), step(x))
    assert_close(model(np.float32([[3, 4]])), np.float32([[1, 11]]))


class Shifted(keras.Layer):
    def call(self, x):
        return x + 1


class Scaled(Shifted):
    SCALE = 2.0

    @ku.autograph
    def call(self, x):
        return super(Scaled, self).call(x) * Scaled.SCALE  # noqa: UP008


def test_a_method_names_its_own_class():
    assert_close(Scaled()(ops.ones(1)), [4.0])


def test_what_ipython_hangs_on_shared_nodes_is_not_copied(monkeypatch):
    shared = ast.parse("x").body[0].value.ctx
    monkeypatch.setattr(shared, "parent", ast.Name("x", shared), raising=False)
    assert ku.autograph(lambda x: x / 2)(4.0) == 2.0


def test_wrapping_one_converted_function_as_another_keeps_its_own_code():
    @ku.autograph
    def doubled(function):
        @functools.wraps(function)
        def wrapper(x):
            return function(x) * 2

        return wrapper

    stacked = doubled(doubled(ku.autograph(lambda x: x + 1)))
    assert stacked(1) == ku.autograph(lambda: stacked(1))() == 8


def test_a_write_into_an_argument_is_an_error_if_it_is_lost_or_given_twice():
    def loses(x):
        x[0] = 1
        x[1] = 2
        return 0

    def shows(x, others):
        x[0] = 1
        return x, others

    x = ops.zeros(2)
    with pytest.raises(ValueError, match="makes no use"):
        ku.autograph(loses)(x)
    with pytest.raises(ValueError, match=r"would change `others\[0\]`"):
        ku.autograph(shows)(x, [x])
