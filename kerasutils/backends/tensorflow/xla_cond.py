"""A conditional that XLA can compile and differentiate when sizes are unknown in the graph.

XLA compiles anew for each set of real sizes, and `tf.cond` then fails in two ways:

- Its gradient passes sizes from the forward op to the backward one as values, where XLA needs
  constants. Here the backward pass runs the taken branch again, and so reads the sizes itself.
- Both of its branches are compiled even when a size settles the predicate, so a guard such as
  `length >= 7` protects nothing. `tf.switch_case` drops the branch that cannot be taken.
"""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from kerasutils.backends.tensorflow import internals, programs
from kerasutils.backends.tensorflow.programs import Program
from kerasutils.backends.types import Conditional, Effect, Outcome, Tensor

_READS_NO_DATA = ("Const", "Shape", "ShapeN", "Size", "Rank")


def _enclosing_graphs() -> Iterator[Any]:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield graph
        graph = graph.outer_graph


def sizes_vary_under_xla() -> bool:
    """Whether the function being traced is for XLA, and has an input of unknown size."""
    if internals.xla_context() is None:
        return False
    signatures = [graph.structured_input_signature for graph in _enclosing_graphs()]
    specs = [spec for spec in tf.nest.flatten(signatures) if isinstance(spec, tf.TensorSpec)]
    return not all(spec.shape.is_fully_defined() for spec in specs)


def cond(conditional: Conditional) -> Outcome:
    with programs.sharing_reads():
        true, false = _Branch(conditional.true_fn), _Branch(conditional.false_fn)
        tf.nest.assert_same_structure(
            true.traced.result, false.traced.result, check_types=False, expand_composites=True
        )
        effects = list(true.traced.effects | false.traced.effects)
        branches = [false.completed(effects, true), true.completed(effects, false)]
    captured = {x.ref(): x for branch in branches for x in branch.program.captures}
    positions = {ref: position for position, ref in enumerate(captured)}
    is_settled = _follows_from_sizes(conditional.pred)

    def run(branch: _Branch, inputs: list[Tensor]) -> list[Tensor]:
        outcome = branch.replay([inputs[positions[x.ref()]] for x in branch.program.captures])
        return _tensors([outcome.result, [outcome.effects[effect] for effect in effects]])

    def choose(index: Tensor, work: Callable[[_Branch], list[Tensor]]) -> list[Tensor]:
        if is_settled:
            # XLA treats a value from outside an enclosing branch as a constant only if some op
            # there demands one, as a size does.
            index = tf.size(tf.zeros([index]))
        options = [lambda branch=branch: work(branch) for branch in branches]
        return tf.nest.flatten(tf.switch_case(index, options, name=conditional.name or "cond"))

    def forward(inputs: list[Tensor]) -> tuple[list[Tensor], None]:
        return choose(inputs[-1], lambda branch: run(branch, inputs)), None

    def backward(inputs: list[Tensor], _: None, upstream: list[Tensor]) -> list[Tensor]:
        def pull_back(branch: _Branch) -> list[Tensor]:
            return programs.pull_back(lambda inputs: run(branch, inputs), inputs, upstream)

        return choose(inputs[-1], pull_back)

    inputs = [*captured.values(), tf.cast(conditional.pred, tf.int32)]
    layout = [true.traced.result, [0] * len(effects)]
    if _tensors(layout) and all(branch.program.is_repeatable for branch in branches):
        flat = iter(programs.with_gradient(forward, backward, inputs))
    else:
        flat = iter(forward(inputs)[0])
    leaves = [x if x is None else next(flat) for x in tf.nest.flatten(layout, True)]
    result, values = tf.nest.pack_sequence_as(layout, leaves, True)
    return Outcome(result, dict(zip(effects, values, strict=True)))


def _tensors(structure: Any) -> list[Tensor]:
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if x is not None]


class _Branch:
    def __init__(self, branch: Callable[[], Outcome]) -> None:
        def flat_branch() -> tuple[Any, list[Tensor]]:
            outcome = branch()
            self._effects = list(outcome.effects)
            return outcome.result, list(outcome.effects.values())

        self.program = Program(flat_branch)
        # These tensors belong to the program's own graph, so only their shapes may be read.
        self.traced = self._outcome(*self.program.graph.structured_outputs)

    def _outcome(self, result: Any, values: list[Tensor]) -> Outcome:
        return Outcome(result, dict(zip(self._effects, values, strict=True)))

    def replay(self, captures: list[Tensor] | None = None) -> Outcome:
        return self._outcome(*self.program((), captures))

    def completed(self, effects: list[Effect], other: "_Branch") -> "_Branch":
        """Give this branch with a neutral value for each effect that only `other` has."""

        def complete() -> Outcome:
            outcome = self.replay()
            values = outcome.carried(effects, other.traced)
            return Outcome(outcome.result, dict(zip(effects, values, strict=True)))

        return self if len(effects) == len(self._effects) else _Branch(complete)


def _follows_from_sizes(pred: Tensor) -> bool:
    """Whether `pred` is computed from nothing but constants and sizes."""
    pending, seen = [pred], set()
    while pending:
        x = pending.pop()
        if not tf.is_symbolic_tensor(x) or x.op in seen or x.op.type in _READS_NO_DATA:
            continue
        seen.add(x.op)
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
