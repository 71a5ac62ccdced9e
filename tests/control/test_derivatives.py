"""The table of constructs and transformations in docs/backends.md, against finite differences."""

import functools

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.control.derivatives import COMPILERS, functional_gradient, gradient, tangent
from tests.helpers import BACKEND, ROOT, assert_close, randn, to_numpy

# Its sum and its first column are far from zero, so no small change of it alters a choice.
X = np.float32([[0.9, 0.3], [-0.4, 0.7], [0.6, -0.5], [-0.2, 0.8]])
DIRECTION = randn(4, 2)
ROUTER = {"router_initializer": keras.initializers.Constant([[2, -2, 0], [0, 0, 2]])}


def mix(h, x):
    return ops.sin(h) * x + 0.5


def choice(x):
    """1 or 2, so the examples of a map go different ways."""
    return ops.cast(ops.sum(x) > 0, "int32") + 1


def repeated(x, **options):
    def body(state):
        return state[0] + 1, mix(state[1], x)

    return ku.smart_while(lambda state: state[0] <= choice(x), body, (0, x), **options)[1]


def scanned(x, **options):
    return ku.smart_scan(lambda h, row: (mix(h, row), h * row), x[0], x, **options)[1]


@ku.autograph
def in_python(x):
    h, steps = x, 0
    while steps <= choice(x):
        h, steps = mix(h, x) if ops.sum(x) > 0 else h * x, steps + 1
    return h


def built(layer, call=lambda layer, x: layer(x)):
    call(layer, ops.array(X))
    return functools.partial(call, layer)


def in_training(layer, x):
    with keras.StatelessScope():  # JAX and `torch.func` take only a function that writes nothing.
        return layer(x, training=True)


def tanh():
    return keras.layers.Dense(2, "tanh")


def graph_layers():
    indices, values = np.int32([[0, 0], [0, 1], [1, 2], [2, 2], [3, 0], [3, 1]]), randn(6)
    conv, attention = ku.layers.GraphConv(2, "tanh"), ku.layers.GraphAttention(2)

    def function(x):
        return attention([conv([x, indices, x[0, 0] * ops.array(values)]), indices])

    function(ops.convert_to_tensor(X))
    return function


CONSTRUCTS = {
    "`smart_cond`": lambda: (
        lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: mix(x, x), lambda: x**3)
    ),
    "`smart_switch`, `smart_case`": lambda: (
        lambda x: ku.smart_switch(choice(x), [lambda: -x, lambda: x**3, lambda: mix(x, x)])
    ),
    "`smart_while`": lambda: repeated,
    "`smart_scan`": lambda: scanned,
    "a loop with `checkpoints`": lambda: functools.partial(scanned, checkpoints=2),
    "`Cond`": lambda: built(ku.layers.Cond(tanh()), lambda f, x: f(x, pred=ops.sum(x) > 0)),
    # The rate is so low that the block is drawn for, but always runs.
    "`StochasticDepth`": lambda: built(ku.layers.StochasticDepth(tanh(), 1e-7), in_training),
    "`WarmupGate`": lambda: built(ku.layers.WarmupGate(tanh(), 0), in_training),
    "`Windowed`": lambda: built(ku.layers.Windowed(tanh(), 3), lambda f, x: f(x[None])[0]),
    "`Repeat`": lambda: built(ku.layers.Repeat(tanh(), 3, tolerance=1e-6)),
    "an `if` in a `while`, under `autograph`": lambda: in_python,
    "`smart_route`, `Route`": lambda: (
        lambda x: ku.smart_route(x[:, 0] > 0, [lambda v: v**3, lambda v: mix(v, v)], x)
    ),
    "`MixtureOfExperts`": lambda: built(
        ku.layers.MixtureOfExperts([tanh(), tanh(), tanh()], **ROUTER)
    ),
    "`ragged_dot`": lambda: lambda x: ku.ragged_dot(x, ops.stack([x[:2], x[2:]]), [1, 3]),
    "`StackedExperts`": lambda: built(ku.layers.StackedExperts(3, 4, **ROUTER)),
    "`GraphConv`, `GraphAttention`": graph_layers,
    "`at`, `error_if`": lambda: (
        lambda x: ku.at(ku.error_if(x, x > 9, "large"))[1:3].multiply(x[:2])
    ),
}


def difference(function, direction, step=1e-2):
    after, before = (to_numpy(function(ops.array(X + s * direction))) for s in (step, -step))
    return (after - before) / np.float32(2 * step)


def numerical_gradient(function):
    units = np.eye(X.size, dtype="float32").reshape(-1, *X.shape)
    return np.float32([difference(function, unit).sum() for unit in units]).reshape(X.shape)


def squared(function):
    """With this after it, the gradient that a construct receives has a derivative too."""
    return lambda x: function(x) ** 2


def mapped(function):
    return lambda x: ops.vectorized_map(function, ops.stack([x, -x]))


def one_by_one(function):
    return lambda x: ops.stack([function(x), function(-x)])


# From a function to its transformation, and to what that must give at `X`.
TRANSFORMATIONS = {
    "gradient": (functional_gradient, numerical_gradient),
    "gradient of a gradient": (
        lambda f: gradient(lambda x: gradient(squared(f))(x) * ops.array(DIRECTION)),
        lambda f: difference(gradient(squared(f)), DIRECTION, 2e-3),
    ),
    "forward mode": (tangent, lambda f: difference(f, np.cos(X))),
    "`vectorized_map`": (mapped, lambda f: one_by_one(f)(ops.array(X))),
    "gradient of `vectorized_map`": (
        lambda f: gradient(mapped(f)),
        lambda f: numerical_gradient(one_by_one(f)),
    ),
}


def documented():
    """Give the modes of TensorFlow in which each cell of the table says that it is refused."""
    section = (ROOT / "docs/backends.md").read_text().partition("## Derivatives")[2]
    lines = [line for line in section.partition("\n## ")[0].splitlines() if line.startswith("|")]
    (_, *columns), _, *rows = ([x.strip() for x in line.strip("|").split("|")] for line in lines)
    words = {"yes": [], "not XLA": ["xla"], "eagerly": ["graph", "xla"], "no": list(COMPILERS)}
    return {
        (row[0], column): words[cell]
        for row in rows
        for column, cell in zip(columns, row[1:], strict=True)
    }


def test_the_table_has_every_cell():
    assert set(documented()) == {(row, column) for row in CONSTRUCTS for column in TRANSFORMATIONS}


def cases():
    for (construct, transformation), refused in documented().items():
        for how in COMPILERS:
            is_quick = transformation == "gradient of a gradient" and "smart_" in construct
            marks = [] if BACKEND == "torch" or (is_quick and how == "xla") else [pytest.mark.slow]
            name = f"{construct}-{transformation}-{how}".replace("`", "").replace(" ", "_")
            is_refused = BACKEND == "tensorflow" and how in refused
            yield pytest.param(construct, transformation, how, is_refused, marks=marks, id=name)


# torch.func.jvp imports a module of torch that warns so.
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize(("construct", "transformation", "how", "is_refused"), list(cases()))
def test_a_cell(construct, transformation, how, is_refused):
    keras.utils.set_random_seed(0)
    function, (transform, expected) = CONSTRUCTS[construct](), TRANSFORMATIONS[transformation]
    run = COMPILERS[how](transform(function))
    if is_refused:
        with pytest.raises(
            (ValueError, LookupError), match=r"loop, conditional or route|a loop or a route"
        ):
            run(ops.array(X))
    else:
        assert_close(run(ops.array(X)), expected(function), 5e-3)


@pytest.mark.backends("tensorflow", reason="it is about tapes around a `tf.function`")
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("is_loop", [False, True])
def test_two_tapes_around_a_function_leave_an_unused_output_alone(is_loop, xla, tf):
    def step(x):
        return ops.sin(x + 1), ops.sqrt(x)

    @tf.function(jit_compile=xla, autograph=False)
    def function(x):
        if is_loop:
            return ku.smart_while(lambda s: s[2] < 1, lambda s: (*step(x), s[2] + 1), (x, x, 0))[0]
        return ku.smart_cond(ops.sum(x) > 0, lambda: step(x), lambda: (x, x))[0]

    x = tf.Variable([0.0, 1.0])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = function(x + 0)
        slope = inner.gradient(y, x)
    assert_close([slope, outer.gradient(slope, x)], [ops.cos(x + 1), -ops.sin(x + 1)])
