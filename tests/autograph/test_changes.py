"""A change to a Python object under a run-time condition gives Python's answer, or is refused."""

# ruff: noqa: F401  (The programs, which are text, use the modules.)

import argparse
import array
import collections
import contextlib
import dataclasses
import decimal
import functools
import heapq
import io
import itertools
import logging
import os
import pathlib
import queue
import random
import sys
import threading
import types
import warnings

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import kerasutils as ku
from tests.autograph.tracing import assert_same_numbers, function_from, traced
from tests.helpers import BACKEND, Fn

INPUTS = [np.float32([-1, -2]), np.float32([3, 1])]


@dataclasses.dataclass
class Record:
    value: float = 1.0


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 1.0


class Inherited(Slotted):
    __slots__ = ()


class Counting:
    count = 1.0

    @property
    def next(self):
        self.count += 1


class Tagged(list):
    tag = 1.0


@ku.autograph.skip
def unseen(function, *arguments):
    return function(*arguments)


# How to make an object of size `n`, how to read a number from it, and ways to change that number.
OBJECTS = {
    "array": (
        "np.ones(n)",
        "o[-1]",
        [
            "o[-1] = 2",
            "o += 1",
            "o.fill(2)",
            "np.add(o, 1, out=o)",
            "np.copyto(o, 2)",
            "o[-1:][0] = 2",
            "o.flat[-1] = 2",
        ],
    ),
    "object array": ("np.full(n, 1, object)", "o[-1]", ["o.fill(2)"]),
    "list": (
        "[1.0] * n",
        "o[-1]",
        ["o[-1] = 2.0", "o.append(2.0)", "o += [2.0]", "heapq.heappush(o, 2.0)"],
    ),
    "nested list": (
        "[[1.0] for _ in range(min(n, 1200))]",
        "o[-1][0]",
        ["o[-1][0] += 1", "o[-1].insert(0, 2.0)"],
    ),
    "list with attributes": ("Tagged([1])", "o.tag", ["o.tag = 2.0"]),
    "dict": ("dict.fromkeys(range(n), 1.0)", "o[0]", ["o[0] = 2.0", "o.update({0: 2.0})"]),
    "order": ("dict(a=1.0, b=2.0)", "[*o.values()][0]", ["o['a'] = o.pop('a')"]),
    "ordered dict": (
        "collections.OrderedDict(a=1.0, b=2.0)",
        "[*o.values()][0]",
        ["o.move_to_end('a')"],
    ),
    "defaultdict": ("collections.defaultdict(float)", "len(o)", ["o[0]"]),
    "set": ("set(range(n))", "len(o)", ["o.add(-1)", "o |= {-1}", "o.pop()"]),
    "deque": ("collections.deque([1.0] * n + [2.0])", "o[-1]", ["o.rotate()", "del o[-1]"]),
    "bytearray": ("bytearray(n)", "sum(o)", ["o[-1] = 2", "o.append(2)"]),
    "array.array": ("array.array('d', [1.0] * n)", "o[-1]", ["o[-1] = 2", "o.append(2)"]),
    "namespace": (
        "argparse.Namespace(value=1.0)",
        "o.value",
        ["o.value = 2.0", "setattr(o, 'value', 2.0)", "vars(o)['value'] = 2.0"],
    ),
    "simple namespace": ("types.SimpleNamespace(value=1.0)", "o.value", ["o.value += 1"]),
    "dataclass": ("Record()", "o.value", ["o.value = 2.0", "o.__init__(2.0)"]),
    "slots": ("Inherited()", "o.value", ["o.value *= 2", "unseen(setattr, o, 'value', 2.0)"]),
    "property": ("Counting()", "o.count", ["o.next"]),
    "user dict": ("collections.UserDict(value=1.0)", "o['value']", ["o['value'] = 2.0"]),
    "queue": ("queue.Queue()", "o.qsize()", ["o.put(1)"]),
    "simple queue": ("queue.SimpleQueue()", "o.qsize()", ["o.put(1)"]),
    "text": (
        "io.StringIO()",
        "len(o.getvalue())",
        ["o.write('a')", "print(file=o)", "unseen(lambda: o.write('a'))"],
    ),
    "counter": ("itertools.count()", "next(o)", ["next(o)", "unseen(functools.partial(next, o))"]),
    "generator": ("(i for i in range(99))", "next(o)", ["next(o)", "unseen(o.__next__)"]),
    "random": ("random.Random(0)", "o.random()", ["o.random()", "o.seed(1)"]),
    "numpy's random": ("np.random.default_rng(0)", "o.random()", ["o.normal()"]),
    "context": ("decimal.Context(9)", "o.prec", ["o.prec = 3"]),
    "layer": (
        "keras.layers.ReLU()",
        "o.trainable + o.threshold",
        ["o.trainable = False", "o.threshold = 1.0", "unseen(setattr, o, 'trainable', False)"],
    ),
    "regularizer": ("keras.regularizers.L2(1.0)", "o.l2", ["unseen(setattr, o, 'l2', 2.0)"]),
    "variable": ("VARIABLE", "o.trainable", ["o.trainable = False"]),
}
VARIABLE = keras.Variable(0.0)
CHANGES = [(kind, change) for kind, (_, _, changes) in OBJECTS.items() for change in changes]
PLACES = [
    "if x[0] > 0:\n    {}",
    "if x[0] > 0:\n    x = x + 1\nelse:\n    {}",
    "i = 0\nwhile x[0] > i + 2:\n    i += 1\n    {}",
    "for scale in (1, 2):\n    if x[1] > 0:\n        break\nelse:\n    {}",
    "def helper():\n    nonlocal o\n    {}\nif x[0] > 0:\n    helper()",
]


def check(kind, change, place, size, is_own):
    make, read, _ = OBJECTS[kind]
    lines = [
        f"o = {make if is_own else 'outer'}",
        *place.format(change).split("\n"),
        f"return x * float({read})",
    ]
    source = "def program(x):\n" + "".join(f"    {line}\n" for line in lines)

    def fresh():
        VARIABLE.trainable = True
        names = globals() | {"n": size}
        return function_from(source, names | {"outer": eval(make, names)})

    for x in INPUTS:
        expected = fresh()(x)
        try:
            assert_same_numbers(traced(ku.autograph(fresh()))(x), expected)
        except ValueError as error:
            assert "<program" in str(error), source  # noqa: PT017
            return
        except Exception as error:
            error.add_note(source)
            raise


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize(("kind", "change"), CHANGES)
def test_each_change(kind, change):
    for is_own in (False, True):
        check(kind, change, PLACES[0], 3, is_own)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "torch", reason="it cannot trace a `while` outside an export")
@settings(max_examples=150)
@given(
    st.sampled_from(CHANGES),
    st.sampled_from(PLACES),
    st.sampled_from([1, 7, 1500, 120_000]),
    st.booleans(),
)
def test_random_changes(change, place, size, is_own):
    check(*change, place, size, is_own)


LOG = logging.getLogger(__name__)


def quieten():
    LOG.setLevel(logging.ERROR)


INSTALLED = """
def notify(path):
    return path.write_text("")

class Logbook:
    __init__ = lambda self, path: None if path.write_text("") else None

def doubled(x):
    return x * 2

def shown(x):
    pass
"""


@pytest.fixture
def installed(monkeypatch):
    """A package that counts as installed, and so is not converted."""
    module = types.ModuleType("installed")
    module.__file__ = os.path.join("site-packages", "installed.py")
    monkeypatch.setitem(sys.modules, "installed", module)
    exec(INSTALLED, vars(module))
    return module


def test_an_installed_function_counts_as_an_op_if_it_takes_and_gives_data(installed):
    def program(x, function):
        return x + len([function(x)]) if x[0] > 0 else x

    run = ku.autograph(program)
    assert_same_numbers(traced(lambda x: run(x, installed.doubled))(INPUTS[1]), INPUTS[1] + 1)
    with pytest.raises(ValueError, match="calls `shown`"):
        traced(lambda x: run(x, installed.shown))(INPUTS[1])


def test_a_sublayer_that_is_built_in_a_branch_keeps_no_count_of_it():
    class Counts(keras.Layer):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def build(self, shape):
            self.scale = self.add_weight(shape=(), initializer="ones")

        def call(self, x):
            self.calls += 1
            return x * self.scale

    layer = Counts()
    with pytest.raises(ValueError, match=r"`layer\.calls`"):
        traced(ku.autograph(lambda x: layer(x) if x[0] > 0 else x))(INPUTS[0])
    assert layer.calls == 0


ACTIONS = [
    "os.environ['KERASUTILS_TEST'] = '1'",
    "os.remove(path)",
    "path.write_text('')",
    "open(path, 'w')",
    "np.save(path, np.ones(1))",
    "np.random.seed(1234)",
    "keras.config.set_floatx('float16')",
    "return keras.config.set_floatx('float16')",
    "sys.path.append('')",
    "layer.kernel.trainable = False",
    "layer.dtype_policy = 'float16'",
    "model.layers[0].rate = 0.5",
    "logging.getLogger(__name__).setLevel(5)",
    "unseen(quieten)",
    "logging.FileHandler(path, 'w')",
    "old = np.seterr(all='raise')",
    "done = keras.config.disable_traceback_filtering()",
]
# Only the converter sees these.
HIDDEN_ACTIONS = [
    "keras.Sequential([layer]).save_weights(path)",
    "np.pi = 3",
    "unbuilt.trainable = False; x = unbuilt(x[None])[0]",
    "logging.getLogger(__name__).disabled = True",
    "decimal.getcontext().prec = 3",
    "cached().value = 2.0",
    "list(map(os.remove, [path]))",
    "answer = installed.notify(path)",
    "installed.Logbook(path)",
]


@pytest.mark.parametrize(
    ("line", "is_converted"),
    [*((x, True) for x in ACTIONS + HIDDEN_ACTIONS), *((x, False) for x in ACTIONS)],
)
def test_a_change_to_the_world_is_refused_and_does_not_happen(
    line, is_converted, tmp_path, installed
):
    (path := tmp_path / "kept.npy").write_text("kept")
    (layer := keras.layers.Dense(1)).build((1,))
    unbuilt, model = keras.layers.Dense(2), keras.Sequential([keras.layers.Dropout(0.1)])
    cached = functools.cache(Record)

    def state():
        settings = unbuilt.trainable, model.layers[0].rate, LOG.level, LOG.disabled, cached().value
        settings += (
            decimal.getcontext().prec,
            np.geterr(),
            keras.config.is_traceback_filtering_enabled(),
        )
        options = keras.config.floatx(), layer.dtype_policy.name, layer.kernel.trainable, np.pi
        return [
            *settings,
            *options,
            *sys.path,
            *os.environ,
            path.read_text(),
            *np.random.get_state()[1],
        ]

    source, before = f"def program(x):\n    if x[0] > 0:\n        {line}\n    return x", state()
    if not is_converted:
        inner = f"def program(x):\n    {line}\n    return x"
        helper = ku.autograph.skip(function_from(inner, globals() | locals()))
        source = source.replace(line, "x = helper(x)")
    place = rf"<program \d+>:{3 if is_converted else '[23]'}"
    if "quieten" in line:
        place = rf".*\.py:{quieten.__code__.co_firstlineno + 1}"
    with pytest.raises(ValueError, match=f"The line {place} "):
        traced(ku.autograph(function_from(source, globals() | locals())))(INPUTS[0])
    assert state() == before


def test_a_sublayer_may_use_what_only_computes(installed, tmp_path):
    (path := tmp_path / "scale").write_text("2")

    class Helped(keras.Layer):
        def build(self, shape):
            with open(path) as file:
                self.scale = float(file.read())

        def call(self, x):
            with contextlib.suppress(TypeError):
                installed.doubled(None)
            return (
                x * self.scale * installed.doubled(np.random.default_rng(0).integers(1, 2).item())
            )

    layer = Helped()
    run = traced(ku.autograph(lambda x: layer(x) if x[0] > 0 else x))
    assert_same_numbers([run(x) for x in INPUTS], [INPUTS[0], 4 * INPUTS[1]])


@pytest.mark.parametrize(
    "line", ["shared.activation = ops.relu", "local.n += 1", "installed.shown(x)"]
)
def test_the_call_that_builds_a_sublayer_is_watched_too(line, installed):
    (shared := keras.layers.Dense(2)).build((1, 2))
    (local := threading.local()).n = 0
    helper = function_from(f"def program(x):\n    {line}\n    return x", globals() | locals())
    layer = Fn(helper, shared)
    with pytest.raises(ValueError, match="under a condition that is known only at run time"):
        traced(ku.autograph(lambda x: layer(x) if x[0] > 0 else x))(INPUTS[0])
    assert shared.activation is keras.activations.linear


def test_a_free_function_may_build_a_layer_in_a_branch():
    layer = keras.layers.Dense(2, kernel_initializer="ones")
    run = traced(ku.autograph(lambda x: layer(x[None])[0] if x[0] > 0 else x))
    assert_same_numbers([run(x) for x in INPUTS], [INPUTS[0], np.float32([4, 4])])


def test_a_helper_may_add_to_a_sum_of_its_caller():
    def program(x):
        total = 0.0

        def add(value):
            nonlocal total
            total += value

        for value in x:
            if value > 0:
                add(value)
        return x + total

    run = traced(ku.autograph(program))
    assert_same_numbers([run(x) for x in INPUTS], [INPUTS[0], INPUTS[1] + 4])


def test_a_named_tuple_keeps_pythons_numbers():
    def program(x):
        state = collections.namedtuple("State", "x time")(x, 0.0)
        while state.time < 1 and ops.sum(state.x) > 0:
            state = state._replace(x=state.x + 1, time=state.time + 0.1)
        return state.x

    assert_same_numbers(traced(ku.autograph(program))(INPUTS[1]), INPUTS[1] + 11)


def test_logging_and_reading_keep_working(caplog):
    class Settings:
        options, folder = argparse.Namespace(scale=2.0), pathlib.Path("a") / "b"
        table, rows, text = np.ones((600, 600)), [[3.0] for _ in range(1500)], io.StringIO("abc")

        @functools.cached_property
        def half(self):
            return 0.5

    settings, log = Settings(), logging.getLogger(__name__)

    def program(x):
        if x[0] > 0:
            log.warning("taken: %s", x)
            logging.info("%s", settings.folder)
            print(settings.options, file=sys.stderr)
            sys.stdout.write(str(settings.folder))
            keras.layers.ReLU().build((2,))
            with warnings.catch_warnings(action="ignore"):
                warnings.warn("taken", stacklevel=1)
            assert keras.backend.standardize_dtype(x.dtype) == keras.config.floatx()
            assert np.prod(keras.tree.flatten([x.shape[0]])) < np.finfo("float32").max
            keras.activations.get("relu")(np.random.default_rng(0).random(2, "float32"))[0]
            assert keras.layers.ReLU().compute_mask(x, None) is None
            own, scratch = argparse.Namespace(), np.zeros(2, "float32")
            own.size = len(settings.text.getvalue()) + len(os.getenv("KERASUTILS_TEST", ""))
            np.copyto(scratch, settings.table[0, :2])
            scratch[0] += settings.rows[-1][0] + settings.folder.exists()
            x = x * settings.options.scale * settings.half * own.size + ops.array(scratch)
        return x

    run = traced(ku.autograph(program))
    assert_same_numbers([run(x) for x in INPUTS], [INPUTS[0], np.float32([13, 4])])
    assert "taken" in caplog.text


def test_a_loop_that_cannot_be_traced_is_unrolled_with_nothing_lost():
    def program(x):
        marks, generator = np.zeros(2, "float32"), np.random.default_rng(0)
        for value in ops.concatenate([x, x]):
            unseen(marks.__iadd__, generator.random())
            x = x + value * float(marks[0])
        return x

    assert_same_numbers(
        traced(ku.autograph(program))(INPUTS[1]),
        ops.convert_to_numpy(program(ops.array(INPUTS[1]))),
    )
