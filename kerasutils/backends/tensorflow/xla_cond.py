"""A conditional that XLA can compile and differentiate, whatever is inside it.

With sizes that are unknown in the graph, or a loop in a branch, `tf.cond` fails in two ways:

- Its gradient passes sizes and the loop's lists from the forward op to the backward one, where XLA
  needs them at compile time. Here the backward pass runs the taken branch again instead.
- Both of its branches are compiled even when a size settles the predicate, so a guard such as
  `length >= 7` protects nothing. `tf.switch_case` drops the branch that cannot be taken.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from kerasutils.backends.portable.loops import Flat, floats, is_float
from kerasutils.backends.tensorflow import internals, programs
from kerasutils.backends.tensorflow.programs import Program, Subgraph
from kerasutils.backends.types import Conditional, Effect, Outcome, Tensor

_READS_NO_DATA = ("Const", "Shape", "ShapeN", "Size", "Rank")


def cond(conditional: Conditional) -> Outcome | None:
    """Make the conditional, or give None if a branch cannot safely be run a second time."""
    with programs.sharing_reads():
        true, false = _Branch(conditional.true_fn), _Branch(conditional.false_fn)
        results = true.traced.result, false.traced.result
        tf.nest.assert_same_structure(*results, check_types=False, expand_composites=True)
        effects = list(true.traced.effects | false.traced.effects)
        branches = [false.completed(effects, true), true.completed(effects, false)]
    if not (branches[0].outputs and all(branch.is_repeatable for branch in branches)):
        return None
    if all(branch.has_native_gradient for branch in branches):
        calls = [functools.partial(branch, (), branch.captures) for branch in branches]
        outputs = tf.cond(conditional.pred, *calls[::-1], name=conditional.name)
    else:
        keys = list(dict.fromkeys(x.ref() for branch in branches for x in branch.captures))
        writes = range(len(branches[0].outputs))
        options = [_Option(b, [keys.index(x.ref()) for x in b.captures], writes) for b in branches]
        inputs = [key.deref() for key in keys]
        outputs = _recomputed(
            conditional.pred, options, inputs, len(writes), conditional.name or "cond"
        )
    layout, flat = [true.traced.result, [0] * len(effects)], iter(tf.nest.flatten(outputs))
    leaves = [x if x is None else next(flat) for x in tf.nest.flatten(layout, True)]
    result, values = tf.nest.pack_sequence_as(layout, leaves, True)
    return Outcome(result, dict(zip(effects, values, strict=True)))


class _Option(NamedTuple):
    """A branch, and where its own inputs and outputs lie among those of the conditional."""

    function: Subgraph
    reads: list[int]
    writes: Sequence[int]

    def __call__(self, inputs: Flat, count: int) -> Flat:
        """Only a gradient lacks outputs: those for the inputs that the other branch reads."""
        found = dict(zip(self.writes, self.function(inputs[i] for i in self.reads), strict=True))
        return [found[i] if i in found else tf.zeros_like(floats(inputs)[i]) for i in range(count)]

    def pulled_back(self, inputs: Flat, upstream: Sequence[int]) -> "_Option":
        """The gradients of the outputs at the positions `upstream` come after `inputs`."""
        sources = [i for i, x in enumerate(inputs) if is_float(x)]
        weights = [len(inputs) + upstream.index(i) for i in self.writes if i in upstream]
        writes = [sources.index(i) for i in self.reads if i in sources]
        return _Option(self.function.pull_back, self.reads + weights, writes)


def _recomputed(pred: Tensor, options: list[_Option], inputs: Flat, count: int, name: str) -> Flat:
    """Make a conditional with `count` outputs, whose gradient is another of its kind."""
    is_settled, index, differentiable = follows_from_sizes(pred), tf.cast(pred, tf.int32), []

    def forward(values: Flat) -> tuple[Flat, None]:
        if is_settled:
            # To find the constants among its inputs, `tf.switch_case` would evaluate the whole
            # model before it in XLA's interpreter, which takes minutes.
            values = [internals.opaque(x) if is_float(x) else x for x in values]
        calls = [functools.partial(option, values, count) for option in options]
        if is_settled:
            # XLA treats a value from outside an enclosing branch as a constant only if some op
            # there demands one, as a size does.
            outputs = tf.switch_case(tf.size(tf.zeros([index])), calls, name=name)
        else:
            outputs = tf.cond(pred, *calls[::-1], name=name)
        outputs = tf.nest.flatten(outputs)
        differentiable[:] = [i for i, y in enumerate(outputs) if is_float(y)]
        return outputs, None

    def backward(values: Flat, _: None, upstream: Flat) -> Flat:
        pulled = [option.pulled_back(values, differentiable) for option in options]
        return _recomputed(pred, pulled, values + upstream, len(floats(values)), name)

    return programs.with_gradient(forward, backward, inputs)


def _tensors(structure: Any) -> Flat:
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if x is not None]


class _Branch:
    def __init__(self, branch: Callable[[], Outcome]) -> None:
        def flat_branch() -> tuple[Any, Flat]:
            outcome = branch()
            self._effects = list(outcome.effects)
            return outcome.result, list(outcome.effects.values())

        self._program = Program(flat_branch)
        result, values = self._program.graph.structured_outputs
        self.traced = Outcome(result, dict(zip(self._effects, values, strict=True)))

    def completed(self, effects: list[Effect], other: "_Branch") -> Program:
        """Give the program, with a neutral output for each effect that only `other` has."""
        with self._program.graph.as_default():
            values = list(map(tf.identity, self.traced.carried(effects, other.traced)))
        self._program.outputs = _tensors([self.traced.result, values])
        return self._program


def follows_from_sizes(pred: Tensor, without_op: str = "") -> bool:
    """Whether `pred` is computed from nothing but constants and sizes, and not by that op."""
    pending, seen = [pred], set()
    while pending:
        x = pending.pop()
        if not tf.is_symbolic_tensor(x) or x.op in seen or x.op.type in _READS_NO_DATA:
            continue
        seen.add(x.op)
        if x.op.type == without_op:
            return False
        if x.op.type == "Placeholder":
            sources = [outer for outer, inner in x.graph.captures if inner is x]
            if not sources or x.dtype == tf.resource:
                return False
            pending += sources
        elif x.op.op_def.is_stateful or any(y.dtype.is_floating for y in x.op.inputs):
            return False
        else:
            pending += x.op.inputs
    return True
