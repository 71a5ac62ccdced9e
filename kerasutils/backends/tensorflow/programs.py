"""Functions that are traced once, and can then be run again with other values for all they read.

A backward pass that runs a branch again must see what the forward pass saw, and must change
nothing. So while a program is traced, each Keras variable is read once, outside it, and its writes
leave it as outputs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import tensorflow as tf

from kerasutils.backends.tensorflow import internals
from kerasutils.backends.types import Tensor


class _Outside(NamedTuple):
    """The graph around the outermost program being traced, and the reads made there."""

    graph: tf.Graph
    reads: dict[int, Tensor]


_outside: ContextVar[_Outside | None] = ContextVar("outside", default=None)


def in_program() -> bool:
    return _outside.get() is not None


def read_outside(variable: tf.Variable) -> Tensor | None:
    """Read `variable` before the program being traced starts; give None if there is none."""
    if (outside := _outside.get()) is None:
        return None
    if id(variable) not in outside.reads:
        with outside.graph.as_default():
            outside.reads[id(variable)] = tf.convert_to_tensor(variable)
    return outside.reads[id(variable)]


@contextlib.contextmanager
def sharing_reads() -> Iterator[None]:
    """Let the programs traced in this context share one read of each variable."""
    token = _outside.set(_outside.get() or _Outside(tf.compat.v1.get_default_graph(), {}))
    try:
        yield
    finally:
        _outside.reset(token)


class Program:
    def __init__(self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec] = ()) -> None:
        traced = tf.function(lambda *arguments: function(*arguments), autograph=False)
        with sharing_reads():
            self._concrete = traced.get_concrete_function(*specs)
        # The tensors from outside that the function reads.
        self.captures: list[Tensor] = list(self._concrete.captured_inputs)
        self.graph = self._concrete.graph

    def __call__(self, arguments: Sequence[Tensor] = (), captures: Any = None) -> Any:
        captures = self.captures if captures is None else captures
        return internals.call_with_captures(self._concrete, list(arguments), list(captures))

    @property
    def is_repeatable(self) -> bool:
        """Whether it keeps clear of TensorFlow's own variables and unseeded random ops."""
        if any(x.dtype == tf.resource for x in self.captures):
            return False
        kinds = {kind for kind in op_types(self.graph) if not kind.startswith("Stateless")}
        return not any(map(is_random, kinds))


def is_random(op_type: str) -> bool:
    return "Random" in op_type or op_type.endswith(("TruncatedNormal", "Multinomial"))


def op_types(graph: tf.Graph) -> set[str]:
    """Name every kind of op in `graph` and in the functions that it calls."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(f.node_def for f in definition.library.function)]
    return {node.op for body in bodies for node in body}


def is_differentiable(x: Tensor) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex


def pull_back(
    function: Callable[[list[Tensor]], list[Tensor]], inputs: Sequence[Tensor], upstream: Sequence
) -> list[Tensor]:
    """Run `function`, and give the dense gradient of each differentiable input."""
    # Copies, so that a tensor which is passed twice gets each share of its gradient once.
    inputs = [tf.identity(x) for x in inputs]
    sources = list(filter(is_differentiable, inputs))
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        outputs = function(inputs)
    pairs = zip(outputs, upstream, strict=True)
    used = [
        (y, tf.convert_to_tensor(g)) for y, g in pairs if g is not None and is_differentiable(y)
    ]
    if not (used and sources):
        return list(map(tf.zeros_like, sources))
    targets, weights = map(list, zip(*used, strict=True))
    found = tape.gradient(targets, sources, weights, unconnected_gradients="zero")
    return [
        tf.ensure_shape(tf.convert_to_tensor(g), x.shape)
        for g, x in zip(found, sources, strict=True)
    ]


def with_gradient(
    forward: Callable[[list[Tensor]], tuple[list[Tensor], Any]],
    backward: Callable[[list[Tensor], Any, list[Tensor]], list[Tensor]],
    inputs: Sequence[Tensor],
) -> list[Tensor]:
    """Run `forward`, which gives its outputs and what to save, and differentiate by `backward`.

    `backward(inputs, saved, upstream)` gives the gradient of each differentiable input.
    """

    @tf.custom_gradient
    def run(*inputs: Tensor) -> tuple[list[Tensor], Callable]:
        # Stopped, or an enclosing tape would have TensorFlow prepare a backward pass of its own.
        outputs, saved = forward([tf.stop_gradient(x) for x in inputs])

        def gradient(*upstream: Tensor) -> list[Tensor | None]:
            found = iter(backward(list(inputs), saved, list(upstream)))
            return [next(found) if is_differentiable(x) else None for x in inputs]

        return outputs, gradient

    # `tf.custom_gradient` fails on an eager tensor in a graph, so each is captured first.
    return run(*map(tf.identity, inputs))
