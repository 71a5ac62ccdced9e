"""`tf.cond` for branches whose effects are not known until both have been traced."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasutils._compat.keras_internals import in_shape_inference, stored_value
from kerasutils.backends.portable import control
from kerasutils.backends.portable.loops import is_float
from kerasutils.backends.tensorflow import programs, replicas, xla_cond
from kerasutils.backends.tensorflow.internals import (
    EagerTensor,
    add_branch_outputs,
    is_being_vectorized,
    is_branch_or_step,
    is_higher_order,
    is_tape_recording,
    refuse_tangents,
    xla_context,
)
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
        if programs.in_program() or is_branch_or_step(tf.compat.v1.get_default_graph()):
            true, false = map(_without_tangents, (conditional.true_fn, conditional.false_fn))
            conditional = conditional._replace(true_fn=true, false_fn=false)
        # TensorFlow's own gradient can be neither vectorized nor pruned for a second derivative.
        is_staged = xla_context() or is_higher_order()
        is_staged = is_staged or (is_tape_recording() and is_being_vectorized())
        outcome = xla_cond.cond(conditional) if is_staged and not in_shape_inference() else None
        return outcome or _graph_cond(conditional)

    def branch_output(self, leaf: Any) -> Any:
        # `tf.cond` converts all but Keras's variables itself, and takes more than tensors.
        return tf.convert_to_tensor(leaf) if isinstance(leaf, keras.Variable) else leaf

    def writes_inside_branch(self, variable: keras.Variable) -> bool:
        # Replicas can agree on a write only once their branches have met again.
        if replicas.in_replica():
            return False
        # A write in one of TensorFlow's own loops cannot leave a program as an output. Made in
        # place, it shows that the program cannot be run twice.
        return not programs.in_program() or is_branch_or_step(tf.compat.v1.get_default_graph())

    def read_before_trace(self, variable: keras.Variable) -> Tensor | None:
        return programs.read_outside(stored_value(variable))

    def agree_across_replicas(self, variable: keras.Variable, old: Tensor, new: Tensor) -> Tensor:
        return replicas.agree(variable, old, new)

    def omits_unused_gradients(self) -> bool:
        return True

    together = staticmethod(tf.identity_n)

    def hide(self, x: Tensor) -> Tensor:
        return tf.compat.v1.placeholder_with_default(x, x.shape)


def _without_tangents(branch: Callable[[], Outcome]) -> Callable[[], Outcome]:
    """Forward mode dies on an assertion at a conditional inside other control flow."""

    def run() -> Outcome:
        outcome = branch()
        refuse_tangents(tf.compat.v1.get_default_graph().external_captures)
        return outcome

    return run


def _graph_cond(conditional: Conditional) -> Outcome:
    """Make one `tf.cond`; with no effects, exactly the one that would be written by hand."""
    effects: list[Effect] = []
    true: Any = None
    true_graph: Any = None
    pruning = programs.Pruning()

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
            add_branch_outputs(true_graph, neutral)
        effects.extend([*true.effects, *missing])
        return pruning.inside(false.result), false.carried(effects, true)

    with programs.explaining_cross_replica_ops():
        result, values = tf.cond(conditional.pred, true_fn, false_fn, name=conditional.name)
    if is_branch_or_step(tf.compat.v1.get_default_graph()) and not current_target().is_export:
        result, values = tf.nest.map_structure(_with_dense_gradient, (result, values))
    return Outcome(pruning.outside(result), dict(zip(effects, values, strict=True)))


def _with_dense_gradient(x: Any) -> Any:
    """Inside a loop, `tf.cond` dies with an AssertionError on the sparse gradient of a gather."""
    if not (isinstance(x, tf.Tensor) and is_float(x)):
        return x
    same = tf.reshape(x, tf.shape(x))
    same.set_shape(x.shape)
    return same
