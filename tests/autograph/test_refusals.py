"""What cannot be compiled is refused, at the user's own line. Those lines end in `# here`."""

import contextlib
import inspect
import itertools
import traceback
import types
from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.autograph.tracing import traced
from tests.helpers import Fn, assert_close

LOG, STATE, CALLS = [], types.SimpleNamespace(count=0), 0
SETTINGS = types.ModuleType("settings")
SETTINGS.count = 0


def one_sided(x):
    if ops.sum(x) > 0:
        y = x
    return y  # here


def bound_in_a_loop(x):
    while ops.sum(x) > 0:
        y = x = x - 1
    return y  # here


def shapes_differ(x):
    if ops.sum(x) > 0:  # here
        x = ops.sum(x, 1)
    return x


def grows(x):
    while ops.sum(x) < 9:  # here
        x = ops.concatenate([x, x], 1)
    return x


def falls_off(x):  # noqa: RET503
    if ops.sum(x) > 0:  # here
        return x


def python_values(x):
    name = "relu"
    if ops.sum(x) > 0:  # here
        name = "tanh"
    return keras.activations.get(name)(x)


def appends(x):
    parts = [x]
    if ops.sum(x) > 0:
        parts.append(x)
    return sum(parts)  # here


def appends_through_a_helper(x):
    log = LOG.append
    if ops.sum(x) > 0:
        log(1)  # here
    return x


def sets_an_attribute(x):
    if ops.sum(x) > 0:
        return x
    STATE.count += 1  # here
    return x


def sets_a_global(x):
    global CALLS
    if ops.sum(x) > 0:
        CALLS = 1  # here
    return x


def raises(x):
    try:
        if ops.sum(x) > 0:
            raise KeyError  # here
    except Exception:
        return -x
    return x


def never_ends(x):
    for _ in itertools.count():  # here
        if ops.sum(x) > 0:
            break
    return x


def stacks_after_a_while(x):
    steps = []
    while ops.sum(x) > 1:
        steps.append(x := x / 2)
    return ops.stack(steps)  # here


def takes_from_an_iterator(x):
    scales = itertools.cycle([2, 3])
    if ops.sum(x) > 0:
        x = x * next(scales)  # here
    return x * next(scales)


def unpacks_an_iterator(x):
    scales = iter([2, 3])
    if ops.sum(x) > 0:
        x = x * [*scales, 1][0]  # here
    return x


def breaks_out_of_an_iterator(x):
    scales = iter([2, 3, 4])
    for _, scale in enumerate(scales):  # here
        if ops.sum(x * scale) > 0:
            break
    return x * next(scales, 1)


def calls_a_counting_helper(x):
    def count():
        global CALLS
        CALLS += 1  # here

    if ops.sum(x) > 0:
        count()
    return x


@ku.autograph.skip
def count_a_call():
    global CALLS
    CALLS += 1


def counts_in_a_skipped_helper(x):
    while ops.sum(x) > 0:
        x = x - 1
        count_a_call()  # here
    return x


def sets_a_module_attribute(x):
    if ops.sum(x) > 0:
        SETTINGS.count += 1  # here
    return x


def draws_with_numpy(x):
    if ops.sum(x) > 0:
        x = x * np.random.rand()  # here
    return x


def formats_a_number(x):
    count = 2 if ops.sum(x) > 0 else 3
    return x * len(f"{count}")  # here


def hashes_a_number(x):
    return x * {2: 1, 3: 5}[2 if ops.sum(x) > 0 else 3]  # here


def picks_a_function(x):
    return [ops.sin, ops.cos][0 if ops.sum(x) > 0 else 1](x)  # here


def suppresses(x):
    with contextlib.suppress(AssertionError):
        assert ops.sum(x) > 0  # here
        x = x + 1
    return x


def catches(x):
    try:
        if ops.sum(x) > 0:
            x = x * {}["scale"]
    except KeyError:  # here
        return -x
    return x


def splits_a_list(x):
    first, second = [x], [-x]
    chosen = first if ops.sum(x) > 0 else second
    chosen[0] = x * 2  # here
    return first[0]


def marked_line(function):
    lines, start = inspect.getsourcelines(function)
    return start + next(i for i, line in enumerate(lines) if line.endswith("# here\n"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (one_sided, "`y` is bound on only one path"),
        (bound_in_a_loop, "`y` is bound on only one path"),
        (shapes_differ, r"`x` is float32 of shape \(2,\) on one path"),
        (grows, r"`x` is float32 of shape \(2, 3\) on one path"),
        (falls_off, "return value is .* None on another"),
        (python_values, "`name` is str 'tanh'"),
        (appends, "uses a list in a sum"),
        (stacks_after_a_while, "uses a list to stack it"),
        (takes_from_an_iterator, "takes from an iterator"),
        (unpacks_an_iterator, "changes the Python object `scales`"),
        (breaks_out_of_an_iterator, "iterator `scales`, which is used again"),
        (calls_a_counting_helper, "outer name `CALLS`"),
        (counts_in_a_skipped_helper, "outer name `CALLS`"),
        (sets_a_module_attribute, "`SETTINGS.count`"),
        (draws_with_numpy, "`np.random`"),
        (formats_a_number, "Python int as text"),
        (hashes_a_number, "Python int as a key"),
        (picks_a_function, "smart_switch"),
        (catches, "would catch an error"),
        (suppresses, "can no longer be caught"),
        (splits_a_list, "may or may not be the one that `first` holds"),
        (appends_through_a_helper, "changes the Python object"),
        (sets_an_attribute, "`STATE.count`"),
        (sets_a_global, "outer name `CALLS`"),
        (raises, "has a `raise`"),
        pytest.param(
            never_ends, "may have no end", marks=pytest.mark.slow_on("tensorflow", "torch")
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_is_refused_with_its_line_and_nothing_is_changed(function, message):
    with pytest.raises((ValueError, RuntimeError), match=message) as caught:
        Fn(ku.autograph(function))(keras.KerasTensor((2, 3)))
    assert f"{__file__}:{marked_line(function)}" in str(caught.value)
    assert (LOG, STATE.count, SETTINGS.count, CALLS) == ([], 0, 0, 0)


def test_a_layer_may_not_set_its_own_attribute_there():
    class Remembers(keras.Layer):
        @ku.autograph
        def call(self, x):
            if ops.sum(x) > 0:
                self._last = x
            return x

    layer = Remembers()
    with pytest.raises((ValueError, RuntimeError), match=r"`self._last`"):
        layer(keras.KerasTensor((2, 3)))
    assert not hasattr(layer, "_last")


def test_under_python_conditions_all_of_it_stays_plain():
    x = ops.ones((2, 3))
    assert float(ops.sum(ku.autograph(appends)(x))) == 12
    assert float(ops.sum(ku.autograph(raises)(x))) == -6
    with pytest.raises(UnboundLocalError, match="'y'"):
        ku.autograph(one_sided)(-x)


def test_a_traceback_shows_the_users_line():
    def divides(x, flag):
        if flag:
            x = x + \
                1  # fmt: skip
            return x + 1 // 0  # here
        return x

    with pytest.raises(ZeroDivisionError) as caught:
        ku.autograph(divides)(1, True)
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.filename, last.lineno) == (__file__, marked_line(divides))


def test_the_signature_stays_and_a_function_is_converted_once():
    def make(scale):
        @ku.autograph
        def scaled(x, training=False, *, mask=None):
            """Scales."""
            return x * scale if training else x

        return scaled

    first, second = make(2), make(3)
    assert (first(1, True), second(1, True), second(1), first.__doc__) == (2, 3, 1, "Scales.")
    assert str(inspect.signature(first)) == "(x, training=False, *, mask=None)"
    assert first.__code__ is second.__code__
    assert ku.autograph(first) is first


def generates():
    yield 1


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (eval("lambda x: x"), ValueError, "cannot read the source"),
        (generates, ValueError, r"test_refusals.py:.*`yield`"),
        (3, TypeError, "`max_steps` by keyword"),
        (np.abs, TypeError, "function or a method"),
    ],
)
def test_what_cannot_be_converted_is_refused_at_once(function, error, message):
    with pytest.raises(error, match=message):
        ku.autograph(function)


@pytest.mark.backends("tensorflow", "jax", reason="torch unrolls a loop of known length")
def test_a_loop_is_unrolled_only_where_it_needs_python_s_values():
    def broken(x):
        for row in x:
            x = x + fails_once(row)
        return x

    def by_number(x):
        for number, row in enumerate(x):
            x = x + ops.sum(row[:number]) * {0: 1, 1: 5, 2: 7}[number]
        return x

    fails_once = mock.Mock(side_effect=[1, KeyError("of the layer's own"), 1, 1])
    x = np.ones((3, 3), "float32")
    with pytest.raises(KeyError, match="of the layer's own"):
        traced(ku.autograph(broken))(x)
    assert_close(traced(ku.autograph(by_number))(x), by_number(ops.array(x)))
