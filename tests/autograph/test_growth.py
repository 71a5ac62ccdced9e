"""The work of tracing, and of an eager write, grows with the source and with nothing else."""

import contextlib
import itertools
from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils._autograph.runtime import items
from tests.autograph.tracing import assert_same_numbers, eager, function_from, traced
from tests.autograph.watching import watching
from tests.helpers import BACKEND, Fn

ARMS = {
    "elif": ("if s < -9: y = x[0]", "elif s < {i}: y = x[0] + {i}", "else: y = x[1]\nreturn y"),
    "elif that returns": ("if s < -9: return x", "elif s < {i}: return x + {i}", "return -x"),
    "early returns": ("", "x = x + 1\nif s < {i}: return x", "return -x"),
    "breaks": ("for _ in (1, 2):", " if s < {i}: break\n x = x + 1", "return x"),
    "or": ("y = (s < -9", "or s == {i} + 0.5", ")\nreturn x if y else -x"),
}


def long_program(kind, count):
    first, arm, last = ARMS[kind]
    lines = "\n".join([first, *(arm.format(i=i) for i in range(count)), last]).split("\n")
    return function_from("def program(x, s):\n" + "".join(f" {line}\n" for line in lines))


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        pytest.param("elif", 10, marks=pytest.mark.slow_on("tensorflow")),
        pytest.param("early returns", 10, marks=pytest.mark.slow_on("tensorflow")),
        *(pytest.param(kind, 100, marks=pytest.mark.slow) for kind in ARMS),
    ],
)
@pytest.mark.backends("tensorflow", "jax", reason="torch would trace it again for each input")
def test_many_arms(kind, count):
    program, x = long_program(kind, count), np.float32([1, 2])
    for run in (way(ku.autograph(program)) for way in (eager, traced)):
        for s in np.float32([-10, 2.5, 8.5, count - 1.5, count + 1]):
            assert_same_numbers(run(x, s), program(x, s))


def test_a_long_chain_traces_only_the_arms_that_may_run():
    tests = ["s < 0", "False", *(f"s < {i}" for i in range(1, 9)), "True", "missing"]
    arms = "".join(
        f" elif {x}: return {'s' if '<' in x else -1 if x == 'True' else 'missing'}\n"
        for x in tests
    )
    program = ku.autograph(function_from(f"def program(s):\n if False: missing\n{arms}"))
    with watching() as trace:
        assert traced(program)(np.float32(9)) == -1
    taken = set()
    for s in range(10):
        with watching() as run:
            assert eager(program)(np.float32(s - 0.5)) == (s - 0.5 if s < 9 else -1)
        taken |= set(run.taken)
    assert len(taken) == 10
    assert set(trace.traced) == taken


HEADS = {
    "test": "i{0} = 0\nwhile i{0} < 2 + 0 * x[0]:\n i{0} += 1",
    "break": "i{0} = 0\nwhile True:\n i{0} += 1\n if i{0} > 2 + 0 * x[0]: break",
    "assert": "i{0} = 0\nwhile i{0} < 2 + 0 * x[0]:\n i{0} += 1\n assert x[0] >= 0",
    "list": "i{0} = 0\nwhile i{0} < 2 + 0 * x[0]:\n i{0} += 1\n log.append(x)",
}


@pytest.mark.parametrize(
    "head", [pytest.param(x, marks=[pytest.mark.slow] * (x != "test")) for x in HEADS]
)
def test_the_innermost_loop_is_traced_as_often_at_any_depth(head):
    def traces(depth):
        lines = [
            " " * (level + 1) + line
            for level in range(depth)
            for line in HEADS[head].format(level).split("\n")
        ]
        lines += [" " * (depth + 1) + "x = step(x)", " return x + len(log)"]
        step = mock.Mock(side_effect=lambda x: x + 1)
        program = function_from("def program(x):\n log = []\n" + "\n".join(lines), {"step": step})
        if BACKEND == "torch":
            Fn(ku.autograph(program))(keras.KerasTensor((1,), "float32"))
            return step.call_count
        result, count = traced(ku.autograph(program))(np.float32([0])), step.call_count
        assert_same_numbers(result, program(np.float32([0])))
        return count

    # Each level shows the inner ones a list with a new history, which they must be traced on.
    assert traces(6) < 5 * traces(3) if head == "list" else traces(7) <= traces(4)


class Recurrence(keras.Layer):
    def build(self, shape):
        self.dense = keras.layers.Dense(2, "tanh")
        self.dense.build((1, 2))

    @ku.autograph
    def call(self, x, steps=1):
        x[0] = 1
        table, rows = ops.ones((steps, 1, 2)), []
        for i in range(1, steps):
            rows.append(table[i - 1])
            table[i] = self.dense(table[i - 1]) * x
        return table, rows


def test_eager_writes_search_neither_a_growing_list_nor_the_sublayers(monkeypatch):
    (layer := Recurrence())(ops.ones(2))
    monkeypatch.setattr(items, "holders", search := mock.Mock(wraps=items.holders))
    monkeypatch.setattr(items, "outliving", sublayers := mock.Mock(wraps=items.outliving))
    layer(ops.ones(2))
    assert (search.call_count, sublayers.call_count) == (0, 0)
    table, rows = layer(ops.ones(2), steps=30)
    assert search.call_count <= 1
    assert_same_numbers(ops.convert_to_numpy(ops.stack(rows)), ops.convert_to_numpy(table[:-1]))


@pytest.mark.parametrize(
    "keeps",
    [
        "kept.append(x)",
        "kept.append(x[1])",
        "kept.append(x[-1])",
        "kept += [x[:, 0]]",
        "kept = [x.T]",
        "LOG.append(x)",
    ],
)
def test_a_holder_that_comes_between_two_writes_is_found(keeps):
    source = (
        f"def program(x):\n kept = []\n x[0] = 1\n x[0] = 2\n {keeps}\n x[1] = 3\n return x, kept"
    )
    with pytest.raises(ValueError, match=">:6 writes into `x`"):
        ku.autograph(
            function_from(source.replace("x.T", "ops.transpose(x)"), {"LOG": [], "ops": ops})
        )(ops.zeros((2, 2)))


def numpy_s_views():
    """Give the names of the functions of `keras.ops` whose twins in NumPy may give a view."""
    arguments = [(), (0,), (1,), (0, 1), ((4, 1),), ((2, 2, 1),)]
    for name in {*dir(ops)} & {*dir(np)}:
        for shape, extra in itertools.product([(2, 2), (2, 2, 1), (4,)], arguments):
            with contextlib.suppress(Exception):
                result = getattr(np, name)(x := np.ones(shape), *extra)
                parts = result if isinstance(result, list | tuple) else [result]
                if any(y is not x and np.shares_memory(x, y) for y in parts):
                    yield name


@pytest.mark.filterwarnings("ignore")
def test_every_op_that_gives_a_view_in_numpy_is_known_to():
    assert {"reshape", "split"} < set(numpy_s_views()) <= items.VIEWS


@pytest.mark.backends("torch", reason="only its tensors can be written into without conversion")
@pytest.mark.parametrize("first", ["pass", "x[0] = 1"])
@pytest.mark.parametrize(
    "view", ["x.narrow(0, 1, 1)", "x[1].unfold(0, 1, 1)", "ops.stop_gradient(x)", "flatten(x)"]
)
def test_any_view_that_torch_makes_is_found(first, view):
    source = f"def program(x):\n x = x * 1\n {first}\n y = {view}\n x[1] = 3\n return x, y"
    program = function_from(source, {"ops": ops, "flatten": keras.layers.Flatten()})
    with pytest.raises(ValueError, match=">:5 writes into `x`"):
        ku.autograph(program)(ops.zeros((2, 2, 2)))
