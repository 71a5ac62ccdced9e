"""Functions that are traced once, and can then be run again with other values for all they read.

A backward pass that runs a branch again must see what the forward pass saw, and must change
nothing. So while a program is traced, each Keras variable is read once, outside it, and its writes
leave it as outputs.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from kerasutils.backends.tensorflow import internals
from kerasutils.backends.trace import Slot
from kerasutils.backends.types import Tensor


class _Outside(NamedTuple):
    """The graph around the outermost program being traced, and the reads made there."""

    graph: tf.Graph
    reads: dict[int, Tensor]


_outside = Slot[_Outside | None](None)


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


def sharing_reads() -> contextlib.AbstractContextManager:
    """Let the programs traced in this context share one read of each variable."""
    return _outside.holding(_outside.get() or _Outside(tf.compat.v1.get_default_graph(), {}))


class Program:
    """A traced function whose ops, or those of its gradient, are copied to wherever it runs.

    A call would be simpler. But the gradient of a call takes sizes from the forward call, so XLA
    makes all of that call's inputs compile-time constants, and compiles anew at every step.
    """

    def __init__(self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec] = ()) -> None:
        traced = tf.function(lambda *arguments: function(*arguments), autograph=False)
        with sharing_reads():
            self._concrete = traced.get_concrete_function(*specs)
        self.graph = self._concrete.graph
        self._arguments = self.graph.inputs[: len(specs)]
        # Tensors of `graph`. A caller may set others of its tensors before the first run.
        self.outputs: list[Tensor] = list(self.graph.outputs)

    @property
    def captures(self) -> list[Tensor]:
        """The tensors from outside that the function reads."""
        return list(self.graph.external_captures)

    def __call__(self, arguments: Sequence[Tensor], captures: Sequence[Tensor]) -> list[Tensor]:
        return self._copy(
            self.outputs, zip(self._inputs(captures), [*arguments, *captures], strict=True)
        )

    def pull_back(
        self, arguments: Sequence[Tensor], captures: Sequence[Tensor], upstream: Sequence[Tensor]
    ) -> list[Tensor]:
        """Run again, and give the gradient of each differentiable argument and capture.

        `upstream` holds the gradient of each differentiable output.
        """
        inputs = self._inputs(captures)
        targets, sources = differentiable(self.outputs), differentiable(inputs)
        with self.graph.as_default():
            weights = [tf.compat.v1.placeholder(y.dtype, y.shape) for y in targets]
            found = tf.gradients(targets, sources, weights) if targets and sources else []
            gradients = list(itertools.starmap(dense, itertools.zip_longest(found, sources)))
        given = [*arguments, *captures, *upstream]
        return self._copy(gradients, zip(inputs + weights, given, strict=True))

    def _inputs(self, captures: Sequence[Tensor]) -> list[Tensor]:
        return [*self._arguments, *self.graph.internal_captures[: len(captures)]]

    def _copy(self, outputs: list[Tensor], given: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """Add the ops that compute `outputs` to the current graph."""
        graph = tf.compat.v1.get_default_graph()
        internals.share_functions(self.graph, graph)
        copies = {inner.name: outer for outer, inner in self.graph.captures}
        copies |= {inner.name: value for inner, value in given}
        pending = list(outputs)
        while pending:
            op = pending[-1].op
            if pending[-1].name in copies:
                pending.pop()
            elif missing := [x for x in op.inputs if x.name not in copies]:
                pending += missing
            else:
                inputs, dtypes = [copies[x.name] for x in op.inputs], [y.dtype for y in op.outputs]
                attrs = {key: value for key, value in op.node_def.attr.items() if key != "_class"}
                copy = graph.create_op(op.type, inputs, dtypes, name=op.name, attrs=attrs)
                for old, new in zip(op.outputs, copy.outputs, strict=True):
                    new.set_shape(old.shape)
                    copies[old.name] = new
        return [copies[y.name] for y in outputs]

    @property
    def is_repeatable(self) -> bool:
        """Whether it keeps clear of TensorFlow's own variables and unseeded random ops."""
        if any(x.dtype == tf.resource for x in self.captures):
            return False
        return not any(is_random(kind) for kind in self._kinds if not kind.startswith("Stateless"))

    @property
    def has_native_gradient(self) -> bool:
        """Whether XLA can compile TensorFlow's own gradient of control flow around a copy."""
        tensors = [x for op in self.graph.get_operations() for x in op.outputs]
        # `IdentityN` marks a custom gradient, which is tied to the tensors of this very graph.
        is_plain = self._kinds.isdisjoint(["While", "StatelessWhile", "IdentityN"])
        return is_plain and all(x.shape.is_fully_defined() for x in tensors)

    @property
    def suits_native_scan(self) -> bool:
        return self.has_native_gradient and not any(k.endswith(("If", "Case")) for k in self._kinds)

    @functools.cached_property
    def _kinds(self) -> set[str]:
        return op_types(self.graph)


def is_random(op_type: str) -> bool:
    return "Random" in op_type or op_type.endswith(("TruncatedNormal", "Multinomial"))


def op_types(graph: tf.Graph) -> set[str]:
    """Name every kind of op in `graph` and in the functions that it calls."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(f.node_def for f in definition.library.function)]
    return {node.op for body in bodies for node in body}


def is_differentiable(x: Tensor) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex


def differentiable(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list(filter(is_differentiable, tensors))


def dense(gradient: Any, x: Tensor) -> Tensor:
    """Give the gradient of `x` as a plain tensor, where TensorFlow may give None or slices."""
    gradient = tf.zeros_like(x) if gradient is None else tf.convert_to_tensor(gradient)
    gradient.set_shape(x.shape)
    return gradient


def with_gradient(
    forward: Callable[[list[Tensor]], tuple[list[Tensor], Any]],
    backward: Callable[[list[Tensor], Any, list[Tensor]], list[Tensor]],
    inputs: Sequence[Tensor],
) -> list[Tensor]:
    """Run `forward`, which gives its outputs and what to save, and differentiate by `backward`.

    `backward(inputs, saved, upstream)` takes the gradient of each differentiable output, and gives
    that of each differentiable input.
    """

    @tf.custom_gradient
    def run(*inputs: Tensor) -> tuple[list[Tensor], Callable]:
        # Stopped, or an enclosing tape would have TensorFlow prepare a backward pass of its own.
        outputs, saved = forward([tf.stop_gradient(x) for x in inputs])

        def gradient(*upstream: Tensor) -> list[Tensor | None]:
            pairs = zip(upstream, outputs, strict=True)
            weights = [dense(gradient, y) for gradient, y in pairs if is_differentiable(y)]
            found = iter(backward(list(inputs), saved, weights))
            return [next(found) if is_differentiable(x) else None for x in inputs]

        return outputs, gradient

    # `tf.custom_gradient` fails on an eager tensor in a graph, so each is captured first.
    return run(*map(tf.identity, inputs))
