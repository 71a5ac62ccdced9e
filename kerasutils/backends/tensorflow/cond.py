"""`tf.cond` for branches whose outputs are not known until both have been traced."""

from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from kerasutils.backends.tensorflow.internals import add_branch_outputs
from kerasutils.backends.types import Conditional, Outcome


def cond(conditional: Conditional) -> Outcome:
    """Make one `tf.cond`; with no extras, exactly the one that would be written by hand."""
    keys: list[Hashable] = []
    true: Any = None
    true_graph: Any = None

    def true_fn() -> tuple[Any, list]:
        nonlocal true, true_graph
        true, true_graph = conditional.true_fn(), tf.compat.v1.get_default_graph()
        return true.result, list(true.extras.values())

    def false_fn() -> tuple[Any, list]:
        false = conditional.false_fn()
        if true.extras or false.extras:  # Masks are paired by position.
            tf.nest.assert_same_structure(true.result, false.result, check_types=False)
        if missing := [key for key in false.extras if key not in true.extras]:
            with true_graph.as_default():
                filled = [tf.identity(conditional.fill(key, true, false)) for key in missing]
            add_branch_outputs(true_graph, filled)
        keys.extend([*true.extras, *missing])
        return false.result, [
            false.extras[key] if key in false.extras else conditional.fill(key, false, true)
            for key in keys
        ]

    try:
        result, extras = tf.cond(conditional.pred, true_fn, false_fn, name=conditional.name)
    except RuntimeError as error:
        if "`merge_call` called while defining a new graph" not in str(error):
            raise
        raise ValueError(
            "A run-time branch holds a cross-replica op, such as a synchronized "
            "BatchNormalization. A replica that took the other branch would never join it. Move "
            "the op out of the branch, or pass `synchronized=False`."
        ) from error
    return Outcome(result, dict(zip(keys, extras, strict=True)))
