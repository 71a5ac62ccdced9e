"""What skipping work saves in bfloat16, at sizes that keep a GPU busy.

On a CPU the sizes are tiny, and the rows only show that the code runs.
"""

import keras
import numpy as np
from keras import ops

import kerasutils as ku
from benchmarks.experts import Dense
from benchmarks.timing import BACKEND, Row, compiled, race, wait, with_gradients
from benchmarks.training import MaskedDepth, make_model, mean_step_times

HAS_GPU = ku.is_gpu_available()
TOKENS, WIDTH, HIDDEN = (16_384, 1024, 256) if HAS_GPU else (32, 16, 16)
EXPERTS, CHOSEN = 128, 8
TAKEN, MOST = 4, 32


def random(*shape):
    return keras.random.normal(shape, 0, shape[-1] ** -0.5, "bfloat16", seed=0)


def gradient_of(function, *tensors):
    run = compiled(with_gradients(function))
    return lambda: wait(run(*tensors))


def experts():
    x, steps = random(1, TOKENS, WIDTH), []
    for kind in (ku.layers.StackedExperts, Dense):
        model = keras.Sequential([keras.Input((None, WIDTH)), kind(EXPERTS, HIDDEN, CHOSEN)])
        model.compile(keras.optimizers.SGD(1e-6), "mse")
        steps.append(lambda model=model: model.train_on_batch(x, x))
    return f"{CHOSEN} of {EXPERTS} experts", "running them all", *race(*steps, rounds=5)


def grouped_product():
    counts = np.random.default_rng(0).multinomial(TOKENS * CHOSEN, [1 / EXPERTS] * EXPERTS)
    sizes = ops.array(counts.astype("int32"))
    if BACKEND == "jax":
        from jax import lax

        peer, native = "jax.lax.ragged_dot", lambda x, w: lax.ragged_dot(x, w, sizes)
    else:
        import torch

        ends = sizes.cumsum(0).int()
        peer, native = "torch._grouped_mm", lambda x, w: torch._grouped_mm(x, w, ends)
    tensors = random(TOKENS * CHOSEN, WIDTH), random(EXPERTS, WIDTH, HIDDEN)
    products = (lambda x, w: ku.ragged_dot(x, w, sizes), native)
    steps = [gradient_of(lambda x, w, f=f: ops.tanh(f(x, w)), *tensors) for f in products]
    return "ragged_dot", peer, *race(*steps, rounds=5)


def loop():
    def step(state, kernel):
        return ops.tanh(ops.matmul(state[0], kernel)), state[1] - 1

    def looping(x, left, kernel):
        return ku.smart_while(lambda s: s[1] > 0, lambda s: step(s, kernel), (x, left))[0]

    def masking(x, left, kernel):
        for _ in range(MOST):
            new, after = step((x, left), kernel)
            x, left = ops.where(left > 0, new, x), after
        return x

    tensors = random(TOKENS, 2 * WIDTH), ops.array(float(TAKEN)), random(2 * WIDTH, 2 * WIDTH)
    steps = [gradient_of(function, *tensors) for function in (looping, masking)]
    return f"a loop of {TAKEN} steps", f"masking {MOST} steps", *race(*steps, rounds=5)


def stochastic_depth():
    models = [make_model(kind, (4 * WIDTH,)) for kind in (ku.layers.StochasticDepth, MaskedDepth)]
    times = mean_step_times(models, [random(TOKENS, 4 * WIDTH)] * 40)
    return "StochasticDepth at rate 0.5", "multiplying by a mask", *times


def measure():
    targets = {experts: 0.15, loop: 0.25, stochastic_depth: 0.65}
    if BACKEND != "tensorflow":
        targets[grouped_product] = 1.1
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        for benchmark, target in targets.items():
            work, *rest = benchmark()
            yield Row(f"training in bfloat16, {work}", *rest, target if HAS_GPU else None)
    finally:
        keras.config.set_dtype_policy(policy)
