"""Experts with stacked weights, against every expert on every token and the other ways to route."""

import contextlib
import importlib
import multiprocessing
import re
from pathlib import Path

import keras
import numpy as np
from keras import ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, once, race

TOKENS, WIDTH = 4096, 256
# The arguments of each layer, and its target against the dense form.
SHAPES = {"2 of 8": ((8, 1024, 2), 0.28), "8 of 128": ((128, 128, 8), 0.11)}
MODES = {"tensorflow": (False, True), "jax": (True,), "torch": (False,)}[BACKEND]
STATUS = Path("/proc/self/status")  # Only Linux has it.


class Peer(ku.layers.StackedExperts):
    """The same weights, with Keras's own ops for a router and another way to run the experts."""

    def call(self, inputs):
        x = ops.reshape(inputs, (-1, inputs.shape[-1]))
        weights, numbers = ops.top_k(ops.softmax(ops.matmul(x, self.router)), self.top_k)
        weights = weights / ops.sum(weights, -1, keepdims=True)
        kernels = (
            ops.cast(w, x.dtype) for w in (self.gate_kernel, self.up_kernel, self.down_kernel)
        )
        return ops.reshape(self.mix(x, weights, numbers, *kernels), ops.shape(inputs))


class Dense(Peer):
    def mix(self, x, weights, numbers, gate, up, down):
        shares = ops.sum(ops.one_hot(numbers, self.num_experts) * weights[..., None], 1)
        shares = ops.cast(shares, x.dtype)
        hidden = ops.silu(ops.einsum("ti,eih->eth", x, gate)) * ops.einsum("ti,eih->eth", x, up)
        return ops.sum(ops.matmul(hidden, down) * ops.transpose(shares)[..., None], 0)


class Sorted(Peer):
    def mix(self, x, weights, numbers, *kernels):
        order = ops.argsort(ops.reshape(numbers, (-1,)))
        answers = self.answer(x[order // self.top_k], ops.reshape(numbers, (-1,)), *kernels)
        answers = ops.reshape(answers[ops.argsort(order)], (-1, self.top_k, WIDTH))
        return ops.sum(answers * weights[..., None], 1)


class JaxRaggedDot(Sorted):
    def answer(self, rows, numbers, gate, up, down):
        import jax

        sizes, dot = jax.numpy.bincount(numbers, length=self.num_experts), jax.lax.ragged_dot
        return dot(jax.nn.silu(dot(rows, gate, sizes)) * dot(rows, up, sizes), down, sizes)


class TorchSplit(Sorted):
    def answer(self, rows, numbers, *kernels):
        import torch

        pieces = rows.split(torch.bincount(numbers, minlength=self.num_experts).tolist())
        experts = zip(pieces, *map(torch.unbind, kernels), strict=True)
        silu = torch.nn.functional.silu
        return torch.cat([(silu(x @ a) * (x @ b)) @ c for x, a, b, c in experts if len(x)])


class Hub(keras.Layer):
    def __init__(self, num_experts, hidden_units, top_k):
        from keras_hub.src.models.mixtral.mixtral_decoder import MixtralSparseMoeBlock

        super().__init__()
        self.block = MixtralSparseMoeBlock(WIDTH, hidden_units, num_experts, top_k)

    def call(self, inputs, training=False):
        return self.block(inputs, training=training)[0]


def peers():
    found = {"every expert on every token": Dense}
    if BACKEND == "jax":
        found["jax.lax.ragged_dot"] = JaxRaggedDot
    if BACKEND == "torch":
        found["a loop over split"] = TorchSplit
    with contextlib.suppress(ImportError):  # keras-hub 0.32 needs Keras 3.15 or older.
        importlib.import_module("keras_hub")
        found["keras-hub's Mixtral block"] = Hub
    return found


def model_of(kind, arguments, xla):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((None, WIDTH)), kind(*arguments)])
    model.compile(keras.optimizers.SGD(1e-6), "mse", jit_compile=xla)
    return model


def tokens(count=TOKENS, skew=0.0):
    """With a skew, all tokens lean one way, so that most choose the same few experts."""
    rng = np.random.default_rng(0)
    x = skew * rng.normal(size=WIDTH) + rng.normal(size=(1, count, WIDTH))
    return ops.convert_to_tensor(x.astype("float32"))


def training(model, x):
    return lambda: model.train_on_batch(x, x)


def predicting(model, x):
    return lambda: model.predict_on_batch(x)


def peak_megabytes(kind, arguments, xla):
    training(model_of(kind, arguments, xla), tokens())()
    # Not `ru_maxrss`, which starts from the peak of the parent process.
    return int(re.search(r"VmHWM:\s*(\d+)", STATUS.read_text())[1]) / 1e3


def in_a_fresh_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def speeds(name, arguments, target, xla):
    ours = model_of(ku.layers.StackedExperts, arguments, xla)
    for peer, kind in peers().items():
        models = ours, model_of(kind, arguments, xla)
        # On a CPU, JAX's product copies every row for every expert: 4 GB for 4,096 tokens.
        count = 256 if kind is JaxRaggedDot and ours.layers[0].num_experts > 8 else TOKENS
        label = name if count == TOKENS else f"{name}, {count} tokens"
        for work, call in (("training", training), ("predict", predicting)):
            for routing, skew in (("even", 0.0), ("skewed", 2.0)):
                times = race(*(call(model, tokens(count, skew)) for model in models), rounds=3)
                yield Row(
                    f"{label}, {routing}, {work}", peer, *times, target if kind is Dense else 1
                )
        if ours.layers[0].num_experts > 8:
            times = race(*(predicting(model, tokens(1)) for model in models))
            yield Row(f"{name}, one token", peer, *times, 0.25 if kind is Dense else 1)


def measure():
    for xla in MODES:
        mode = "XLA: " if xla else ""
        for name, (arguments, target) in SHAPES.items():
            yield from speeds(mode + name, arguments, target, xla)
            if not STATUS.exists():
                continue
            kinds = ku.layers.StackedExperts, Dense
            peaks = [in_a_fresh_process(peak_megabytes, kind, arguments, xla) for kind in kinds]
            yield Row(f"{mode}{name}, peak memory", "every expert on every token", *peaks, 1, "MB")
        if BACKEND != "torch":
            # Narrow experts, so that the first step is all compiling.
            models = [model_of(ku.layers.StackedExperts, (n, 16, 2), xla) for n in (4, 128, 8)]
            _, *first = [once(training(model, tokens(512))) for model in models]
            yield Row(f"{mode}compiling 128 experts", "8 experts", *first, 1.5)
