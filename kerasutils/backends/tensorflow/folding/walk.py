"""Visiting the ops behind a tensor: each once, with no recursion, remembering what was learnt."""

import weakref
from collections.abc import Generator, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from kerasutils.backends.tensorflow.folding import rules
from kerasutils.backends.tensorflow.folding.kernels import (
    MAX_ELEMENTS,
    TOO_LARGE,
    Fact,
    NotFoldable,
    Partial,
    as_unknown,
    static_size,
)
from kerasutils.backends.tensorflow.internals import captures_of, eager_mode, variable_name
from kerasutils.backends.types import Unknown

# A graph of n functions may make 2^n different calls, so only so many are followed.
_MAX_CALLS = 2_000


class _Frame:
    """What is known of one graph's tensors, by name. It holds no reference to the graph."""

    def __init__(self) -> None:
        self.facts: dict[str, Fact] = {}
        self.calls: dict[Hashable, list[Fact]] = {}
        self._captures: dict[str, int] = {}

    def captured(self, placeholder: tf.Tensor) -> Any:
        """Give the enclosing graph's tensor, or the eager one, that `placeholder` stands for."""
        captures = captures_of(placeholder.graph)
        position = self._captures.get(placeholder.name)
        if (
            position is None
            or position >= len(captures)
            or captures[position][1] is not placeholder
        ):
            self._captures = {inner.name: i for i, (_, inner) in enumerate(captures)}
            position = self._captures.get(placeholder.name)
        return None if position is None else captures[position][0]


_frames: weakref.WeakKeyDictionary[tf.Graph, _Frame] = weakref.WeakKeyDictionary()


def _frame_of(graph: tf.Graph) -> _Frame:
    if graph not in _frames:
        _frames[graph] = _Frame()
    return _frames[graph]


def fold(tensor: tf.Tensor) -> np.ndarray | Unknown:
    """Give the value that the graph would compute for `tensor`, or the reason there is none."""
    frame = _frame_of(tensor.graph)
    with eager_mode():
        fact: Any = _Walk(frame).learn(tensor)
        return as_unknown(fact) or np.asarray(fact.numpy())


Task = Generator[tuple[_Frame, tf.Tensor], Fact, None]


class _Walk:
    def __init__(self, frame: _Frame) -> None:
        self._frame = frame
        self._calls_left = _MAX_CALLS

    def learn(self, tensor: tf.Tensor) -> Fact:
        """Run the rules as coroutines, on a stack of our own."""
        tasks: list[tuple[Task, _Frame, str]] = []
        wanted: tuple[_Frame, tf.Tensor] | None = (self._frame, tensor)
        fact: Any = None
        while True:
            if wanted is not None:
                frame, tensor = wanted
                name = tensor.name
                fact = frame.facts.get(name)
                if fact is None:
                    tasks.append((self._visit(frame, tensor), frame, name))
            if not tasks:
                return fact
            try:
                wanted = tasks[-1][0].send(fact)
            except StopIteration:
                _, frame, name = tasks.pop()
                wanted, fact = None, frame.facts[name]

    def _visit(self, frame: _Frame, tensor: tf.Tensor) -> Task:
        op = tensor.op
        kind = op.type
        rule = rules.RULES.get(kind, rules.constant_inputs)
        sizes = [static_size(output) or 0 for output in op.outputs]
        facts: Any
        if tensor.dtype in (tf.resource, tf.variant):
            frame.facts[tensor.name] = yield from self._opaque(frame, tensor)
            return
        if sizes[tensor.value_index] > MAX_ELEMENTS:
            frame.facts[tensor.name] = TOO_LARGE
            return
        if kind == "Placeholder":
            facts = [(yield from self._placeholder(frame, tensor))]
        elif rule is rules.constant_inputs and max(sizes) > MAX_ELEMENTS:
            facts = TOO_LARGE
        else:
            try:
                facts = yield from self._apply(frame, rule(op))
            except NotFoldable as refusal:
                facts = refusal.args[0]
        for position, output in enumerate(op.outputs):
            frame.facts[output.name] = facts if isinstance(facts, Unknown) else facts[position]

    def _apply(self, frame: _Frame, steps: rules.Steps) -> Generator[Any, Fact, Any]:
        answer: Any = None
        while True:
            try:
                request = steps.send(answer)
            except StopIteration as done:
                return done.value
            if isinstance(request, rules.FunctionCall):
                answer = yield from self._call(request)
            else:
                answer = yield frame, request

    def _call(self, call: rules.FunctionCall) -> Generator[Any, Fact, list[Fact] | Unknown]:
        known = _frame_of(call.graph).calls
        key = tuple(map(_fingerprint, call.arguments))
        if key not in known:
            self._calls_left -= 1
            if self._calls_left < 0:
                return Unknown(f"it needs more than {_MAX_CALLS:,} different function calls")
            body = _Frame()
            body.facts = {x.name: f for x, f in zip(call.graph.inputs, call.arguments, strict=True)}
            outputs = []
            for output in call.graph.outputs:
                outputs.append((yield body, output))
            # A result that the call limit cut short must not be cached as the function's own.
            if self._calls_left < 0:
                return outputs
            known[key] = outputs
        return known[key]

    def _placeholder(self, frame: _Frame, tensor: tf.Tensor) -> Generator[Any, Fact, Fact]:
        outer = frame.captured(tensor)
        if outer is None:
            return Unknown(f"it depends on `{tensor.op.name}`, an argument or a loop variable")
        if tf.is_symbolic_tensor(outer):
            return (yield _frame_of(outer.graph), outer)
        if not isinstance(outer, tf.Tensor) or outer.dtype in (tf.resource, tf.variant):
            return Unknown.variable(variable_name(tensor.graph, outer))
        return outer

    def _opaque(self, frame: _Frame, tensor: tf.Tensor) -> Generator[Any, Fact, Fact]:
        if tensor.op.type == "Placeholder":
            return (yield from self._placeholder(frame, tensor))
        return Unknown(f"it depends on the state behind `{tensor.op.name}`")


def _fingerprint(fact: Fact) -> Hashable:
    if isinstance(fact, Unknown):
        return fact
    if isinstance(fact, Partial):
        return _fingerprint(fact.values), tuple(fact.reasons.flat)
    value = np.asarray(fact.numpy())
    return value.shape, tuple(value.flat) if fact.dtype == tf.string else value.tobytes()
