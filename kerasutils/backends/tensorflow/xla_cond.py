"""A conditional that XLA can compile and differentiate, whatever is inside it.

With sizes that are unknown in the graph, or a loop in a branch, `tf.cond` fails in two ways:

- Its gradient passes sizes and the loop's lists from the forward op to the backward one, where XLA
  needs them at compile time. Here the backward pass runs the taken branch again instead.
- Both of its branches are compiled even when a size settles the predicate, so a guard such as
  `length >= 7` protects nothing. `tf.switch_case` drops the branch that cannot be taken.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kerasutils.backends.tensorflow import internals, programs
from kerasutils.backends.tensorflow.programs import Program, is_differentiable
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
        outputs = _replayed(conditional.pred, branches, conditional.name or "cond")
    layout, flat = [true.traced.result, [0] * len(effects)], iter(tf.nest.flatten(outputs))
    leaves = [x if x is None else next(flat) for x in tf.nest.flatten(layout, True)]
    result, values = tf.nest.pack_sequence_as(layout, leaves, True)
    return Outcome(result, dict(zip(effects, values, strict=True)))


def _replayed(pred: Tensor, branches: list[Program], name: str) -> list[Tensor]:
    is_settled = follows_from_sizes(pred)
    captures = {branch: [x.ref() for x in branch.captures] for branch in branches}
    keys = list(dict.fromkeys(key for branch in branches for key in captures[branch]))

    def choose(inputs: list[Tensor], work: Callable[[Program, list], list]) -> list[Tensor]:
        *values, index = inputs
        if is_settled:
            # To find the constants among its inputs, `tf.switch_case` would evaluate the whole
            # model before it in XLA's interpreter, which takes minutes.
            values = [internals.opaque(x) if is_differentiable(x) else x for x in values]
        given = dict(zip(keys, values, strict=True))
        options = [lambda b=b: work(b, [given[key] for key in captures[b]]) for b in branches]
        if not is_settled:
            return tf.nest.flatten(tf.cond(index > 0, *options[::-1], name=name))
        # XLA treats a value from outside an enclosing branch as a constant only if some op there
        # demands one, as a size does.
        return tf.nest.flatten(tf.switch_case(tf.size(tf.zeros([index])), options, name=name))

    def forward(inputs: list[Tensor]) -> tuple[list[Tensor], None]:
        return choose(inputs, lambda branch, values: branch((), values)), None

    def backward(inputs: list[Tensor], _: None, upstream: list[Tensor]) -> list[Tensor]:
        sources = {k: x for k, x in zip(keys, inputs, strict=False) if is_differentiable(x)}

        def pull_back(branch: Program, values: list[Tensor]) -> list[Tensor]:
            own = [key for key in captures[branch] if key in sources]
            found = dict(zip(own, branch.pull_back((), values, upstream), strict=True))
            return [programs.dense(found.get(key), x) for key, x in sources.items()]

        return choose(inputs, pull_back) if sources else []

    inputs = [*(key.deref() for key in keys), tf.cast(pred, tf.int32)]
    return programs.with_gradient(forward, backward, inputs)


def _tensors(structure: Any) -> list[Tensor]:
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if x is not None]


class _Branch:
    def __init__(self, branch: Callable[[], Outcome]) -> None:
        def flat_branch() -> tuple[Any, list[Tensor]]:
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
