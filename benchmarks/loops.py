"""What a loop's gradient costs in time and memory, beside equinox's and the framework's own."""

import functools
import statistics
from pathlib import Path

import numpy as np
from keras import ops

import kerasutils as ku
from benchmarks.experts import in_a_fresh_process
from benchmarks.exports import megabytes_of
from benchmarks.timing import BACKEND, Row, compiled, once, race, wait, with_gradients

WIDTH, TAKEN, MOST = 512, 4, 32
LENGTHS = 8, 64, 512, 4096
# For each shape of the state, the largest share of equinox's time at any length, and on average.
TARGETS = {(32, 128): (0.8, 0.5), (256, 512): (1, None)}


def random(*shape):
    return ops.convert_to_tensor(np.random.default_rng(0).normal(0, 0.05, shape).astype("float32"))


def arguments_for(shape, steps):
    """The kernel is nearly orthogonal, so no number sinks to where arithmetic is slow."""
    kernel = np.linalg.qr(np.random.default_rng(0).normal(size=shape[1:] * 2))[0] * 1.02
    return random(*shape), *(ops.convert_to_tensor(x, "float32") for x in (steps, kernel))


def step(state, kernel):
    """The counter is a float from the input, so that no compiler can foresee the steps."""
    return ops.tanh(ops.matmul(state[0], kernel)), state[1] - 1


def looping(x, left, kernel, **options):
    return ku.smart_while(lambda s: s[1] > 0, lambda s: step(s, kernel), (x, left), **options)[0]


def counting(x, left, kernel):
    def body(state, _):
        return step(state, kernel), None

    return ku.smart_scan(body, (x, left), length=LENGTHS[-1], checkpoints=90)[0][0]


def storing(x, left, kernel):
    """The framework's own way, which keeps every step."""
    if BACKEND == "torch":
        return looping(x, left, kernel)
    import tensorflow as tf

    test, body = lambda x, left: left > 0, lambda *state: step(state, kernel)
    return tf.while_loop(test, body, (x, left), maximum_iterations=LENGTHS[-1])[0]


# An eager loop keeps every step unless it is told otherwise.
bounded = functools.partial(looping, checkpoints=128 if BACKEND == "torch" else None)


def masking(x, left, kernel):
    for _ in range(MOST):
        new, later = step((x, left), kernel)
        x, left = ops.where(left > 0, new, x), later
    return x


def checkpointed(x, left, kernel):
    from equinox.internal import while_loop

    options = {"max_steps": LENGTHS[-1], "kind": "checkpointed"}
    return while_loop(lambda s: s[1] > 0, lambda s: step(s, kernel), (x, left), **options)[0]


def knowing(steps):
    """This loop knows its length and keeps every step, so it runs none again."""
    import jax

    def run(x, left, kernel):
        return jax.lax.scan(lambda s, _: (step(s, kernel), None), (x, left), length=steps)[0][0]

    return run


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


def beside_equinox(shape):
    peer, (target, mean_target) = "equinox's checkpointed loop", TARGETS[shape]
    ours, theirs = (compiled(with_gradients(f)) for f in (looping, checkpointed))
    times = []
    for steps in LENGTHS:
        arguments = arguments_for(shape, steps)
        three = ours, theirs, compiled(with_gradients(knowing(steps)))
        runs = (functools.partial(lambda f, x: wait(f(*x)), f, arguments) for f in three)
        times.append(race(*runs, rounds=15 if steps * shape[0] < 10**5 else 3))
        yield Row(f"gradient of {steps} steps, state {shape}", peer, *times[-1][:2], target)
    *means, least = map(statistics.geometric_mean, zip(*times, strict=True))
    yield Row(f"their geometric mean, state {shape}", peer, *means, mean_target)
    yield Row("the same for lax.scan, which keeps every step", peer, least, means[1])

    def scratch(function):
        program = compiled(with_gradients(function)).lower(*arguments).compile()
        return program.memory_analysis().temp_size_in_bytes / 1e6

    for name, function in {"smart_while": looping, "smart_scan, checkpoints=90": counting}.items():
        sizes = scratch(function), scratch(checkpointed)
        yield Row(f"memory of {name}, state {shape}", peer, *sizes, 1.25, "MB")


def extra_megabytes(function, shape):
    """Give how far one gradient raises the peak memory. It reads Linux's /proc."""
    gradients = compiled(with_gradients(function))
    wait(gradients(*arguments_for(shape, 2)))
    if BACKEND == "tensorflow":  # Its allocator keeps the buffers, which every call needs in full.
        import tensorflow as tf

        return tf.config.experimental.get_memory_info(ku.default_device().upper())["peak"] / 1e6
    arguments = arguments_for(shape, LENGTHS[-1])
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak anew.
    before = megabytes_of("VmRSS")
    wait(gradients(*arguments))
    return megabytes_of("VmHWM") - before


def beside_storing_every_step(shape=(128, 128)):
    work, functions = f"gradient of {LENGTHS[-1]} steps, state {shape}", (bounded, storing)
    times = race(*(timed(f, *arguments_for(shape, LENGTHS[-1])) for f in functions), rounds=3)
    yield Row(work, "storing every step", *times, 2)
    if Path("/proc/self/clear_refs").exists():
        sizes = [in_a_fresh_process(extra_megabytes, f, shape) for f in functions]
        if all(sizes):  # Some builds of TensorFlow do not count a CPU's memory.
            yield Row(f"{work}, memory", "storing every step", *sizes, 0.1, "MB")


def measure():
    arguments = random(512, WIDTH), ops.convert_to_tensor(float(TAKEN)), random(WIDTH, WIDTH)
    times = race(timed(looping, *arguments), timed(masking, *arguments))
    yield Row(f"gradient of {TAKEN} steps", f"masking {MOST} steps", *times, 0.25)
    if BACKEND == "jax":
        for shape in TARGETS:
            yield from beside_equinox(shape)
    else:
        yield from beside_storing_every_step()

    xs, kernel = random(128, 64, 256), random(256, 256)
    times = race(timed(scanning, xs, kernel), timed(native_scan, xs, kernel))
    yield Row("gradient of smart_scan, 128 steps", "the native loop", *times, 1.05)

    if BACKEND != "torch":
        first = [once(timed(scanning, random(n, 2, 8), random(8, 8))) for n in (4, 1000, 10)]
        yield Row("compiling smart_scan, 1000 steps", "10 steps", *first[1:], 1.5)
