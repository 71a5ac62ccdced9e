"""What `autograph` and `at` cost: compiled, eagerly, and to convert and build."""

import functools
import linecache

import keras
from keras import ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, compiled, once, race, wait, with_gradients


class Plain(keras.Layer):
    def build(self, shape):
        self.dense = keras.layers.Dense(shape[-1], "tanh")
        self.dense.build(shape)

    def call(self, x):
        for _ in range(4):
            if ops.mean(x) > -9:
                x = self.dense(x)
        return x


class Converted(Plain):
    call = ku.autograph(Plain.call)


class ByHand(Plain):
    def call(self, x):
        for _ in range(4):
            x = ku.smart_cond(ops.mean(x) > -9, lambda x=x: self.dense(x), lambda x=x: x)
        return x


def timed(layer, x, wrap=lambda function: function):
    layer(x)
    return calling(wrap(lambda x: layer(x)), x)


def calling(function, *arguments):
    return lambda: wait(function(*arguments))


def settle(x, weights):
    while ops.max(ops.abs(x)) > 0.01:
        x = ops.tanh(ops.matmul(x, weights))
    return x


def settle_by_hand(x, weights):
    def step(x):
        return ops.tanh(ops.matmul(x, weights))

    return ku.smart_while(lambda x: ops.max(ops.abs(x)) > 0.01, step, x)


def fill_cache(write):
    """Make a loop whose steps are all but free, so that a copy of the cache would show."""

    def fill(row, steps):
        def step(state):
            t, cache = state
            return t + 1, write(cache, t % 512, row * ops.cast(t, "float32"))

        start = ops.zeros((), "int32"), ops.zeros((512, *row.shape))
        return ku.smart_while(lambda state: state[0] < steps, step, start)[1]

    return fill


class EveryPair(keras.Layer):
    @ku.autograph
    def call(self, x):
        total = x[:, 0]
        for i in range(ops.shape(x)[1]):
            for j in range(ops.shape(x)[1]):
                total = total + x[:, i] * x[:, j]
        return total


def function_from(lines):
    file, names = f"<{hash(tuple(lines))}>", {"__name__": __name__}
    linecache.cache[file] = 0, None, [f"{line}\n" for line in lines], file
    exec(compile("\n".join(lines), file, "exec"), names)
    return names["f"]


def chain(arms):
    return [
        "def f(x):",
        " if x < 0: return x",
        *(f" elif x < {i}: return x * {i}" for i in range(1, arms)),
        " return -x",
    ]


def returns(count):
    return ["def f(x):", *(f" if x < {i}: return x * {i}" for i in range(count)), " return -x"]


def nested_loops(depth):
    heads = [f"{' ' * level} while x < {9 - level}:" for level in range(depth)]
    return ["def f(x):", *heads, f"{' ' * depth} x = x + 1", " return x"]


def conversion_time(lines):
    return min(once(functools.partial(ku.autograph, function_from(lines))) for _ in range(5))


class Calls(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


def tracing_time(lines):
    layer = Calls(ku.autograph(function_from(lines)))
    return once(lambda: layer(keras.KerasTensor(())))


def write_rows(x, row, steps):
    kept = []
    for i in range(steps):
        x[i % 64] = row
        kept.append(row)
    return x


def write_rows_by_hand(x, row, steps):
    kept = []
    for i in range(steps):
        x = ops.slice_update(x, [i % 64, 0], ops.expand_dims(row, 0))
        kept.append(row)
    return x


def measure_compiled():
    def training(function):
        return compiled(with_gradients(function))

    x, weights = ops.ones((256, 256)), ops.eye(256) * 0.7
    times = race(timed(Converted(), x, training), timed(ByHand(), x, training), rounds=31)
    yield Row("a compiled step with autograph", "smart_cond", *times, 1.05)
    functions = ku.autograph(settle), settle_by_hand
    times = race(*(calling(training(f), x, weights) for f in functions))
    yield Row("a compiled step of a converted while", "smart_while", *times, 1.05)

    writes = (
        lambda cache, t, row: ku.at(cache)[t].set(row),
        lambda cache, t, row: ops.slice_update(cache, [t, 0, 0], row[None]),
    )
    arguments = ops.ones((8, 512)), ops.array(4096, "int32")
    times = race(*(calling(compiled(fill_cache(write)), *arguments) for write in writes))
    yield Row("4,096 writes of one row of a cache with at", "the backend's own update", *times, 1.1)


def measure():
    if BACKEND != "torch":
        yield from measure_compiled()
    x, weights = ops.ones((8, 16)), ops.eye(16) * 0.7
    times = race(timed(Converted(), x), timed(Plain(), x), rounds=21)
    yield Row("an eager call with autograph", "the undecorated layer", *times, 1.15)
    times = race(*(calling(f, x, weights) for f in (ku.autograph(settle), settle)))
    yield Row("an eager while with autograph", "the undecorated function", *times, 1.15)

    for steps in (1, 2000):
        arguments = ops.zeros((64, 16)), ops.ones(16), steps
        times = race(
            *(calling(f, *arguments) for f in (ku.autograph(write_rows), write_rows_by_hand)),
            rounds=5,
        )
        yield Row(f"a call with {steps} eager x[i] = row", "ops.slice_update", *times, 2)

    times = conversion_time(chain(40)), 10 * conversion_time(chain(4))
    yield Row("converting 40 elif arms", "ten times 4 arms", *times, 1.5)
    x = keras.KerasTensor((None, None, 8))
    Converted()(x)  # The first inference imports parts of the framework.
    for name, lines in (("elif arms", chain), ("early returns", returns)):
        times = tracing_time(lines(100)), 5 * tracing_time(lines(20))
        yield Row(f"tracing 100 {name}", "five times 20", *times, 1.5)
    times = tracing_time(nested_loops(8)), 2 * tracing_time(nested_loops(4))
    yield Row("tracing 8 nested while loops", "twice 4", *times, 1.5)
    seconds = once(lambda: EveryPair()(x))
    yield Row("building two nested loops over unknown sizes", "2 s", seconds, 2, 1)
