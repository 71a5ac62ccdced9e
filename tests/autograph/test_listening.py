"""Listeners hear of the same conditionals and loops, in the same places, eagerly and traced."""

import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils._trace.listening import Listener, listening
from tests.autograph.tracing import eager, traced
from tests.autograph.watching import watching


@ku.autograph(max_steps=5)
def program(x):
    if x[0] > 50:
        raise ValueError("too large")
    for scale in (2, 3):
        x = x * scale if x[1] > 0 else x
        if x[0] < 0:
            break
    while True:
        x = x / 2
        if ops.max(x) < 4:
            break
    for value in x:
        if value > 1:
            x = x - 1
    return x


def test_each_way_that_is_traced_is_one_that_eager_calls_take():
    with watching() as trace:
        traced(program)(np.float32([1, 1]))
    taken = set()
    for x in ([9, 9], [-1, 1], [1, -1], [-1, -1], [0.1, 0.1]):
        with watching() as run:
            eager(program)(np.float32(x))
        taken |= run.taken
    # The second step's `break` needs a sign that the first would have seen.
    missed = [way for way in trace.traced if way not in taken]
    assert [(way.label, way.site.within[1]) for way in missed] == [
        ("the `if` branch", "step 2 of the loop")
    ]
    assert len(trace.traced) > 12


@pytest.mark.parametrize(("x", "steps"), [([-1, 1], [1, 1, 2]), ([2, 2], [2, 2, 2])])
def test_each_loop_reports_its_steps_and_no_conditional_of_ours(x, steps):
    class Choices(Listener):
        def chose(self, site, value):
            heard.append((site.kind, value))

    heard = []
    with listening(Choices()):
        eager(program)(np.float32(x))
    assert [value for kind, value in heard if kind == "loop"] == steps
    assert len(heard) - 3 == 1 + 2 * steps[0] + steps[1] + steps[2]
