"""What a loop saves by stopping early, and what it costs beside the framework's own."""

import numpy as np
from keras import ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, compiled, once, race, wait, with_gradients

WIDTH, TAKEN, MOST = 512, 4, 32


def random(*shape):
    return ops.convert_to_tensor(np.random.default_rng(0).normal(0, 0.05, shape).astype("float32"))


def step(state, kernel):
    """The counter is a float from the input, so that no compiler can foresee the steps."""
    return ops.tanh(ops.matmul(state[0], kernel)), state[1] - 1


def looping(x, left, kernel, most=MOST):
    return ku.smart_while(lambda s: s[1] > 0, lambda s: step(s, kernel), (x, left), most)[0]


def masking(x, left, kernel):
    for _ in range(MOST):
        new, later = step((x, left), kernel)
        x, left = ops.where(left > 0, new, x), later
    return x


def checkpointed(x, left, kernel):
    from equinox.internal import while_loop

    options = {"max_steps": MOST, "kind": "checkpointed"}
    return while_loop(lambda s: s[1] > 0, lambda s: step(s, kernel), (x, left), **options)[0]


def scanning(xs, kernel):
    return ku.smart_scan(lambda h, x: (ops.tanh(h @ kernel + x),) * 2, xs[0], xs)[1]


def native_scan(xs, kernel):
    if BACKEND == "jax":
        import jax

        return jax.lax.scan(lambda h, x: (ops.tanh(h @ kernel + x),) * 2, xs[0], xs)[1]
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.scan(lambda h, x: ops.tanh(h @ kernel + x), xs, xs[0])
    states = [xs[0]]
    for x in xs:
        states.append(ops.tanh(states[-1] @ kernel + x))
    return ops.stack(states[1:])


def timed(function, *arguments):
    gradients = compiled(with_gradients(function))
    return lambda: wait(gradients(*arguments))


def measure():
    arguments = random(512, WIDTH), ops.convert_to_tensor(float(TAKEN)), random(WIDTH, WIDTH)
    peers = {"masking every step": (masking, 0.25)}
    if BACKEND == "jax":
        peers["equinox's checkpointed loop"] = checkpointed, 1
    for peer, (function, target) in peers.items():
        times = race(timed(looping, *arguments), timed(function, *arguments))
        yield Row(f"gradient of {TAKEN} steps of at most {MOST}", peer, *times, target)

    xs, kernel = random(128, 64, 256), random(256, 256)
    times = race(timed(scanning, xs, kernel), timed(native_scan, xs, kernel))
    yield Row("gradient of smart_scan, 128 steps", "the native loop", *times, 1.05)

    if BACKEND != "torch":
        small = random(2, 8), arguments[1], random(8, 8)
        first = [once(timed(lambda *a, n=n: looping(*a, n), *small)) for n in (4, 1000, 10)]
        yield Row("compiling smart_while, max_steps=1000", "max_steps=10", *first[1:], 1.5)
        first = [once(timed(scanning, random(n, 2, 8), small[2])) for n in (4, 1000, 10)]
        yield Row("compiling smart_scan, 1000 steps", "10 steps", *first[1:], 1.5)
