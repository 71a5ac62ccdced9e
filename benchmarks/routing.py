"""What routing saves, against running every expert on every row and selecting."""

import keras
import numpy as np
from keras import layers, ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, once, race, wait

ROWS, WIDTH, HIDDEN = 4096, 256, 1024
PEER = "every expert on every row"


def experts(count):
    def expert():
        return keras.Sequential([layers.Dense(HIDDEN, "relu"), layers.Dense(WIDTH)])

    return [expert() for _ in range(count)]


def routed(count):
    inputs = [keras.Input((WIDTH,)), keras.Input((), dtype="int32")]
    return keras.Model(inputs, ku.layers.Route(experts(count))(inputs[0], index=inputs[1]))


def selecting(count):
    x, index = inputs = [keras.Input((WIDTH,)), keras.Input((), dtype="int32")]
    answers = [
        ops.where(ops.equal(index, i)[:, None], expert(x), 0.0)
        for i, expert in enumerate(experts(count))
    ]
    return keras.Model(inputs, sum(answers[1:], answers[0]))


def mixture(count):
    return keras.Sequential([keras.Input((WIDTH,)), ku.layers.MixtureOfExperts(experts(count))])


def dense_mixture(count):
    x = keras.Input((WIDTH,))
    gates = layers.Dense(count, "softmax")(x)
    gates = ops.where(gates >= ops.top_k(gates, 2)[0][:, 1:], gates, 0.0)
    answers = [gates[:, i : i + 1] * expert(x) for i, expert in enumerate(experts(count))]
    return keras.Model(x, sum(answers[1:], answers[0]))


def ready(model, xla):
    model.compile("sgd", "mse", jit_compile=xla)
    return model


def data(rows, shares=None):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, WIDTH)).astype("float32")
    index = rng.choice(8, rows, p=shares).astype("int32")
    return ops.convert_to_tensor(x), ops.convert_to_tensor(index)


def step(model, inputs):
    target = keras.tree.flatten(inputs)[0]
    return lambda: model.train_on_batch(inputs, target)


def compare(name, models, inputs, target):
    yield Row(
        f"{name}, training", PEER, *race(*(step(m, inputs) for m in models), rounds=5), target
    )
    times = race(*(lambda m=m: m.predict_on_batch(inputs) for m in models), rounds=5)
    yield Row(f"{name}, predict", PEER, *times, target)


def scratch_memory(model):
    """The megabytes that XLA sets aside for a gradient, beside the weights and their gradients."""
    import jax

    def loss(weights, inputs):
        return model.stateless_call(weights, [], inputs)[0].sum()

    weights = [weight.value for weight in model.trainable_variables]
    program = jax.jit(jax.grad(loss)).lower(weights, list(data(8 * ROWS))).compile()
    return program.memory_analysis().temp_size_in_bytes / 1e6


def small_eager_calls():
    x = data(48)[0][:, :16]
    for name, branches in (
        ("2 functions", [ops.tanh, ops.sin]),
        ("4 functions", [ops.tanh, ops.sin, ops.cos, ops.square]),
        ("4 small layers", [layers.Dense(16) for _ in range(4)]),
    ):
        index = data(48)[1] % len(branches)

        def plain(index=index, branches=branches):
            y = branches[0](x)
            for i, branch in enumerate(branches[1:], start=1):
                y = ops.where(ops.equal(index, i)[:, None], branch(x), y)
            return wait(y)

        times = race(lambda i=index, b=branches: wait(ku.smart_route(i, b, x)), plain)
        yield Row(f"an eager call, 48 rows, {name}", PEER, *times, 4)


def measure():
    yield from small_eager_calls()
    for xla in {"tensorflow": (False, True), "jax": (True,), "torch": (False,)}[BACKEND]:
        mode = "XLA: " if xla else ""
        models = (ours := ready(routed(8), xla)), ready(selecting(8), xla)
        even = list(data(ROWS))
        target = 0.25 if BACKEND == "tensorflow" else 0.16
        yield from compare(f"{mode}1 of 8, even", models, even, target)
        skewed = list(data(ROWS, [0.9, 0.05, 0.03, 0.02, 0, 0, 0, 0]))
        yield from compare(f"{mode}1 of 8, skewed", models, skewed, target)
        times = race(step(ours, list(data(10 * ROWS))), step(ours, even), rounds=3)
        yield Row(f"{mode}ten times the rows, training", f"{ROWS} rows", *times, 12)
        for rows in (1, 16, 128):
            yield from compare(f"{mode}1 of 8, {rows} rows", models, list(data(rows)), 1.5)
        for count, target in ((8, 0.4), (32, 0.15)):
            models = ready(mixture(count), xla), ready(dense_mixture(count), xla)
            yield from compare(f"{mode}mixture, 2 of {count}", models, even[0], target)
        if BACKEND != "torch":
            first = [once(step(ready(routed(n), xla), list(data(256)))) for n in (32, 8)]
            yield Row(f"{mode}compiling 32 experts", "8 experts", *first, 4)
    if BACKEND == "jax":
        sizes = scratch_memory(routed(32)), scratch_memory(routed(8))
        yield Row("scratch memory of a gradient, 32 experts", "8 experts", *sizes, 1.25, "MB")
