"""`tf.cond` for branches whose effects are not known until both have been traced.

Under XLA, with sizes that are unknown in the graph or a loop in a branch, it fails in two ways:

- Its gradient passes sizes and the loop's lists from the forward op to the backward one, where XLA
  needs them at compile time. Here the backward pass runs the taken branch again instead.
- Both of its branches are compiled even when a size settles the predicate, so a guard such as
  `length >= 7` protects nothing. `tf.switch_case` drops the branch that cannot be taken.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasutils._compat.keras_internals import in_shape_inference, stored_value
from kerasutils.backends.portable import control
from kerasutils.backends.portable.loops import Flat, is_float, only
from kerasutils.backends.tensorflow import internals, programs
from kerasutils.backends.tensorflow.graph_internals import nodes_under
from kerasutils.backends.tensorflow.internals import EagerTensor, is_branch_or_step, xla_context
from kerasutils.backends.tensorflow.programs import Program, Pruning, Subgraph
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Conditional, Effect, Outcome, Tensor


class Control(control.Control):
    promotes_dtypes = False

    def eager_truth(self, pred: Any) -> bool | None:
        if type(pred) is EagerTensor:
            value = pred.numpy()
            if getattr(value, "size", 0) == 1 and value.dtype.kind in "biu":
                return bool(value.item())
        return None

    def is_traced(self, pred: Tensor) -> bool:
        return tf.is_symbolic_tensor(pred)

    def cond(self, conditional: Conditional) -> Outcome:
        if programs.in_program() or _in_control_flow():
            true, false = map(_without_tangents, (conditional.true_fn, conditional.false_fn))
            conditional = conditional._replace(true_fn=true, false_fn=false)
        # TensorFlow's own gradient can be neither vectorized, nor pruned for a second derivative.
        is_mapped = internals.is_tape_recording() and internals.is_being_vectorized()
        is_staged = xla_context() or is_mapped or internals.is_higher_order()
        outcome = _staged_cond(conditional) if is_staged and not in_shape_inference() else None
        return outcome or _graph_cond(conditional)

    def branch_output(self, leaf: Any) -> Any:
        # `tf.cond` converts all but Keras's variables itself, and takes more than tensors.
        return tf.convert_to_tensor(leaf) if isinstance(leaf, keras.Variable) else leaf

    def writes_inside_branch(self, variable: keras.Variable) -> bool:
        # Replicas can agree on a write only once their branches have met again. A write in one of
        # TensorFlow's own loops cannot leave a program as an output. Made in place, it shows that
        # the program cannot be run twice.
        return not _in_replica() and (not programs.in_program() or _in_control_flow())

    def misses_writes_to(self, variable: keras.Variable) -> bool:
        handle = getattr(stored_value(variable), "handle", None)
        captures = internals.captures_of(tf.compat.v1.get_default_graph())
        readers = (op for outer, inner in captures if outer is handle for op in inner.consumers())
        return any(
            node.op.endswith("PartitionedCall") for op in readers for node in nodes_under(op)
        )

    def read_before_trace(self, variable: keras.Variable) -> Tensor | None:
        return programs.read_outside(stored_value(variable))

    def as_read(self, variable: keras.Variable, value: Tensor) -> Tensor:
        if tf.executing_eagerly() or tf.distribute.has_strategy() or hasattr(value, "handle"):
            return value
        return internals.as_read(stored_value(variable), value)

    def agree_across_replicas(self, variable: keras.Variable, old: Tensor, new: Tensor) -> Tensor:
        # A variable with an aggregation is already combined in the way its author chose.
        if variable.aggregation != "none" or not _in_replica():
            return new
        changed = tf.cast(tf.reduce_any(tf.not_equal(old, new)), tf.float32)
        context = tf.distribute.get_replica_context()
        values, changes = context.all_gather([new[None], changed[None]], axis=0)
        return tf.gather(values, tf.argmax(changes))  # That of the first replica that changed it.

    def omits_unused_gradients(self) -> bool:
        return True

    together = staticmethod(tf.identity_n)

    def hide(self, x: Tensor) -> Tensor:
        return tf.compat.v1.placeholder_with_default(x, x.shape)


def _in_replica() -> bool:
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def _in_control_flow() -> bool:
    return is_branch_or_step(tf.compat.v1.get_default_graph())


def _without_tangents(branch: Callable[[], Outcome]) -> Callable[[], Outcome]:
    """Forward mode dies on an assertion at a conditional inside other control flow."""

    def run() -> Outcome:
        outcome = branch()
        internals.refuse_tangents(tf.compat.v1.get_default_graph().external_captures)
        return outcome

    return run


def _graph_cond(conditional: Conditional) -> Outcome:
    """Make one `tf.cond`; with no effects, exactly the one that would be written by hand."""
    effects: list[Effect] = []
    true: Any = None
    true_graph: Any = None
    pruning = Pruning()

    def true_fn() -> tuple[Any, list]:
        nonlocal true, true_graph
        true, true_graph = conditional.true_fn(), tf.compat.v1.get_default_graph()
        return pruning.inside(true.result), list(true.effects.values())

    def false_fn() -> tuple[Any, list]:
        false = conditional.false_fn()
        if true.effects or false.effects:  # Masks are paired with outputs by position.
            tf.nest.assert_same_structure(true.result, false.result, check_types=False)
        if missing := [effect for effect in false.effects if effect not in true.effects]:
            with true_graph.as_default():
                neutral = list(map(tf.identity, true.carried(missing, false)))
            internals.add_branch_outputs(true_graph, neutral)
        effects.extend([*true.effects, *missing])
        return pruning.inside(false.result), false.carried(effects, true)

    with programs.explaining_cross_replica_ops():
        result, values = tf.cond(conditional.pred, true_fn, false_fn, name=conditional.name)
    if _in_control_flow() and not current_target().is_export:
        result, values = tf.nest.map_structure(with_dense_gradient, (result, values))
    return Outcome(pruning.outside(result), dict(zip(effects, values, strict=True)))


def with_dense_gradient(x: Any) -> Any:
    """Neither `tf.cond` in a loop nor a higher derivative takes a gather's sparse gradient."""
    if not (isinstance(x, tf.Tensor) and is_float(x)):
        return x
    same = tf.reshape(x, tf.shape(x))
    same.set_shape(x.shape)
    return same


def _staged_cond(conditional: Conditional) -> Outcome | None:
    """Make the conditional of programs, or give None if one cannot safely be run a second time."""
    with programs.sharing_reads():
        (true, a), (false, b) = _staged(conditional.true_fn), _staged(conditional.false_fn)
        tf.nest.assert_same_structure(a.result, b.result, check_types=False, expand_composites=True)
        effects = list(a.effects | b.effects)
        for program, own, other in (true, a, b), (false, b, a):
            with program.graph.as_default():
                whole = own.result, list(map(tf.identity, own.carried(effects, other)))
            program.outputs = [y for y in tf.nest.flatten(whole, True) if y is not None]
    if not (true.outputs and true.is_repeatable and false.is_repeatable):
        return None
    pred, name = conditional.pred, conditional.name or "cond"
    inputs = [key.deref() for key in dict.fromkeys(x.ref() for x in true.captures + false.captures)]
    # TensorFlow's own gradient is faster. But it fails for a tape around the compiled function,
    # which watches nothing here, and for two tapes it differentiates unused outputs.
    is_simple = xla_context() and internals.tapes_watching(inputs) == 1
    if is_simple and true.has_native_gradient and false.has_native_gradient:
        pruning = Pruning()
        calls = [lambda x=x: pruning.inside(x(x.captures)) for x in (true, false)]
        outputs = pruning.outside(tf.cond(pred, *calls, name=name))
    else:
        branches = [
            Subgraph(x.graph, list(map(x.graph.capture, inputs)), x.outputs) for x in (false, true)
        ]
        is_settled = bool(xla_context()) and programs.follows_from_sizes(pred)
        outputs = _recomputed(branches, [tf.cast(pred, tf.int32), *inputs], is_settled, name)
    layout, flat = (a.result, [0] * len(effects)), iter(tf.nest.flatten(outputs))
    leaves = [x if x is None else next(flat) for x in tf.nest.flatten(layout, True)]
    result, values = tf.nest.pack_sequence_as(layout, leaves, True)
    return Outcome(result, dict(zip(effects, values, strict=True)))


def _staged(branch: Callable[[], Outcome]) -> tuple[Program, Outcome]:
    effects: list[Effect] = []

    def function() -> tuple[Any, Flat]:
        outcome = branch()
        effects[:] = outcome.effects
        return outcome.result, list(outcome.effects.values())

    result, values = (program := Program(function)).graph.structured_outputs
    return program, Outcome(result, dict(zip(effects, values, strict=True)))


def _recomputed(branches: Sequence[Subgraph], inputs: Flat, is_settled: bool, name: str) -> Flat:
    """Run the branch that the first input picks on the others. `is_settled` says that sizes pick.

    The gradient is another conditional of this kind.
    """

    def forward(values: Flat) -> tuple[Flat, None]:
        # To find the constants among its inputs, `tf.switch_case` would evaluate the whole model
        # before it in XLA's interpreter, which takes minutes.
        index, *values = [internals.opaque(x) if is_settled and is_float(x) else x for x in values]
        calls = [functools.partial(branch, values) for branch in branches]
        if not is_settled:
            return tf.nest.flatten(tf.cond(index > 0, *calls[::-1], name=name)), None
        # XLA treats a value from outside an enclosing branch as a constant only if some op there
        # demands one, as a size does.
        return tf.nest.flatten(tf.switch_case(tf.size(tf.zeros([index])), calls, name=name)), None

    def backward(values: Flat, _: None, upstream: Flat, used: set[int]) -> Flat:
        (false, a), (true, b) = (branch.restricted_to(used) for branch in branches)
        pulled = [false.pull_back, true.pull_back]
        return only(a | b, _recomputed(pulled, values + upstream, is_settled, name))

    return programs.with_gradient(forward, backward, inputs, reports_use=True)
