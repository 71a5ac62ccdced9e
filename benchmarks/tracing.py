"""What a run-time conditional costs to trace and to run, and what folding costs."""

import keras
from keras import ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, compiled, once, race, wait, with_gradients

if BACKEND == "jax":
    import jax

    native_cond = jax.lax.cond
elif BACKEND == "tensorflow":
    import tensorflow as tf

    native_cond = tf.cond


def trace_seconds(function):
    x = ops.ones((4, 4))

    def trace():
        def stateless(x):
            with keras.StatelessScope():
                return function(x)

        fresh = compiled(stateless)
        return fresh.trace(x) if BACKEND == "jax" else fresh.get_concrete_function(x)

    return min(once(trace) for _ in range(5))


def in_a_row(count):
    def function(x):
        for _ in range(count):
            x = ku.smart_cond(ops.sum(x) > 0, lambda x=x: ops.sin(x), lambda x=x: x)
        return x

    return function


def nested(depth):
    def function(x, depth=depth):
        if not depth:
            return x
        return ku.smart_cond(ops.sum(x) > 0, lambda: function(ops.sin(x), depth - 1), lambda: x)

    return function


def writing(count):
    variables = [keras.Variable(0.0) for _ in range(count)]

    def write(x):
        for variable in variables:
            variable.assign_add(1.0)
        return x

    return lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: write(x), lambda: x)


def switching(count):
    return lambda x: ku.smart_switch(
        ops.cast(ops.sum(x), "int32"), [lambda i=i: x + i for i in range(count)]
    )


def step_with(cond):
    def forward(x, w):
        for _ in range(4):
            x = cond(ops.mean(x) > -9, lambda x=x: ops.tanh(x @ w), lambda x=x: x)
        return x

    step, x, w = compiled(with_gradients(forward)), ops.ones((256, 256)), ops.eye(256)
    return lambda: wait(step(x, w))


def fold_and_trace_seconds():
    times = []

    def function(x):
        value = [tf.shape(x)[1]]
        tracing = once(lambda: [value.append(value[-1] + 1) for _ in range(2000)])
        times.extend([once(lambda: ku.constant_value(value[-1])), tracing])

    tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([None, 3]))
    return times


def measure():
    if BACKEND == "torch":  # It traces nothing in training.
        return
    times = race(step_with(ku.smart_cond), step_with(native_cond), rounds=101)
    yield Row("compiled step with 4 conditionals", "the native cond", *times, 1.03)
    for work, make, small in [
        ("conditionals in a row", in_a_row, 10),
        ("levels of nesting", nested, 1),
        ("switch branches", switching, 10),
        ("variables written", writing, 20),
    ]:
        large, base = trace_seconds(make(10 * small)), trace_seconds(make(small))
        yield Row(f"tracing {10 * small} {work}", f"10 times {small}", large, 10 * base, 1.5)
    if BACKEND == "tensorflow":
        yield Row("folding a chain of 2,000 additions", "tracing it", *fold_and_trace_seconds(), 1)
