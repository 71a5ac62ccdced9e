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

from kerasutils.backends.portable.loops import Flat, Step, floats, is_float
from kerasutils.backends.tensorflow import internals, programs
from kerasutils.backends.tensorflow.programs import Program, Subgraph, follows_from_sizes
from kerasutils.backends.types import Conditional, Effect, Outcome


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
    pred = conditional.pred
    captures = [x for branch in branches for x in branch.captures]
    # TensorFlow's own gradient is faster. But it fails for a tape around the compiled function,
    # which watches nothing here, and for two tapes it differentiates unused outputs.
    is_xla = internals.xla_context() is not None
    is_simple = is_xla and internals.tapes_watching(captures) == 1
    if is_simple and all(x.has_native_gradient for x in branches):
        pruning = programs.Pruning()
        calls = [lambda x=branch: pruning.inside(x(x.captures)) for branch in branches]
        outputs = pruning.outside(tf.cond(pred, *calls[::-1], name=conditional.name))
    else:
        keys = list(dict.fromkeys(x.ref() for x in captures))
        writes = range(len(branches[0].outputs))
        options = [_Option(b, [keys.index(x.ref()) for x in b.captures], writes) for b in branches]
        inputs = [key.deref() for key in keys]
        switch = functools.partial(
            _switch, is_xla and follows_from_sizes(pred), conditional.name or "cond"
        )
        outputs = _recomputed(switch, options, [*inputs, tf.cast(pred, tf.int32)], len(writes))
    layout, flat = [true.traced.result, [0] * len(effects)], iter(tf.nest.flatten(outputs))
    leaves = [x if x is None else next(flat) for x in tf.nest.flatten(layout, True)]
    result, values = tf.nest.pack_sequence_as(layout, leaves, True)
    return Outcome(result, dict(zip(effects, values, strict=True)))


class _Option(NamedTuple):
    """A branch, and where its own inputs and outputs lie among those of the conditional."""

    function: Subgraph
    reads: list[int]
    writes: Sequence[int]

    def run(self, inputs: Flat, count: int) -> Flat:
        """Only a gradient lacks outputs: those for the inputs that it does not reach."""
        found = dict(zip(self.writes, self.function(inputs[i] for i in self.reads), strict=True))
        return [found[i] if i in found else tf.zeros_like(floats(inputs)[i]) for i in range(count)]

    def pulled_back(self, inputs: Flat, outputs: list[int], used: set[int]) -> "_Option":
        """Differentiate. A gradient for each of the float `outputs` comes after `inputs`."""
        sources = [i for i, x in enumerate(inputs) if is_float(x)]
        own = [outputs.index(i) for i in self.writes if i in outputs]
        function, reached = self.function.restricted_to({i for i, y in enumerate(own) if y in used})
        writes = [sources.index(i) for i in self.reads if i in sources]
        found = {writes[i]: function.pull_back.outputs[i] for i in reached}
        gradient = Subgraph(function.graph, function.pull_back.inputs, list(found.values()))
        return _Option(gradient, self.reads + [len(inputs) + y for y in own], list(found))


def _recomputed(switch: Callable, options: list[_Option], inputs: Flat, count: int) -> Flat:
    """Make a conditional on the last input, whose gradient is another of its kind."""
    differentiable: list[int] = []

    def forward(values: Flat) -> tuple[Flat, None]:
        outputs = switch([functools.partial(option.run, count=count) for option in options], values)
        differentiable[:] = [i for i, y in enumerate(outputs) if is_float(y)]
        return outputs, None

    def backward(values: Flat, _: None, upstream: Flat, used: set[int]) -> Flat:
        pulled = [option.pulled_back(values, differentiable, used) for option in options]
        found = _recomputed(switch, pulled, [*values, *upstream, values[-1]], len(floats(values)))
        return [x if any(i in y.writes for y in pulled) else None for i, x in enumerate(found)]

    return programs.with_gradient(forward, backward, inputs, reports_use=True)


def _switch(is_settled: bool, name: str, branches: list[Step], values: Flat) -> Flat:
    """Run the branch that the last of `values` picks. `is_settled` says that sizes decide it."""
    if is_settled:
        # To find the constants among its inputs, `tf.switch_case` would evaluate the whole model
        # before it in XLA's interpreter, which takes minutes.
        values = [internals.opaque(x) if is_float(x) else x for x in values]
    calls = [functools.partial(branch, values) for branch in branches]
    if not is_settled:
        return tf.nest.flatten(tf.cond(values[-1] > 0, *calls[::-1], name=name))
    # XLA treats a value from outside an enclosing branch as a constant only if some op there
    # demands one, as a size does.
    return tf.nest.flatten(tf.switch_case(tf.size(tf.zeros([values[-1]])), calls, name=name))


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
