"""What cannot be compiled is refused, at the user's own line. Those lines end in `# here`."""

import inspect
import itertools
import traceback
import types

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, run_python

pytest.importorskip("malt")

LOG, STATE, CALLS = [], types.SimpleNamespace(count=0), 0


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
        parts.append(x)  # here
    return sum(parts)


def extends(x):
    parts = [x]
    while ops.sum(x) > 0:
        x = x - 1
        parts += [1]  # here
    return x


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


def asserts(x):
    assert ops.sum(x) > 0  # here
    return x


def never_ends(x):
    for _ in itertools.count():  # here
        if ops.sum(x) > 0:
            break
    return x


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
        (appends, "changes the Python object `parts`"),
        (extends, "changes the Python object `parts`"),
        (appends_through_a_helper, "changes the Python object"),
        (sets_an_attribute, "`STATE.count`"),
        (sets_a_global, "outer name `CALLS`"),
        (raises, "has a `raise`"),
        (asserts, "`assert`"),
        (never_ends, "may have no end"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_is_refused_with_its_line_and_nothing_is_changed(function, message):
    with pytest.raises((ValueError, RuntimeError), match=message) as caught:
        Fn(ku.autograph(function))(keras.KerasTensor((2, 3)))
    assert f"{__file__}:{marked_line(function)}" in str(caught.value)
    assert (LOG, STATE.count, CALLS) == ([], 0, 0)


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


def walrus(x):
    while (x := x - 1) > 0:
        pass


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (eval("lambda x: x"), ValueError, "cannot read the source"),
        (generates, ValueError, r"`yield` \(.*test_refusals.py:"),
        (walrus, ValueError, "`:=`"),
        (3, TypeError, "`max_steps` by keyword"),
        (np.abs, TypeError, "function or a method"),
    ],
)
def test_what_cannot_be_converted_is_refused_at_once(function, error, message):
    with pytest.raises(error, match=message):
        ku.autograph(function)


def test_malt_is_imported_only_on_use_and_its_absence_names_the_extra():
    code = "import sys, kerasutils as ku; assert 'malt' not in sys.modules; "
    run = run_python("-c", code + "sys.modules['malt'] = None; ku.autograph(lambda: 1)")
    assert "`autograph` extra" in run.stderr
