"""What only TensorFlow's private API tells of the transformations around the code being traced."""

import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from kerasutils._compat.upstream import private_name

_TRIED = ">=2.20,<2.23"

# Whether a `GradientTape` or a `ForwardAccumulator` is open.
is_tape_recording = private_name("tensorflow.python.eager.record:could_possibly_record", _TRIED)
# Whether a tape would record an op on these tensors.
are_watched = private_name("tensorflow.python.eager.record:should_record_backprop", _TRIED)
_pack_tangents = private_name("tensorflow.python.eager.forwardprop_util:pack_tangents", _TRIED)


def has_tangents(tensors: Iterable[Any]) -> bool:
    """Whether a `ForwardAccumulator` follows any of `tensors`."""
    dense = [x for x in tensors if isinstance(x, tf.Tensor)]
    return is_tape_recording() and bool(_pack_tangents(dense).tangents)


def refuse_tangents(tensors: Iterable[Any]) -> None:
    """Keep forward mode out of an op where TensorFlow would fail, or lose the tangent."""
    if has_tangents(tensors):
        raise ValueError(
            "A `ForwardAccumulator` cannot follow this loop, conditional or route while it is "
            "being traced. Open the accumulator outside the `tf.function`, or run eagerly and "
            "without `checkpoints`."
        )


def is_being_vectorized() -> bool:
    """Whether `tf.vectorized_map` is tracing. Only the name of its scope tells."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        if re.search(r"(^|/)loop_body(_\d+)?(/|$)", graph.get_name_scope()):
            return True
        graph = getattr(graph, "outer_graph", None)
    return False
