"""Timing two things side by side, and printing their ratio beside its target."""

import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

BACKEND = keras.backend.backend()


class Row(NamedTuple):
    work: str
    peer: str
    ours: float  # In `unit`.
    theirs: float
    target: float | None = None  # The largest ratio that meets it.
    unit: str = "s"

    def __str__(self) -> str:
        ratio = self.ours / self.theirs
        verdict = ""
        if self.target is not None:
            verdict = f"  target {self.target:g}x: {'met' if ratio <= self.target else 'MISSED'}"
        sizes = f"{self._show(self.ours)} / {self._show(self.theirs)}"
        return f"{self.work:<52} {ratio:>8.3g}x {self.peer:<28} {sizes:<22}{verdict}"

    def _show(self, value: float) -> str:
        if self.unit != "s":
            return f"{value:.3g} {self.unit}"
        scale, unit = next((s, u) for s, u in _UNITS if value >= s or u == "ns")
        return f"{value / scale:.3g} {unit}"


_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns"))


def race(*contenders: Callable[[], Any] | timeit.Timer, rounds: int = 15) -> list[float]:
    """Give each contender's median seconds a call. They take turns, so noise hits all alike."""
    timers = [c if isinstance(c, timeit.Timer) else timeit.Timer(c) for c in contenders]
    counts = []
    for timer in timers:
        timer.timeit(1)  # Compiles.
        counts.append(max(1, int(0.03 / timer.timeit(1))))
    samples = [
        [t.timeit(n) / n for t, n in zip(timers, counts, strict=True)] for _ in range(rounds)
    ]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def once(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def wait(result: Any) -> Any:
    """Block until a device has really computed `result`."""
    for leaf in keras.tree.flatten(result):
        if BACKEND == "jax":
            leaf.block_until_ready()
        elif "cpu" not in str(leaf.device).lower():
            keras.ops.convert_to_numpy(keras.ops.reshape(leaf, (-1,))[:1])
    return result


def compiled(function: Callable, xla: bool = True) -> Callable:
    """Compile `function` as `fit` would. On torch, that is not at all."""
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=xla, autograph=False)
    return function


def with_gradients(function: Callable) -> Callable:
    """Make a function that gives the gradients of `sum(function(*tensors))`."""
    if BACKEND == "jax":
        import jax

        return lambda *xs: jax.value_and_grad(lambda xs: function(*xs).sum())(xs)
    if BACKEND == "torch":
        import torch

        def backward(*xs):
            xs = [x.detach().requires_grad_() for x in xs]
            return torch.autograd.grad(function(*xs).sum(), xs, materialize_grads=True)

        return backward
    import tensorflow as tf

    def taped(*xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            total = tf.reduce_sum(function(*xs))
        return [total, *map(tf.convert_to_tensor, tape.gradient(total, xs, None, "zero"))]

    return taped
