"""What a listener hears, and that a new effect needs nothing but its own class."""

import threading

import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils._trace.effect import Effect
from kerasutils._trace.listening import Listener, listening
from kerasutils.backends.trace import Trace, current_trace
from tests.helpers import Fn, assert_close, counter

X = np.float32([[1], [-1], [-2]])


class Log(Listener):
    def __init__(self):
        self.choices, self.traced, self.taken = [], set(), set()

    def entered(self, site, label, is_traced):
        (self.traced if is_traced else self.taken).add((site, label))

    def chose(self, site, value):
        self.choices.append((site.kind, site.occurrence, value))


def everything(x):
    def halve(x):
        return ku.smart_cond(ops.max(x) > 3, lambda: x / 2, lambda: x)

    x = ku.smart_while(lambda x: ops.max(x) < 8, lambda x: x * 2, x, 9)
    for _ in range(3):
        x = halve(x)
    return ku.smart_route(ops.cast(x[:, 0] > 0, "int32"), [None, ops.sqrt, halve_each], x)


def halve_each(x):
    return ku.smart_cond(True, lambda: x / 2, lambda: x)


def test_a_listener_hears_each_choice_of_the_code_that_really_runs():
    with listening(log := Log()):
        Fn(everything)(X)
    conds = [("cond", 0, True), ("cond", 1, True), ("cond", 2, False)]
    assert log.choices == [("loop", 0, 3), *conds, ("route", 0, (2, 1, 0))]
    assert current_trace() == Trace()


@pytest.mark.backends("tensorflow", "jax")
def test_a_trace_has_the_sites_of_an_eager_run(compiled_mode):
    layer = Fn(lambda x: everything(x))
    with listening(eager := Log()):
        layer(X)
    with listening(traced := Log()):
        compiled_mode(layer)(X)

    def ways(found):
        return {(site.line, site.occurrence, label) for site, label in found}

    assert ways(eager.taken) < ways(traced.traced)
    assert len(ways(traced.traced)) == 1 + 3 * 2 + 2
    assert traced.choices == []


def test_another_thread_is_not_heard():
    with listening(log := Log()):
        thread = threading.Thread(target=halve_each, args=(X,))
        thread.start()
        thread.join()
    assert log.choices == []


class Highest(Effect):
    """Keeps the highest number seen in a variable."""

    is_allowed_in_route = True

    def neutral(self, outcome, other):
        return ops.zeros((), "int32")

    def combine(self, earlier, later):
        return ops.maximum(earlier, later)

    def apply(self, value, outputs):
        if (region := current_trace().region) is None:
            self.subject.assign(ops.maximum(self.subject, value))
        else:
            region.hold(self, value)


def test_a_new_effect_crosses_every_construct(mode):
    highest = counter()

    def note(rows):
        Highest(highest).apply(ops.cast(ops.max(rows), "int32"), [])
        return rows

    def step(x):
        routed = lambda: ku.smart_route(x[:, 0] < 9, [None, note], x)  # noqa: E731
        return 2 * ku.smart_cond(ops.max(x) > 1, routed, lambda: x)

    run = mode(Fn(lambda x: ku.smart_while(lambda x: ops.max(x) < 20, step, x, 9), highest))
    run(np.float32([[1], [0.5]]))
    assert_close(highest, 8)
